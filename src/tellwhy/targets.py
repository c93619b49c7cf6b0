"""Find the agent that a TARGET names."""

import copy
import importlib
import os
import pkgutil
from collections.abc import Callable
from pathlib import Path
from types import ModuleType

from tellwhy import examples
from tellwhy.agent import Agent
from tellwhy.agent_locator import import_file, import_module
from tellwhy.errors import UsageError
from tellwhy.external.gate import Gate
from tellwhy.models.names import Models
from tellwhy.storage.db.location import Db, locate
from tellwhy.text.display import did_you_mean
from tellwhy.text.files import path_of
from tellwhy.workflow.workflow import Workflow


def load(target: str, model: Models | None = None, db: Db | None = None) -> Agent:
    """Load a target's agent. `file.py:name` needs no name if the file has one agent."""
    known_as, journal = absolute(target), db and locate(db)  # importing may change the folder
    agent = copy.copy(_find(target))
    agent._runner = agent._runner.launched(known_as, model, journal)
    return agent


def absolute(target: str) -> str:
    """Return the target with its file's path made absolute."""
    return _respelt(target, lambda file: str(path_of(file).absolute()))


def relative(target: str) -> str:
    """Return the target with its file's path made relative to the working folder."""
    return _respelt(target, lambda file: Path(os.path.relpath(file)).as_posix())


def _respelt(target: str, spell: Callable[[str], str]) -> str:
    place, name = _parts(target)
    if not _is_file(place):
        return target
    return f"{spell(place)}:{name}" if name else spell(place)


def _parts(target: str) -> tuple[str, str]:
    if _is_file(target):
        return target, ""
    place, _, name = target.rpartition(":")
    return place, name


def _is_file(place: str) -> bool:
    return place.lower().endswith((".py", ".yaml", ".yml"))


def _find(target: str) -> Agent:
    bundled = [module.name for module in pkgutil.iter_modules(examples.__path__)]
    if target in bundled:
        return _agent_in(importlib.import_module(f"{examples.__name__}.{target}"), "agent", target)
    place, name = _parts(target)
    if place.lower().endswith(".py"):
        return _agent_in(import_file(path_of(place)), name, place)
    if _is_file(place):
        return Workflow.load(place)
    if not all(part.isidentifier() for part in place.split(".")):
        files = [file.name for file in Path().iterdir() if _is_file(file.name)]
        raise UsageError(
            f"Unknown target {target!r}. Give file.py:name, module:name, a workflow's YAML file or "
            f"a bundled example: {', '.join(bundled)}.{did_you_mean(target, [*bundled, *files])}"
        )
    return _agent_in(import_module(place), name, place)


def _agent_in(module: ModuleType, name: str, place: str) -> Agent:
    agents = {key: value for key, value in vars(module).items() if isinstance(value, Agent)}
    if name in agents or (not name and len(agents) == 1):
        return agents[name or next(iter(agents))]
    if not agents and any(isinstance(value, Gate) for value in vars(module).values()):
        raise UsageError(
            f"{place} has a Gate, whose agent only its own framework can run. A gate checks its "
            "policy against the tools by itself, before the model's first request."
        )
    if not agents:
        raise UsageError(f"{place} has no agent. Add `{name or 'agent'} = Agent(...)` to it.")
    problem = f"no agent named {name}" if name else "several agents"
    raise UsageError(
        f"{place} has {problem}. Give one of: {', '.join(f'{place}:{a}' for a in agents)}."
    )
