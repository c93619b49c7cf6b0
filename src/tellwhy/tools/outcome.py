"""Run one call, and put whatever comes of it in a form that the model and the journal can take."""

import asyncio
import json
import traceback
from dataclasses import dataclass
from typing import Any

from pydantic_core import to_jsonable_python

from tellwhy.core.errors import ToolError
from tellwhy.core.jsontext import Json, dumps
from tellwhy.core.wording import describe_error
from tellwhy.tools.tool import Tool, invoke


@dataclass(frozen=True, slots=True)
class Outcome:
    status: str
    value: Any  # what the model is shown
    traceback: str | None = None


def failure(status: str, kind: str, message: str, *, retryable: bool = False) -> Outcome:
    """`retryable` says whether the very same call could succeed if it were made again."""
    return Outcome(status, {"error": {"kind": kind, "message": message, "retryable": retryable}})


def interrupted(tool: Tool, status: str, kind: str, what: str) -> Outcome:
    """A call that began and did not finish. If it writes, nobody knows whether it took effect."""
    if tool.effect != "write":
        return failure(status, kind, f"{tool.name} {what}.", retryable=True)
    advice = "It may or may not have taken effect. Do not repeat it, and do not report it as done."
    return failure("unknown", "outcome_unknown", f"{tool.name} {what}. {advice}")


async def run_tool(tool: Tool, keywords: Json) -> Outcome:
    deadline = asyncio.timeout(tool.timeout)
    try:
        async with deadline:
            value = await invoke(tool, keywords)
    except ToolError as error:
        return failure("error", "tool_failed", str(error), retryable=error.retryable)
    except (Exception, SystemExit, asyncio.CancelledError) as error:
        if deadline.expired():
            return interrupted(tool, "error", "timeout", f"took longer than {tool.timeout:g} s")
        task = asyncio.current_task()
        if isinstance(error, asyncio.CancelledError) and task and task.cancelling():
            raise
        passing = isinstance(error, ConnectionError | TimeoutError) and tool.effect != "write"
        failed = failure("error", "tool_failed", describe_error(error), retryable=passing)
        return Outcome(failed.status, failed.value, traceback.format_exc())
    return Outcome("ok", _snapshot(value))


def _snapshot(value: Any) -> Any:
    """A JSON copy. The tool has run by now, so no kind of result may turn into a failure."""
    if type(value) is str:
        return value
    for convert in (lambda: value, lambda: _jsonable(value), lambda: repr(value)):
        try:
            return json.loads(dumps(convert()))
        except Exception:
            continue
    return f"<{type(value).__name__}>"


def _jsonable(value: Any) -> Any:
    return to_jsonable_python(value, inf_nan_mode="strings", fallback=_unknown_object)


def _unknown_object(value: Any) -> Any:
    return dict(value) if hasattr(value, "keys") else str(value)  # database rows have keys
