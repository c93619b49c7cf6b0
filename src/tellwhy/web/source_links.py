"""Tie each value on a page to the characters that it came from, by the place on record."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from hashlib import blake2s
from typing import Any, NamedTuple

from tellwhy.events.explanation import Source
from tellwhy.events.messages import AssistantMessage, ToolResult
from tellwhy.events.state import RunState
from tellwhy.explain.phrases import source_words
from tellwhy.provenance import places
from tellwhy.provenance.relocate import relocate
from tellwhy.provenance.search_index import Document, Field, fields_of
from tellwhy.text.json_text import Json

_SURELY_QUOTED = 90  # characters of a value


class Mark(NamedTuple):
    start: int
    end: int
    id: str
    untrusted: bool


class Link(NamedTuple):
    """What is said of a value's source. `href` leads to it, if it can be shown."""

    words: str
    warning: str
    untrusted: bool
    href: str | None


@dataclass(eq=False)
class Text:
    """A message or a result, with the parts of it that are some value's source."""

    name: str
    value: Any
    marks: dict[Field, set[Mark]] = field(default_factory=lambda: defaultdict(set))

    @cached_property
    def document(self) -> Document:
        return Document(Source("unknown"), self.value)

    @cached_property
    def _by_path(self) -> dict[tuple[str, bool], list[Field]]:
        found = defaultdict(list)
        for one in fields_of(self.value):
            found[one[0], one[2]].append(one)
        return found

    def fields_at(self, path: str, in_key: bool) -> list[Field]:
        """Return the fields with this path. JSON text that masking has made unreadable is one."""
        if found := self._by_path.get((path, in_key)):
            return found
        around = (key for key in self._by_path if path.startswith(key[0]) and not key[1])
        return [one for key in around for one in self._by_path[key]]


class _Spot(NamedTuple):
    text: Text
    field: Field
    start: int
    end: int


class SourceLinks:
    """Make every link before any text is rendered, since a link marks its text."""

    def __init__(self, runs: Iterable[RunState], *, offline: bool) -> None:
        self._runs = {run.id: run for run in runs}
        self._offline = offline
        self.instructions: list[tuple[RunState, Text]] = []  # each once, with its first run
        self.marked: dict[str, set[str]] = defaultdict(set)  # the ids of each run's marks
        self._named: dict[tuple[str, str], list[Text]] = defaultdict(list)
        # By run, origin, step and tool, which is all that format 1 says of a place.
        self._described: dict[tuple[object, ...], list[Text]] = defaultdict(list)
        for run in self._runs.values():
            self._add_instructions(run)
            for described, text in _texts_of(run):
                self._named[run.id, text.name].append(text)
                self._described[(run.id, *described)].append(text)
            self._add_history(run)

    def text(self, run_id: str, name: str) -> Text:
        return self._named[run_id, name][0]

    def link(self, run_id: str, source: Json | None, value: Any) -> Link | None:
        if not source:
            return None
        untrusted, href = "untrusted" in source, None
        if (origin := source.get("origin", source["kind"])) in ("user", "tool", "instructions"):
            href = self._mark(source.get("run", run_id), origin, source, value)
        elif origin == "memory":  # its `run` may be the one that wrote it
            marked = (self._mark(id, origin, source, value) for id in self._with_parents(run_id))
            href = next(filter(None, marked), None)
        return Link(*source_words(source), untrusted, href)

    def _mark(self, run_id: str, origin: str, source: Json, value: Any) -> str | None:
        """A mark's id follows from the record alone, so another page can lead to it."""
        place = repr((run_id, source, None if "at" in source else value))
        id = f"source-{blake2s(place.encode(errors='replace'), digest_size=6).hexdigest()}"
        name = source.get("memory") or source.get("at", "")
        named = self._named.get((run_id, name), [])
        spots = [*_recorded_spots(named, source)] if "at" in source else []
        spot = next((one for one in spots if _is_quoted(one, source)), None)
        if not spot:
            described = run_id, origin, source.get("step"), source.get("tool")
            spot = _sought(named or self._described.get(described, []), source, value)
        if spot := spot or next(iter(spots), None):
            spot.text.marks[spot.field].add(Mark(spot.start, spot.end, id, "untrusted" in source))
            self.marked[run_id].add(id)
            return f"#{id}"
        return None if self._offline or run_id in self._runs else f"/runs/{run_id}#{id}"

    def _with_parents(self, run_id: str | None) -> Iterator[str]:
        while run_id:
            yield run_id
            run_id = self._runs[run_id].works_for if run_id in self._runs else None

    def _add_instructions(self, run: RunState) -> None:
        for manifest in filter(None, (one.body.get("manifest") for one in run.launches)):
            for told in (manifest.get("instructions"), manifest.get("workflow", {}).get("states")):
                if not told:
                    continue
                text = next((one for _, one in self.instructions if one.value == told), None)
                if not text:
                    self.instructions.append((run, text := Text(places.INSTRUCTIONS, told)))
                self._named[run.id, text.name].append(text)
                self._described[run.id, "instructions", None, None].append(text)

    def _add_history(self, run: RunState) -> None:
        """A source names the run that such a message is from, which a fork only has a copy of."""
        for index, message in history_of(run, self._runs):
            is_result = isinstance(message, ToolResult)
            text = Text(places.history(index), message.value if is_result else message.text)
            for id in {run.id, message.run or run.id}:
                self._named[id, text.name].append(text)
                if is_result:
                    self._described[id, "tool", message.step or None, message.tool].append(text)
                elif not isinstance(message, AssistantMessage):
                    self._described[id, "user", None, None].append(text)


def history_of(run: RunState, shown: dict[str, RunState]) -> Iterator[tuple[int, Any]]:
    """Yield the messages of a run's first event, but no copy of a turn that is shown itself."""
    for index, message in enumerate(run.messages[: run.opening]):
        if message.run == run.id or message.run not in shown:
            yield index, message


def _texts_of(run: RunState) -> Iterator[tuple[tuple[str, int | None, str | None], Text]]:
    """Yield what its model was shown, each with the origin, step and tool that a source has."""
    yield ("user", None, None), Text(places.REQUEST, run.start.prompt)
    for index, turn in enumerate(run.start.earlier):
        origin = "reply" if turn["role"] == "assistant" else "user"
        yield (origin, None, None), Text(places.earlier(index), turn["text"])
        for number, made in enumerate(turn.get("calls", ())):
            yield ("tool", 0, made["tool"]), Text(places.earlier(index, number), made["result"])
    for number, heard in enumerate([run.heard_first, *(step.heard for step in run.steps)]):
        for index, message in enumerate(heard):
            is_system = message.role == "system"
            described = ("instructions", None) if is_system else ("user", number or None)
            yield (*described, None), Text(places.message(number, index), message.text)
    for step in run.steps:
        for index, cut in enumerate(step.cuts):
            yield ("memory", None, None), Text(places.cut(step.number, index), cut.text)
        for memory in (one for recall in step.recalls for one in recall.memories):
            yield ("recall", None, None), Text(memory["id"], memory["text"])
    for call in run.calls.values():
        yield ("tool", call.step, call.tool), Text(call.id, call.result and call.result.value)
        for index, answer in enumerate(call.answers):
            yield ("user", call.step, None), Text(places.note(call.id, index), answer.note or "")
        if call.answers:
            yield ("user", call.step, None), Text(places.edits(call.id), places.edited_values(call))


def _recorded_spots(texts: list[Text], source: Json) -> Iterator[_Spot]:
    """Yield the recorded place. A dotted key, or instructions changed on a resume, give several."""
    for text in reversed(texts):
        for one in text.fields_at(source.get("field", ""), "in_key" in source):
            start, end = source.get("span", (0, len(one[1])))
            if start < end <= len(one[1]):
                yield _Spot(text, one, start, end)


def _is_quoted(spot: _Spot, source: Json) -> bool:
    said = spot.field[1][spot.start : spot.end]
    return said[:_SURELY_QUOTED] in str(source.get("near", source.get("quote", "")))


def _sought(texts: list[Text], source: Json, value: Any) -> _Spot | None:
    if not (match := relocate(source, value, [one.document for one in texts])):
        return None
    text = next(one for one in texts if one.document is match.document)
    path, said, begins = match.document.field_at(match.start)
    is_key = bool(match.source().in_key)
    return _Spot(text, (path, said, is_key), match.start - begins, match.end - begins)
