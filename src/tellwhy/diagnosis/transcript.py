"""Write a run out for a reviewing model, within the room that it has."""

from collections.abc import Iterator

from tellwhy.errors import ModelError
from tellwhy.events.kinds import Spending
from tellwhy.events.messages import AssistantMessage, ToolResult
from tellwhy.events.model_protocol import Model
from tellwhy.events.state import RunState
from tellwhy.runtime.model_calls import SideCaller
from tellwhy.runtime.parse_reply import json_in
from tellwhy.text.display import call_text, clip, dollars, duration
from tellwhy.text.json_text import Json, as_text

TEXT: Json = {"type": "string"}
STEPS: Json = {"type": "array", "items": {"type": "integer"}, "minItems": 1, "maxItems": 5}

_ROOM = 60_000  # bytes
_LOCAL_ROOM = 9_000


def object_of(**fields: Json) -> Json:
    return {"type": "object", "properties": fields, "required": [*fields]}


def room_of(model: Model) -> int:
    return _LOCAL_ROOM if model.name.startswith("local:") else _ROOM


async def ask_reviewer(
    caller: SideCaller, model: Model, briefing: str, sections: dict[str, str], schema: Json
) -> Json:
    prompt = "\n\n".join(f"# {title}\n{text}" for title, text in sections.items() if text)
    reply, _ = await caller.tell(briefing, prompt, schema)
    try:
        said = json_in(reply.text)
    except ValueError:
        said = None
    if not isinstance(said, dict):
        raise ModelError(f"{model.name} gave no report, but: {clip(reply.text, 80) or 'nothing'}")
    return said


def cited_steps(run: RunState, statement: object) -> list[int]:
    """Return the steps that a statement cites, or none unless they all exist."""
    steps = statement.get("steps") if isinstance(statement, dict) else None
    if not isinstance(steps, list):
        return []
    exist = all(type(one) is int and 1 <= one <= len(run.steps) for one in steps)
    return sorted(set(steps)) if exist else []


def transcript(run: RunState, room: int, *, with_instructions: bool = True) -> str:
    """Shorten long texts until it fits, and then leave out the middle."""
    told = [("Instructions", run.manifest.get("instructions", "none"))] if with_instructions else []
    entries, longest = [*told, *_tools(run), *_earlier(run), *_own(run)], room // 4
    while True:
        lines = [f"{label}: {clip(text, longest)}" for label, text in entries]
        if (size := len("\n".join(lines).encode(errors="replace"))) <= room:
            return "\n".join(lines)
        if longest < 80:
            kept = len(lines) * room // size // 2
            return "\n".join([*lines[:kept], "(steps left out)", *lines[len(lines) - kept :]])
        longest = longest * 3 // 4


def _tools(run: RunState) -> Iterator[tuple[str, str]]:
    """Yield what the author said of when to use each tool that was called."""
    called = {call.tool for call in run.calls.values()}
    for entry in run.manifest.get("tools", ()):
        for key, words in (("use_when", "Use"), ("avoid_when", "Avoid")):
            if entry["name"] in called and entry.get(key):
                yield f"{words} {entry['name']} when", entry[key]


def _earlier(run: RunState) -> Iterator[tuple[str, str]]:
    for message in run.messages[: run.opening]:
        if isinstance(message, ToolResult):
            yield "  Result", message.text
        elif message.text:
            yield f"Earlier, the {message.role} said", message.text
        if isinstance(message, AssistantMessage):
            for call in message.calls:
                yield "Earlier, it called", call_text(call.tool, call.arguments)


def _own(run: RunState) -> Iterator[tuple[str, str]]:
    yield "User", run.start.prompt
    for step in run.steps:
        if decision := step.decision:
            if spent := _spent(decision):
                yield f"Step {step.number} took the model", spent
            if decision.text:
                yield f"Step {step.number} said", decision.text
            if not step.calls:
                yield from _stated(decision.explanation)
        for call in step.calls:
            yield f"Step {step.number} called", call_text(call.tool, call.arguments)
            yield from _stated(run.explanation_of(call))
            for answer in call.answers:
                yield "  A person answered", f"{answer.answer}. {answer.note or ''}"
            took = call.result and call.result.duration_ms
            how = f"{call.status}, {duration(took)}" if took and took >= 1 else call.status
            yield f"  Result ({how})", as_text(call.result.value if call.result else None)
        for message in step.heard:
            yield message.role.capitalize(), message.text
    yield "The run", f"{run.status}. {run.cause or ''}"


def _stated(explanation: Json) -> Iterator[tuple[str, str]]:
    if explanation.get("reason_method") == "stated":
        yield "  Its stated reason", explanation["reason"]


def _spent(event: Spending) -> str:
    tokens = (event.input_tokens or 0) + (event.output_tokens or 0)
    known = [
        event.duration_ms and event.duration_ms >= 1 and duration(event.duration_ms),
        tokens and f"{tokens:,} tokens",
        event.cost and dollars(event.cost),
    ]
    return ", ".join(str(one) for one in known if one)
