"""Name this process so that another one can tell, at once, when it has died."""

import functools
import os
import socket
from pathlib import Path


def this_process() -> str:
    return f"process {os.getpid()} on {socket.gethostname()}\n{_namespace()}\n{os.getpid()}"


def describe(holder: str) -> str:
    return holder.partition("\n")[0]


def has_died(holder: str) -> bool:
    """False wherever that cannot be proved. Its lease then has to lapse."""
    namespace, process = holder.split("\n")[-2:]
    if not namespace or namespace != _namespace():
        return False
    try:
        os.kill(int(process), 0)
        # A killed process lingers as a zombie until its parent has noticed.
        return Path(f"/proc/{process}/stat").read_bytes().rpartition(b")")[2].split()[0] == b"Z"
    except OSError as error:
        return isinstance(error, ProcessLookupError)


@functools.cache
def _namespace() -> str:
    """Within which a process id means one process. Only Linux tells."""
    try:
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        return f"{boot} {Path('/proc/self/ns/pid').readlink()}"
    except OSError:
        return ""
