"""A run's page. Each value is tied to the place that it came from, which is always on the page."""

import json
import re
from base64 import b64encode
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from itertools import islice
from typing import Any

from tellwhy.events.event import BaseEvent
from tellwhy.events.kinds import RunEnded
from tellwhy.events.state import RunState
from tellwhy.explain.drift import working_history
from tellwhy.explain.report import run_report
from tellwhy.explain.terminal_lines import source_words
from tellwhy.storage.request_diffs import requests, side_attempts
from tellwhy.text.display import shorten
from tellwhy.text.json_repair import as_data
from tellwhy.text.json_text import Json, as_text, dumps, flatten
from tellwhy.web.render import render

_ROOM = 1_500_000  # characters of results on one page
_LONGEST, _SHORTEST = 4_000, 300  # of one result
_MOST_FIELDS = 40
_MOST_READ = 50_000  # fields of one result, in search of those that are sources
_AROUND = 80
_FILES_IN_A_FILE = 20 * 2**20  # bytes
_PROMPTS_IN_A_FILE = 3_000_000  # characters


def run_page(run: RunState, read_file: Callable[[str], bytes] | None = None, **context: Any) -> str:
    return render("run", run=run_report(run), story=RunPage(run, read_file), **context)


def offline_page(
    run: RunState, events: Sequence[BaseEvent], read_file: Callable[[str], bytes]
) -> str:
    """Render a page that holds its prompts and files. Past a size, a step has what it added."""
    sent, room = {}, _PROMPTS_IN_A_FILE
    for event, request in requests(events):
        sent[event.step] = indented(request if room > 0 else {"added to the last": event.body})
        room -= len(sent[event.step])
    side = shorten(indented(side_attempts(events)), _PROMPTS_IN_A_FILE)
    return run_page(
        run, read_file, offline=True, may_act=False, sent=sent, side=side, approval=None
    )


def indented(value: Any) -> str:
    return json.dumps(value, indent=2, ensure_ascii=False)


class RunPage:
    """With `read_file`, the page holds its files and does not link to them."""

    def __init__(self, run: RunState, read_file: Callable[[str], bytes] | None = None) -> None:
        self._read_file, self._room_for_files = read_file, _FILES_IN_A_FILE
        self.runs = {one.id: one for one in run.team()}
        self.top, self.judgements = run.id, run.judgements
        self._top = run
        self._wanted: dict[str, dict[str, set[str]]] = defaultdict(lambda: defaultdict(set))
        calls = [(one, call) for one in self.runs.values() for call in one.calls.values()]
        self._room = max(min(_ROOM // max(len(calls), 1), _LONGEST), _SHORTEST)
        for one, call in calls:
            sources = call.intent.sources if call.intent else {}
            for path, value in flatten(call.arguments):
                self._note(self.link(one.id, sources.get(path), value))
        if isinstance(run.turn, RunEnded):
            for word, source in run.turn.sources.items():
                self._note(self.link(run.id, source, word))

    @property
    def working_memory(self) -> Json | None:
        blank = self._top.withheld or self._top.lost or self._top.is_workflow
        return None if blank else working_history([self._top])

    @property
    def finding_kinds(self) -> list[str]:
        return self._top.finding_kinds

    def findings_by_step(self, run: Json) -> dict[int, list[Json]]:
        found = defaultdict(list)
        for finding in run["findings"]:
            found[finding["step"]].append(finding)
        return dict(found)

    def anchor(self, run_id: str, step: int) -> str:
        return f"step-{step}" if run_id == self._top.id else f"{run_id}-step-{step}"

    def address_of(self, run_id: str, file: Json) -> str | None:
        if not self._read_file:
            return f"/runs/{run_id}/files/{file['digest']}"
        if file["size"] > self._room_for_files:
            return None
        self._room_for_files -= file["size"]
        content = b64encode(self._read_file(file["digest"])).decode()
        return f"data:{file['media_type']};base64,{content}"

    def link(self, run_id: str, source: Json | None, value: Any) -> Json | None:
        """Return what a value's link says, and where it leads."""
        if not source:
            return None
        words, warning = source_words(source)
        link = {"words": words, "warning": warning, "place": None}
        origin, step = source.get("origin", source["kind"]), source.get("step")
        run_id = source.get("run", run_id) if origin != "memory" else run_id
        if origin not in ("user", "instructions", "tool", "memory"):
            return link
        parts = (run_id, origin, step, source.get("tool"), source.get("memory"))
        page = "" if run_id in self.runs else f"/runs/{run_id}"
        anchor = self.anchor(self._top.id if page else run_id, step) if step else "request"
        spelt = source.get("quote") if source["kind"] == "derived" else None
        return link | {
            "place": "/".join(str(part) for part in parts if part),
            "field": source.get("field", ""),
            "needle": (source.get("near") or spelt or _digits_or_text(value))[:200],
            "href": f"{page}#{anchor}",
        }

    def arguments(self, run_id: str, call: Json) -> tuple[list[Json], int]:
        """Return those that fit, and how many do not. A value with no source always fits."""
        values, sources = [*flatten(call["arguments"])], call["sources"]
        doubtful = [
            one for one in values[_MOST_FIELDS:] if sources.get(one[0], {}).get("kind") == "none"
        ]
        rows = [
            {
                "name": path,
                "text": _excerpt(_written(value), (), self._room),
                "link": self.link(run_id, sources.get(path), value),
            }
            for path, value in values[:_MOST_FIELDS] + doubtful[:_MOST_FIELDS]
        ]
        return rows, len(values) - len(rows)

    def fields(self, place: str, value: Any) -> tuple[list[tuple[str, str]], bool]:
        """Return each field's path and text, and whether any is left out. No source is."""
        rows: list[tuple[str, str]] = []
        wanted, room, cut = self._wanted.get(place, {}), self._room, False
        for path, leaf in islice(flatten(as_data(value)), _MOST_READ):
            fits = len(rows) < _MOST_FIELDS and room > 0
            if fits or path in wanted:
                whole = _written(leaf)
                rows.append((path, _excerpt(whole, wanted.get(path, ()), max(room, _AROUND))))
                room, cut = room - len(rows[-1][1]), cut or rows[-1][1] != whole
            else:
                cut = True
                if not wanted:
                    break
        return rows or [("", dumps(value))], cut

    def said(self, place: str, text: str) -> str:
        return _excerpt(text, self._wanted.get(place, {}).get("", ()), 5 * _LONGEST)

    def answer(self, run: Json) -> Iterator[tuple[str, Json | None]]:
        """Yield the answer in pieces, of which the identifiers and amounts have links."""
        sources, text = run["answer_sources"], _excerpt(as_text(run["answer"]), (), 5 * _LONGEST)
        words = "|".join(map(re.escape, sorted(filter(None, sources), key=len, reverse=True)))
        for piece in re.split(rf"(?<![A-Za-z0-9])({words})(?![0-9])", text) if words else [text]:
            yield piece, self.link(run["id"], sources.get(piece), piece)

    def timeline(
        self, run: Json, depth: int = 0, at: float = 0, room: float = 100
    ) -> Iterator[Json]:
        """Yield each step, with its children's under it. Waits for a person take no room."""
        took = [sum(one["duration_ms"] or 0 for one in (s, *s["calls"])) for s in run["steps"]]
        scale = room / (sum(took) or 1)
        for step, length in zip(run["steps"], took, strict=True):
            statuses = [call["status"] for call in step["calls"] if call["status"] != "ok"]
            yield {
                "anchor": self.anchor(run["id"], step["step"]),
                "step": step["step"],
                "label": step["state"] or step["action"] or "no reply",
                "depth": depth,
                "status": statuses[0] if statuses else "ok",
                "milliseconds": length,
                "left": round(at, 1),
                "width": round(length * scale, 1),
            }
            for call in (call for call in step["calls"] if call["child"]):
                yield from self.timeline(call["child"], depth + 1, at, length * scale)
            at += length * scale

    def _note(self, link: Json | None) -> None:
        if link and link["place"]:
            self._wanted[link["place"]][link["field"]].add(link["needle"])


def _written(value: Any) -> str:
    return as_text(value) or '""'


def _digits_or_text(value: Any) -> str:
    return str(int(value)) if isinstance(value, float) and value.is_integer() else as_text(value)


def _excerpt(text: str, needles: Any, length: int) -> str:
    """Return a text's beginning, and what stands around each needle that comes later."""
    if len(text) <= length:
        return text
    found = (re.search(re.escape(needle), text, re.IGNORECASE) for needle in islice(needles, 20))
    later = sorted(match.span() for match in found if match and match.end() > length)
    pieces = (text[max(start - _AROUND, 0) : end + _AROUND] for start, end in later)
    return " … ".join([text[:length], *pieces]) + " …"
