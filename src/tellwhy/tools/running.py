"""Run a tool's function, and put whatever comes of it in a form that can be recorded."""

import asyncio
import inspect
import json
import logging
import traceback
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from itertools import dropwhile
from pathlib import Path
from typing import Any

from pydantic_core import to_jsonable_python

from tellwhy.core.errors import ToolError
from tellwhy.core.events import LONGEST_TEXT
from tellwhy.core.jsontext import Json, dumps
from tellwhy.core.lenient import check_depth
from tellwhy.core.outcome import Outcome, failure, interrupted
from tellwhy.core.threads import in_thread
from tellwhy.core.wording import describe_error
from tellwhy.tools.parameters import KEY
from tellwhy.tools.tool import Tool, bind, is_async

_OURS = tuple(str(Path(__file__).parent.with_name(name)) for name in ("tools", "core"))
_RECONCILE_SECONDS = 60  # for a tool with no timeout of its own
# By name, so that httpx, requests, aiohttp and the SDKs built on them need not be imported.
_BEFORE_SENDING = ("ConnectTimeout", "PoolTimeout", "ConnectionTimeoutError")
_NEVER_SENT = (*_BEFORE_SENDING, "ConnectionRefusedError", "gaierror")
_CUT_OFF = (
    "ConnectionResetError",
    "ConnectionAbortedError",
    "IncompleteRead",
    "ReadError",
    "RemoteProtocolError",
    "ProtocolError",
    "ServerDisconnectedError",
    "SMTPServerDisconnected",
)


async def run_tool(tool: Tool, keywords: Json, key: str) -> Outcome:
    keywords = keywords | {KEY: key} if tool._keyed else keywords
    deadline = tool.timeout and asyncio.timeout(tool.timeout)
    try:
        if deadline:
            async with deadline:
                value = await _invoke(tool.function, keywords, tool._is_async)
        else:
            value = await _invoke(tool.function, keywords, tool._is_async)
    except ToolError as error:
        kind = "needs_person" if error.needs_person else "tool_failed"
        return failure("error", kind, str(error), retryable=error.retryable)
    except (Exception, SystemExit, asyncio.CancelledError) as error:
        if deadline and deadline.expired():
            what = f"took longer than {tool.timeout:g} s"
            return interrupted(tool.name, tool.effect, "timeout", what)
        task = asyncio.current_task()
        if isinstance(error, asyncio.CancelledError) and task and task.cancelling():
            raise
        if _went_unanswered(error):
            what = f"got no answer ({describe_error(error)})"
            failed = interrupted(tool.name, tool.effect, "timeout", what)
        else:
            passing = tool.effect != "write" and _is_passing(error)
            failed = failure("error", "tool_failed", describe_error(error), retryable=passing)
            failed = replace(failed, sure=not _names_behind(error).isdisjoint(_NEVER_SENT))
        return replace(failed, traceback=_traceback(error))
    return Outcome("ok", _snapshot(value))


async def reconcile(tool: Tool, arguments: Json, key: str) -> tuple[bool | None, Any]:
    """Whether the call took effect, and its result if it did. None is "cannot tell"."""
    assert tool.reconcile
    try:
        known = tool._defaults | bind(tool, arguments)[1] | {KEY: key}
        taken = inspect.signature(tool.reconcile).parameters
        if all(parameter.kind is not parameter.VAR_KEYWORD for parameter in taken.values()):
            known = {name: value for name, value in known.items() if name in taken}
        async with asyncio.timeout(tool.timeout or _RECONCILE_SECONDS):
            found = await _invoke(tool.reconcile, known, is_async(tool.reconcile))
        # Only False says no: a lookup that fails quietly returns None, or nothing at all.
        if isinstance(found, bool):
            return found, None
        return (True, _snapshot(found)) if found else (None, None)
    except Exception as error:
        logging.getLogger("tellwhy").warning(
            "The reconcile function of %s failed: %s", tool.name, describe_error(error)
        )
        return None, None


async def _invoke(function: Callable[..., Any], keywords: Json, awaits: bool) -> Any:
    if awaits:
        return await function(**keywords)
    result = await in_thread(lambda: function(**keywords))
    return await result if inspect.isawaitable(result) else result


def _traceback(error: BaseException) -> str:
    """From the tool's own code on."""
    told = traceback.TracebackException.from_exception(error)
    told.stack[:] = dropwhile(lambda frame: frame.filename.startswith(_OURS), told.stack)
    return "".join(told.format())


def _went_unanswered(error: BaseException) -> bool:
    """The request may have arrived, though its reply did not."""
    names = _names_behind(error)
    late = any("Timeout" in name for name in names) and names.isdisjoint(_BEFORE_SENDING)
    response = getattr(error, "response", None)
    statuses = (
        getattr(one, name, None)
        for one in (error, response)
        for name in ("code", "status", "status_code")
    )
    # A gateway that gave up on the service behind it does not know either.
    return (
        late or any(status in (502, 504) for status in statuses) or not names.isdisjoint(_CUT_OFF)
    )


def _is_passing(error: BaseException) -> bool:
    return any("Connect" in name or "Timeout" in name for name in _names_behind(error))


def _names_behind(error: BaseException | None) -> set[str]:
    """The classes of an error and of those that led to it, since libraries wrap each other's."""
    names: set[str] = set()
    for _ in range(8):
        if error is not None:
            names.update(kind.__name__ for kind in type(error).__mro__)
            error = error.__cause__ or error.__context__
    return names


def _snapshot(value: Any) -> Any:
    """A JSON copy. The tool has run by now, so no kind of result may turn into a failure."""
    if type(value) is str:
        return value if len(value) <= LONGEST_TEXT else _too_long(value)
    for convert in (lambda: value, lambda: _jsonable(value), lambda: repr(value)):
        with suppress(Exception):
            return _read_back(dumps(convert()))
    return f"<{type(value).__name__}>"


def _read_back(text: str) -> Any:
    if len(text) > LONGEST_TEXT:
        return _too_long(text)
    try:
        check_depth(value := json.loads(text))
    except (ValueError, RecursionError):
        return text
    return value


def _too_long(text: str) -> str:
    return (
        f"{text[:10_000]}\n[The rest is lost: the result had {len(text):,} characters, and at most "
        f"{LONGEST_TEXT:,} are recorded. Ask for less at a time.]"
    )


def _jsonable(value: Any) -> Any:
    return to_jsonable_python(value, inf_nan_mode="strings", fallback=_unknown_object)


def _unknown_object(value: Any) -> Any:
    return dict(value) if hasattr(value, "keys") else str(value)  # database rows have keys
