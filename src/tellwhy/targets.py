"""Find the agent that a TARGET names."""

import importlib
import importlib.util
import pkgutil
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING

from tellwhy import examples
from tellwhy.core.errors import TellwhyError, UsageError
from tellwhy.core.wording import describe_error, did_you_mean
from tellwhy.db.sqlite import locate
from tellwhy.runtime.launch import RanWhileLoading, loading_target

if TYPE_CHECKING:
    from tellwhy.agent import Agent
    from tellwhy.models.naming import Models


def load(target: str, model: "Models | None" = None, db: str | Path | None = None) -> "Agent":
    """The name may be left out of `file.py:name` if the file has one agent."""
    known_as, journal = absolute(target), db and locate(db)  # importing may change the folder
    return _find(target)._launched(known_as, model, journal)


def absolute(target: str) -> str:
    """The same target, from any folder."""
    place, name = _parts(target)
    if not place.endswith(".py"):
        return target
    return str(Path(place).expanduser().absolute()) + f":{name}" * bool(name)


def _parts(target: str) -> tuple[str, str]:
    place, _, name = (target, "", "") if target.endswith(".py") else target.rpartition(":")
    return place, name


def _find(target: str) -> "Agent":
    bundled = [module.name for module in pkgutil.iter_modules(examples.__path__)]
    if target in bundled:
        return _agent_in(importlib.import_module(f"{examples.__name__}.{target}"), "agent", target)
    place, name = _parts(target)
    if place.endswith(".py"):
        return _agent_in(_import_file(Path(place).expanduser()), name, place)
    if not all(part.isidentifier() for part in place.split(".")):
        raise UsageError(
            f"Unknown target {target!r}. Give file.py:name, module:name or a bundled example: "
            f"{', '.join(bundled)}.{did_you_mean(target, bundled)}"
        )
    sys.path.insert(0, str(Path.cwd()))
    with _loading(place):
        if place not in sys.modules:
            if not (specification := importlib.util.find_spec(place)):
                raise ModuleNotFoundError(name=place)
            _execute(specification)
    return _agent_in(sys.modules[place], name, place)


def _import_file(file: Path) -> ModuleType:
    name = file.stem if file.stem not in sys.modules else f"{file.stem} (target)"
    specification = importlib.util.spec_from_file_location(name, file.absolute())
    if not (file.is_file() and specification and specification.loader):
        raise UsageError(f"There is no file {file}. Check the path before the colon.")
    sys.path.insert(0, str(file.absolute().parent))  # as `python file.py` does
    with _loading(str(file)):
        return _execute(specification)


def _execute(specification: ModuleSpec) -> ModuleType:
    """A script that runs its agent is read up to that line, and no further."""
    module = sys.modules[specification.name] = importlib.util.module_from_spec(specification)
    token = loading_target.set(True)
    try:
        with suppress(RanWhileLoading):
            if specification.loader:
                specification.loader.exec_module(module)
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
        frames = [f for f in traceback.extract_tb(error.__traceback__) if f.name == "<module>"]
        where = f"{frames[0].filename}, line {frames[0].lineno}" if frames else place
        problem = str(error) if isinstance(error, TellwhyError) else describe_error(error)
        raise UsageError(f"Cannot load {where}: {problem}") from None


def _agent_in(module: ModuleType, name: str, place: str) -> "Agent":
    from tellwhy.agent import Agent

    agents = {key: value for key, value in vars(module).items() if isinstance(value, Agent)}
    if name in agents or (not name and len(agents) == 1):
        return agents[name or next(iter(agents))]
    if not agents:
        raise UsageError(f"{place} has no agent. Add `{name or 'agent'} = Agent(...)` to it.")
    problem = f"no agent named {name}" if name else "several agents"
    raise UsageError(
        f"{place} has {problem}. Give one of: {', '.join(f'{place}:{a}' for a in agents)}."
    )
