"""Say how far a fact that a model words can be trusted, by where its words were read."""

from collections.abc import Iterator
from typing import NamedTuple

from tellwhy.events.explanation import Source
from tellwhy.events.memories import MEMORY_TOOLS, Trust
from tellwhy.events.messages import Message, Recollection, ToolResult, UserMessage
from tellwhy.events.state import RunState
from tellwhy.memory import extract
from tellwhy.memory.vocabulary import gist
from tellwhy.provenance.normalize import in_words, normalize
from tellwhy.provenance.search_index import Document
from tellwhy.text.tokenize import words


class Origin(NamedTuple):
    trust: Trust
    step: int  # of the result that it is from, or 0
    described: str


def origin_of(run: RunState, fact: str) -> Origin:
    """A fact is the user's unless some of it is only elsewhere. Then the worst place counts."""
    said = " ".join(_peoples(run))
    own = {term for term in gist(fact).terms if len(term) > 1 or term.isdigit()}
    new = own - _terms(said)
    worst = Origin("high", 0, "what the user said")
    if not new:
        return worst
    for message in reversed(run.messages):
        for trust, text, described in _parts(message):
            if found := new & _terms(text):
                is_telling = any(map(_has_digit, found)) or 4 * len(found) >= len(own)
                if is_telling and (trust == "low" or worst.trust == "high"):
                    worst = Origin(trust, 0 if message.run else message.step, described)
    if worst.trust == "high" and any(map(_has_digit, new)) and not _respelt(new, said):
        return Origin("low", 0, "nothing that was shown")
    if worst.trust == "high" and 2 * len(new) > len(own) and any(map(_is_outside, run.messages)):
        return Origin("medium", 0, "the model's own words")  # which may translate a stranger's
    return worst


def origin_of_quote(run: RunState, quote: str) -> Origin | None:
    """Find the very words, or return None if nobody said them and no result has them."""
    if not (wanted := " ".join(words(quote))):
        return None
    if any(wanted in " ".join(words(text)) for text in _peoples(run)):
        return Origin("high", 0, "what the user said")
    for message in filter(_is_outside, reversed(run.messages)):
        for trust, text, described in _parts(message):
            if wanted in " ".join(words(text)):
                return Origin(trust, 0 if message.run else message.step, described)
    return None


def _peoples(run: RunState) -> Iterator[str]:
    """A sub-agent's request is another model's word, and no user's."""
    if not run.works_for:
        yield from (one.text for one in run.messages if isinstance(one, UserMessage))
    for call in run.calls.values():
        yield from (one.note or "" for one in call.answers if one.answer == "replied")
    for message in run.messages:
        if isinstance(message, Recollection):
            yield from (one["text"] for one in message.memories if one["trust"] == "high")


def _is_outside(message: Message) -> bool:
    return isinstance(message, ToolResult) and message.tool not in MEMORY_TOOLS


def _parts(message: Message) -> Iterator[tuple[Trust, str, str]]:
    if isinstance(message, ToolResult) and _is_outside(message):
        document = Document(Source("tool"), message.value)
        yield "low", document.text(running=True), f"running text that {message.tool} returned"
        yield "medium", document.text(running=False), f"a field that {message.tool} returned"
    elif isinstance(message, Recollection):
        yield from ((one["trust"], one["text"], f"memory {one['id']}") for one in message.memories)
    elif isinstance(message, UserMessage):
        yield "low", message.text, "another agent's request"


def _terms(text: str) -> set[str]:
    return set(extract.terms(text))


def _has_digit(term: str) -> bool:
    return any(map(str.isdigit, term))


def _respelt(terms: set[str], said: str) -> bool:
    """Tell whether its numbers are the user's with other gaps, or the user spelt numbers out."""
    joined = "".join(filter(str.isalnum, normalize(said)))
    spelt = {str(number) for number, *_ in in_words(normalize(said))}
    return all(term in joined or term in spelt for term in terms if _has_digit(term))
