"""Choose what of a run is worth keeping, and write it to long-term memory. No model is asked."""

import logging
import re
from collections.abc import Iterator
from dataclasses import replace

from tellwhy.errors import TellwhyError
from tellwhy.events.kinds import OPEN, MemoriesSaved, Reflection
from tellwhy.events.memories import LONGEST, Kind, Trust
from tellwhy.events.state import RunState
from tellwhy.events.steps import Call
from tellwhy.findings.error_results import failure_of
from tellwhy.findings.quote import how_it_went, quoted
from tellwhy.findings.tool_verbs import only_reads
from tellwhy.findings.unrecovered_error import recovers
from tellwhy.gate.approvals import add_annotation
from tellwhy.memory import extract, working_memory
from tellwhy.memory.table import Draft, Table
from tellwhy.storage.store import Store
from tellwhy.text.display import clip
from tellwhy.text.json_text import as_text, encodable
from tellwhy.text.tokenize import sentences

_MOST = 20  # of each sort, from one run
_PIECE = 1_500  # characters
_UNTRUE = ("false_success", "invented_detail")
_VARYING = re.compile(r"\S*\d\S*")


def remember(store: Store, run: RunState) -> RunState:
    """Save what has come about since the last time. The next search makes the vectors."""
    if "memory" not in run.manifest or run.fork or run.status in OPEN:
        return run
    try:
        return _remember(store, run)
    except TellwhyError as error:  # the run itself is over and on record
        logging.getLogger("tellwhy").warning("Run %s was not remembered: %s", run.id, error)
        return run


def _remember(store: Store, run: RunState) -> RunState:
    since = max((event.seq for event in run.noted(MemoriesSaved)), default=0)
    drafts = [*_stressed(run)][:_MOST] if not since else []
    if run.turn.seq > since:
        calls = [call for call in run.calls.values() if call.result and call.result.seq > since]
        drafts += [*[*_milestones(run, calls)][-_MOST:], *_result(run), *_lessons(run, calls)]
    drafts += _reflections(run, since)
    if not drafts:
        return run
    table = Table(store.location)
    written = [
        {"id": table.add(run.scope, piece, None, None), "kind": piece.kind}
        for draft in drafts
        for piece in _pieces(replace(draft, source_run=run.id))
    ]
    return add_annotation(store, run.id, 0, MemoriesSaved(memories=written))


def _stressed(run: RunState) -> Iterator[Draft]:
    for sentence in working_memory.statements(run.start.prompt):
        if (about := extract.subject(sentence)) or working_memory.is_lasting(sentence):
            yield Draft(sentence, "entity", "high", {}, about=about, source_step=0)


def _milestones(run: RunState, calls: list[Call]) -> Iterator[Draft]:
    for call in calls:
        if call.result and call.ran and not only_reads(call) and not failure_of(call):
            text = f"{_asked(run)}, it did: {quoted(call, as_text(call.result.value))}"
            yield _of_call(call, text, "conversation", about=None)


def _result(run: RunState) -> Iterator[Draft]:
    """Yield the answer, unless no call is behind it: that is small talk, or known anyway."""
    untrue = any(kind in _UNTRUE for kind in run.finding_kinds)
    if run.status == "done" and run.calls and not untrue:
        text = f"{_asked(run)}, it answered: {as_text(run.answer)}"
        yield Draft(text, "conversation", "low", {}, source_step=run.answered_in)


def _lessons(run: RunState, calls: list[Call]) -> list[Draft]:
    """Draft a lesson for each way in which a tool failed. A later run's supersedes it."""
    lessons: dict[str, Draft] = {}
    for at, call in enumerate(calls):
        if call.status != "cancelled" and (failure := failure_of(call)):
            later = (one for one in calls[at + 1 : at + 100] if not failure_of(one))
            remedy = next((one for one in later if recovers(one, call)), None)
            text = f"{_asked(run)}, {how_it_went(call)}: {quoted(call, failure)}"
            text += f" What then worked: {quoted(remedy)}" if remedy else ""
            about = encodable(f"{call.tool}: {_VARYING.sub('…', clip(failure, 120).lower())}")
            lessons[about] = _of_call(call, text, "skill", about=about)
    return [*lessons.values()][-_MOST:]


def _reflections(run: RunState, since: int) -> Iterator[Draft]:
    """Yield what a report adds to the record: a tested cause, a reviewer's view or a person's."""
    reports = [event.report for event in run.noted(Reflection) if event.seq > since]
    if reports and (root := reports[-1]["root_cause"]) and root["method"] in _LEARNT_FROM:
        advice = (
            one["suggestion"] for one in reports[-1]["issues"] if root["step"] in one["steps"]
        )
        text = f"{_asked(run)}, it went wrong: {root['description']} {next(advice, '')}".strip()
        tools = [call.tool for call in run.step(root["step"]).calls]
        yield Draft(
            text,
            "skill",
            _LEARNT_FROM[root["method"]],
            {"tool": tools[0]} if tools else {},
            about=f"root cause of {run.id}",
            source_step=root["step"],
        )


# A tested cause quotes the very text that misled the model.
_LEARNT_FROM: dict[str, Trust] = {"person": "high", "reviewed": "low", "tested": "low"}


def _of_call(call: Call, text: str, kind: Kind, *, about: str | None) -> Draft:
    """Draft a memory of a call. A doubtful value gains no trust by having been used."""
    sources = call.intent.sources.values() if call.intent else ()
    doubtful = any(one["kind"] == "none" or one.get("trust") == "low" for one in sources)
    trust: Trust = "low" if doubtful else "medium"
    return Draft(text, kind, trust, {"tool": call.tool}, about=about, source_step=call.step)


def _asked(run: RunState) -> str:
    return f"Asked “{clip(run.start.prompt, 200)}”"


def _pieces(draft: Draft) -> Iterator[Draft]:
    """Split a long text between sentences, into neighbours."""
    text = encodable(draft.text)
    if len(text) <= _PIECE:
        yield replace(draft, text=text)
        return
    start, whole = 0, f"{draft.source_run}-{draft.source_step}"
    for end in (*(end for _, end in sentences(text)), len(text)):
        while end - start >= _PIECE or start < end == len(text):
            piece = text[start : min(end, start + LONGEST)]
            start += len(piece)
            if piece.strip():
                yield replace(draft, text=piece.strip(), conversation=whole, about=None)
