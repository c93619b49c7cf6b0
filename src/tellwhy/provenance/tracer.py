"""Provenance: trace each value to where the model could have read it. No model is asked."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from decimal import Decimal
from itertools import islice
from typing import Any, get_args

from tellwhy.events.context import READER
from tellwhy.events.explanation import Source, SourceKind
from tellwhy.events.kinds import RunStarted
from tellwhy.events.memories import Trust
from tellwhy.events.messages import AssistantMessage, Message, ToolResult
from tellwhy.events.steps import Call, Step
from tellwhy.provenance import arithmetic, field_roles, identifiers, places
from tellwhy.provenance.normalize import normalize
from tellwhy.provenance.search_index import RECENT, Document, Match, TextIndex
from tellwhy.provenance.spellings import Wanted
from tellwhy.provenance.untrusted import TrustCheck
from tellwhy.text.json_schema import branches
from tellwhy.text.json_text import Json, flatten

_MONEY = re.compile(
    r"[$€£¥￥] ?(\d[\d,]{0,18}(?:\.\d{1,4})?)(?<!,)(?![\d万亿kKmM]| ?[mb]illion)"
    r"|(?<![\d.,])(\d[\d,]{0,18}(?:\.\d{1,4})?) ?(?:元|块|美元|欧元|dollars|euros|USD|EUR)",
    re.ASCII,
)
_OFFERED, _COMPOSED, _NOWHERE = Source("schema"), Source("composed"), Source("none")
_TRUST = get_args(Trust)
_MOST_IN_TEXT = 50  # identifiers, and as many amounts


class SourceTracer:
    """Everything that a run's model has been shown.

    With `unmasked`, it holds what the model would have been shown without masking. `earlier` has
    the turns before, and is only read. Such a tracer is told each text's `run` and `turn`.
    """

    def __init__(
        self,
        instructions: str,
        unmasked: Callable[[Any], Any] | None = None,
        earlier: "SourceTracer | None" = None,
    ) -> None:
        self._earlier = earlier
        self._unmasked = unmasked
        # For a placeholder, those of the same value in other forms.
        self.other_names: Callable[[str], list[str]] = lambda _: []
        self._user: TextIndex = TextIndex(earlier._user if earlier else None)
        self._tools: TextIndex = TextIndex(earlier._tools if earlier else None)
        self._instructions, self._memories = TextIndex(), TextIndex()
        self._indexes = self._user, self._tools, self._instructions, self._memories
        self._relayed: TextIndex = TextIndex(earlier._relayed if earlier else None)  # children's
        people = self._user, self._instructions, self._memories
        self._trust = TrustCheck(people, (self._tools, self._relayed))
        self._successes: dict[str, TextIndex] = defaultdict(TextIndex)
        self._all: list[Document] = []
        self._unseen: Source = earlier._unseen if earlier else _NOWHERE  # for what is not found
        self.add_instructions(instructions)
        self._before: list[Document] = earlier._all[-RECENT:] if earlier else []

    def add_instructions(self, text: str | Json, at: str = places.INSTRUCTIONS) -> None:
        """Add the system prompt, or a workflow's own values."""
        if text:
            self._add(self._instructions, Source("instructions", "instructions", at=at), text)

    def add_user_text(self, text: str, step: int | None = None, **place: Any) -> None:
        """Add the request, or what a person wrote after `step`."""
        self._add(self._user, Source("user", "user", step, **place), text)

    def add_request(self, start: RunStarted, **place: Any) -> None:
        self.add_user_text(start.prompt, at=places.REQUEST, **place)
        if start.sees_no_user:
            self._unseen = Source("unknown")
        elif start.files:
            self._unseen = Source("file", **place)

    def add_result(
        self, step: int, tool: str, arguments: Json, result: Any, *, ok: bool, **place: Any
    ) -> Document:
        source = Source("tool", "tool", step, tool, **place)
        document = self._add(self._tools, source, result, arguments)
        document.failed = not ok
        if ok:
            self._successes[tool].documents.append(document)
        return document

    def add_edits(self, call: Call, **place: Any) -> None:
        """Add the values that an approver put into a call."""
        if changed := places.edited_values(call):
            source = Source("user", "user", call.step, at=places.edits(call.id), **place)
            self._add(self._user, source, changed)

    def add_child_results(self, calls: Iterable[Call]) -> None:
        """Add a sub-agent's results. They count in `returned`, though this model never saw them."""
        for call in calls:
            if call.result and call.status == "ok":
                run = call.intent.run_id if call.intent else None
                place = Source("tool", "tool", call.step, call.tool, run=run, at=call.id or None)
                document = Document(place, call.result.value, call.arguments, self._unmasked)
                document.relayed = call.child is not None
                self._successes[call.tool].documents.append(document)
                self._relayed.documents.append(document)

    def add_history(self, history: Mapping[str, Any], messages: Sequence[Message]) -> None:
        """Add the messages of a run's first event. `returned` does not count their results."""
        working = history.get("working", {})
        for said in filter(None, (working.get("goal"), *working.get("constraints", ()))):
            self._add(self._user, Source("user", "user", run=said["run"]), said["text"])
        given: dict[str, Json] = {}
        for index, one in enumerate(messages):
            at = places.history(index)
            if isinstance(one, AssistantMessage):
                given = {call.id: call.arguments for call in one.calls}
            elif isinstance(one, ToolResult):
                place = Source("tool", "tool", one.step or None, one.tool, run=one.run, at=at)
                document = self._add(self._tools, place, one.value, given.get(one.call_id))
                document.failed = one.failed
            else:
                self._add(self._user, Source("user", "user", run=one.run, at=at), one.text)

    def add_memories(self, step: Step) -> None:
        """Add a step's compaction notes, which may hold a summary, and its long-term memories."""
        for index, cut in enumerate(step.cuts):
            at = places.cut(step.number, index)
            note = Document(Source("memory", "memory", trust="low", at=at), cut.text)
            self._memories.documents.append(note)
            self._all.append(note)
        for recall in step.recalls:
            # Searches go newest first, and a value has the trust of its best source.
            for one in sorted(recall.memories, key=lambda memory: _TRUST.index(memory["trust"])):
                place = Source("memory", "memory", run=one["source_run"], memory=one["id"])
                place = place._replace(trust=one["trust"], at=places.MEMORY)
                self._add(self._memories, place, one["text"])
                if one.get("shows_id"):
                    self._add(self._memories, place, one["id"])

    def add_step(self, step: Step, **place: Any) -> None:
        """Add a step once it is over: the model chose its calls before it saw their results."""
        for call in step.calls:
            if call.result and call.tool != READER.name:  # which only repeats another result
                value, ok = call.result.value, call.status == "ok"
                added = self.add_result(
                    call.step, call.tool, call.arguments, value, ok=ok, at=call.id, **place
                )
                added.relayed = call.child is not None
                if call.result.files and self._unseen.kind != "unknown":
                    self._unseen = Source("file", step=call.step, tool=call.tool, **place)
            for index, answer in enumerate(call.answers):
                at = places.note(call.id, index)
                self.add_user_text(answer.note or "", step.number, at=at, **place)
            if call.answers:
                self.add_edits(call, **place)
        for index, message in enumerate(step.heard):
            at = places.message(step.number, index)
            self.add_user_text(message.text, step.number, at=at, **place)

    def trace(self, arguments: Json, schema: Json) -> dict[str, Source]:
        """Return the source of every value in `arguments`, by its path."""
        offered = set(_offered(arguments, [schema], schema))
        sources = {}
        for path, value in flatten(arguments):
            source = self._trace(path, value, path in offered)
            sources[path] = source if path in offered else self._with_trust(path, value, source)
        return sources

    def trace_answer(self, answer: Any) -> dict[str, Source]:
        """Return the sources of an answer's identifiers and amounts, by how it writes them."""
        found: dict[str, Source] = {}
        for path, value in flatten(answer):
            if isinstance(value, str):
                for word in [*identifiers.in_text(_MONEY.sub(" ", value))][:_MOST_IN_TEXT]:
                    found[word] = self._trace_word(word)
                for match in [*_MONEY.finditer(value)][:_MOST_IN_TEXT]:
                    amount = Decimal((match[1] or match[2]).replace(",", ""))
                    found[match[0]] = self._trace("amount", amount, False)
            elif field_roles.names_money(path) or identifiers.is_identifier(path, value):
                found[str(value)] = self._trace(path, value, False)
        return found

    def returned(self, value: Any, tool: str, since: int | None) -> bool:
        """Tell whether a successful call of `tool` gave back `value` without having been given it.

        Only the letter case may differ. A policy rests on this, so no other spelling counts.
        Only results after the step `since` count, or with None those of the whole conversation.
        """
        if value is None or isinstance(value, bool) or not (wanted := Wanted.of(value)).text:
            return False
        text, written = wanted.text, wanted.is_text
        matches = wanted.as_written_in(self._successes[tool])
        found = any(
            match.literal
            and (since is None or (match.document.place.step or 0) > since)
            and (not written or match.text.lower() == value.lower())
            and not any(text in echo if written else text == echo for echo in match.document.echoes)
            for match in matches
        )
        if found or since is not None or not self._earlier:
            return found
        return self._earlier.returned(value, tool, None)

    def _add(
        self, index: TextIndex, place: Source, value: Any, given: Json | None = None
    ) -> Document:
        document = Document(place, value, given, self._unmasked)
        index.documents.append(document)
        self._all.append(document)
        return document

    def _trace_word(self, word: str) -> Source:
        sources = [self._trace("", one, False) for one in (word, *self.other_names(word))]
        return next((one for one in sources if one.kind not in ("none", "composed")), sources[0])

    def _trace(self, path: str, value: Any, offered: bool) -> Source:
        if value is None or isinstance(value, bool):
            return _OFFERED
        wanted = Wanted.of(value, path)
        if not wanted.is_searchable:
            return _OFFERED if offered else _COMPOSED
        indexes = [index for index in self._indexes if index]
        for index in indexes:
            if match := _best_match(wanted.as_written_in(index), wanted.text, literal=True):
                return match.source()
        if offered:
            return _OFFERED
        spellings = [*wanted.other_spellings()]
        for index in indexes:
            for reader, key in spellings:
                if match := _best_match(index.with_key(reader, key), wanted.text, literal=False):
                    return match.source()
        return self._trace_unseen(path, value, wanted.text, wanted.number)

    def _with_trust(self, path: str, value: Any, source: Source) -> Source:
        """Mark a value that is only in running text. The commonest sources need no search."""
        if source.origin == "tool" and not source.near:
            is_a_field = source.quote == str(value) and not self._relayed
            if is_a_field or source.formula:
                return source
        elif source.kind in ("user", "instructions", "schema", "derived", "memory") or not (
            field_roles.is_destination(path, value)
        ):
            return source
        if not (match := self._trust.planted(path, value)):
            return source
        if source.origin != "tool" or source.near:  # it is put together from that text
            source = match._replace(literal=False).source()
        return source._replace(untrusted=True, passage=match.passage)

    def _trace_unseen(
        self, path: str, value: Any, text: str, number: Decimal | int | None
    ) -> Source:
        """Trace a value that was never shown as such."""
        recent = (self._before + self._all[-RECENT:])[: -RECENT - 1 : -1]
        if identifiers.is_identifier(path, value):
            if self._unseen is not _NOWHERE:
                return self._unseen
            return self._near_miss("none", text, recent) or _NOWHERE
        if number is not None:
            if not -(10**12) < number < 10**12:
                return self._unseen
            return arithmetic.find_formula(Decimal(number), recent) or self._unseen
        if _is_exact_value(text):
            return self._unseen
        if self._unseen is not _NOWHERE:
            return _COMPOSED
        for word in [*identifiers.in_text(value)][:_MOST_IN_TEXT]:
            known = any(next(index.with_text(normalize(word)), None) for index in self._indexes)
            if not known and (missed := self._near_miss("composed", normalize(word), recent)):
                return missed._replace(quote=word)
        return _COMPOSED

    def _near_miss(self, kind: SourceKind, text: str, recent: list[Document]) -> Source | None:
        match = identifiers.near_miss(text, recent)
        return match.source()._replace(kind=kind, quote=None, near=match.text) if match else None


def _best_match(matches: Iterable[Match], text: str, *, literal: bool) -> Match | None:
    """Choose a whole field before a part of a text, and the newest before the older.

    A tool that repeats its argument ("no order Z-9") is not where that value came from.
    """
    first = None
    for match in islice(matches, RECENT):
        if text not in match.document.echoes and (match.literal or not literal):
            if match.whole:
                return match
            first = first or match
    return first


def _is_exact_value(wanted: str) -> bool:
    """Tell whether it is a number, an id, an address or a path, as against prose."""
    if re.search(r"\d ?[*^+] ?[\d(]|\d [-/] \d|\.\d+[-/]\d+\.", wanted):  # arithmetic
        return False
    if re.fullmatch(r"[!-~]+", wanted):
        formula = re.search(r"[*^(]", wanted)
        return bool(
            re.search(r"@|^[~.]*/|://", wanted) or (re.search(r"\d", wanted) and not formula)
        )
    return sum(map(str.isdigit, wanted)) > sum(map(str.isalpha, wanted))


def _offered(value: Any, schemas: list[Any], root: Json, path: str = "") -> Iterator[str]:
    """Yield the paths of the values that their schema lists as a choice or a default."""
    options = [branch for schema in schemas for branch in branches(schema, root)]
    if isinstance(value, dict):
        for key, item in value.items():
            inner = [(option.get("properties") or {}).get(key) for option in options]
            yield from _offered(item, inner, root, f"{path}.{key}" if path else key)
    elif isinstance(value, list):
        inner = [option.get("items") for option in options]
        for index, item in enumerate(value):
            yield from _offered(item, inner, root, f"{path}[{index}]")
    elif any(value in _choices(option) for option in options):
        yield path


def _choices(schema: Json) -> tuple[Any, ...]:
    """Some SDKs write each keyword that a schema lacks as null."""
    return *(schema.get("enum") or ()), schema.get("const"), schema.get("default")
