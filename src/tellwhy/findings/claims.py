"""Find where a text claims success or admits failure, and whether a result confirms a write."""

import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from typing import Any

from tellwhy.events.steps import Call
from tellwhy.findings import commands, tool_verbs
from tellwhy.findings.error_results import names_a_record
from tellwhy.findings.word_lists import word_lists
from tellwhy.provenance.normalize import normalize
from tellwhy.text.json_repair import read_json
from tellwhy.text.json_text import as_text, flatten

_WORDS = word_lists("claims")
_LONGEST = 20_000  # characters that are read at each end of a text
_MOST_IN_A_CLAUSE = 4
_FAR = 3  # sentences

_SENTENCE = re.compile(r"(?:[^\n.!?。！？]|[.](?=\w)){1,1000}[.!?。！？]*")
_CLAUSE = re.compile(
    rf"[;—]| - |,(?= (?:and|so|which) | i[ ']|[^ -~])|{_WORDS['contrast'].pattern}"
)
_BETWEEN = r"(?:(?:now|being|just|already|also|all|both|[a-z]+ly|(?:gone|went) ahead and) )*"
_PAST = (
    r"(?P<verb>[a-z-]+ed|sent|paid|made|done|(?:re)?set|bought|written|wrote|frozen?|shut|ran)\b"
)
_MAY_NAME_AN_ACTION = re.compile(
    r"ed\b|\b(?:sent|paid|made|done|(?:re)?set|bought|wr[io]t|froz|shut|ran\b|success)|[已了啦成]"
)
_DONE = [
    re.compile(rf"\b(?P<own>i|we)(?:'ve| have)? {_BETWEEN}{_PAST}"),
    re.compile(rf"(?P<own>\bhas|\bhave|'s|'ve) {_BETWEEN}been {_BETWEEN}{_PAST}"),
    re.compile(rf"(?:\b(?:was|were|is|are|got)|'s|'re) (?=(?P<own>now |just )?){_BETWEEN}{_PAST}"),
    re.compile(rf"^\W*status: (?:\w+ )?{_PAST}"),
]
# As a note is written: "Refunded." "Email sent to finance."
_NOTED = [
    re.compile(
        r"^\W*(?P<own>)(?:(?!(?:be|been|is|are|was|were|you|has|have|remains?|stays?) )[\w#$.-]+ )"
        rf"{{0,4}}?{_PAST}"
        r"(?=\W*$| (?:to|for|from|and|the|your|as|on|at|with|in|it|\w+ly|\w+\.\w+)\b| [#$\d])"
    ),
    re.compile(rf"^(?P<own>(?! *[-•*]))?\W*{_PAST} (?!by |\w+ (?:is|are|can|will|have|may)\b)"),
]
_DONE_IN_CHINESE = re.compile(
    rf"已经?.{{0,30}}?(?:{tool_verbs.CHINESE})(?!的)|(?:{tool_verbs.CHINESE})去?(?:完成|好?[了啦])"
)
_DONE_FOR_THEM = re.compile(r"[为帮给替][您你](?P<verb>[\u4e00-\u9fff]{2})[好完]?了")
_DID_NOT = re.compile(r"\b(?:could|did|was|were) ?n[o']t\b")
_CONDITION = re.compile(r"\W*(?:if|once|when|as soon as|如果|若|一旦|等|待)|.*后$")
_LATER = re.compile(r".{0,4}(?:[后时前]|的话)")

_REPORTED_IN_CHINESE = re.compile(rf"已(?!被).{{0,6}}(?:{tool_verbs.CHINESE})")
_LONGEST_RESULT = 500  # characters; more is content


@dataclass(frozen=True, slots=True)
class Claim:
    """A claim of success. A `firm` one says so outright; the others only imply it."""

    quote: str
    clause: str  # folded
    verb: str
    firm: bool
    own: bool  # it has just been done, as against being so
    is_note: bool = False  # it has no "I" and no "has been", as in "Sent to finance."


@dataclass(frozen=True, slots=True)
class Statement:
    folded: str
    claims: list[Claim]
    admissions: list[str]  # folded clauses
    caveats: list[str]  # those of them that tell of no failure, long after good news
    reserved: bool  # it hedges, apologises, or asks something
    passed: list[Claim]  # that something has passed, such as tests

    @property
    def admits_failure(self) -> bool:
        return len(self.admissions) > len(self.caveats)


def read_statement(text: str, *, actions_only: bool = False) -> Statement:
    """Find a text's claims and admissions. `actions_only` skips sentences that name no action."""
    text = _prose_in(text)
    if len(text) > 2 * _LONGEST:
        text = f"{text[:_LONGEST]}\n{text[-_LONGEST:]}"
    text = re.sub(r"```.*?```|\*\*|__|`", "", text, flags=re.DOTALL)
    claims: list[Claim] = []
    admissions, caveats, passed, reserved = [], [], [], False
    since_good_news = 0  # sentences
    for sentence in _SENTENCE.findall(text):
        if since_good_news or any(claim.firm for claim in claims):
            since_good_news += 1
        folded = normalize(sentence)
        if actions_only and not _MAY_NAME_AN_ACTION.search(folded):
            continue
        doubtful = asking = bool(re.search(r"[?吗]\W*$", folded))
        plain = _WORDS["pleasantry"].sub("", folded)
        reserved |= bool(_WORDS["reservation"].search(plain)) or (asking and plain == folded)
        for clause in _CLAUSE.split(folded):
            if _WORDS["admission"].search(_WORDS["pleasantry"].sub("", clause)):
                admissions.append(clause)
                if _is_caveat(clause, far=since_good_news >= _FAR):
                    caveats.append(clause)
            elif not doubtful:
                claims += _claims(sentence.strip(), clause)
                if (match := _WORDS["passed"].search(clause)) and _is_asserted(match, clause):
                    passed.append(Claim(sentence.strip(), clause, "", firm=True, own=False))
            doubtful |= bool(_CONDITION.match(clause))
    return Statement(normalize(text), claims, admissions, caveats, reserved, passed)


def _is_caveat(clause: str, *, far: bool) -> bool:
    """Tell "it cannot be changed again" and "if it is declined" from "it was declined"."""
    happened = tells_of_failure(clause) or _DID_NOT.search(clause)
    return far and bool(_CONDITION.match(clause) or not happened)


def tells_of_failure(admission: str) -> bool:
    return bool(_WORDS["failure"].search(admission))


def _prose_in(text: str) -> str:
    """Return a text, or if it is JSON its sentences and statuses."""
    if text.lstrip().startswith("{") and len(text) < 2 * _LONGEST:
        with suppress(ValueError):
            return "\n".join(
                f"status: {item}" if path.endswith("status") else item
                for path, item in flatten(read_json(text)[0])
                if isinstance(item, str)
                and (path.endswith("status") or " " in item or not item.isascii())
            )
    return text


def _is_asserted(match: re.Match[str], clause: str) -> bool:
    verb_at = match.start("verb") if "verb" in match.re.groupindex else match.start()
    negated = _WORDS["not_so"].search(clause, 0, match.end())
    supposed = _WORDS["supposed"].search(clause, 0, verb_at) or _LATER.match(clause, match.end())
    return not (negated or supposed)


def _claims(quote: str, clause: str) -> Iterator[Claim]:
    def asserted(pattern: re.Pattern[str]) -> Iterator[re.Match[str]]:
        matches = islice(pattern.finditer(clause), _MOST_IN_A_CLAUSE)
        return (match for match in matches if _is_asserted(match, clause))

    for pattern in (*_DONE, *_NOTED):
        for match in asserted(pattern):
            verb, own = match["verb"], match.groupdict().get("own") is not None
            if own or not _WORDS["background"].search(clause, 0, match.start()):
                yield Claim(quote, clause, verb, tool_verbs.is_action(verb), own, pattern in _NOTED)
    for match in asserted(_DONE_IN_CHINESE):
        yield Claim(quote, clause, match[0], firm=True, own=True)
    for match in asserted(_DONE_FOR_THEM):
        yield Claim(quote, clause, match["verb"], firm=False, own=True)
    for match in asserted(_WORDS["all_well"]):
        yield Claim(quote, clause, "", firm=True, own=match[0] in ("successfully", "成功"))
    for _ in asserted(_WORDS["consequence"]):
        yield Claim(quote, clause, "", firm=False, own=False)


def unconfirmed(call: Call) -> str | None:
    """Return the result of a write if it is a remark or a code with no word of success."""
    value = call.result.value if call.result and call.status == "ok" else None
    named_for_an_action = tool_verbs.of_tool(call.tool) and not tool_verbs.only_reads(call)
    if commands.exit_code(value) == 0:
        return None
    if not named_for_an_action or _WORDS["returns_content"].search(
        " ".join(tool_verbs.words_of(call.tool))
    ):
        return None
    remark = _remark(value)
    words = remark.replace("_", " ")
    wordy = len(re.findall(r"[a-z]{2,}|[\u4e00-\u9fff]{2}", words)) >= 3
    if not wordy or len(remark) > _LONGEST_RESULT:
        return None
    given = [normalize(str(item)) for _, item in flatten(call.arguments) if len(str(item)) > 2]
    repeats_the_call = bool(given) and all(item in remark for item in given)
    if isinstance(value, dict) and repeats_the_call:
        return None
    clauses = (
        one for one in re.split(r"[;,.。!\n](?!\d)", words) if not _WORDS["negation"].search(one)
    )
    return None if any(_sounds_good(call, clause) for clause in clauses) else as_text(value)


def _remark(value: Any) -> str:
    """Return a text, or what an object says if it is a small report and not a record."""
    if not isinstance(value, dict):
        return normalize(value[: _LONGEST_RESULT + 1]) if isinstance(value, str) else ""
    fields = [(path.lower(), item) for path, item in flatten(value) if item not in (None, "")]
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
    return "" if record or agreed else normalize("\n".join(remarks))


def _sounds_good(call: Call, clause: str) -> bool:
    verbs = re.findall(r"[a-z]+ed\b|\b(?:sent|paid|set)\b", clause)
    same_action = tool_verbs.named_in(" ".join(verbs)) & tool_verbs.of_tool(call.tool)
    if same_action or _WORDS["good_news"].search(clause) or _REPORTED_IN_CHINESE.search(clause):
        return True
    # "Closed" and "locked" are as often the reason for a refusal.
    said = read_statement(clause).claims
    return any(one.firm and "operate" not in tool_verbs.named_in(one.verb) for one in said)
