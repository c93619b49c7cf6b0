"""llama.cpp in this process: next-token odds, constrained writing and a prompt cache on disk."""

import ctypes
import hashlib
import json
import math
import os
import platform
import secrets
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass
from http.client import HTTPConnection, HTTPResponse
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import xllamacpp

from tellwhy.errors import ModelError
from tellwhy.threads import after_fork

CONTEXT_TOKENS = 8192
LONGEST_LINE = 512  # tokens

_abandoned: list["Engine"] = []  # those that this process inherited
_CANDIDATES = 40  # next tokens to look at when scoring choices
_NEGLIGIBLE = 0.002  # a branch less likely than this is not worth another pass
_SAVED_PREFIXES = 8


@dataclass(frozen=True)
class Token:
    text: str
    probability: float


@dataclass(frozen=True)
class Generation:
    tokens: list[Token]
    complete: bool

    @property
    def text(self) -> str:
        return "".join(token.text for token in self.tokens)


class Engine:
    """One loaded model. Hold `lock` through a decision, so that its prompt stays cached."""

    def __init__(self, weights: Path, cache: Path) -> None:
        self.lock = threading.Lock()
        self.inherited = False  # by a forked child, which has to load its own
        self._cache = cache
        self._key = secrets.token_urlsafe()  # the engine listens on a loopback port
        self._loaded = ""
        stat = weights.stat()
        self._identity = f"{weights}:{stat.st_size}:{stat.st_mtime_ns}:{xllamacpp.__version__}"
        cache.mkdir(parents=True, exist_ok=True)
        try:
            self._server = xllamacpp.Server(_parameters(weights, cache, self._key))
        except RuntimeError as error:
            raise ModelError(
                f"llama.cpp could not load {weights}. Check that it is a complete GGUF language "
                "model and that it fits in memory."
            ) from error
        self._address = urlsplit(self._server.listening_address).netloc
        after_fork(self, Engine._abandon)
        if _abandoned:  # its clean-up would free what it shares with the parent's engine
            _never_free(self._server)

    def warm(self, prefixes: Sequence[str]) -> None:
        """Load ever longer `prefixes` of the coming prompt, from disk if they were read before."""
        missing: list[str] = []
        for prefix in reversed(prefixes):
            if self._loaded.startswith(prefix) or self._restore(prefix):
                break
            missing.insert(0, prefix)
        for prefix in missing:
            self._post("/completion", self._prompt(prefix, n_predict=1))
            self._save(prefix)

    def score(self, prompt: str, choices: Sequence[str]) -> dict[str, float]:
        """Return each choice's probability of coming next, out of these choices alone."""
        odds = dict.fromkeys(choices, 0.0)
        branches = [("", 1.0)]
        while branches:
            start, reached = branches.pop()
            for token, probability in self._next_tokens(prompt + start):
                text, likelihood = start + token, reached * probability
                fitting = [c for c in choices if c.startswith(text) or text.startswith(c)]
                if len(fitting) > 1 and likelihood > _NEGLIGIBLE and text.strip():
                    branches.append((text, likelihood))
                elif text.strip():
                    for choice in fitting:
                        odds[choice] += likelihood / len(fitting)
        total = sum(odds.values())
        return {choice: odd / total if total else 1 / len(odds) for choice, odd in odds.items()}

    def score_words(self, prompt: str, words: Sequence[str], end: str) -> dict[str, float]:
        """Score each word as coming after a space and before `end`."""
        odds = self.score(prompt, [f" {word}{end}" for word in words])
        return dict(zip(words, odds.values(), strict=True))

    def generate(
        self, prompt: str, grammar: str, keep_going: Callable[[list[Token]], bool] = lambda _: True
    ) -> Generation:
        """Generate the likeliest text that `grammar` allows. Probabilities ignore the grammar."""
        tokens: list[Token] = []
        request = self._prompt(
            prompt, n_predict=LONGEST_LINE, n_probs=1, stream=True, grammar=grammar
        )
        for chunk in self._stream("/completion", request):
            if "error" in chunk:
                raise _engine_error(chunk)
            if chunk.get("stop"):
                return Generation(tokens, complete=chunk["stop_type"] == "eos")
            if chunk.get("content"):  # the engine holds back half a character
                odds = [entry["logprob"] for entry in chunk.get("completion_probabilities", ())]
                tokens.append(Token(chunk["content"], math.exp(sum(odds))))
                if not keep_going(tokens):
                    break
        return Generation(tokens, complete=False)

    def tokenize(self, text: str) -> list[int]:
        # Users' text stays text: a control token spelt out in it is not read as one.
        request = {"content": text, "add_special": True, "parse_special": False}
        tokens: list[int] = self._post("/tokenize", request)["tokens"]
        return tokens

    def _abandon(self) -> None:
        """Keep a forked child from llama.cpp's destructors, which wait for the parent's threads."""
        self.inherited = True
        _abandoned.append(self)
        _never_free(self._server)
        libc = ctypes.CDLL(None)
        if hasattr(libc, "on_exit"):  # glibc: end after Python's own clean-up, before that of C++
            libc.on_exit(libc._exit, None)

    def _next_tokens(self, prompt: str) -> list[tuple[str, float]]:
        reply = self._post("/completion", self._prompt(prompt, n_predict=1, n_probs=_CANDIDATES))
        entries = reply.get("completion_probabilities") or [{"top_logprobs": []}]
        return [
            (entry["token"], math.exp(entry["logprob"]))
            for entry in entries[0]["top_logprobs"]
            if entry["token"]
        ]

    def _prompt(self, text: str, **settings: Any) -> dict[str, Any]:
        self._loaded = text
        return {"prompt": self.tokenize(text), "temperature": 0, "cache_prompt": True, **settings}

    def _cache_file(self, prefix: str) -> Path:
        return self._cache / hashlib.sha256(f"{self._identity}\n{prefix}".encode()).hexdigest()

    def _restore(self, prefix: str) -> bool:
        file = self._cache_file(prefix)
        try:
            os.utime(file)
            self._loaded = ""
            self._post("/slots/0?action=restore", {"filename": file.name})
        except (OSError, ModelError):  # missing or damaged: read the prefix again
            return False
        self._loaded = prefix
        return True

    def _save(self, prefix: str) -> None:
        partial = self._cache / f"{secrets.token_hex(8)}.part"  # other engines share the folder
        with suppress(OSError, ModelError):  # a cache that cannot be written only costs time
            self._post("/slots/0?action=save", {"filename": partial.name})
            partial.replace(self._cache_file(prefix))
            files = sorted(self._cache.iterdir(), key=lambda file: file.stat().st_mtime)
            for stale in files[:-_SAVED_PREFIXES]:
                stale.unlink()

    def _post(self, path: str, body: dict[str, Any]) -> Any:
        with closing(HTTPConnection(self._address)) as connection:
            return json.load(self._send(connection, path, body))

    def _stream(self, path: str, body: dict[str, Any]) -> Iterator[Any]:
        with closing(HTTPConnection(self._address)) as connection:
            for line in self._send(connection, path, body):
                if line.startswith(b"data: "):
                    yield json.loads(line[6:])

    def _send(self, connection: HTTPConnection, path: str, body: dict[str, Any]) -> HTTPResponse:
        headers = {"Authorization": f"Bearer {self._key}", "Content-Type": "application/json"}
        connection.request("POST", path, json.dumps(body), headers)
        response = connection.getresponse()
        if response.status != 200:
            raise _engine_error(json.load(response))
        return response


def _never_free(server: object) -> None:
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(server))


def _engine_error(reply: dict[str, Any]) -> ModelError:
    return ModelError(f"The local engine refused the request: {reply['error']['message']}")


def _parameters(weights: Path, cache: Path, key: str) -> Any:
    parameters = xllamacpp.CommonParams()
    parameters.model.path = str(weights)
    parameters.hostnames = ["127.0.0.1"]
    parameters.api_keys = [key]
    parameters.ui = False
    parameters.verbosity = -1
    parameters.warmup = False
    parameters.n_ctx = CONTEXT_TOKENS
    parameters.n_parallel = 1
    parameters.cache_ram_mib = 0
    parameters.slot_save_path = f"{cache}{os.sep}"
    # We send plain text, so a chat template that the engine cannot parse must not stop it.
    parameters.use_jinja = False
    parameters.chat_template = "chatml"
    # On x86, repacking the weights slows every start and gains nothing.
    parameters.no_extra_bufts = platform.machine().lower() in ("x86_64", "amd64")
    if hasattr(os, "sched_getaffinity"):  # more threads than usable cores stall each other
        threads = min(parameters.cpuparams.n_threads, len(os.sched_getaffinity(0)))
        parameters.cpuparams.n_threads = parameters.cpuparams_batch.n_threads = threads
    return parameters
