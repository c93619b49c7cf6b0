"""Ready rules for paths, commands and prompt injection. They stop a model's blunder, no more."""

import os
import re
from collections.abc import Iterator
from fnmatch import fnmatchcase
from typing import Any

from tellwhy.cel.parser import ConditionError
from tellwhy.text.json_text import flatten
from tellwhy.text.language import NP_

_LONGEST = 32_767  # characters, the most that any system takes

READY_RULES = {
    "protected-paths": {
        "when": "protected_path(args)",
        "then": "block",
        "reason": NP_("rule", "Files that hold accounts, keys or credentials are off limits."),
    },
    "destructive-commands": {
        "when": "destructive_command(args)",
        "then": "block",
        "reason": NP_("rule", "Commands that destroy data are not allowed."),
    },
    "untrusted-sources": {
        "when": "tool.effect != 'read' && untrusted_arguments() != []",
        "then": "ask",  # since paying a bill looks the same
        "reason": NP_(
            "rule", "A recipient, account, address or amount is only in a text that a tool read."
        ),
    },
}

_SYSTEM_FILES = ("passwd", "shadow", "gshadow", "master.passwd", "sudoers", "sudoers.d", "ssh")
_KEY_STORES = (".ssh", ".gnupg", ".aws", ".azure", ".kube", ".netrc", ".pgpass", ".git-credentials")
_WORD = re.compile(r"[^\s;|&<>()`=,]+")
_QUOTING = str.maketrans("", "", "\"'")
_LONGEST_PATH = 4096

_DISK_WIPES = re.compile(
    r"""
    (?:^|[\s/]) (?:mkfs(?:\.\w+)? | wipefs | shred | blkdiscard) \s+ (?:-|\S{0,200}[/.]\w)
    | (?:\bof=|>\s?) /dev/(?:sd|hd|vd|xvd|nvme|disk|mmcblk|mapper)
    """,
    re.VERBOSE,
)
_FORK_BOMB = re.compile(r"\b(\w{1,40})\(\)\{\1\|\1&|:\(\)\{:\|:&")
# A program, and a set of patterns that its words must all meet.
_DESTRUCTIVE = {
    "rm": [[r"-[dfiIv]*[rR][dfiIvrR]*|--r[a-z]*"]],
    "find": [[r"-delete"], [r"-exec(dir)?", r"(.*/)?rm"]],
    "git": [
        [r"reset", r"--hard"],
        [r"clean", r"-(?=.*f)[a-zA-Z]+|--force"],
        [r"push", r"-f|--force"],
    ],
    "chmod": [[r"-[a-z]*R[a-z]*|--recursive", r"/\*?"]],
    "chown": [[r"-[a-z]*R[a-z]*|--recursive", r"/\*?"]],
}


def inside(path: str, folder: str) -> bool:
    """Tell whether a path is in a folder, with links followed both before and after `..`."""
    root = _resolved(os.path.expanduser(folder))
    answers = {_within(place, root) for place in _real_paths(path)}
    if len(answers) > 1:
        raise ConditionError("the path is inside or outside depending on how a link is read")
    return answers.pop()


def _real_paths(path: str) -> set[str]:
    if len(path) > _LONGEST or "\0" in path:
        raise ConditionError("that is not a path")
    expanded = os.path.expanduser(path)
    readings = {expanded, os.path.abspath(expanded)} if ".." in path else {expanded}
    return set(map(_resolved, readings))


def protected_path(value: Any) -> bool:
    """Tell whether any text in `value` is a protected path, or has one among its words."""
    for text in _texts(value):
        words = _WORD.findall(text.translate(_QUOTING))
        if any(map(_is_protected, {text, *words})):
            return True
    return False


def destructive_command(value: Any) -> bool:
    """Tell whether any text in `value`, or all of them as one command, destroys data."""
    texts = list(_texts(value))
    return any(map(_destroys, {*texts, " ".join(texts)}))


def _within(place: str, root: str) -> bool:
    return place == root or place.startswith(root.rstrip(os.sep) + os.sep)


def _resolved(path: str) -> str:
    return os.path.normcase(os.path.realpath(path))


def _texts(value: Any) -> Iterator[str]:
    return (leaf for _, leaf in flatten(value) if isinstance(leaf, str))


def _is_protected(word: str) -> bool:
    if len(word) > _LONGEST_PATH or not word or "\0" in word:
        return False
    path = re.sub(r"^file:/*(?=/)|^@(?=[/~])", "", word).replace("\\", "/")
    found = {os.path.normpath(path)}
    if "/" in path or os.path.lexists(path):
        found |= _real_paths(path)
    for place in found:
        parts = place.lower().split("/")
        top = [part for part in parts if part not in ("", "..", "private")][:2]
        if top[:1] == ["etc"] and top[1:] and _may_match(top[1].rstrip("-"), _SYSTEM_FILES):
            return True
        if any(part.startswith(".") and _may_match(part, _KEY_STORES) for part in parts):
            return True
    return False


def _may_match(pattern: str, names: tuple[str, ...]) -> bool:
    """Tell whether a shell's glob fits a name. One with no letter in it aims at nothing."""
    if "*" not in pattern and "?" not in pattern:
        return pattern in names
    return any(map(str.isalpha, pattern)) and any(fnmatchcase(name, pattern) for name in names)


def _destroys(text: str) -> bool:
    plain = text.replace("\\\n", "").translate(_QUOTING).replace("\\", "")
    if _DISK_WIPES.search(plain) or _FORK_BOMB.search("".join(plain.split())):
        return True
    for command in re.split(r"[;|&\n()`]", plain):
        words = command.split()
        # The program may stand anywhere: after sudo, env, xargs or `sh -c`.
        programs = [word.rpartition("/")[2].lower() for word in words]
        for program in _DESTRUCTIVE.keys() & programs:
            rest = set(words[programs.index(program) + 1 :])
            for patterns in _DESTRUCTIVE[program]:
                if all(any(re.fullmatch(one, word) for word in rest) for one in patterns):
                    return True
    return False
