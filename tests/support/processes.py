"""Wait for another process, and kill it at a chosen moment."""

import subprocess
import sys
import time
from pathlib import Path

from support.flows import made


def until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def killed_inside(tool, *arguments):
    hold = Path(f"hold-{tool}")
    hold.touch()
    process = subprocess.Popen([sys.executable, "-m", "tellwhy", *arguments])
    try:
        until(lambda: tool in made())
    finally:
        process.kill()
        process.wait()
        hold.unlink()
