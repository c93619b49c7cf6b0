"""Run the application's own checks on a run. One that fails is a finding, and never an error."""

import asyncio
import inspect
import logging
from collections.abc import Callable, Iterable
from typing import Any

from tellwhy.errors import UsageError
from tellwhy.events.state import RunState
from tellwhy.findings.finding import Finding, make_finding
from tellwhy.text.display import clip, count, describe_error
from tellwhy.text.json_text import encodable
from tellwhy.threads import in_thread

TIMEOUT = 10  # seconds for each check
_MOST = 20  # findings of one check
_LONGEST = 500  # characters of a message

Check = Callable[[Any], Any]  # of a `Run`, which this layer cannot import


class CustomChecks:
    """`view` makes of a run's state what a check is given."""

    def __init__(self, checks: Iterable[Check], view: Callable[[RunState], object]) -> None:
        if not isinstance(checks, Iterable) or isinstance(checks, str):
            raise UsageError("checks is a list of functions, even of one: checks=[...].")
        self._checks = [*map(_checked, checks)]
        self._view = view

    def __bool__(self) -> bool:
        return bool(self._checks)

    @property
    def names(self) -> list[str]:
        return [*map(_name, self._checks)]

    async def findings(self, state: RunState) -> list[Finding]:
        return [one for check in self._checks for one in await self._findings_of(check, state)]

    async def _findings_of(self, check: Check, state: RunState) -> list[Finding]:
        name, deadline = _name(check), asyncio.timeout(TIMEOUT)
        try:
            async with deadline:
                said = await in_thread(lambda: check(self._view(state)))
                if inspect.isawaitable(said):
                    said = await said
                problems = await in_thread(lambda: _problems(said, state))  # it may be a generator
        except (Exception, SystemExit, asyncio.CancelledError) as error:
            task = asyncio.current_task()
            if isinstance(error, asyncio.CancelledError) and task and task.cancelling():
                raise
            why = (
                f"It took longer than {TIMEOUT} s" if deadline.expired() else describe_error(error)
            )
            log = logging.getLogger("tellwhy")
            log.warning("The check %s failed on run %s: %s", name, state.id, why)
            return [make_finding(state, 0, "custom.failed", "record", [_short(why)], check=name)]
        return [
            make_finding(state, step, "custom.found", "decision", [], check=name, text=_short(text))
            for step, text in problems
        ]


def _problems(said: Any, state: RunState) -> list[tuple[int, str]]:
    """Read what a check gave. A message with no step is about the whole run, which is step 0."""
    is_pair = isinstance(said, tuple) and len(said) == 2 and isinstance(said[0], int)
    several = isinstance(said, Iterable) and not (is_pair or isinstance(said, str | dict))
    problems = []
    for one in said if several else [said]:
        match one:
            case None | "":
                continue
            case str():
                problems.append((0, one))
            case (int(step), str(text)) if 0 <= step <= len(state.steps):
                problems.append((int(step), text))
            case (int(step), str()):
                raise ValueError(f"It named step {step}, of {count(len(state.steps), 'step')}.")
            case _:
                raise TypeError(f"It gave a {type(one).__name__}, not a text or (step, text).")
        if len(problems) == _MOST:
            break
    return problems


def _checked(check: Check) -> Check:
    try:
        inspect.signature(check).bind(None)
    except (TypeError, ValueError):
        raise UsageError(f"A check is a function of one run, and {check!r} is not.") from None
    return check


def _name(check: Check) -> str:
    function = getattr(check, "func", check)  # of a partial
    return str(getattr(function, "__name__", type(function).__name__))


def _short(text: str) -> str:
    return clip(encodable(text).replace("\0", " "), _LONGEST)
