"""Where an agent is defined, so that another process can load it again to resume a run."""

import sys
from contextvars import ContextVar
from pathlib import Path
from types import FrameType
from typing import Any
from weakref import ref

loading_target: ContextVar[bool] = ContextVar("loading_target", default=False)

_first_holders: dict[str, ref[object]] = {}


class RanWhileLoading(BaseException):
    """A script runs its agent as it is imported. Loading it must not do that work again."""


def stop_if_loading() -> None:
    if loading_target.get():
        raise RanWhileLoading('it runs an agent. Put that under `if __name__ == "__main__":`.')


def modules_running() -> list[dict[str, Any]]:
    """The variables of the modules on the stack: a factory's, then its caller's."""
    frame: FrameType | None = sys._getframe()
    found: dict[int, dict[str, Any]] = {}
    while frame:
        found[id(frame.f_globals)] = frame.f_globals
        frame = frame.f_back
    return list(found.values())


def target_of(agent: object, modules: list[dict[str, Any]]) -> str | None:
    """A variable that has held another agent, as in a loop, would load the wrong one."""
    target = next(filter(None, (_variable(agent, variables) for variables in modules)), None)
    return target if target and _first_holders.setdefault(target, ref(agent))() is agent else None


def _variable(agent: object, variables: dict[str, Any]) -> str | None:
    """As `module:name` for a package's module, and `file.py:name` for any other."""
    if id(agent) not in map(id, list(variables.values())):
        return None
    name = next((key for key, value in list(variables.items()) if value is agent), None)
    specification, file = variables.get("__spec__"), variables.get("__file__")
    if name and specification and specification.parent:
        return f"{specification.name}:{name}"
    return f"{Path(str(file)).absolute()}:{name}" if name and str(file).endswith(".py") else None
