"""Fetching weights, from a loopback stand-in for Hugging Face."""

import hashlib
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from support.provider import Loopback, respond

from tellwhy.models.local.find_weights import choose_gguf

WEIGHTS = b"GGUF" + bytes(range(256)) * 8000
FETCH = """
from tellwhy import TellwhyError
from tellwhy.models.local.find_weights import find_weights
from tellwhy.weights import hub
hub.time.sleep = lambda seconds: None
try:
    print(find_weights("maker/tiny"))
except TellwhyError as error:
    raise SystemExit(str(error))
"""


class Hub(Loopback):
    def __init__(self):
        self.content, self.cut_at, self.status, self.starts = WEIGHTS, None, 200, []

    def answer(self, handler):
        if handler.path.startswith("/api/"):
            files = [{"rfilename": f"tiny-{kind}.gguf"} for kind in ("F16", "Q4_K_M")]
            info = {"id": "maker/tiny", "sha": "a" * 40, "siblings": files}
            return respond(handler, self.status, {}, json.dumps(info).encode())
        assert handler.path.endswith("tiny-Q4_K_M.gguf")
        start = int(handler.headers.get("range", "bytes=0-")[6:-1])
        self.starts += [start] * (handler.command == "GET")
        headers = {"etag": hashlib.sha256(WEIGHTS).hexdigest(), "x-repo-commit": "a" * 40}
        sent = self.content[start : self.cut_at]
        return respond(handler, 206 if start else 200, headers, sent, len(WEIGHTS) - start)

    def fetch(self):
        place = {"HF_ENDPOINT": self.url, "HF_HOME": str(Path.cwd())}
        ours = {k: v for k, v in os.environ.items() if not k.startswith("HF_") or "TELEMETRY" in k}
        command = [sys.executable, "-c", FETCH]
        return subprocess.run(command, env=ours | place, capture_output=True, text=True)


@pytest.fixture
def hub():
    with Hub() as server:
        yield server


def test_an_interrupted_download_goes_on_where_it_stopped_and_happens_once(hub):
    hub.cut_at = 1_000_000
    assert "run again" in hub.fetch().stderr

    hub.cut_at, hub.starts = None, []
    fetched = hub.fetch()
    assert Path(fetched.stdout.strip()).read_bytes() == WEIGHTS
    assert hub.starts == [1_000_000] and "Downloading" in fetched.stderr

    hub.status = 500
    assert hub.fetch().stdout == fetched.stdout


def test_a_damaged_download_is_never_used(hub):
    hub.content = WEIGHTS[:-1] + b"!"
    assert "arrived damaged" in hub.fetch().stderr

    hub.content = WEIGHTS
    assert Path(hub.fetch().stdout.strip()).read_bytes() == WEIGHTS


def test_an_unknown_repository_gets_one_line(hub):
    hub.status = 404

    assert hub.fetch().stderr.startswith("Hugging Face answered 404 for maker/tiny. Check its name")


@pytest.mark.parametrize(
    ("wanted", "chosen"),
    [(None, ["m-Q4_0.gguf"]), ("q8", ["m-Q8_0-00001-of-00002.gguf", "m-Q8_0-00002-of-00002.gguf"])],
)
def test_one_build_is_chosen_with_all_its_shards(wanted, chosen):
    shards = [f"m-Q8_0-0000{n}-of-00002.gguf" for n in (1, 2)]

    assert choose_gguf(["README.md", "mmproj-Q4_K.gguf", "m-Q4_0.gguf", *shards], wanted) == chosen
