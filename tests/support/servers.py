"""Real servers on loopback. Run this file to have PostgreSQL and Temporal for development."""

import os
import re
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
from urllib.request import urlopen

import psycopg

PASSWORD = "s3cret-pass"


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def postgres_programs():
    """The folder of the server on the PATH, or else of Debian's newest, which is not on it."""
    if found := shutil.which("postgres"):
        return Path(found).resolve().parent
    return max(
        (one.parent for one in Path("/usr/lib/postgresql").glob("*/bin/postgres")), default=None
    )


def restore(dump, url):
    """Load what pg_dump wrote, less what an older server or one without pgvector cannot take."""
    dump = re.sub(rb"(?m)^(SET transaction_timeout|\\restrict|\\unrestrict) .*", b"", dump)
    with psycopg.connect(url) as connection:
        if not _has_pgvector(connection):
            dump = re.sub(rb"(?m)^(CREATE|COMMENT ON) EXTENSION .*", b"", dump)
            dump = dump.replace(b"public.halfvec", b"bytea")
    command = [postgres_programs() / "psql", "--no-psqlrc", "--set=ON_ERROR_STOP=1", url]
    subprocess.run(command, input=dump, check=True, stdout=subprocess.DEVNULL)


def _has_pgvector(connection):
    query = """SELECT FROM pg_available_extensions
        WHERE name = 'vector' AND string_to_array(default_version, '.')::int[] >= '{0,7}'"""
    return bool(connection.execute(query).rowcount)


def _memory_folder():
    """A folder in memory, if there is room. Deleting the databases from disk can take a minute."""
    shared = Path("/dev/shm")
    roomy = os.access(shared, os.W_OK) and shutil.disk_usage(shared).free > 8 * 2**30
    return shared if roomy else None


class Server:
    def __init__(self, port=None, *, under=None):
        self.port = port or free_port()
        self.folder = Path(tempfile.mkdtemp(prefix="tellwhy-server-", dir=under))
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


class LlamaServer(Server):
    CRASH = signal.SIGKILL

    def __init__(self, program, weights):
        super().__init__()
        self.url = f"http://127.0.0.1:{self.port}"
        template = Path(__file__).with_name("tools.jinja")
        self._command = [program, "--model", weights, "--jinja", "--chat-template-file", template]

    def start(self):
        options = ["--temp", "0", "--ctx-size", "1024", "--parallel", "1", "--threads", "1"]
        self._launch([*self._command, *options, "--host", "127.0.0.1", "--port", str(self.port)])

    def _answers(self):
        with suppress(OSError):
            return urlopen(f"{self.url}/health").status == 200


class Postgres(Server):
    """The role `tellwhy` owns each database. It is a superuser only to create pgvector, if any."""

    CRASH = signal.SIGQUIT

    def __init__(self, port=None, *, fsync=True):
        super().__init__(port, under=None if fsync else _memory_folder())
        self.fsync = fsync
        self.programs = postgres_programs()

    def start(self):
        data, options = self.folder / "data", {"cwd": self.folder}
        if os.geteuid() == 0:  # it refuses to run as root
            shutil.chown(self.folder, "nobody")
            options["user"] = "nobody"
        if new := not data.exists():
            (self.folder / "password").write_text(PASSWORD)
            making = ["-U", "admin", "-A", "scram-sha-256", "--pwfile=password", "--no-sync"]
            command = [self.programs / "initdb", data, *making, "-E", "UTF8", "--no-locale"]
            subprocess.run(command, check=True, stdout=subprocess.DEVNULL, **options)
        listening = ["-p", str(self.port), "-h", "127.0.0.1", "-k", "", "-N", "300"]
        syncing = ["-c", f"fsync={self.fsync}"]
        self._launch([self.programs / "postgres", "-D", data, *listening, *syncing], **options)
        if new:
            self._make_roles()

    def url(self, name="postgres", role="tellwhy"):
        return f"postgresql://{role}:{PASSWORD}@127.0.0.1:{self.port}/{name}"

    def database(self, name=None, owner="tellwhy"):
        """The URL of a new, empty one."""
        name = name or f"journal_{secrets.token_hex(4)}"
        with self._admin() as admin:
            admin.execute(f"CREATE DATABASE {name} OWNER {owner}")
        return self.url(name, owner)

    def _make_roles(self):
        with self._admin() as admin:
            self.has_pgvector = _has_pgvector(admin)
            rank = "SUPERUSER" if self.has_pgvector else "NOSUPERUSER"
            admin.execute(f"CREATE ROLE tellwhy LOGIN {rank} PASSWORD '{PASSWORD}'")
            admin.execute(f"CREATE ROLE ordinary LOGIN PASSWORD '{PASSWORD}'")
            admin.execute("ALTER DATABASE postgres OWNER TO tellwhy")

    def _admin(self):
        return psycopg.connect(self.url(role="admin"), autocommit=True)

    def _answers(self):
        with suppress(psycopg.OperationalError), self._admin():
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
    if not (postgres_programs() and shutil.which("temporal")):
        sys.exit("postgres and temporal are not on the PATH. Run this with: make servers")
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with suppress(KeyboardInterrupt), ExitStack() as running:
        print(f"export TELLWHY_DB={running.enter_context(Postgres()).database('tellwhy')}")
        print(f"export TEMPORAL_ADDRESS={running.enter_context(Temporal()).address}")
        print("# Ctrl-C stops both servers and deletes their data.", flush=True)
        signal.pause()
