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
from tellwhy.text.recorded import english
from tellwhy.threads import in_thread
from tellwhy.tools.context import Context
from tellwhy.tools.exceptions import outcome_of_error
from tellwhy.tools.results import NotData, ResultReader
from tellwhy.tools.signature import KEY, context_parameters
from tellwhy.tools.tool import Tool, bind

_RECONCILE_SECONDS = 60  # for a tool with no timeout of its own


async def run_tool(tool: Tool, keywords: Json, key: str, context: Context) -> Outcome:
    """Make one attempt. Reading the result is part of it, since a generator works only then."""
    keywords = keywords | dict.fromkeys(tool._contexts, context)
    if tool._keyed:
        keywords[KEY] = key
    deadline, reader = asyncio.timeout(tool.timeout), ResultReader()
    try:
        async with deadline:
            value = await _invoke(tool.function, keywords, reader)
    except (Exception, BaseExceptionGroup, SystemExit, asyncio.CancelledError) as error:
        if deadline.expired():
            what = english("ending", "took longer than {timeout:g} s", timeout=tool.timeout)
            return interrupted(tool.name, tool.effect, "timeout", what)
        task = asyncio.current_task()
        if isinstance(error, asyncio.CancelledError) and task and task.cancelling():
            raise
        if reader.returned:
            return _unreadable(tool, type(reader.original), error)
        return outcome_of_error(tool.name, tool.effect, error)
    type_error = tool._return_type.mismatch(reader.original, value)
    return Outcome("ok", value, files=reader.files, type_error=type_error)


async def reconcile(
    tool: Tool, arguments: Json, key: str, context: Context
) -> tuple[bool | None, Any]:
    """Return whether the call took effect, and its result if it did. None is "cannot tell"."""
    assert tool.reconcile
    reader = ResultReader()
    try:
        keywords = tool._defaults | bind(tool, arguments)[1]
        if tool._keyed or KEY not in keywords:  # else its schema lists it, and the model gave it
            keywords[KEY] = key
        keywords |= dict.fromkeys(context_parameters(tool.reconcile), context)
        parameters = inspect.signature(tool.reconcile).parameters
        if all(parameter.kind is not parameter.VAR_KEYWORD for parameter in parameters.values()):
            keywords = {name: value for name, value in keywords.items() if name in parameters}
        async with asyncio.timeout(tool.timeout or _RECONCILE_SECONDS):
            found = await _invoke(tool.reconcile, keywords, reader)
        # Only False says no: a lookup that fails quietly returns None, or nothing at all.
        if isinstance(found, bool):
            return found, None
        # A cursor is true even with no rows, and an array is neither true nor false.
        if found and (hasattr(reader.original, "shape") or reader.original):
            return True, found
        return None, None
    except Exception as error:
        logging.getLogger("tellwhy").warning(
            "The reconcile function of %s failed: %s", tool.name, describe_error(error)
        )
        return None, None


async def _invoke(function: Callable[..., Any], keywords: Json, reader: ResultReader) -> Any:
    def call_and_read() -> Any:
        value = function(**keywords)
        if inspect.isawaitable(value):
            return value
        reader.read(value)
        return None

    is_async = any(map(inspect.iscoroutinefunction, (function, type(function).__call__)))
    try:
        awaitable = function(**keywords) if is_async else await in_thread(call_and_read)
        if awaitable is not None:
            await reader.read_on_loop(await awaitable)
        return await reader.finish()
    finally:
        reader.abandoned = True


def _unreadable(tool: Tool, kind: type, error: BaseException) -> Outcome:
    """Report a result that could not be read. The function has run, so a write is not repeated."""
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
