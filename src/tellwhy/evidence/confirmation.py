"""No list holds every wording of an error. But a write that worked nearly always says so."""

import re
from typing import Any

from tellwhy.core.jsontext import as_text, leaves
from tellwhy.core.steps import Call
from tellwhy.evidence import actions, claims
from tellwhy.evidence.failures import names_a_record
from tellwhy.evidence.phrases import any_of
from tellwhy.evidence.spellings import fold

_LONGEST = 500  # characters; more is content
# These return whatever they made or were told, which need not sound like good news.
_RETURNS_CONTENT = any_of("""run | generate | write | edit | replace | copy | open | export | start
    message | chat | ask | prompt | command | request | keys | post | reply | forward | text""")
_GOOD_NEWS = any_of(rf"""ok(?:ay)? | true | yes | done | success\w* | succeeded | completed?
    queued | pending | processing | accepted | approved | confirm\w* | receipt | reference | thanks?
    now | will | active | (?:on|off)$ | under ?way | in progress | delivered | https? | new | id
    成功 | 完成 | 已(?!被).{{0,6}}(?:{actions.CHINESE}) | 受理 | [理核款]中 | 单号 | 将""")
_NEGATION = any_of(r"not | \w+n't | no | cannot | never | only | must | already | [不未没无勿]")


def unconfirmed(call: Call) -> str | None:
    """The result of a write, if it is a remark or a code that holds no word of success."""
    value = call.result.body.get("value") if call.result and call.status == "ok" else None
    named_for_a_deed = actions.of_tool(call.tool) and not actions.only_reads(call)
    if not named_for_a_deed or _RETURNS_CONTENT.search(" ".join(actions.words_of(call.tool))):
        return None
    remark = _remark(value)
    words = remark.replace("_", " ")
    wordy = len(re.findall(r"[a-z]{2,}|[\u4e00-\u9fff]{2}", words)) >= 3
    if not wordy or len(remark) > _LONGEST:
        return None
    given = [fold(str(item)) for _, item in leaves(call.arguments) if len(str(item)) > 2]
    repeats_the_call = bool(given) and all(item in remark for item in given)
    if isinstance(value, dict) and repeats_the_call:
        return None
    clauses = (one for one in re.split(r"[;,.。!\n](?!\d)", words) if not _NEGATION.search(one))
    return None if any(_sounds_good(call, clause) for clause in clauses) else as_text(value)


def _remark(value: Any) -> str:
    """A text, or what an object says if it is a small report and not a record."""
    if not isinstance(value, dict):
        return fold(value[: _LONGEST + 1]) if isinstance(value, str) else ""
    fields = [(path.lower(), item) for path, item in leaves(value) if item not in (None, "")]
    record = len(fields) > 6 or any(names_a_record(path.rpartition(".")[2]) for path, _ in fields)
    agreed = any(
        (item is True and "retry" not in path) or ("code" in path and str(item) in ("0", "200"))
        for path, item in fields
    )
    # A sentence or a code, as against a name, an address or a date.
    remarks = [
        item
        for path, item in fields
        if isinstance(item, str) and not re.search("address|city|street|to$|url|date|地址", path)
    ]
    return "" if record or agreed else fold("\n".join(remarks))


def _sounds_good(call: Call, clause: str) -> bool:
    verbs = re.findall(r"[a-z]+ed\b|\b(?:sent|paid|set)\b", clause)
    if _GOOD_NEWS.search(clause) or actions.named_in(" ".join(verbs)) & actions.of_tool(call.tool):
        return True
    # "Closed" and "locked" are as often the reason for a refusal.
    said = claims.read(clause).claims
    return any(one.firm and "operate" not in actions.named_in(one.verb) for one in said)
