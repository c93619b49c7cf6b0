"""Record where an agent is defined, and load that code again without letting it run."""

import importlib.util
import os
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from importlib.machinery import ModuleSpec
from itertools import count
from pathlib import Path
from types import FrameType, ModuleType
from typing import Any
from weakref import ref

from tellwhy.errors import TellwhyError, UsageError
from tellwhy.text.display import describe_error

loading_target: ContextVar[bool] = ContextVar("loading_target", default=False)

_first_holders: dict[str, ref[object]] = {}


class RanWhileLoading(BaseException):
    """A script runs its agent as it is imported. Loading it must not do that work again."""


def stop_if_loading() -> None:
    if loading_target.get():
        raise RanWhileLoading('it runs an agent. Put that under `if __name__ == "__main__":`.')


def modules_running() -> list[dict[str, Any]]:
    """List the variables of the modules on the stack: a factory's, then its caller's."""
    frame: FrameType | None = sys._getframe()
    found: dict[int, dict[str, Any]] = {}
    while frame:
        found[id(frame.f_globals)] = frame.f_globals
        frame = frame.f_back
    return list(found.values())


def target_of(agent: object, modules: list[dict[str, Any]]) -> str | None:
    """Name the variable that holds an agent, unless it has held another, as in a loop."""
    target = next(filter(None, (_variable(agent, variables) for variables in modules)), None)
    return target if target and _first_holders.setdefault(target, ref(agent))() is agent else None


def _variable(agent: object, variables: dict[str, Any]) -> str | None:
    """Find its variable: `module:name` in a package's module, else `file.py:name`."""
    if id(agent) not in map(id, list(variables.values())):  # quicker than the search below
        return None
    name = next((key for key, value in list(variables.items()) if value is agent), None)
    specification, file = variables.get("__spec__"), variables.get("__file__")
    if name and specification and specification.parent:
        return f"{specification.name}:{name}"
    return f"{Path(str(file)).absolute()}:{name}" if name and str(file).endswith(".py") else None


def import_module(name: str) -> ModuleType:
    sys.path.insert(0, str(Path.cwd()))
    with _loading(name):
        return _import(name)


def _import(name: str) -> ModuleType:
    """Import a module after its packages, any of which may import it first."""
    if name in sys.modules:
        return sys.modules[name]
    parent, _, child = name.rpartition(".")
    package = _import(parent) if parent else None
    if name not in sys.modules:
        if not (specification := importlib.util.find_spec(name)):
            raise ModuleNotFoundError(name=name)
        module = _execute(specification)
        if package:
            setattr(package, child, module)
    return sys.modules[name]


def import_file(file: Path) -> ModuleType:
    names = (f"{file.stem} ({number})" if number else file.stem for number in count())
    name = next(name for name in names if name not in sys.modules)
    specification = importlib.util.spec_from_file_location(name, file.absolute())
    if not (os.path.isfile(file) and specification and specification.loader):  # noqa: PTH113
        raise UsageError(f"There is no file {file}. Check its path.")
    sys.path.insert(0, str(file.absolute().parent))  # as `python file.py` does
    with _loading(str(file)):
        return _execute(specification)


def _execute(specification: ModuleSpec) -> ModuleType:
    """Execute a module. A script that runs its agent is read up to that line, and no further."""
    module = sys.modules[specification.name] = importlib.util.module_from_spec(specification)
    token = loading_target.set(True)
    try:
        with suppress(RanWhileLoading):
            if specification.loader:
                specification.loader.exec_module(module)
    except BaseException:
        sys.modules.pop(specification.name, None)  # or the next load would find half a module
        raise
    finally:
        loading_target.reset(token)
    return module


@contextmanager
def _loading(place: str) -> Iterator[None]:
    """Name the line of the user's code at which an import failed."""
    try:
        yield
    except (Exception, SystemExit, RanWhileLoading) as error:
        if isinstance(error, ModuleNotFoundError) and f"{place}.".startswith(f"{error.name}."):
            raise UsageError(
                f"There is no module {place} here. For a file, give file.py:name."
            ) from None
        frames = traceback.extract_tb(error.__traceback__)
        file = next((frame.filename for frame in frames if frame.name == "<module>"), None)
        lines = [frame.lineno for frame in frames if frame.filename == file]
        where = f"{file}, line {lines[-1]}" if file else place
        problem = str(error) if isinstance(error, TellwhyError) else describe_error(error)
        raise UsageError(f"Cannot load {where}: {problem}") from None
