"""Run a tool's function, and put whatever comes of it in a form that can be recorded."""

import asyncio
import inspect
import logging
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from tellwhy.events.steps import Outcome, failure, interrupted
from tellwhy.text.display import describe_error
from tellwhy.text.json_text import Json
from tellwhy.threads import in_thread
from tellwhy.tools.exceptions import outcome_of_error
from tellwhy.tools.results import NotData, Result
from tellwhy.tools.signature import KEY
from tellwhy.tools.tool import Tool, bind, is_async

_RECONCILE_SECONDS = 60  # for a tool with no timeout of its own


async def run_tool(tool: Tool, keywords: Json, key: str) -> Outcome:
    """Make one attempt. Reading the result is part of it, since a generator works only then."""
    keywords = keywords | {KEY: key} if tool._keyed else keywords
    deadline, result = tool.timeout and asyncio.timeout(tool.timeout), Result()
    try:
        if deadline:
            async with deadline:
                value = await _invoke(tool.function, keywords, tool._is_async, result)
        else:
            value = await _invoke(tool.function, keywords, tool._is_async, result)
    except (Exception, BaseExceptionGroup, SystemExit, asyncio.CancelledError) as error:
        if deadline and deadline.expired():
            what = f"took longer than {tool.timeout:g} s"
            return interrupted(tool.name, tool.effect, "timeout", what)
        task = asyncio.current_task()
        if isinstance(error, asyncio.CancelledError) and task and task.cancelling():
            raise
        if result.returned:
            return _unread(tool, type(result.original), error)
        return outcome_of_error(tool.name, tool.effect, error)
    return Outcome("ok", value)


async def reconcile(tool: Tool, arguments: Json, key: str) -> tuple[bool | None, Any]:
    """Whether the call took effect, and its result if it did. None is "cannot tell"."""
    assert tool.reconcile
    result = Result()
    try:
        known = tool._defaults | bind(tool, arguments)[1] | {KEY: key}
        taken = inspect.signature(tool.reconcile).parameters
        if all(parameter.kind is not parameter.VAR_KEYWORD for parameter in taken.values()):
            known = {name: value for name, value in known.items() if name in taken}
        async with asyncio.timeout(tool.timeout or _RECONCILE_SECONDS):
            found = await _invoke(tool.reconcile, known, is_async(tool.reconcile), result)
        # Only False says no: a lookup that fails quietly returns None, or nothing at all.
        if isinstance(found, bool):
            return found, None
        # A cursor is true even with no rows, and an array is neither true nor false.
        is_something = found and (hasattr(result.original, "shape") or result.original)
        return (True, found) if is_something else (None, None)
    except Exception as error:
        logging.getLogger("tellwhy").warning(
            "The reconcile function of %s failed: %s", tool.name, describe_error(error)
        )
        return None, None


async def _invoke(
    function: Callable[..., Any], keywords: Json, awaits: bool, result: Result
) -> Any:
    def call_and_take() -> Any:
        value = function(**keywords)
        if inspect.isawaitable(value):
            return value
        result.take(value)
        return None

    try:
        awaitable = function(**keywords) if awaits else await in_thread(call_and_take)
        if awaitable is not None:
            await result.take_from_loop(await awaitable)
        return await result.finish()
    finally:
        result.abandoned = True


def _unread(tool: Tool, kind: type, error: BaseException) -> Outcome:
    """The function has run, so this is no sure failure, and a write is not to be made again."""
    if isinstance(error, NotData):
        outcome = failure("error", "tool_failed", f"Found {error}.")
    else:
        outcome = outcome_of_error(tool.name, tool.effect, error)
    if outcome.status == "error":
        message = f"{tool.name} ran, but the {kind.__name__} that it returned could not be read."
        retryable = outcome.error["retryable"]
        if tool.effect == "write":
            message, retryable = f"{message} It may have taken effect, so do not repeat it.", False
        message += f" {outcome.error['message']}"
        outcome.value["error"] |= {"message": message, "retryable": retryable}
    return replace(outcome, sure=False)
