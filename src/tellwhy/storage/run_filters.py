"""Turn what a list of runs was asked for into a condition on their summaries."""

from collections.abc import Mapping
from datetime import date, datetime, time

from tellwhy.errors import UsageError
from tellwhy.events.event import timestamp
from tellwhy.storage import run_search, text_search
from tellwhy.storage.store import Store
from tellwhy.storage.team_findings import ABOVE_FINDINGS
from tellwhy.storage.text_search import Condition
from tellwhy.text.display import clip
from tellwhy.text.json_text import encodable
from tellwhy.text.language import _

BY_CONTENT = ("q", "user", "conversation")  # an answer to any of these tells what was said
_ONLY = {
    "findings": f"findings != '' OR id IN ({ABOVE_FINDINGS})",
    "blocked": "blocked > 0",
    "faults": f"fault_step IS NOT NULL OR id IN ({ABOVE_FINDINGS})",
    "bad": "judged = 'bad'",
}
_DAYS = {"since": (">=", time.min), "until": ("<=", time.max)}


def chosen(asked: Mapping[str, str], among: Condition | None = None) -> Condition:
    """Choose by facts, `among` what `sought` has found. A sub-agent's run has to be looked for."""
    terms = [among] if among else []
    for key in ("agent", "status"):
        if asked.get(key):
            terms.append(Condition(f"{key} = ?", (plain(asked[key]),)))
    if asked.get("only") in _ONLY:
        terms.append(Condition(_ONLY[asked["only"]]))
    terms = terms or [Condition("is_child = 0")]
    for key, (sign, clock) in _DAYS.items():
        if asked.get(key):
            terms.append(Condition(f"recorded_at {sign} ?", (_moment(asked[key], clock),)))
    return Condition.all(*terms)


def sought(store: Store, asked: Mapping[str, str]) -> tuple[Condition | None, bool]:
    """Choose by content. Also tell whether an id was found only as a part of longer ones."""
    query, user, conversation = (plain(asked.get(key, "")).strip() for key in BY_CONTENT)
    words, partly = text_search.matching(store, query) if query else (None, False)
    terms = [words] if words else []
    if user:
        terms.append(run_search.of_user(store, user))
    if conversation:
        terms.append(run_search.of_conversation(store, conversation))
    return Condition.all(*terms) if terms else None, partly


def plain(text: str) -> str:
    return encodable(text).replace("\0", " ")[:512]


def _moment(day: str, clock: time) -> str:
    """Return a time of that day in this machine's zone."""
    try:
        return timestamp(datetime.combine(date.fromisoformat(day.strip()), clock).astimezone())
    except (ValueError, OverflowError, OSError):
        message = _("A date is written as 2026-03-01, not as {given}.")
        raise UsageError(message.format(given=clip(day, 40))) from None
