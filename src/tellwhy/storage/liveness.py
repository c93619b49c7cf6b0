"""Name this process so that another one can tell whether it is running, frozen or gone."""

import functools
import hashlib
import os
import socket
from pathlib import Path
from typing import Literal

from tellwhy.text.recorded import english

State = Literal["running", "frozen", "gone", "unknown"]


def this_process() -> str:
    """Name this process in a lease: for people, then its start, its namespace and its id."""
    return _holder(os.getpid())


def describe(holder: str) -> str:
    return holder.partition("\n")[0]


def state_of(holder: str) -> State:
    """Tell the state of a lease's holder."""
    *_, started, namespace, process = holder.split("\n")
    if not namespace or namespace != _namespace():
        return "unknown"
    return _state(int(process), started)


def mark() -> str:
    """Name this process in an event, where a machine's name has no place."""
    return _mark(os.getpid())


def state_of_marked(mark: str) -> State:
    """Tell the state of the process that an event names."""
    namespace, process, started = mark.split(" ")
    if not _namespace() or namespace != _digest(_namespace()):
        return "unknown"
    return _state(int(process), started)


@functools.cache
def _holder(process: int) -> str:
    name = english(
        "process", "process {process} on {host}", process=process, host=socket.gethostname()
    )
    return f"{name}\n{_status(process)[1]}\n{_namespace()}\n{process}"


@functools.cache
def _mark(process: int) -> str:
    return f"{_digest(_namespace())} {process} {_status(process)[1]}"


def _state(process: int, started: str) -> State:
    """Probe a process. `started` tells it from a later one with its id; format 1 has none."""
    try:
        os.kill(process, 0)
    except ProcessLookupError:
        return "gone"
    except PermissionError:
        pass  # it is another user's
    letter, since = _status(process)
    if letter == "Z":  # a killed process lingers until its parent has noticed
        return "gone"
    if not (since and started.isdigit()):
        return "unknown"
    if since != started:
        return "gone"
    return "frozen" if letter in "Tt" else "running"


def _status(process: int) -> tuple[str, str]:
    """Return a process's state letter and its start in ticks since boot, from /proc."""
    try:
        fields = Path(f"/proc/{process}/stat").read_bytes().rpartition(b")")[2].decode().split()
    except OSError:
        return "", ""
    return fields[0], fields[19]


def _digest(namespace: str) -> str:
    return hashlib.sha256(namespace.encode()).hexdigest()[:12]


@functools.cache
def _namespace() -> str:
    """Name the scope within which a process id means one process. Only Linux tells."""
    try:
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        return f"{boot} {Path('/proc/self/ns/pid').readlink()}"
    except OSError:
        return ""
