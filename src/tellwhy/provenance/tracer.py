"""Trace each value to the place where the model could have read it. No model is asked."""

import re
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from decimal import Decimal
from itertools import islice
from typing import Any, get_args

from tellwhy.events.context import READER
from tellwhy.events.event import BaseEvent
from tellwhy.events.explanation import Source
from tellwhy.events.memories import Trust
from tellwhy.events.messages import AssistantMessage, Message, ToolResult
from tellwhy.events.steps import Call, Step
from tellwhy.provenance import arithmetic, identifiers
from tellwhy.provenance.normalize import code, codes, in_digits, in_words, moments, normalize
from tellwhy.provenance.search_index import RECENT, Document, Match, Reader, TextIndex
from tellwhy.text.json_schema import branches
from tellwhy.text.json_text import Json, dumps, flatten

_NUMBER = re.compile(r"-?(?:0|[1-9]\d{0,29})(?:\.\d{1,30})?", re.ASCII)
_MONEY = re.compile(
    r"[$€£¥￥] ?(\d[\d,]{0,18}(?:\.\d{1,4})?)(?<!,)(?![\d万亿kKmM]| ?[mb]illion)"
    r"|(?<![\d.,])(\d[\d,]{0,18}(?:\.\d{1,4})?) ?(?:元|块|美元|欧元|dollars|euros|USD|EUR)",
    re.ASCII,
)
_OFFERING = re.compile('"(?:enum|const|default)":')
_OFFERED, _COMPOSED, _NOWHERE = Source("schema"), Source("composed"), Source("none")
_TRUST = get_args(Trust)
_MOST_IN_TEXT = 50  # identifiers, and as many amounts


class SourceTracer:
    """Everything that a run's model has been shown.

    With `unmasked`, it holds what the model would have been shown without masking.
    """

    def __init__(self, instructions: str, unmasked: Callable[[Any], Any] | None = None) -> None:
        self._unmasked = unmasked
        # For a placeholder, those of the same value in other forms.
        self.other_names: Callable[[str], list[str]] = lambda _: []
        self._shelves = TextIndex(), TextIndex(), TextIndex(), TextIndex()
        self._user, self._tools, self._instructions, self._memories = self._shelves
        self._successes: dict[str, TextIndex] = defaultdict(TextIndex)
        self._schemas: dict[int, tuple[Json, bool]] = {}  # each, and whether it offers a value
        self._all: list[Document] = []
        self.add_instructions(instructions)

    def add_instructions(self, text: str | Json) -> None:
        """Instructions, or a workflow's own values."""
        if text:
            self._add(
                self._instructions, self._document(Source("instructions", "instructions"), text)
            )

    def add_user_text(self, text: str, step: int | None = None) -> None:
        """The request, or what a person added after `step`."""
        self._add(self._user, self._document(Source("user", "user", step), text))

    def add_result(self, step: int, tool: str, arguments: Json, result: Any, *, ok: bool) -> None:
        document = self._document(Source("tool", "tool", step, tool), result, arguments)
        self._add(self._tools, document)
        if ok:
            self._successes[tool].documents.append(document)

    def add_child_results(self, calls: Iterable[Call]) -> None:
        """A child's results count in `returned`, though this run's model never saw them."""
        for call in calls:
            if call.result and call.status == "ok":
                place, value = (
                    Source("tool", "tool", call.step, call.tool),
                    call.result.body["value"],
                )
                self._successes[call.tool].documents.append(
                    self._document(place, value, call.arguments)
                )

    def add_history(self, history: Json, messages: Sequence[Message]) -> None:
        """From the conversation's earlier runs. Their results vouch for nothing in `returned`."""
        working = history.get("working", {})
        for said in filter(None, (working.get("goal"), *working.get("constraints", ()))):
            self._add(
                self._user, self._document(Source("user", "user", run=said["run"]), said["text"])
            )
        given: dict[str, Json] = {}
        for one in messages:
            if isinstance(one, AssistantMessage):
                given = {call.id: call.arguments for call in one.calls}
            elif isinstance(one, ToolResult):
                place = Source("tool", "tool", one.step, one.tool, run=one.run)
                self._add(self._tools, self._document(place, one.value, given.get(one.call_id)))
            else:
                self._add(self._user, self._document(Source("user", "user", run=one.run), one.text))

    def add_recall(self, event: BaseEvent) -> None:
        """Long-term memories, or the note of a cut, which may hold a model's summary."""
        if "text" in event.body:
            note = Source("memory", "memory", trust="low")
            self._add(self._memories, Document(note, event.body["text"]))
        # Searches go newest first, and a value has the trust of its best source.
        by_trust = sorted(event.body.get("memories", ()), key=lambda m: _TRUST.index(m["trust"]))
        for one in by_trust:
            place = Source("memory", "memory", run=one["source_run"], memory=one["id"])
            self._add(
                self._memories, self._document(place._replace(trust=one["trust"]), one["text"])
            )

    def add_step(self, step: Step) -> None:
        """Once a step is over: the model had seen none of its results when it chose its calls."""
        for call in step.calls:
            if call.result and call.tool != READER.name:  # which only repeats another result
                value, ok = call.result.body.get("value"), call.status == "ok"
                self.add_result(call.step, call.tool, call.arguments, value, ok=ok)
            for answer in call.answers:
                self.add_user_text(answer.body.get("note", ""), step.number)
        for message in step.heard:
            self.add_user_text(message.body["text"], step.number)

    def trace(self, arguments: Json, schema: Json) -> dict[str, Source]:
        """The source of every value in `arguments`, by its path."""
        known = self._schemas.get(id(schema))
        if not known or known[0] is not schema:
            known = self._schemas[id(schema)] = schema, bool(_OFFERING.search(dumps(schema)))
        offered = dict(_offered(arguments, [schema], schema)) if known[1] else {}
        return {
            path: self._trace(path, value, offered.get(path, False))
            for path, value in flatten(arguments)
        }

    def trace_answer(self, answer: Any) -> dict[str, Source]:
        """The sources of the identifiers and amounts in an answer, by how it writes them."""
        found: dict[str, Source] = {}
        for path, value in flatten(answer):
            if isinstance(value, str):
                for word in [*identifiers.in_text(_MONEY.sub(" ", value))][:_MOST_IN_TEXT]:
                    found[word] = self._trace_word(word)
                for match in [*_MONEY.finditer(value)][:_MOST_IN_TEXT]:
                    amount = Decimal((match[1] or match[2]).replace(",", ""))
                    found[match[0]] = self._trace("amount", amount, False)
            elif identifiers.names_money(path) or identifiers.is_identifier(path, value):
                found[str(value)] = self._trace(path, value, False)
        return found

    def returned(self, value: Any, tool: str) -> bool:
        """Whether a successful call of `tool` gave back `value`, letter for letter or in another
        letter case, without having been given it. A policy rests on this, so nothing else counts.
        """
        if value is None or isinstance(value, bool) or not (text := _spelling(value)):
            return False
        shelf, written = self._successes[tool], isinstance(value, str)
        hits = shelf.with_text(text) if written else shelf.with_key(in_digits, Decimal(text))
        return any(
            hit.literal
            and (not written or hit.text.lower() == value.lower())
            and not any(text in echo if written else text == echo for echo in hit.document.echoes)
            for hit in hits
        )

    def _document(self, place: Source, value: Any, given: Json | None = None) -> Document:
        if self._unmasked:
            return Document(place, self._unmasked(value), self._unmasked(given))
        return Document(place, value, given)

    def _add(self, shelf: TextIndex, document: Document) -> None:
        shelf.documents.append(document)
        self._all.append(document)

    def _trace_word(self, word: str) -> Source:
        sources = [self._trace("", one, False) for one in (word, *self.other_names(word))]
        return next((one for one in sources if one.kind not in ("none", "composed")), sources[0])

    def _trace(self, path: str, value: Any, offered: bool) -> Source:
        if value is None or isinstance(value, bool):
            return _OFFERED
        text, written = _spelling(value), isinstance(value, str)
        number: Decimal | int | None = value
        if not isinstance(value, int):
            number = Decimal(text) if not written or _NUMBER.fullmatch(text) else None
        if not text or (isinstance(number, Decimal) and not number.is_finite()):
            return _OFFERED if offered else _COMPOSED
        shelves = [shelf for shelf in self._shelves if shelf.documents]
        for shelf in shelves:
            hits = shelf.with_text(text) if written else shelf.with_key(in_digits, number)
            if hits and (hit := _best(hits, text, literal=True)):
                return hit.source()
        if offered:
            return _OFFERED
        spellings = [*_other_spellings(text, number)]
        for shelf in shelves:
            for reader, key in spellings:
                if (hits := shelf.with_key(reader, key)) and (
                    hit := _best(hits, text, literal=False)
                ):
                    return hit.source()
        return self._unseen(path, value, text, number)

    def _unseen(self, path: str, value: Any, text: str, number: Decimal | int | None) -> Source:
        """A value that was never shown as such."""
        recent = self._all[: -RECENT - 1 : -1]
        if identifiers.is_identifier(path, value):
            return self._missed("none", text, recent) or _NOWHERE
        if number is not None:
            worked_out = -(10**12) < number < 10**12 and arithmetic.work_out(
                Decimal(number), recent
            )
            return worked_out or _NOWHERE
        if _is_exact_value(text):
            return _NOWHERE
        for word in [*identifiers.in_text(value)][:_MOST_IN_TEXT]:
            known = any(next(shelf.with_text(normalize(word)), None) for shelf in self._shelves)
            if not known and (missed := self._missed("composed", normalize(word), recent)):
                return missed._replace(quote=word)
        return _COMPOSED

    def _missed(self, kind: Any, text: str, recent: list[Document]) -> Source | None:
        hit = identifiers.near_miss(text, recent)
        return hit and hit.source()._replace(kind=kind, quote=None, near=hit.text)


def _spelling(value: Any) -> str:
    """A value as it is searched for."""
    if isinstance(value, str):
        return normalize(value).strip()
    if isinstance(value, int):
        return str(value)
    number = Decimal(str(value))
    return str(int(number) if number.is_finite() and number == int(number) else value)


def _best(hits: Iterable[Match], text: str, *, literal: bool) -> Match | None:
    """A whole field before a part of a text, and the newest before the older.

    A tool that repeats its argument ("no order Z-9") is not where that value came from.
    """
    first = None
    for hit in islice(hits, RECENT):
        if text not in hit.document.echoes and (hit.literal or not literal):
            if hit.whole:
                return hit
            first = first or hit
    return first


def _other_spellings(text: str, number: Decimal | int | None) -> Iterator[tuple[Reader, Hashable]]:
    if number is not None:
        yield from ((in_digits, number), (in_words, number))
    # So short a number is no date, and not a code that anybody would write in parts.
    if len(text) > 128 or not any(map(str.isdigit, text)) or (len(text) < 5 and text.isdigit()):
        return
    for key, start, _, _ in moments(text):
        if start == 0 and isinstance(key, tuple):
            yield moments, key
            if len(key) == 3:  # "March 5" supports that day in any year
                yield moments, (None, *key[1:])
            return
    yield codes, code(text)
    if re.fullmatch(r"\+\d{10,15}", text):  # a phone number, given without its country
        yield from ((codes, code(text[length:])) for length in (2, 3, 4))
    if prefixed := re.fullmatch(r"#?[a-z]{1,3}-?(\d{5,})", text):  # the user left out its letters
        yield codes, code(prefixed[1])


def _is_exact_value(wanted: str) -> bool:
    """Numbers, ids, addresses and paths must come from somewhere. Prose may be composed."""
    if re.search(r"\d ?[*^+] ?[\d(]|\d [-/] \d|\.\d+[-/]\d+\.", wanted):  # arithmetic
        return False
    if re.fullmatch(r"[!-~]+", wanted):
        formula = re.search(r"[*^(]", wanted)
        return bool(
            re.search(r"@|^[~.]*/|://", wanted) or (re.search(r"\d", wanted) and not formula)
        )
    return sum(map(str.isdigit, wanted)) > sum(map(str.isalpha, wanted))


def _offered(
    value: Any, schemas: list[Json], root: Json, path: str = ""
) -> Iterator[tuple[str, bool]]:
    """For each scalar's path, whether its schema lists it as a choice or a default."""
    options = [branch for schema in schemas for branch in branches(schema, root)]
    if isinstance(value, dict):
        for key, item in value.items():
            inner = [option.get("properties", {}).get(key, {}) for option in options]
            yield from _offered(item, inner, root, f"{path}.{key}" if path else key)
    elif isinstance(value, list):
        inner = [option.get("items", {}) for option in options]
        for index, item in enumerate(value):
            yield from _offered(item, inner, root, f"{path}[{index}]")
    else:
        yield (
            path,
            any(
                value in (*option.get("enum", ()), option.get("const"), option.get("default"))
                for option in options
            ),
        )
