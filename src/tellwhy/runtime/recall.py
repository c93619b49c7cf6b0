"""Bring long-term memories into a step: for the request, a failure, or what has come up."""

from collections.abc import Awaitable, Callable, Iterator
from typing import Literal, NamedTuple

from tellwhy.events.context import READER, tool_names
from tellwhy.events.event import without_empty
from tellwhy.events.kinds import MemoriesRecalled
from tellwhy.events.memories import MEMORY_TOOLS, SEARCH_TOOL
from tellwhy.events.state import RunState
from tellwhy.events.steps import Call
from tellwhy.findings.error_results import failure_of
from tellwhy.gate.recorder import Recorder
from tellwhy.memory import extract
from tellwhy.runtime.config import AgentConfig
from tellwhy.text.display import clip
from tellwhy.text.json_repair import as_data
from tellwhy.text.json_text import Json, flatten

_MOST_NAMES = 8
_MOST_FOR_A_STEP, _MOST_LESSONS = 3, 2
_MOST_VALUES = 60  # that are read of a call


class Question(NamedTuple):
    """With a `tool`, it asks for lessons about that. Without an `occasion`, it is the request."""

    query: str
    tool: str | None = None
    occasion: Literal["step", "search"] | None = None
    names: tuple[str, ...] = ()


Search = Callable[[int, Question], Awaitable[tuple[Json, list[Json]]]]


async def recall(recorder: Recorder, find: Search, step: int) -> None:
    """A search that finds none is as much a reason, so is recorded, unless it was a step's own."""
    state = recorder.state
    done = [event.query for event in state.recalls if event.step == step]
    for question in _questions(state, step):
        if question.query in done:
            continue
        facts, memories = await find(step, question)
        seen = _seen_by(state, question)
        memories = [one for one in memories if one["id"] not in seen]
        if memories or question.occasion != "step":
            facts |= without_empty(tool=question.tool, occasion=question.occasion)
            body = {"query": question.query, "memories": memories}
            event = MemoriesRecalled.of(facts | {"hits": len(memories)}, body)
            recorder.record(step, event.among(tool_names(state.manifest)))


def search(config: AgentConfig, run: RunState, question: Question, where: Json) -> list[Json]:
    """Search the run's scope, which takes time."""
    assert config.memory
    settings, is_of_a_step = config.recall, question.occasion == "step"
    count = min(settings.count, _MOST_FOR_A_STEP) if is_of_a_step else settings.count
    if question.tool:
        count, where = min(count, _MOST_LESSONS), where | {"tool": question.tool}
    memories = config.memory._recall(
        *(question.query, run.scope, count, where),
        seen=_seen_by(run, question),
        standing_tokens=0 if question.tool or question.occasion else settings.standing_tokens,
        names=question.names,
        lessons=bool(question.tool),
        rerank=not is_of_a_step,  # which would cost each step half a second
    )
    names_them = config.memory_tools
    return [one | {"shows_id": True} for one in memories] if names_them else memories


def _seen_by(state: RunState, question: Question) -> set[str]:
    """Return the memories that need not be shown again. A search gets all that it finds."""
    if question.occasion == "search":
        return set()
    return {one["id"] for event in state.recalls for one in event.memories}


def as_recorded(record: RunState, step: int, question: Question) -> tuple[Json, list[Json]]:
    """Return what a recorded run recalled on the same occasion."""
    for event in record.recalls:
        is_same = (event.tool_as_said, event.occasion) == (question.tool, question.occasion)
        if is_same and question.occasion == "search":
            is_same = event.query == question.query
        if is_same and (question.occasion != "step" or event.step == step):
            return {}, event.memories
    return {}, []


def _questions(state: RunState, step: int) -> Iterator[Question]:
    if step == 1:
        prompt = state.start.prompt
        yield Question(prompt, names=tuple(extract.entities(prompt[:2000])[:_MOST_NAMES]))
        return
    calls = state.steps[step - 2].calls
    asked = {event.tool_as_said for event in state.recalls if event.step < step}
    for tool, why in {call.tool: why for call in calls if (why := failure_of(call))}.items():
        if tool not in asked:
            yield Question(f"{tool}: {why[:500]}", tool)
    worked = [call for call in calls if call.result and not failure_of(call)]
    for call in worked:
        if call.tool == SEARCH_TOOL and state.manifest.get("memory_tools"):
            query = str(call.arguments["query"])
            yield Question(query, None, "search", tuple(extract.entities(query)[:_MOST_NAMES]))
    if news := [call for call in worked if call.tool not in (*MEMORY_TOOLS, READER.name)]:
        yield _of_step(news, state.start.prompt)


def _of_step(calls: list[Call], prompt: str) -> Question:
    """Ask about what the calls were for and brought, and above all about names that are new."""
    texts = [text for call in calls for text in _texts(call)]
    short = (text for text in texts if 1 < len(text) <= 12 and not text.isascii())
    names = [*(name for text in texts for name in extract.entities(text)), *short]
    new = [name for name in dict.fromkeys(names) if name not in prompt][:_MOST_NAMES]
    tools = dict.fromkeys(call.tool.replace("_", " ") for call in calls)
    return Question(clip(" ".join([*tools, *dict.fromkeys(texts)]), 300), None, "step", tuple(new))


def _texts(call: Call) -> list[str]:
    assert call.result
    values = flatten([call.arguments, as_data(call.result.value)])
    texts = (value[:500] for _, value in values if isinstance(value, str))
    return [text for text, _ in zip(texts, range(_MOST_VALUES), strict=False)]
