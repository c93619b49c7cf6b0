"""Write to long-term memory what of a run is worth keeping."""

import logging
import re
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from tellwhy.errors import TellwhyError
from tellwhy.events.event import without_empty
from tellwhy.events.kinds import OPEN, MemoriesSaved, Reflection
from tellwhy.events.memories import LONGEST, MEMORY_TOOLS, Kind, Trust
from tellwhy.events.state import RunState
from tellwhy.events.steps import Call
from tellwhy.findings.error_results import failure_of
from tellwhy.findings.quote import how_it_went, quoted
from tellwhy.findings.tool_verbs import only_reads
from tellwhy.findings.unrecovered_error import recovers
from tellwhy.gate.approvals import add_annotation
from tellwhy.memory import extract, facts
from tellwhy.memory.classifier import reader
from tellwhy.memory.table import Draft, Table
from tellwhy.runtime import entity_values, extract_facts
from tellwhy.runtime.config import AgentConfig
from tellwhy.runtime.memory_tools import Keeper
from tellwhy.storage.store import Store
from tellwhy.text.display import clip
from tellwhy.text.json_text import Json, as_text, encodable
from tellwhy.text.tokenize import sentences
from tellwhy.threads import in_thread
from tellwhy.tools.context import Context

_MOST = 20  # of each sort, from one run
_PIECE = 1_500  # characters
_UNTRUE = ("false_success", "invented_detail")
_VARYING = re.compile(r"\S*\d\S*")
_REMEDY = " What then worked: "


async def remember(store: Store, run: RunState, config: AgentConfig, context: Context) -> RunState:
    """Save what has come about since the last time. The next search makes the vectors."""
    if not _may_write(run):
        return run
    assert config.memory
    try:
        keeper = Keeper(config.memory, run, await config.recall.where_for(context))
        extraction = None
        if config.extractors and not _saved_until(run):
            extraction = await extract_facts.extract_facts(store, run, config.extractors)
        return await in_thread(partial(_remember, store, keeper, extraction))
    except TellwhyError as error:  # the run itself is over and on record
        logging.getLogger("tellwhy").warning("Run %s was not remembered: %s", run.id, error)
        return run


def remember_reflection(store: Store, run: RunState) -> None:
    """Save what a new report on a run adds, with the metadata that its other memories have."""
    drafts = [*_reflections(run, _saved_until(run))] if _may_write(run) else []
    if not drafts:
        return
    table = Table(store.location)
    ids = (one["id"] for event in run.noted(MemoriesSaved) for one in event.memories)
    known = next(
        (one.metadata for one in map(table.entry, ids) if one and one.source_run == run.id), {}
    )
    where = {key: value for key, value in known.items() if key != "tool"}
    add_annotation(store, run.id, 0, MemoriesSaved(memories=_write(table, run, drafts, where)))


def _may_write(run: RunState) -> bool:
    return "memory" in run.manifest and not run.fork and run.status not in OPEN


def _saved_until(run: RunState) -> int:
    return max((event.seq for event in run.noted(MemoriesSaved)), default=0)


def _remember(
    store: Store, keeper: Keeper, extraction: extract_facts.Extraction | None
) -> RunState:
    run, table, since = keeper.run, keeper.memory._table, _saved_until(keeper.run)
    new = [call for call in run.calls.values() if call.result and call.result.seq > since]
    own = [call for call in new if run.manifest.get("memory_tools") and call.tool in MEMORY_TOOLS]
    calls = [call for call in new if call not in own]
    told = [call.result.value for call in own if call.result and call.status == "ok"]
    ids = [one["id"] for one in told if "id" in one]
    forgotten = [id for one in told for id in one.get("forgotten", ())]
    spent: Json = extraction.facts if extraction else {}
    if extraction and extraction.changes is not None:
        ids, forgotten, spent["dropped"] = extract_facts.apply(keeper, extraction.changes)
    elif not (since or run.manifest.get("memory_tools") or run.works_for or run.start.has_input):
        ids, forgotten = _by_the_rules(keeper)
    drafts = []
    if run.turn.seq > since:
        drafts = [*[*_milestones(run, calls)][-_MOST:], *_result(run, calls), *_lessons(run, calls)]
    drafts += _reflections(run, since)
    if forgotten:  # and the request, which may repeat what is to be forgotten, is not quoted
        drafts = [_without_request(run, draft) for draft in drafts]
    written = [{"id": id, "kind": "entity"} for id in ids]
    written += _write(table, run, drafts, keeper.where)
    if not (written or forgotten or extraction):
        return run
    said = {"memories": written} | without_empty(forgotten=forgotten, **spent)
    event = MemoriesSaved.of(said, without_empty(error=extraction and extraction.error))
    return add_annotation(store, run.id, 0, event)


def _by_the_rules(keeper: Keeper) -> tuple[list[str], list[str]]:
    run, memory = keeper.run, keeper.memory
    source = facts.Source(run.scope, run.id, keeper.where)
    return facts.follow(
        memory._table, source, encodable(run.start.prompt), reader(memory._embedder())
    )


def _write(table: Table, run: RunState, drafts: list[Draft], where: Json) -> list[Json]:
    written = []
    for draft in drafts:
        if _would_lose_a_remedy(table, run.scope, draft):
            continue
        whole = replace(draft, source_run=run.id, metadata=where | draft.metadata)
        for piece in _pieces(whole):
            names = extract.entities(piece.text.removeprefix("Asked “").replace("”, it ", " "))
            id = table.add(run.scope, replace(piece, names=names), None, None)
            written.append({"id": id, "kind": piece.kind})
    return written


def _would_lose_a_remedy(table: Table, scope: str, draft: Draft) -> bool:
    if draft.kind != "skill" or not draft.about or _REMEDY in draft.text:
        return False
    return any(_REMEDY in one.text for one in table.current_about(scope, draft.about))


def _without_request(run: RunState, draft: Draft) -> Draft:
    return replace(draft, text=draft.text.replace(_asked(run), "Asked to forget something"))


def _milestones(run: RunState, calls: list[Call]) -> Iterator[Draft]:
    for call in calls:
        if call.result and call.ran and not only_reads(call) and not failure_of(call):
            text = f"{_asked(run)}, it did: {quoted(call, as_text(call.result.value))}"
            draft = _of_call(call, text, "conversation", about=None)
            yield replace(draft, values=[*entity_values.of_attempt(run, call)])


def _result(run: RunState, calls: list[Call]) -> Iterator[Draft]:
    """Yield the answer, unless no call is behind it: that is small talk, or known anyway."""
    untrue = any(kind in _UNTRUE for kind in run.finding_kinds)
    worked = any(call.tool not in MEMORY_TOOLS for call in run.calls.values())
    if run.status == "done" and worked and not untrue:
        text = f"{_asked(run)}, it answered: {as_text(run.answer)}"
        values = [*entity_values.of_lookups(run, calls)]
        yield Draft(text, "conversation", "low", {}, source_step=run.answered_in, values=values)


def _lessons(run: RunState, calls: list[Call]) -> list[Draft]:
    """Draft a lesson for each way in which a tool failed. A later run's supersedes it."""
    lessons: dict[str, Draft] = {}
    for at, call in enumerate(calls):
        if call.status != "cancelled" and (failure := failure_of(call)):
            later = (one for one in calls[at + 1 : at + 100] if not failure_of(one))
            remedy = next((one for one in later if recovers(one, call)), None)
            text = f"{_asked(run)}, {how_it_went(call)}: {quoted(call, failure)}"
            text += f"{_REMEDY}{quoted(remedy)}" if remedy else ""
            about = encodable(f"{call.tool}: {_VARYING.sub('…', clip(failure, 120).lower())}")
            if remedy or about not in lessons or _REMEDY not in lessons[about].text:
                draft = _of_call(call, text, "skill", about=about)
                lessons[about] = replace(draft, values=[*entity_values.of_attempt(run, call)])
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
    doubtful = any(
        one["kind"] == "none" or one.get("trust") == "low" or "untrusted" in one for one in sources
    )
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
                draft = replace(draft, values=())
