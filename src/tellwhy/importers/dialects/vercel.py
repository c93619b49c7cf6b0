"""The Vercel AI SDK's messages: those for a model, and those for a page, in versions 4 to 6."""

from collections.abc import Iterator
from typing import Any

from tellwhy.importers.transcript import as_list, call_part, first, has, result_part
from tellwhy.text.json_text import Json

_OWN = ("tool-", "dynamic-tool", "step-start")
_NOT_SAID = ("tool-approval-", "source", "data-", "redacted-reasoning")
_FAILED = ("error-text", "error-json", "execution-denied", "output-error", "output-denied")


def matches(message: Json) -> bool:
    return "role" in message and any(_kind(part).startswith(_OWN) for part in _parts(message))


def translate(message: Json) -> Iterator[Json]:
    """A page's message holds all the steps of a turn, each call with its result."""
    said: list[Any] = []
    results: list[Json] = []
    for part in _parts(message):
        kind = _kind(part)
        if kind == "step-start" or (kind == "text" and results):
            yield from _step(message["role"], said, results)
            said, results = [], []
        if kind == "step-start" or kind.startswith(_NOT_SAID):
            continue
        if not kind.startswith(_OWN):
            said.append(part)
            continue
        fields = part.get("toolInvocation", part)
        id, tool = fields.get("toolCallId"), fields.get("toolName") or kind.removeprefix("tool-")
        if kind not in ("tool-result", "tool-error"):
            said.append(call_part(id, tool, first(fields, "input", "args", "rawInput")))
        if outcome := _outcome(kind, fields):
            results.append(result_part(id, tool, outcome[0], failed=outcome[1]))
    yield from _step(message["role"], said, results)


def _step(role: Any, said: list[Any], results: list[Json]) -> Iterator[Json]:
    if said:
        yield {"role": role, "content": said}
    if results:
        yield {"role": "tool", "content": results}


def _parts(message: Json) -> list[Any]:
    parts = as_list(first(message, "parts", "content"))
    if "parts" in message:
        return parts
    older = filter(has, as_list(message.get("toolInvocations")))
    return [{"type": "tool-invocation", "toolInvocation": one} for one in older] + parts


def _kind(part: Any) -> str:
    return str(part["type"]) if has(part, "type") else "text"


def _outcome(kind: str, fields: Json) -> tuple[Any, bool] | None:
    """Return a result and whether it is a failure, if the part has one."""
    output, state = fields.get("output"), fields.get("state")
    if kind == "tool-result" and has(output, "type") and output.keys() & {"value", "reason"}:
        return first(output, "value", "reason"), output["type"] in _FAILED
    if output == {"type": "execution-denied"} or kind == "tool-error" or state in _FAILED:
        return first(fields, "errorText", "error") or "The call was denied.", True
    if kind == "tool-result" or state in ("result", "output-available"):
        return first(fields, "output", "result"), bool(fields.get("isError"))
    return None
