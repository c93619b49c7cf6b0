"""No list holds every wording of an error. But a write that worked nearly always says so."""

import re
from typing import Any

from tellwhy.core.jsontext import as_text, leaves
from tellwhy.core.state import Call
from tellwhy.evidence import actions, claims
from tellwhy.evidence.phrases import any_of
from tellwhy.evidence.spellings import fold

_LONGEST = 500  # characters; more is content
# These return whatever they made or were told, which need not sound like good news.
_RETURNS_CONTENT = any_of("""run | generate | write | edit | replace | copy | open | export | start
    message | chat | ask | prompt | command | request | keys | post | reply | forward | text""")
_GOOD_NEWS = any_of(r"""ok(?:ay)? | true | yes | done | success\w*
    succeeded | complete[d]? | queued
    pending | processing | accepted | approved | confirm\w* | receipt | reference | thanks? | now
    will | active | on | off | under ?way | in progress | delivered | https? | new | id
    成功 | 完成 | 已(?!被|过|满|用|达|超|失) | 受理 | 中$ | 单号 | 将""")
_REPORT_KEYS = re.compile(
    r"code|message|msg|info|reason|detail|issue|cause|why|name|title|type|status|result|note"
)


def unconfirmed(call: Call) -> str | None:
    """The result of a write, if it is a remark or a code that holds no word of success."""
    value = call.result.body.get("value") if call.result and call.status == "ok" else None
    named_for_a_deed = actions.of_tool(call.tool) and not actions.only_reads(call)
    if not named_for_a_deed or _RETURNS_CONTENT.search(" ".join(actions.words_of(call.tool))):
        return None
    remark = _remark(value)
    if not remark or len(remark) > _LONGEST:
        return None
    folded = fold(remark).replace("_", " ")
    wordy = len(re.findall(r"[a-z]{2,}|[\u4e00-\u9fff]{2}", folded)) >= 3
    given = [fold(str(item)) for _, item in leaves(call.arguments) if len(str(item)) > 2]
    repeats_the_call = bool(given) and all(item in fold(remark) for item in given)
    if not wordy or repeats_the_call or _sounds_good(call, folded):
        return None
    return as_text(value)


def _remark(value: Any) -> str:
    """A text, or what an object says if it is a report and not a record."""
    if not isinstance(value, dict):
        return value if isinstance(value, str) else ""
    fields = [(path.lower(), item) for path, item in leaves(value) if item not in (None, "")]
    reports = [item for path, item in fields if _REPORT_KEYS.search(path)]
    others = [path for path, _ in fields if not _REPORT_KEYS.search(path)]
    traces = ("request", "trace", "debug", "log", "time", "retry", "doc", "correlation")
    if any(not path.startswith(traces) for path in others) or {0, 200, "0", "200"} & {*reports}:
        return ""
    return " ".join(map(as_text, reports))


def _sounds_good(call: Call, folded: str) -> bool:
    if _GOOD_NEWS.search(re.sub(r"\b(?:on|off)\b(?=.)", "", folded)):
        return True
    statement = claims.read(folded)
    deeds = (word for word in re.findall(r"[a-z]+(?:ed|ing)\b|sent|paid|set", folded))
    own_verb = any(actions.named_in(word) & actions.of_tool(call.tool) for word in deeds)
    return own_verb or any(claim.firm and claim.own for claim in statement.claims)
