"""Where a path really leads."""

import os

from tellwhy.cel.syntax import ConditionError

_LONGEST = 32_767  # characters, the most that any system takes


def inside(path: str, folder: str) -> bool:
    """A tool may follow links before it removes `..`, or after. Both must give one answer."""
    root = _resolved(os.path.expanduser(folder))
    answers = {_within(place, root) for place in places(path)}
    if len(answers) > 1:
        raise ConditionError("the path is inside or outside depending on how a link is read")
    return answers.pop()


def places(path: str) -> set[str]:
    if len(path) > _LONGEST or "\0" in path:
        raise ConditionError("that is not a path")
    expanded = os.path.expanduser(path)
    readings = {expanded, os.path.abspath(expanded)} if ".." in path else {expanded}
    return set(map(_resolved, readings))


def _within(place: str, root: str) -> bool:
    return place == root or place.startswith(root.rstrip(os.sep) + os.sep)


def _resolved(path: str) -> str:
    return os.path.normcase(os.path.realpath(path))
