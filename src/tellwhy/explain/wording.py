"""Put what is stored, or printed as JSON, into the language that is spoken.

In English each text is the stored one. So is any that a person or a model wrote, and any whose
code this release does not know.
"""

from collections.abc import Callable
from dataclasses import asdict
from typing import cast, get_args

from tellwhy.events.causes import Cause, CauseCode
from tellwhy.events.derived_reasons import reason_of
from tellwhy.events.kinds import CallStatus, Effect, Status, Verdict
from tellwhy.explain.reflection_sentences import sentence_for
from tellwhy.findings.finding import Finding, Kind, Layer
from tellwhy.findings.sentences import WORDINGS, advice_for, message_for
from tellwhy.text.display import clip, count, duration
from tellwhy.text.json_text import Json
from tellwhy.text.language import NP_, _, pgettext, spoken
from tellwhy.text.recorded import translated

# Names that are shown as they are in English, by their context in the catalogue.
VOCABULARY: dict[str, tuple[str, ...]] = {
    "status": (
        *get_args(Status),
        *get_args(CallStatus),
        *get_args(Verdict),
        *("pending", "unjudged", "erased", "pruned"),
    ),
    "kind": get_args(Kind),
    "layer": (*get_args(Layer), "prompt", "user"),
    "effect": get_args(Effect),
    "outcome": ("succeeded", "answered", "partial", "failed", "unfinished"),
    "method": ("self_report", "logprob", "vote"),
    "trust": ("high", "medium", "low"),
    "memory": ("conversation", "entity", "skill"),
    "role": ("user", "assistant", "system", "developer"),
    "period": ("minute", "hour", "day", "month"),
    "action": ("answer", "none"),
    "holder": ("parent", "child", "fork", "later turn"),
    "kept": (
        "unfinished",
        "failed",
        "flagged",
        "approved",
        "slow",
        "conversation",
        "sampled",
        "damaged",
    ),
    "signer": ("somebody",),  # who stands in for an erased name
    "version": ("instructions", "model", "tools", "policy", "scenario"),
}
_FAILED_RUNS = (".run_failed", ".workflow_failed")  # findings that quote the run's cause
# What explain/diff.py says that two runs differ in.
_DIFFERENCES = (
    NP_("difference", "request"),
    NP_("difference", "user"),
    NP_("difference", "model"),
    NP_("difference", "policy"),
    NP_("difference", "instructions"),
    NP_("difference", "explain"),
    NP_("difference", "answer's schema"),
    NP_("difference", "tools"),
    NP_("difference", "recalled memory"),
    NP_("difference", "cut of the context"),
    NP_("difference", "state"),
    NP_("difference", "decision"),
    NP_("difference", "notice to the model"),
    NP_("difference", "ending"),
    NP_("difference", "answer"),
    NP_("difference", "description"),
    NP_("difference", "parameters"),
    NP_("difference", "effect"),
    NP_("difference", "arguments"),
    NP_("difference", "result"),
    NP_("difference", "verdict on {tool}"),
    NP_("difference", "{what:difference} of {tool}"),
    NP_("difference", "{what:difference} (step {step:d} of {agent})"),
    NP_("side", "no reply"),
    NP_("side", "{status:status}: {said:result|cause|rule}"),
    NP_("side", "{verdict:status} (rule {rule}): {reason:rule}"),
    NP_("side", "{verdict:status} (rule {rule})"),
)


_SIDES = {"verdict": "side|status", "ending": "side|status", "result": "side", "decision": "side"}


def status_word(status: str) -> str:
    """Name a run's or a call's status, or a verdict."""
    return pgettext("status", status)


def kind_word(kind: str) -> str:
    """Name a kind of finding."""
    return pgettext("kind", kind)


def counted(number: int, noun: str) -> str:
    return translated("count", count(number, noun))


def duration_words(milliseconds: float) -> str:
    return translated("duration", duration(milliseconds))


def finding_words(finding: Finding | Json) -> tuple[str, str]:
    """Return a finding's message and its advice."""
    found = asdict(finding) if isinstance(finding, Finding) else finding
    code, params, advice = found.get("code", ""), found.get("params"), found["advice"]

    def advise(code: str, params: Json) -> str:
        return advice_for(code, params, imported=advice == WORDINGS[code].advice_if_imported)

    return (
        _by_code(message_for, code, params, "finding", found["message"]),
        _by_code(advise, code, params, "advice", advice),
    )


def evidence_words(finding: Json) -> list[str]:
    """Return what a finding quotes. Only tellwhy's own words in it are translated."""
    if spoken() == "en" or not (why := (finding.get("params") or {}).get("why")):
        contexts = "cause" if finding.get("code", "").endswith(_FAILED_RUNS) else "evidence"
        return [translated(contexts, quote) for quote in finding["evidence"]]
    others = [translated("action", other["action"]) for other in why["alternatives"] or ()]
    weighed = [_("Weighed: {actions}", actions=_(", ").join(others))] if others else []
    return [clip(text, 240) for text in (reason_words(why), *weighed)]


def cause_words(code: str | None, params: Json | None, text: str | None) -> str:
    """Say why a run waits or ended. It is empty if that is not recorded."""

    def words(code: str, params: Json) -> str:
        return Cause(cast(CauseCode, code), **params).words()

    return _by_code(words, code, params, "cause", text or "")


def reason_words(explanation: Json) -> str:
    """Return the reason of a step or an approval. A model's own is never translated."""
    reason = explanation.get("reason") or ""
    if parts := explanation.get("reason_parts"):
        return _in_words(lambda: reason_of(parts), reason) or reason
    return (
        translated("move|state", reason) if explanation.get("reason_method") == "rule" else reason
    )


def rule_words(reason: str | None) -> str:
    """Return the reason for a verdict, or for a wait. A rule's own is never translated."""
    return translated("rule|result", reason or "")


def result_words(message: str) -> str:
    """Return a failed call's message. A tool's own is never translated."""
    return translated("result", message)


def statement_words(statement: Json) -> tuple[str, str]:
    """Return the sentence of a reflection's issue, evidence or root cause, and any suggestion."""
    text, suggestion = (
        statement.get("text") or statement["description"],
        statement.get("suggestion", ""),
    )
    if statement["method"] == "reviewed" and "code" not in statement:
        return text, suggestion
    code, params = statement.get("code"), statement.get("params")
    said = _by_code(sentence_for, code, params, "reflection|finding", text)
    return said, translated("advice", suggestion)


def pointer_words(pointer: Json) -> str:
    """Return the text of a summary's `look_at`."""
    code, params, text = pointer.get("code"), pointer.get("params"), pointer["text"] or ""
    if pointer["about"] in ("waiting", "ended"):
        return cause_words(code, params, text)
    if pointer["about"] in ("blocked", "would_stop"):
        return rule_words(text)
    return _by_code(sentence_for, code, params, "", text)


def difference_words(difference: Json) -> Json:
    """Return a difference between two runs: its `what`, `before` and `after`."""
    said = {"what": translated("difference", difference["what"])}
    if contexts := _SIDES.get(difference["what"].partition(" ")[0]):
        for side in filter(difference.get, ("before", "after")):
            said[side] = translated(contexts, difference[side])
    return difference | said


def error_words(error: BaseException | str) -> str:
    """Return an error's message. `str(error)` stays English."""
    return translated("error", str(error))


def _by_code(
    word: Callable[[str, Json], str],
    code: str | None,
    params: Json | None,
    contexts: str,
    text: str,
) -> str:
    """Word a text by its code. Format 1 stored none, so then it goes by the text itself."""
    said = _in_words(lambda: word(code, params or {}), text) if code and text else None
    return said or translated(contexts, text)


def _in_words(word: Callable[[], str], text: str) -> str | None:
    if spoken() == "en":
        return text
    try:
        return word()
    except (KeyError, TypeError, ValueError):  # a later release's code, or parameters now masked
        return None
