"""Real PostgreSQL and Temporal servers on loopback. Run this file to have both for development."""

import os
import secrets
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, suppress
from pathlib import Path

import psycopg

PASSWORD = "s3cret-pass"


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


class Server:
    def __init__(self, port=None):
        self.port = port or free_port()
        self.folder = Path(tempfile.mkdtemp(prefix="tellwhy-server-"))
        self.process = None

    def __enter__(self):
        try:
            self.start()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        self.stop()
        shutil.rmtree(self.folder, ignore_errors=True)

    def stop(self):
        """With no time to finish anything, as in a crash."""
        if self.process and self.process.poll() is None:
            self.process.send_signal(self.CRASH)
            self.process.wait()

    def _launch(self, command, **options):
        log, deadline = self.folder / "log", time.monotonic() + 90
        with log.open("ab") as out:
            self.process = subprocess.Popen(command, stdout=out, stderr=out, **options)
        while not self._answers():
            assert self.process.poll() is None and time.monotonic() < deadline, log.read_text()
            time.sleep(0.1)


class Postgres(Server):
    CRASH = signal.SIGQUIT

    def start(self):
        data, options = self.folder / "data", {"cwd": self.folder}
        if os.geteuid() == 0:  # it refuses to run as root
            shutil.chown(self.folder, "nobody")
            options["user"] = "nobody"
        programs = Path(shutil.which("postgres")).resolve().parent
        if not data.exists():
            (self.folder / "password").write_text(PASSWORD)
            making = ["-U", "tellwhy", "-A", "scram-sha-256", "--pwfile=password", "--no-sync"]
            command = [programs / "initdb", data, *making, "-E", "UTF8", "--no-locale"]
            subprocess.run(command, check=True, stdout=subprocess.DEVNULL, **options)
        listening = ["-p", str(self.port), "-h", "127.0.0.1", "-k", "", "-N", "300"]
        self._launch([programs / "postgres", "-D", data, *listening], **options)

    def url(self, name="postgres"):
        return f"postgresql://tellwhy:{PASSWORD}@127.0.0.1:{self.port}/{name}"

    def database(self, name=None):
        """The URL of a new, empty one."""
        name = name or f"journal_{secrets.token_hex(4)}"
        with psycopg.connect(self.url(), autocommit=True) as connection:
            connection.execute(f"CREATE DATABASE {name}")
        return self.url(name)

    def _answers(self):
        with suppress(psycopg.OperationalError), psycopg.connect(self.url()):
            return True
        return False


class Temporal(Server):
    CRASH = signal.SIGKILL

    @property
    def address(self):
        return f"127.0.0.1:{self.port}"

    def start(self):
        """It keeps everything in memory, so a restart loses every workflow."""
        listening = ["--ip", "127.0.0.1", "--port", str(self.port), "--headless"]
        self._launch(["temporal", "server", "start-dev", *listening, "--log-level", "error"])

    def command(self, *arguments):
        command = ["temporal", *arguments, "--address", self.address]
        return subprocess.run(command, capture_output=True, text=True, timeout=60)

    def _answers(self):
        return not self.command("workflow", "count").returncode


if __name__ == "__main__":
    if not (shutil.which("postgres") and shutil.which("temporal")):
        sys.exit("postgres and temporal are not on the PATH. Run this with: make servers")
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with suppress(KeyboardInterrupt), ExitStack() as running:
        print(f"export TELLWHY_DB={running.enter_context(Postgres()).database('tellwhy')}")
        print(f"export TEMPORAL_ADDRESS={running.enter_context(Temporal()).address}")
        print("# Ctrl-C stops both servers and deletes their data.", flush=True)
        signal.pause()
