"""Start the command line as a fork of a process that has made its imports, which take a second."""

import gc
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

_free = []  # launchers, each of which runs one command at a time


def run(arguments, environment):
    try:
        launcher = _free.pop()
    except IndexError:
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        launcher = subprocess.Popen(
            [sys.executable, "-P", __file__], cwd=Path(__file__).parent, **pipes
        )
    with tempfile.TemporaryDirectory() as folder:
        outputs = [Path(folder, name) for name in ("out", "errors")]
        order = [arguments, environment, Path.cwd(), outputs]
        print(json.dumps(order, default=str), file=launcher.stdin, flush=True)
        code = int(launcher.stdout.readline())
        _free.append(launcher)
        return subprocess.CompletedProcess(
            arguments, code, *(one.read_text("utf-8") for one in outputs)
        )


def _serve():
    """Return only in a child, which then is as `python -m tellwhy` would have made it."""
    for line in sys.stdin:
        if child := os.fork():
            print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), flush=True)
            continue
        arguments, environment, folder, outputs = json.loads(line)
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        for number, file in enumerate(outputs, 1):
            os.dup2(os.open(file, os.O_WRONLY | os.O_CREAT | os.O_APPEND), number)
        os.environ.clear()
        os.environ.update(environment)
        os.chdir(folder)
        time.tzset()
        signal.alarm(600)
        sys.argv[1:], sys.path[:0] = arguments, [folder]
        return
    sys.exit()


if __name__ == "__main__":
    import psycopg  # noqa: F401

    from tellwhy.cli.app import main

    gc.freeze()  # so that no child copies it all to collect nothing
    _serve()
    main()
