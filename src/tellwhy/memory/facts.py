"""Keep and forget facts, whoever has found them: the rules, a model or the application."""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from tellwhy.events.memories import Entry, Kind, Trust
from tellwhy.memory.classifier import Reader, Reading, reader
from tellwhy.memory.entities import Value
from tellwhy.memory.revision import revise, to_forget
from tellwhy.memory.slots import USER, slot_of
from tellwhy.memory.statements import Statement, asks_to_keep, hear, is_about_the_user
from tellwhy.memory.table import Draft, Fact, Table
from tellwhy.memory.vocabulary import gist
from tellwhy.text.json_text import Json

_MOST = 20  # facts of one message
_MAY_LAST, _LASTS = 0.2, 0.47  # of `Reading.lasting`
_PASSING = 0.55
_TELLING = re.compile(r"\[[A-Z]+_\w+\]|[\w.+-]+@[\w.-]+\w|\d[\d -]{6,}\d", re.ASCII)


class Given(NamedTuple):
    """What `Memory.add` was told."""

    text: str
    kind: Kind | None
    trust: Trust
    metadata: Json
    conversation: str | None
    about: str | None
    standing: bool | None


class Source(NamedTuple):
    """Where a run's facts are from, and where they go."""

    scope: str
    run: str
    metadata: Json


def draft_of(given: Given, values: list[Value], known: Callable[[], list[Entry]]) -> Draft:
    """Draft what the application adds. Only a fact about the user is held against the others."""
    text, slot = given.text, slot_of(given.text) if given.about is None else None
    about = given.about or (slot.about if slot else None)
    is_the_users = given.conversation is None and is_about_the_user(text)
    standing = is_the_users and given.trust == "high" if given.standing is None else given.standing
    fact = Fact(bool(standing)) if standing or is_the_users else None
    if fact and is_the_users and given.about is None:
        peers = [one for one in known() if one.metadata == given.metadata]
        revision = revise(statement_of(text), peers, reader(None))
        fact = Fact(fact.standing, *revision)
    if slot and slot.value and slot.owner and not values:
        values = [Value(slot.owner, slot.attribute, slot.value)]
    kind = given.kind or ("entity" if about or values else "conversation")
    draft = Draft(text, kind, given.trust, given.metadata, given.conversation, about)
    return replace(draft, values=values, fact=fact)


def statement_of(text: str) -> Statement:
    """Take a text as one fact, whatever the rules would have kept of it."""
    heard = hear(text).statements
    slot = heard[0].slot if len(heard) == 1 else None
    return Statement(text, True, any(one.changes for one in heard), slot)


def follow(table: Table, source: Source, message: str, read: Reader) -> tuple[list[str], list[str]]:
    """Do by the rules what a user's message calls for. Return the ids written and forgotten."""
    statements, request = hear(message, *read([message]))
    forgotten = forget(table, to_forget(request, _known(table, source), read)) if request else []
    if request and not (request.is_sure or forgotten):
        statements = hear(message).statements
    written = []
    # Facts of one message do not change each other.
    known = _known(table, source) if statements else []
    for statement in statements[:_MOST]:
        if (lasts := _lasts(statement, *read([statement.text, message]))) is None:
            continue
        revision = revise(replace(statement, is_sure=lasts), known, read)
        if lasts or any(revision):
            written.append(keep(table, source, statement, "high", 0, Fact(True, *revision)))
    return written, forgotten


def _lasts(statement: Statement, own: Reading | None, whole: Reading | None) -> bool | None:
    """Tell whether it is a lasting fact. None means that it is not even a change to one."""
    if not (own and whole) or statement.slot or asks_to_keep(statement.text):
        return None if statement.is_bare else statement.is_sure
    # Out of its message, any fragment may sound like a fact.
    lasting = own.lasting if statement.is_sure else min(own.lasting, whole.lasting)
    if lasting < _MAY_LAST or own.passing > _PASSING:
        return None
    return statement.is_sure or lasting >= _LASTS


def keep(
    table: Table,
    source: Source,
    statement: Statement,
    trust: Trust,
    step: int,
    fact: Fact,
    values: Sequence[Value] = (),
) -> str:
    about = statement.slot and statement.slot.about
    draft = Draft(statement.text, "entity", trust, source.metadata, None, about, source.run, step)
    values = values or [*_values(statement)]
    return table.add(source.scope, replace(draft, values=values, fact=fact), None, None)


def forget(table: Table, facts: Sequence[Entry]) -> list[str]:
    """Erase facts with their earlier values, and with each run's memory that repeats one."""
    found = {one.id: one for one in facts}
    ahead = [*facts]
    while ahead:
        fact = ahead.pop()
        earlier = table.superseded_by(fact)
        ahead += (one for one in earlier if one.id not in found)
        words = [fact.text[:100].rstrip(".。"), *_TELLING.findall(fact.text)]
        copies = (one for part in words if len(part) > 3 for one in table.holding(fact.scope, part))
        found |= {one.id: one for one in (*earlier, *copies) if one.source_run or one in earlier}
    if found:
        table.forget([*found])
    return [*found]


def _known(table: Table, source: Source) -> list[Entry]:
    wanted = source.metadata.items()
    return [one for one in table.facts(source.scope) if wanted <= one.metadata.items()]


def _values(statement: Statement) -> Iterator[Value]:
    if (slot := statement.slot) and slot.value and slot.owner:
        yield Value(slot.owner, slot.attribute, slot.value)
        return
    about = gist(statement.text)
    entity = min(about.people, default=USER)
    yield from (Value(entity, topic, statement.text, adds=True) for topic in sorted(about.topics))
