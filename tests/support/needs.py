import os
import re
import shutil
import subprocess

import pytest

from support.servers import postgres_programs
from tellwhy.storage.db.postgres import OLDEST_SERVER

SMALLEST = "HuggingFaceTB/SmolLM2-135M-Instruct"


def skip_outside_ci(reason):
    (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


def program(*names):
    """From the PATH, to which `make test` adds what `make install-servers` has installed."""
    found = next(filter(None, map(shutil.which, names)), None)
    return found or skip_outside_ci(f"{names[0]} is not installed")


def postgres():
    folder = postgres_programs()
    for name in ("postgres", "initdb", "psql"):
        if not (folder and (folder / name).exists()):
            skip_outside_ci(f"{name} is not installed")
    version = subprocess.check_output([folder / "postgres", "--version"], text=True)
    if int(re.search(r"\d+", version)[0]) < OLDEST_SERVER:
        skip_outside_ci(f"{version.strip()} is older than {OLDEST_SERVER}")
