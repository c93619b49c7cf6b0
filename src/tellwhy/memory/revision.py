"""Decide which known facts a statement replaces, which it may have changed, and which to forget."""

import re
from collections.abc import Callable, Sequence
from typing import NamedTuple

from tellwhy.events.memories import Entry
from tellwhy.memory import extract
from tellwhy.memory.slots import slot_of
from tellwhy.memory.statements import Heard, Statement
from tellwhy.memory.vocabulary import CLAUSES, FORGETTING, ONE_AT_A_TIME, Gist, gist, same_person
from tellwhy.provenance.normalize import normalize
from tellwhy.text.tokenize import is_chinese

# How far each fact is more like a text than unrelated ones are, in standard deviations.
Likeness = Callable[[str, Sequence[Entry]], list[float]]

_ALIKE = 2
_LIKELY = 3
_SURELY_ALIKE = 4
_TELLING_WORDS = 2  # in common, which name a fact however long the request
_RESTATED = 0.8  # of a fact's terms


class Revision(NamedTuple):
    replaces: list[str]  # ids of facts that are surely over
    amends: list[str]  # and of those that may be, which stay, behind the newer


def revise(new: Statement, facts: Sequence[Entry], likeness: Likeness) -> Revision:
    """`facts` are the current ones, newest first."""
    facts = [one for one in facts if one.content_hash != extract.content_hash(new.text)]
    replaced = [one.id for one in facts if _replaces(new, one)]
    folded, said = normalize(new.text), gist(new.text)
    if CLAUSES["adds"].search(folded) and not CLAUSES["negated"].search(folded):
        return Revision(replaced, [])
    left = [one for one in facts if one.id not in replaced and not _is_another_slot(new, one)]
    if not new.changes:
        same = (one for one in left if _bears_on(said, gist(one.text), said.topics & ONE_AT_A_TIME))
        return Revision(replaced, [one.id for one in same])
    amended = _changed_by(new, left, likeness) if not replaced or not new.slot else []
    if not (replaced or amended) and CLAUSES["corrects_the_last"].search(folded):
        amended = left[:1]
    return Revision(replaced, [one.id for one in amended])


def _changed_by(new: Statement, facts: Sequence[Entry], likeness: Likeness) -> list[Entry]:
    """Find what a change is about: by a name, else by its topic, its words or its meaning."""
    said, names = gist(new.text), set(extract.entities(new.text))
    if named := [one for one in facts if gist(one.text).people and names & {*one.entities}]:
        return named
    if on_topic := [one for one in facts if _bears_on(said, gist(one.text), said.topics)]:
        topicless = [one for one in facts if not gist(one.text).topics]
        return [*on_topic, *_most_alike(new.text, topicless, likeness, _LIKELY)]
    if CLAUSES["corrects_the_last"].search(normalize(new.text)):
        return _sharing_most(new.text, facts)
    if not new.is_sure:
        return _sharing_most(new.text, facts) or _most_alike(
            new.text, facts, likeness, _SURELY_ALIKE
        )
    # A wrong guess only puts the newer first, and a missing one shows a stale fact as current.
    others = [one for one in facts if not (said.topics and gist(one.text).topics)]
    found = *_sharing_most(new.text, facts), *_most_alike(new.text, others, likeness, _ALIKE)
    return [*{one.id: one for one in found}.values()] or _most_alike(
        new.text, facts, likeness, _LIKELY
    )


def to_forget(heard: Heard, facts: Sequence[Entry], likeness: Likeness) -> list[Entry]:
    """Find the facts that a request to forget means. That is for good, so doubt means none."""
    asking = heard.forgetting or ""
    both = f"{heard.context} {asking}"
    if not heard.is_sure:  # a mistake must not cost an allergy
        others = [one for one in facts if "allergy" not in gist(one.text).topics]
        return _evidently_meant(both, others, likeness)
    folded = normalize(asking).strip(" .!。！")
    if FORGETTING["everything"].search(folded) and not gist(asking).topics:
        return [*facts]
    for words in (asking, heard.context):
        if named := _named(words, facts, likeness):
            return named
    if FORGETTING["somebody"].search(folded):
        others = [one for one in facts if gist(one.text).people - {"pet"}]
        partners = [one for one in others if "partner" in gist(one.text).people]
        return partners or [
            one for one in others if gist(one.text).people == gist(others[0].text).people
        ]
    if meant := _evidently_meant(both, facts, likeness):
        return meant
    names_nothing = not (gist(both).topics or FORGETTING["named"].search(normalize(both)))
    if names_nothing and FORGETTING["the_last"].search(normalize(both)):
        # One that an earlier run was shown is not from the message just before this one.
        return [one for one in facts if one.source_run and one.access_count == 1]
    return []


def _evidently_meant(text: str, facts: Sequence[Entry], likeness: Likeness) -> list[Entry]:
    """Find the one fact that has a word of the text's, unless its meaning is far from it."""
    terms = _words(gist(_without_asking(text)).terms)
    sharing = [one for one in facts if terms & gist(one.text).terms]
    if not (scores := likeness(text, sharing) if sharing else []):
        return sharing if len(sharing) == 1 else []
    return [sharing[scores.index(max(scores))]] if max(scores) >= _ALIKE else []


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


def _sharing_most(text: str, facts: Sequence[Entry]) -> list[Entry]:
    """Find the fact that shares the most words that no other has, or else the same person."""
    said = gist(text)
    shared = [_words(said.terms & gist(one.text).terms) for one in facts]
    own = [sum(sum(word in other for other in shared) == 1 for word in one) for one in shared]
    if any(own):
        return [facts[own.index(max(own))]]
    return [one for one in facts if said.people and same_person(said, gist(one.text))][:1]


def _most_alike(text: str, facts: Sequence[Entry], likeness: Likeness, least: float) -> list[Entry]:
    scores = likeness(text, facts) if facts else []
    return [facts[scores.index(max(scores))]] if scores and max(scores) >= least else []


def _named(words: str, facts: Sequence[Entry], likeness: Likeness) -> list[Entry]:
    """Find the facts on the person and the topic that are named, and of those the ones meant."""
    asked = gist(words := _without_asking(words))
    found = [one for one in facts if same_person(asked, gist(one.text))]
    topics = asked.topics | {"medication"} if "health" in asked.topics else asked.topics
    on_topic = [one for one in found if topics & gist(one.text).topics]
    if asked.people and not asked.topics:
        return found
    terms = _words(asked.terms)
    shares = [len(terms & gist(one.text).terms) for one in on_topic or facts]
    most = max(shares, default=0)
    if most and (on_topic or 2 * most >= len(terms) or most >= _TELLING_WORDS):
        return [one for one, share in zip(on_topic or facts, shares, strict=True) if share == most]
    return on_topic if len(on_topic) < 2 else _most_alike(words, on_topic, likeness, 0) or on_topic


def _without_asking(words: str) -> str:
    for name in ("forget", "delete", "from_memory"):
        words = FORGETTING[name].sub(lambda one: _kept_of(one[0]), normalize(words))
    return words


def _kept_of(asking: str) -> str:
    """Take the verb out of a phrase that may also hold its object."""
    return re.sub(r"^\w+(?= )|忘[掉了记]?|记录?|删除?|保?存", " ", asking, flags=re.ASCII)


def _words(terms: frozenset[str]) -> frozenset[str]:
    """Leave out single Chinese characters, which any two sentences may share."""
    return frozenset(term for term in terms if len(term) > 1)
