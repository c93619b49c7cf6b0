"""Wait for another process, and kill it at a chosen moment."""

import subprocess
import sys
import time
from pathlib import Path

from support.flows import made


def until(condition, process=None):
    """Wait for a condition. Fail at once if the `process` that is to bring it about has ended."""
    deadline = time.monotonic() + 60
    while True:
        ended = process is not None and process.poll() is not None
        if condition():
            return
        assert not ended, f"The process ended with {process.returncode}."
        assert time.monotonic() < deadline
        time.sleep(0.01)


def killed_inside(tool, *arguments):
    hold = Path(f"hold-{tool}")
    hold.touch()
    process = subprocess.Popen([sys.executable, "-m", "tellwhy", *arguments])
    try:
        until(lambda: tool in made(), process)
    finally:
        process.kill()
        process.wait()
        hold.unlink()
