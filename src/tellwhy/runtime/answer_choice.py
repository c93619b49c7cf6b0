"""Tell whether two answers choose the same, by rules. Where those cannot tell, they say so."""

import re
import unicodedata
from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import cached_property
from itertools import product
from typing import Any, NamedTuple

from tellwhy.events.messages import Message, ToolResult, UserMessage
from tellwhy.runtime import answer_words as cues
from tellwhy.text.json_repair import read_json
from tellwhy.text.json_text import flatten
from tellwhy.text.tokenize import FILLER, common_prefix_length, is_chinese, sentences, words

# By name and not by length: two long SQL statements are not the same call.
_FREE_TEXT = re.compile(
    r"(?:body|text|message|subject|summary|note|reason|description|comment|thought|title)s?$", re.I
)
# The option A, as against the article. Once in lower case, it is written so as to stay a word.
_LETTER_A = re.compile(
    r"(?<=[\w,] )A(?![A-Za-z])|(?<![A-Za-z])A(?![A-Za-z]| (?![a-z]*[^su]s\b|w(?:ould|ill)\b)[a-z])"
)
_A = "ª"
_NAME = re.compile(r"(?<=[^\W\d] )[A-Z][a-z]+|(?<![A-Za-z])[A-Za-z][a-z]*[A-Z][A-Za-z]*")
_LONGEST = 6_000  # characters of an answer that are read: its beginning and its end
_MOST_CLAUSES = 80


def is_free_text(path: str, value: Any) -> bool:
    return isinstance(value, str) and bool(_FREE_TEXT.search(path))


class _Clause(NamedTuple):
    sentence: str  # as it was written
    text: str
    terms: tuple[str, ...]
    negated: bool


class _Pick(NamedTuple):
    terms: frozenset[str]
    clause: _Clause


class AnswerComparer:
    """Compares answers to these messages, which name the options that there are."""

    def __init__(self, messages: Sequence[Message]) -> None:
        self._messages = messages

    def agree(self, one: str, other: str) -> bool | None:
        """Return True if they choose the same, False if they conflict, and else None."""
        if one.split() == other.split():
            return True
        with suppress(ValueError):
            values = read_json(one)[0], read_json(other)[0]
            if all(isinstance(value, dict | list) for value in values):
                return self._fields_agree(*(dict(flatten(value)) for value in values))
        first, second = self._read(one), self._read(other)
        if _conflict(first, second):
            return False
        if first.pick and second.pick:
            return _same_option(first, second)
        if first.verdict is not None and first.verdict == second.verdict:
            return True
        return _same_statement(first, second)

    def picks(self, answer: str) -> bool:
        """Tell whether an answer recommends one of the options."""
        read = self._read(answer)
        return bool(read.pick and read.pick.terms & read.options)

    def gist(self, answer: str, other: str) -> str:
        """Quote where `answer` parts from `other`: its pick, or its first sentence of its own."""
        read, theirs = self._read(answer), {one.text for one in self._read(other).clauses}
        clauses = [read.pick.clause, *read.clauses] if read.pick else read.clauses
        return next((one.sentence for one in clauses if one.text not in theirs), answer)

    def _read(self, text: str) -> "_Answer":
        return _Answer(text, self._shown)

    @cached_property
    def _shown(self) -> frozenset[str]:
        """The terms of what the user said and of the results' values."""
        texts = [one.text for one in self._messages if isinstance(one, UserMessage)]
        results = [one.value for one in self._messages if isinstance(one, ToolResult)]
        texts += (value for _, value in flatten(results) if isinstance(value, str))
        return frozenset(term for text in texts for term in _terms(text[:_LONGEST].lower()))

    def _fields_agree(self, one: dict[str, Any], other: dict[str, Any]) -> bool | None:
        found: list[bool | None] = [True if one.keys() == other.keys() else None]
        for path in one.keys() & other.keys():
            ours, theirs = one[path], other[path]
            if not (isinstance(ours, str) and isinstance(theirs, str)):
                found.append(ours == theirs)
            elif is_free_text(path, ours):
                found.append(self.agree(ours, theirs) is not False)
            elif len(words(ours)) > 3:
                found.append(self.agree(ours, theirs))
            else:
                found.append(ours.strip().casefold() == theirs.strip().casefold())
        if False in found:
            return False
        return None if None in found else True


class _Answer:
    def __init__(self, text: str, shown: frozenset[str]) -> None:
        if len(text) > _LONGEST:
            text = f"{text[: _LONGEST // 2]}\n{text[-_LONGEST // 2 :]}"
        said = [text[start:end] for start, end in sentences(text)]
        clauses = [clause for sentence in said for clause in _clauses(sentence)]
        del clauses[_MOST_CLAUSES // 2 : -_MOST_CLAUSES // 2]
        self.clauses, self.is_one_sentence = clauses, len(said) == 1
        self.terms = [term for clause in clauses for term in clause.terms]
        self.negations = sum(clause.negated for clause in clauses)
        self.numbers = {term for term in self.terms if term.isdigit()}
        names = _terms(" ".join(_NAME.findall(text)).lower())
        # What a choice may be among: labels, names, and whatever the model was shown.
        self.options = {t for t in self.terms if _is_label(t) or t in names or t in shown}
        opening = _plain(text[:40]).lower()
        self.verdict = (
            True if cues.YES.match(opening) else False if cues.NO.match(opening) else None
        )
        self.rejected: set[str] = set()
        self.pick = self._find_pick()

    def _find_pick(self) -> _Pick | None:
        picks = []
        for clause in self.clauses:
            head, *others = cues.RATHER_THAN.split(clause.text)
            if best := cues.IS_BEST.search(clause.text):
                option = head[: best.start()]
            elif cues.PICKS.search(head):
                option = cues.END_OF_OPTION.split(cues.PICKS.split(head)[-1])[0]
            else:
                continue
            if not (terms := frozenset(_terms(option))):
                continue
            if len(cues.NEGATION.findall(head)) % 2:
                self.rejected |= terms
            else:
                picks.append(_Pick(terms, clause))
                self.rejected.update(_terms(" ".join(others)))
        if picks:
            return min(picks, key=_doubt)
        first = self.clauses[0] if self.clauses else None  # a bare "Plan B" is a pick too
        if first and not first.negated and len(first.terms) < 3 and _letters(first.terms):
            return _Pick(frozenset(first.terms), first)
        return None


def _doubt(pick: _Pick) -> tuple[bool, bool]:
    """Rank "if you are short of money, choose A" and "to choose between A and B" last."""
    return bool(cues.CONDITION.search(pick.clause.sentence.lower())), len(_letters(pick.terms)) > 1


def _conflict(one: _Answer, other: _Answer) -> bool:
    if {one.verdict, other.verdict} == {True, False}:
        return True
    for ours, theirs in ((one, other), (other, one)):
        kept = theirs.pick.terms if theirs.pick else frozenset()
        if ours.pick and ours.pick.terms <= theirs.rejected and not ours.pick.terms <= kept:
            return True
    for a, b in product(_own_clauses(one, other), _own_clauses(other, one)):
        if _contradict(a, b) or _swap_an_option(a, b, one.options, other.options):
            return True
    return False


def _own_clauses(one: _Answer, other: _Answer) -> list[_Clause]:
    theirs = {(clause.terms, clause.negated) for clause in other.clauses}
    return [clause for clause in one.clauses if (clause.terms, clause.negated) not in theirs]


def _contradict(one: _Clause, other: _Clause) -> bool:
    ours, theirs = {*one.terms}, {*other.terms}
    alike = 3 * len(ours & theirs) >= 2 * len(ours | theirs)
    return one.negated != other.negated and alike and _letters(ours) == _letters(theirs)


def _swap_an_option(one: _Clause, other: _Clause, ours: set[str], theirs: set[str]) -> bool:
    """Tell whether two clauses are the same but for one option in the place of another."""
    start = common_prefix_length(one.terms, other.terms)
    end = common_prefix_length(one.terms[start:][::-1], other.terms[start:][::-1])
    same_verb = is_chinese(one.text) and one.text[0] == other.text[0]  # a character is no term
    if one.negated != other.negated or not (start or end or same_verb):
        return False
    a, b = ({*clause.terms[start : len(clause.terms) - end]} for clause in (one, other))
    # In Chinese, the pairs of characters on either side of a word change with it.
    most = 5 if all(map(is_chinese, a | b)) else 1
    short = max(len(a), len(b)) <= most and not a & b
    return short and bool(a & ours and b & theirs) and _kinds(a) == _kinds(b)


def _same_option(one: _Answer, other: _Answer) -> bool | None:
    assert one.pick and other.pick
    ours, theirs = one.pick.terms, other.pick.terms
    if _letters(ours) and _letters(theirs):
        if _letters(ours).isdisjoint(_letters(theirs)):
            return False
        return True if _letters(ours) == _letters(theirs) else None
    if ours.isdisjoint(theirs) or (
        (ours - theirs) & one.options and (theirs - ours) & other.options
    ):
        return False
    return True if ours <= theirs or theirs <= ours else None


def _same_statement(one: _Answer, other: _Answer) -> bool | None:
    """Compare answers that pick nothing: by their figures if they are short, else their words."""
    if one.negations != other.negations or not (one.terms and other.terms):
        return None
    if one.is_one_sentence and other.is_one_sentence and one.numbers and other.numbers:
        if one.numbers.isdisjoint(other.numbers):
            return False
        swapped = one.options - {*other.terms} and other.options - {*one.terms}
        if one.numbers == other.numbers and not swapped and not _letters(one.terms + other.terms):
            return True
    shorter, longer = sorted((one, other), key=lambda answer: len(answer.terms))
    rest = iter(longer.terms)
    if not all(term in rest for term in shorter.terms):  # in their order
        return None
    added = len(longer.terms) - len(shorter.terms)
    return True if added <= len(shorter.terms) and longer.options <= shorter.options else None


def _clauses(sentence: str) -> list[_Clause]:
    found = []
    for part in cues.END_OF_CLAUSE.split(_LETTER_A.sub(_A, _plain(sentence))):
        text = part.strip().lower()
        for pattern, replacement in cues.REWRITTEN:
            text = pattern.sub(replacement, text)
        if terms := _terms(text):
            found.append(_Clause(sentence, text, terms, len(cues.NEGATION.findall(text)) % 2 == 1))
    return found


def _plain(text: str) -> str:
    return re.sub(r"[*_`]", "", unicodedata.normalize("NFKC", text))


def _terms(text: str) -> tuple[str, ...]:
    """List the words that carry meaning, without their endings."""
    text = cues.IDLE.sub(" ", cues.NEGATION.sub(" ", text))
    text = re.sub(r"(?<=\d),(?=\d{3})|(?<=\d)\.0+\b", "", text).replace(_A, " lettera ")
    kept = (word for word in words(text) if word not in FILLER)
    return tuple("a" if word == "lettera" else _stem(word) for word in kept)


def _stem(word: str) -> str:
    return word if word in cues.ORDINALS else re.sub(r"(?<=[a-z]{3})(?:ing|ed|es|e|s)$", "", word)


def _letters(terms: Iterable[str]) -> set[str]:
    return {term for term in terms if len(term) == 1 and "a" <= term <= "z"}


def _is_label(term: str) -> bool:
    return bool(_letters([term])) or term in cues.ORDINALS or any(map(str.isdigit, term))


def _kinds(terms: Iterable[str]) -> set[bool]:
    """A number does not stand in for a word."""
    return {term.isdigit() for term in terms}
