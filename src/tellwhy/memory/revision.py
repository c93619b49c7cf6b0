"""Decide which known facts a statement replaces, which it may have changed, and which to forget."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from tellwhy.events.memories import Entry
from tellwhy.memory import extract
from tellwhy.memory.classifier import Reader
from tellwhy.memory.relatedness import relatedness
from tellwhy.memory.slots import slot_of
from tellwhy.memory.statements import Forgetting, Statement
from tellwhy.memory.vocabulary import CLAUSES, FORGETTING, ONE_AT_A_TIME, Gist, gist, same_person
from tellwhy.provenance.normalize import normalize
from tellwhy.text.tokenize import is_chinese

_RESTATED = 0.8  # of a fact's terms

# The `relatedness` that a fact needs. A wrong amendment only puts the newer first.
_TO_AMEND = 5.5
_LESS_FOR_CHANGE, _LESS_FOR_ITS_WORDS = 4.5, 2.1  # if it reads as a change, and has a word for one
_MORE_IF_PASSING = 1.5
_TO_FORGET, _TO_FORGET_IF_UNSURE = 2.2, 2.4
_AS_CLOSE = 0.5  # as the closest


class Revision(NamedTuple):
    replaces: list[str]  # ids of facts that are surely over
    amends: list[str]  # and of those that may be, which stay, behind the newer


def revise(new: Statement, facts: Sequence[Entry], read: Reader) -> Revision:
    """`facts` are the current ones, newest first."""
    facts = [one for one in facts if one.content_hash != extract.content_hash(new.text)]
    replaced = [one.id for one in facts if _replaces(new, one)]
    folded = normalize(new.text)
    adds = CLAUSES["adds"].search(folded) and not CLAUSES["negated"].search(folded)
    if (adds and not new.changes) or (replaced and new.slot):
        return Revision(replaced, [])
    left = [one for one in facts if one.id not in replaced and not _is_another_slot(new, one)]
    amended = _amended_by(new, left, read)
    if not (replaced or amended) and CLAUSES["corrects_the_last"].search(folded):
        amended = left[:1]
    return Revision(replaced, [one.id for one in amended])


def _amended_by(new: Statement, facts: Sequence[Entry], read: Reader) -> list[Entry]:
    """The more a statement sounds like a change, the less it needs in common with a fact."""
    (reading,), said = read([new.text]), gist(new.text)
    change = reading.change if reading else new.changes / 2
    least = _TO_AMEND - _LESS_FOR_CHANGE * change - _LESS_FOR_ITS_WORDS * new.changes
    closest = _closest(new.text, facts, read, least if new.is_sure else least + _MORE_IF_PASSING)
    single = said.topics & ONE_AT_A_TIME if new.is_sure else frozenset()
    return [one for one in facts if one in closest or _bears_on(said, gist(one.text), single)]


def to_forget(request: Forgetting, facts: Sequence[Entry], read: Reader) -> list[Entry]:
    """Find the facts that a request to forget means. That is for good, so doubt means none."""
    subject = _without_asking(request.message)
    if not request.is_sure:  # a mistake must not cost an allergy
        others = [one for one in facts if "allergy" not in gist(one.text).topics]
        return _closest(subject, others, read, _TO_FORGET_IF_UNSURE)
    asking, whole = normalize(request.words).strip(" .!。！"), normalize(request.message)
    if FORGETTING["everything"].search(asking) and not gist(asking).topics:
        return [*facts]
    asked = gist(_without_asking(request.words))
    theirs = [one for one in facts if same_person(asked, gist(one.text))]
    if theirs and asked.people and not asked.topics:
        return theirs
    partners = [one for one in facts if "partner" in gist(one.text).people]
    if partners and FORGETTING["somebody"].search(asking):
        return partners
    if meant := _closest(subject, facts, read, _TO_FORGET):
        return meant
    names_nothing = not (gist(whole).topics or FORGETTING["named"].search(whole))
    if names_nothing and FORGETTING["the_last"].search(whole):
        # One that an earlier run was shown is not from the message just before this one.
        return [one for one in facts if one.source_run and one.access_count == 1]
    return []


def _closest(text: str, facts: Sequence[Entry], read: Reader, least: float) -> list[Entry]:
    """Find the fact that is most related to a text, and any that is nearly as much so."""
    scores = relatedness(text, [one.text for one in facts], read)
    least = max(least, max(scores, default=0) - _AS_CLOSE)
    return [one for one, score in zip(facts, scores, strict=True) if score >= least]


def _replaces(new: Statement, old: Entry) -> bool:
    """Tell whether it gives the same thing another value, or says the very opposite."""
    if new.slot and new.slot.about == _about(old):
        return True
    known = gist(old.text)
    # A statement that holds more than is taken back stays, as the rest of it may be true.
    wanted = {term for term in known.terms if len(term) == 1 or not is_chinese(term)}
    was_negated = bool(CLAUSES["negated"].search(normalize(old.text)))
    for clause in re.split("[,，;；]| but ", new.text):
        said, is_negated = gist(clause), bool(CLAUSES["negated"].search(normalize(clause)))
        restates = wanted and len(wanted & said.terms) >= _RESTATED * len(wanted)
        adds_little = len(said.terms - known.terms) <= len(known.terms) / 2
        if is_negated != was_negated and restates and adds_little and same_person(said, known):
            return True
    return False


def _about(fact: Entry) -> str | None:
    slot = slot_of(fact.text)  # which an earlier release named otherwise
    return slot.about if slot and slot.value else fact.about


def _is_another_slot(new: Statement, old: Entry) -> bool:
    return bool(new.slot and _about(old))


def _bears_on(new: Gist, old: Gist, topics: frozenset[str]) -> bool:
    return not topics.isdisjoint(old.topics) and same_person(new, old)


def _without_asking(words: str) -> str:
    for name in ("forget", "delete", "from_memory"):
        words = FORGETTING[name].sub(lambda one: _kept_of(one[0]), normalize(words))
    return words


def _kept_of(asking: str) -> str:
    """Take the verb out of a phrase that may also hold its object."""
    return re.sub(r"^\w+(?= )|忘[掉了记]?|记录?|删除?|保?存", " ", asking, flags=re.ASCII)
