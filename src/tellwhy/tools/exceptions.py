"""Classify what a tool raised: a sure failure, a possible effect, or a request with no answer.

Errors are known by their classes' names, so that httpx, requests, aiohttp and the SDKs built on
them need not be imported.
"""

import traceback
from collections.abc import Callable, Iterable
from itertools import dropwhile
from pathlib import Path

from tellwhy.errors import ToolError
from tellwhy.events.steps import Outcome, failure, interrupted
from tellwhy.text.display import describe_error
from tellwhy.text.recorded import english

_OWN_FILES = tuple(str(Path(__file__).parent.with_name(name)) for name in ("tools", "threads.py"))
_CONNECT_TIMEOUTS = {
    "ConnectTimeout",
    "ConnectTimeoutError",  # urllib3's, and the base of its other failures to connect
    "ConnectionTimeoutError",
    "PoolTimeout",
}
_NEVER_CONNECTED = {*_CONNECT_TIMEOUTS, "ConnectionRefusedError", "gaierror"}
_DISCONNECTED = {
    "BrokenPipeError",
    "ClientPayloadError",
    "ConnectionAbortedError",
    "ConnectionClosedError",
    "ConnectionResetError",
    "DeadlineExceeded",
    "IncompleteRead",
    "IncompleteReadError",
    "ProtocolError",
    "ReadError",
    "RemoteProtocolError",
    "ServerDisconnectedError",
    "SMTPServerDisconnected",
    "SSLEOFError",
    "WriteError",
}

_Errors = dict[int, BaseException]  # by id, since an error need not be hashable


def outcome_of_error(tool: str, effect: str, error: BaseException) -> Outcome:
    """Judge an error by all that led to it: its causes, its contexts and its groups' members."""
    if isinstance(error, ToolError):  # the tool's own word that it failed
        kind = "needs_person" if error.needs_person else "tool_failed"
        return failure("error", kind, str(error), retryable=error.retryable)
    tree, members = _walk(error, _causes), _members(error)
    message = "; ".join(dict.fromkeys(map(describe_error, members)))
    connect_errors = _connect_errors(tree)
    later = [one for key, one in tree.items() if key not in connect_errors]
    cancelled = effect == "write" and any("CancelledError" in _class_names(one) for one in later)
    if cancelled or any(map(_went_unanswered, later)):
        outcome = interrupted(
            tool, effect, "timeout", english("ending", "got no answer ({message})", message=message)
        )
    else:
        needs_person = any(isinstance(one, ToolError) and one.needs_person for one in members)
        kind = "needs_person" if needs_person else "tool_failed"
        transient = effect != "write" and any(map(_is_transient, tree.values()))
        outcome = failure("error", kind, message, retryable=transient)
        outcome.sure = _nothing_was_sent(tree, connect_errors)
    outcome.traceback = _traceback(error)
    return outcome


def _connect_errors(tree: _Errors) -> set[int]:
    """Find the errors that only say that a connection was never made.

    One that was merely being handled at the time is not among them: it is an earlier attempt's.
    """
    found = set()
    for key, error in tree.items():
        names = _class_names(error)
        if names & _NEVER_CONNECTED:
            found.add(key)
        if names & _CONNECT_TIMEOUTS:
            found.update(_walk(error, _timeout_causes))
        # The model providers' SDKs raise this one for any timeout.
        if "APITimeoutError" in names and _class_names(error.__cause__) & _CONNECT_TIMEOUTS:
            found.add(key)
    return found


def _timeout_causes(error: BaseException) -> list[BaseException]:
    """Return what a connect timeout wraps: a socket's error, or a timer's and its cancellation."""
    inner = [one for one in _wrapped(error) if type(one) in (TimeoutError, OSError)]
    cancelled = error.__context__
    if type(error) is TimeoutError and cancelled and "CancelledError" in _class_names(cancelled):
        inner.append(cancelled)
    return inner


def _went_unanswered(error: BaseException) -> bool:
    """Tell whether its request may have arrived, though the reply did not."""
    names = _class_names(error)
    if names & _DISCONNECTED or any("Timeout" in name for name in names):
        return True
    # A gateway that gave up on the service behind it does not know either.
    return any(
        getattr(one, name, None) in (502, 504)
        for one in (error, getattr(error, "response", None))
        for name in ("code", "status", "status_code")
    )


def _nothing_was_sent(tree: _Errors, connect_errors: set[int]) -> bool:
    """Tell whether every error is a failure to connect, or only wraps others."""
    # anyio reports the addresses that it tried as a group, behind a plain OSError.
    addresses = {id(error.__cause__) for error in tree.values() if type(error) is OSError}
    for key, error in tree.items():
        if isinstance(error, BaseExceptionGroup):
            # A task group does not show the tasks that succeeded, or that it cancelled midway.
            if key not in addresses:
                return False
        elif key not in connect_errors and not _wrapped(error):
            return False
    return bool(connect_errors)


def _is_transient(error: BaseException) -> bool:
    if isinstance(error, ToolError):
        return error.retryable
    return any("Connect" in name or "Timeout" in name for name in _class_names(error))


def _class_names(error: BaseException | None) -> set[str]:
    return {kind.__name__ for kind in type(error).__mro__}


def _wrapped(error: BaseException) -> list[BaseException]:
    """Return the errors that this one stands for. urllib and urllib3 keep theirs as `reason`."""
    members = error.exceptions if isinstance(error, BaseExceptionGroup) else ()
    inner = (error.__cause__, getattr(error, "reason", None), *error.args, *members)
    return [one for one in inner if isinstance(one, BaseException)]


def _causes(error: BaseException) -> list[BaseException]:
    """Return what it wraps and its context. An attempt that `from None` hides was still made."""
    return _wrapped(error) + ([] if error.__context__ is None else [error.__context__])


def _walk(
    start: BaseException, children: Callable[[BaseException], Iterable[BaseException]]
) -> _Errors:
    found, pending = _Errors(), [start]
    while pending:
        if id(error := pending.pop()) not in found:
            found[id(error)] = error
            pending += children(error)
    return found


def _members(error: BaseException) -> list[BaseException]:
    """Return the error itself, or those in a group, whose own message tells a model nothing."""
    if isinstance(error, BaseExceptionGroup):
        return [member for inner in error.exceptions for member in _members(inner)]
    return [error]


def _traceback(error: BaseException) -> str:
    """Format the traceback from the tool's own code on."""
    report = traceback.TracebackException.from_exception(error)
    report.stack[:] = dropwhile(lambda frame: frame.filename.startswith(_OWN_FILES), report.stack)
    return "".join(report.format())
