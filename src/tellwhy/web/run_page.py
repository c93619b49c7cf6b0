"""A run's page, which shows its whole conversation."""

import json
from base64 import b64encode
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

from markupsafe import Markup

from tellwhy.events.kinds import RequestSent
from tellwhy.events.state import RunState
from tellwhy.explain.drift import working_history
from tellwhy.explain.report import spending_of
from tellwhy.explain.summary import summarise
from tellwhy.provenance import places
from tellwhy.storage import files
from tellwhy.storage.records import Records
from tellwhy.storage.request_diffs import requests, side_attempts
from tellwhy.storage.store import Store, skip_damaged
from tellwhy.text.display import shorten
from tellwhy.text.json_repair import as_data
from tellwhy.text.json_text import Json, as_text, flatten
from tellwhy.text.language import spoken
from tellwhy.web import transcript
from tellwhy.web.markdown import markdown
from tellwhy.web.render import render
from tellwhy.web.request_card import cards_of_team
from tellwhy.web.source_links import Link, SourceLinks, Text
from tellwhy.web.transcript import Entry, Part
from tellwhy.web.trees import Tree, linked
from tellwhy.web.turn_cache import Turn, TurnCache

_PAGE_BUDGET = 2_000_000  # characters of results on one page
_MAX_RESULT, _MIN_RESULT = 40_000, 600  # characters of one result
_LONGEST_VALUE, _LONGEST_MESSAGE = 4_000, 20_000
_MOST_ARGUMENTS = 40
_LONG = 8  # steps, past which reads are folded, as in `why`
_OFFLINE_FILE_BYTES = 20 * 2**20
_OFFLINE_PROMPT_CHARACTERS = 3_000_000
_FALSE_CLAIMS = ("false_success", "invented_detail")


def run_page(cache: TurnCache, run_id: str, **context: Any) -> str:
    return _render(RunPage(cache, run_id, withheld=not context["may_act"]), sent={}, **context)


def offline_page(store: Store, run_id: str) -> str:
    """Render a page that holds its prompts and files."""
    page, records = RunPage(TurnCache(store), run_id, offline=True), Records(store)
    events = records.events_with_whole_requests(run_id)
    sent, room = {}, _OFFLINE_PROMPT_CHARACTERS
    for event, request in requests(events):
        sent[run_id, event.step] = text = indented(request) if room > 0 else _added(event)
        room -= len(text)
    for turn in page.turns:
        if turn.id == run_id:
            continue
        for one in records.events(turn.id):
            if isinstance(one, RequestSent) and not one.purpose:
                sent[turn.id, one.step] = _added(one)  # in full, it would repeat earlier turns
    side = shorten(indented(side_attempts(events)), _OFFLINE_PROMPT_CHARACTERS)
    return _render(page, offline=True, may_act=False, sent=sent, side=side)


def indented(value: Any) -> str:
    return json.dumps(value, indent=2, ensure_ascii=False)


def _added(request: RequestSent) -> str:
    return indented({"added to the last": request.body})


def _render(page: "RunPage", **context: Any) -> str:
    return render("run", page=page, run=page.reports[page.run.id], places=places, **context)


class Argument(NamedTuple):
    path: str
    html: Markup
    link: Link | None


class RunPage:
    """What the templates ask of a conversation. `run` is the turn whose address the page has."""

    def __init__(
        self, cache: TurnCache, run_id: str, *, withheld: bool = False, offline: bool = False
    ) -> None:
        store, load = cache.store, partial(cache.load, withheld=withheld)
        cache.forget_if_erased()
        self._store = store
        self.damaged: list[str] = []
        loaded = _conversation(store, own := load(run_id), load, self.damaged)
        self.run, self.turns = own.state, [one.state for one in loaded]
        self._loaded = {one.state.id: one for one in loaded}
        self.states = {one.id: one for turn in self.turns for one in turn.team()}
        told = [one.report for one in loaded]
        self.reports = {one["id"]: one for turn in told for one in _team(turn)}
        self.summary = summarise(told)
        self.parts = transcript.in_order(self.turns)
        # A fork is shown after the turns that it goes on from, and is no turn of theirs.
        self.own = told if self.run.start.conversation_key else [self.reports[run_id]]
        self.spent = spending_of(self.own)
        self._read_file = partial(files.read, store) if offline else None
        self._room_for_files = _OFFLINE_FILE_BYTES
        self._folds = sum(len(one.steps) for one in self.states.values()) > _LONG
        self._turn_of = {one.id: turn for turn in self.turns for one in turn.team()}
        self._links = SourceLinks(self.states.values(), offline=offline)
        self.text, self.instructions = self._links.text, self._links.instructions
        calls = [(id, c) for id, run in self.reports.items() for c in _calls(run)]
        shares = 1 << len(calls).bit_length()  # a power of two, so cached turns stay valid
        self._room = max(min(_PAGE_BUDGET // shares, _MAX_RESULT), _MIN_RESULT)
        self.arguments = {(id, call["id"]): self._arguments(id, call) for id, call in calls}
        self._answer_links = {id: self._links_of_answer(run) for id, run in self.reports.items()}
        self.findings_at: dict[tuple[str, int], list[Json]] = defaultdict(list)
        for finding in self.findings:
            self.findings_at[finding["run_id"], finding["step"]].append(finding)

    @property
    def status(self) -> str:
        """The conversation's status: waiting if any turn waits, else that of the last turn."""
        statuses = [one["status"] for one in self.own]
        return str("waiting" if "waiting" in statuses else statuses[-1])

    @property
    def findings(self) -> list[Json]:
        return [one for run in self.reports.values() for one in run["findings"]]

    @property
    def pressing_findings(self) -> list[Json]:
        """All the findings, led by the one that the summary sends a reader to."""
        first = self.summary["look_at"] or {}
        place = first.get("run_id"), first.get("step"), first.get("about")
        return sorted(self.findings, key=lambda f: (f["run_id"], f["step"], f["kind"]) != place)

    @property
    def working_memory(self) -> Json | None:
        blank = self.run.withheld or self.run.lost or self.run.is_workflow
        return None if blank else working_history([self.run])

    def kinds_in(self, *runs: Json) -> list[str]:
        """List the kinds of finding in these runs and their children, even if withheld."""
        team = (one for run in runs for one in _team(run))
        return [
            kind
            for one in team
            for kind in [f["kind"] for f in one["findings"]] or self.states[one["id"]].finding_kinds
        ]

    def anchor(self, run_id: str, step: int | str | None) -> str:
        """Name a step, or another place in a run. The page's own run has the short names."""
        name = f"step-{step}" if isinstance(step, int) and step else step or "start"
        return str(name) if run_id == self.run.id else f"{run_id}-{name}"

    def turn_of(self, run_id: str) -> RunState:
        return self._turn_of[run_id]

    def cached(self, part: Part, caller: Callable[[], Markup]) -> Markup:
        """Render a turn, unless it has ended and would look as it did the last time."""
        turn = self._loaded[part.run.id]
        if part.run is self.run or part.rest or not (part.is_first and turn.size):
            return caller()
        marks = [self._links.marked[one.id] for one in part.run.team()]
        key = spoken(), self._folds, self._room, marks, self.damaged
        if not (known := turn.rendered) or known[0] != key:
            turn.rendered = known = key, caller()
        return known[1]

    def entries(self, part: Part) -> list[Entry]:
        return transcript.entries(part, self.reports[part.run.id], fold=self._folds)

    def entries_of_child(self, run_id: str) -> list[Entry]:
        run = self.states[run_id]
        return self.entries(Part(run, [], is_first=True, steps=run.steps))

    def before(self, run_id: str) -> list[tuple[str, str]]:
        return [*transcript.before(self.states[run_id], self.states)]

    def requests(self, run_id: str) -> list[Json]:
        """Return the cards of what a turn and its children ask of a person."""
        return [] if self._read_file else cards_of_team(self._store, self.states[run_id])

    def tree(self, text: Text, *, is_result: bool = False) -> Tree:
        if is_result:
            return Tree(text, self._room, _LONGEST_VALUE)
        return Tree(text, 2 * _LONGEST_MESSAGE, _LONGEST_MESSAGE)

    def reply(self, run: Json, step: Json | None) -> Markup:
        """Render what a model said in a step, or the run's answer if that is it."""
        answering = transcript.answering_step(self.states[run["id"]])
        is_answer = not step or (answering is not None and answering.number == step["step"])
        said = step["text"] if step and not is_answer else run["answer"]
        links = self._answer_links[run["id"]] if is_answer else {}
        if isinstance(as_data(said), str):
            return markdown(shorten(said, _LONGEST_MESSAGE), links)
        return Tree(Text("", said), 2 * _LONGEST_MESSAGE, _LONGEST_MESSAGE, links).html

    def is_false(self, run: Json, step: Json | None) -> bool:
        """Tell whether a reply is flagged as false. An answer may pass on a child's that is."""
        if step and any(
            one["kind"] in _FALSE_CLAIMS for one in self.findings_at[run["id"], step["step"]]
        ):
            return True
        said = step["text"] if step else as_text(run["answer"])
        return any(
            one["answer"] and as_text(one["answer"]) in said
            for one in _team(run)
            if one is not run or not step
            if any(finding["kind"] in _FALSE_CLAIMS for finding in one["findings"])
        )

    def address_of(self, run_id: str, file: Json) -> str | None:
        if not self._read_file:
            return f"/runs/{run_id}/files/{file['digest']}"
        if file["size"] > self._room_for_files:
            return None
        self._room_for_files -= file["size"]
        content = b64encode(self._read_file(file["digest"])).decode()
        return f"data:{file['media_type']};base64,{content}"

    @staticmethod
    def tally(steps: Sequence[Json]) -> Counter[str]:
        return Counter(call["tool"] for step in steps for call in step["calls"])

    def timeline(
        self, run: Json, depth: int = 0, at: float = 0, room: float = 100
    ) -> Iterator[Json]:
        """Yield each step, with its children's under it, unless none of them was timed."""
        took = [sum(one["duration_ms"] or 0 for one in (s, *s["calls"])) for s in run["steps"]]
        if not (depth or any(took)):
            return
        scale = room / (sum(took) or 1)  # waits for a person take no room
        for step, length in zip(run["steps"], took, strict=True):
            statuses = [call["status"] for call in step["calls"] if call["status"] != "ok"]
            yield {
                "anchor": self.anchor(run["id"], step["step"]),
                "step": step,
                "depth": depth,
                "status": statuses[0] if statuses else "ok",
                "milliseconds": length,
                "left": round(at, 1),
                "width": round(length * scale, 1),
            }
            for call in (call for call in step["calls"] if call["child"]):
                yield from self.timeline(call["child"], depth + 1, at, length * scale)
            at += length * scale

    def _arguments(self, run_id: str, call: Json) -> tuple[list[Argument], int]:
        """Return those that fit, and how many do not. One that is in doubt always fits."""
        values, sources = [*flatten(call["arguments"])], call["sources"]
        doubtful = [
            (path, value)
            for path, value in values[_MOST_ARGUMENTS:]
            if (source := sources.get(path)) and (source["kind"] == "none" or "untrusted" in source)
        ]
        rows, longest = [], min(self._room, _LONGEST_VALUE)
        for path, value in values[:_MOST_ARGUMENTS] + doubtful[:_MOST_ARGUMENTS]:
            link = self._links.link(run_id, sources.get(path), value)
            rows.append(
                Argument(path, linked(shorten(as_text(value) or '""', longest), link), link)
            )
        return rows, len(values) - len(rows)

    def _links_of_answer(self, run: Json) -> dict[str, Link]:
        sources = run["answer_sources"].items()
        links = ((word, self._links.link(run["id"], source, word)) for word, source in sources)
        return {word: link for word, link in links if link}


def _conversation(
    store: Store, own: Turn, load: Callable[[str], Turn], damaged: list[str]
) -> list[Turn]:
    """Load a run's conversation, or for a fork the turns that it goes on from."""
    run = own.state
    if key := run.start.conversation_key:
        ids = store.conversation(key)[::-1]
    else:
        ids = [run.id]
        for last in skip_damaged(load, filter(store.has, run.start.after), damaged):
            if key := last.state.start.conversation_key:
                turns = store.conversation(key)[::-1]
                ids = max(ids, [*turns[: turns.index(last.state.id) + 1], run.id], key=len)
    return [*skip_damaged(lambda id: own if id == run.id else load(id), ids, damaged)]


def _calls(run: Json) -> Iterator[Json]:
    return (call for step in run["steps"] for call in step["calls"])


def _team(run: Json) -> Iterator[Json]:
    yield run
    for call in _calls(run):
        if call["child"]:
            yield from _team(call["child"])
