"""Load a user's code, without letting it run an agent as it loads."""

import importlib.util
import os
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib.machinery import ModuleSpec
from itertools import count
from pathlib import Path
from types import ModuleType

from tellwhy.core.errors import TellwhyError, UsageError
from tellwhy.core.wording import describe_error
from tellwhy.runtime.launch import RanWhileLoading, loading_target


def import_module(name: str) -> ModuleType:
    sys.path.insert(0, str(Path.cwd()))
    with _loading(name):
        if name not in sys.modules:
            if not (specification := importlib.util.find_spec(name)):
                raise ModuleNotFoundError(name=name)
            _execute(specification)
    return sys.modules[name]


def import_file(file: Path) -> ModuleType:
    taken = (f"{file.stem} ({number})" if number else file.stem for number in count())
    name = next(name for name in taken if name not in sys.modules)
    specification = importlib.util.spec_from_file_location(name, file.absolute())
    if not (os.path.isfile(file) and specification and specification.loader):  # noqa: PTH113
        raise UsageError(f"There is no file {file}. Check its path.")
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
        frames = traceback.extract_tb(error.__traceback__)
        file = next((frame.filename for frame in frames if frame.name == "<module>"), None)
        lines = [frame.lineno for frame in frames if frame.filename == file]
        where = f"{file}, line {lines[-1]}" if file else place
        problem = str(error) if isinstance(error, TellwhyError) else describe_error(error)
        raise UsageError(f"Cannot load {where}: {problem}") from None
