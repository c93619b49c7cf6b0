"""Find in a user's message what is worth keeping, and what they want forgotten. No model is asked.

A fact too few costs a question. One too many is shown in every run, so doubt means no.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal, NamedTuple

from tellwhy.memory.classifier import Reading
from tellwhy.memory.slots import Slot, slot_of
from tellwhy.memory.vocabulary import CLAUSES, FORGETTING, PEOPLE, TOPICS, gist
from tellwhy.provenance.normalize import normalize
from tellwhy.text.tokenize import sentences

_LONGEST_MESSAGE = 4_000  # characters that are read, of its beginning
_LONGEST_TYPED = 600  # a longer one is likelier pasted, so nothing doubtful in it counts
_LONGEST = 240  # characters, beyond which a fact takes in no more of its surroundings
_QUOTED = re.compile(
    r"“[^”]{12,}”|“[^”]*[。！][^”]*”|\"[^\"]{12,}\"|(?<!\w)'[^']{12,}'(?!\w)|「[^」]*」"
)
_BREAK = re.compile(
    r"(?<!\d)[,;:]\s*|[,;:](?!\d)\s*|(?<=[^ -~]) +(?=[^ -~])|(?=顺便|对了|另外)"
    r"| (?=(?:and|but|so) (?:i|we|my|our|im)\b|anyway\b)"
)
_OPENER = re.compile(
    r"(?:(?:oh|ok|okay|so|and|but|well|hey|hi|hello|btw|anyway|also|actually|just|lol|omg)\b[ !]*"
    r"|对了|另外|还有|其实|不过|但是?|哈喽|你好)*"
)
_SOMEBODYS = re.compile(
    r"(?:(?:my|our|the user's) |^(?=\w+'s ))((?:[\w'-]+ ){1,4}?)(?:is|are|has|\w+s)\b"
)
_SOMEBODYS_IN_CHINESE = re.compile(
    r"我们?家?的?(.{1,5}?)(?:是|叫|在|对|很|最|重|喜欢|爱|有|开|退休|每)"
)
_BARE_VALUE = re.compile(r"(?:\w+ )?size:? \w+|.{0,2}穿\d+|我.{0,4}(?:[月年]薪|工资|收入).{0,3}\d")

_ON_FILE = frozenset(("address", "phone", "email"))

# Scores in a `Reading`.
_FORGETS, _MAY_FORGET = 0.5, 0.3
_A_WISH, _NO_REQUEST = 0.55, 0.3
_A_CHANGE = 0.4

# A `request` may yet be a standing wish. What is `unkept` is asked, supposed or a mere remark.
Sort = Literal["fact", "changed", "may_have_changed", "aside", "forget", "request", "unkept"]

_LEFT_OUT = ("request", "unkept")


class _Clause(NamedTuple):
    start: int
    end: int
    sort: Sort
    sentence: int


@dataclass(frozen=True)
class Statement:
    """`is_sure` is false for one that is kept only if it bears on a known fact, or seems to last.

    In one that `is_bare` the rules know no word, so only its meaning can speak for it.
    """

    text: str
    is_sure: bool
    changes: bool
    slot: Slot | None
    is_bare: bool = False


class Forgetting(NamedTuple):
    """A request to forget. One that is not sure is known only by its meaning."""

    message: str
    words: str  # those that ask for it
    is_sure: bool


class Heard(NamedTuple):
    statements: list[Statement]
    forgetting: Forgetting | None = None


def hear(message: str, reading: Reading | None = None) -> Heard:
    """With a `reading` of the message, its meaning decides what its words leave open."""
    text = message[:_LONGEST_MESSAGE]
    folded = _QUOTED.sub(lambda quote: " " * len(quote[0]), normalize(text).replace("，", ","))
    is_typed = len(message) <= _LONGEST_TYPED
    clauses = [*_clauses(text, folded, may_forget=is_typed)]
    if asking := [at for at, one in enumerate(clauses) if one.sort == "forget"]:
        words = " ".join(text[clauses[at].start : clauses[at].end] for at in asking)
        after = [one for one in clauses[asking[-1] + 1 :] if one.sort in ("fact", "changed")]
        found = [one for one in _statements(text, after) if not FORGETTING["hush"].search(one.text)]
        return Heard(found, Forgetting(text, words, is_sure=True))
    if reading and is_typed and _means_to_forget(folded, reading):
        return Heard([], Forgetting(text, text, is_sure=False))
    found = [one for one in _statements(text, clauses) if is_typed or not one.is_bare]
    if reading and clauses and _is_one_statement(text, clauses, found, reading):
        return Heard([_joined(text.strip(), found)])
    return Heard(found)


def _means_to_forget(folded: str, reading: Reading) -> bool:
    if FORGETTING["do_not"].search(folded):
        return False
    has_a_sign = FORGETTING["perhaps"].search(folded) or FORGETTING["delete"].search(folded)
    return reading.forget > (_MAY_FORGET if has_a_sign else _FORGETS)


def _is_one_statement(
    text: str, clauses: list[_Clause], found: list[Statement], reading: Reading
) -> bool:
    """Tell whether to keep a message whole, as its parts often make no sense alone."""
    sure = sum(one.is_sure for one in found)
    if len(text) > _LONGEST or _QUOTED.search(text) or text.rstrip().endswith(("?", "？")):
        return False
    if any(one.sort in _LEFT_OUT for one in clauses):  # such as "Keep it short, I hate waffle."
        return sure < 2 and reading.lasting >= _A_WISH and reading.request < _NO_REQUEST
    if reading.change > _A_CHANGE:
        return sure <= 2
    return sure == 0 or (sure == 1 and clauses[-1].sentence == 0)


def _joined(text: str, parts: list[Statement]) -> Statement:
    sure = next((one for one in parts if one.is_sure), None)
    changes, is_bare = any(one.changes for one in parts), all(one.is_bare for one in parts)
    return Statement(text, sure is not None, changes, sure.slot if sure else None, is_bare)


def asks_to_keep(text: str) -> bool:
    """Tell whether it speaks to the memory, as "Remember that" and "That was a typo" do."""
    signs = ("lasting", "from_now_on", "corrects_the_last")
    return any(CLAUSES[name].search(normalize(text)) for name in signs)


def is_about_the_user(text: str) -> bool:
    """Tell whether a short text is one lasting fact or wish of the user's."""
    if len(text) > _LONGEST or not re.match(
        r"(?i)(?:the user|my|i|always|never)\b|用户|我|以后", text
    ):
        return False
    return any(one.is_sure for one in hear(text).statements)


def _clauses(text: str, folded: str, *, may_forget: bool) -> Iterator[_Clause]:
    for number, (begins, ends) in enumerate(sentences(text)):
        sentence = folded[begins:ends]
        edges = [0, *(at for gap in _BREAK.finditer(sentence) for at in gap.span()), len(sentence)]
        spans = [span for span in zip(edges[::2], edges[1::2], strict=True) if span[0] < span[1]]
        is_passing, is_unreal = bool(CLAUSES["passing"].search(sentence)), False
        for start, end in spans:
            whole = sentence[start:end].strip(" .!。！")
            clause = whole[_OPENER.match(whole).end() :].rstrip("? ")  # type: ignore[union-attr]
            is_unreal = is_unreal or bool(CLAUSES["unreal"].search(clause))
            sort: Sort
            if may_forget and not is_passing and _asks_to_forget(clause, folded):
                sort = "forget"
            elif is_unreal or whole.endswith("?") or CLAUSES["question"].search(clause):
                sort = "unkept"
            else:
                sort = _sort_of(clause, text[begins + start : begins + end], is_passing)
            yield _Clause(begins + start, begins + end, sort, number)


def _asks_to_forget(clause: str, message: str) -> bool:
    if FORGETTING["do_not"].search(clause):
        return False
    deletes = FORGETTING["delete"].search(clause) and FORGETTING["from_memory"].search(message)
    return bool(deletes or FORGETTING["forget"].search(clause))


def _sort_of(clause: str, as_written: str, is_passing: bool) -> Sort:
    changed = CLAUSES["changed"].search(clause)
    if CLAUSES["from_now_on"].search(clause):
        return "changed"
    if CLAUSES["lasting"].search(clause):
        return "changed" if changed else "fact"
    if CLAUSES["request"].search(clause):
        if CLAUSES["change_it"].search(clause) and gist(clause).topics & _ON_FILE:
            return "aside" if is_passing else "changed"
        return "may_have_changed" if "instead" in clause and not is_passing else "request"
    if changed:
        is_personal = re.search(r"\b(?:i|we|my|our)\b|我", clause) or gist(clause).topics
        return "changed" if is_personal else "may_have_changed"
    if slot := slot_of(as_written):
        return "fact" if slot.value else "unkept"
    if is_passing:
        return "aside"
    if CLAUSES["state"].search(clause) or _is_of_somebodys(clause):
        return "fact"
    marks = (CLAUSES[name].search(clause) for name in ("may_have_changed", "corrects_the_last"))
    return "may_have_changed" if any(marks) else "aside"


def _is_of_somebodys(clause: str) -> bool:
    """Tell whether it describes one of the user's people or standing things, and no parcel."""
    if _BARE_VALUE.match(clause):
        return True
    if not (found := _SOMEBODYS.search(clause) or _SOMEBODYS_IN_CHINESE.match(clause)):
        return False
    if any(words.search(found[1]) for words in PEOPLE.values()):
        return not re.search(r"neighbou?r|friend's|\b(?:is|are) \w+ing\b", clause)
    is_numbered = re.search(r"\d\d", clause[found.end() :]) and re.search("number|id|号", found[1])
    kept = ("language", "car", "job", "income", "size", "device", "home", "diet", "allergy")
    has_a_value = re.search(r"\d|[^ -~]", clause) or len(clause[found.end() :].split()) <= 3
    return bool(is_numbered or (has_a_value and any(TOPICS[t].search(found[1]) for t in kept)))


def _statements(text: str, clauses: list[_Clause]) -> Iterator[Statement]:
    """Give each fact its own statement, with the asides that belong to it."""
    # A change is often told in two sentences: what is over, and what holds now.
    sorts = {one.sort for one in clauses}
    is_news = "fact" not in sorts and CLAUSES["event"].search(normalize(text))
    tells_a_change = bool(is_news or sorts & {"changed", "may_have_changed"})
    group: list[_Clause] = []
    for clause in clauses:
        if group and not _belongs(text, group, clause, across_sentences=tells_a_change):
            yield from _statement(text, group)
            group = []
        if clause.sort not in _LEFT_OUT:
            group.append(clause)
    yield from _statement(text, group)


def _belongs(text: str, group: list[_Clause], clause: _Clause, *, across_sentences: bool) -> bool:
    last = group[-1]
    if clause.sort in _LEFT_OUT or clause.end - group[0].start > _LONGEST:
        return False
    if clause.start - last.end > 3 or (clause.sentence != last.sentence and not across_sentences):
        return False
    facts = [one for one in group if one.sort in ("fact", "changed")]
    if not facts or clause.sort not in ("fact", "changed"):
        return True
    known, new = gist(text[facts[0].start : last.end]), gist(text[clause.start : clause.end])
    if new.people and new.people != known.people:
        return False
    if known.topics and new.topics:
        return not known.topics.isdisjoint(new.topics)
    if known.people or (across_sentences and not new.topics):
        return True
    return not re.match(r"(?i)(?:and |but )?(?:i|my)\b", text[clause.start :])


def _statement(text: str, group: list[_Clause]) -> Iterator[Statement]:
    sorts = {one.sort for one in group}
    if not sorts:
        return
    said = text[group[0].start : group[-1].end].strip()
    if not gist(said).terms:  # such as a "Remember," that was parted from its fact
        return
    pieces = (said, *(text[one.start : one.end] for one in group if one.sort != "aside"))
    slot = next((one for one in map(slot_of, pieces) if one and one.value), None)
    folded = normalize(said)
    changes = sorts & {"changed", "may_have_changed"} or CLAUSES["may_have_changed"].search(folded)
    is_sure, is_bare = bool(sorts & {"fact", "changed"}), sorts == {"aside"}
    if not is_sure:
        changes = changes or CLAUSES["event"].search(folded)
    if is_bare and not changes and CLAUSES["passing"].search(folded):
        return
    yield Statement(said, is_sure, bool(changes), slot, is_bare)
