"""Send runs elsewhere. This only reads the journal, so no collector can slow or fail a run."""

import os
from collections.abc import Callable, Iterator, Sequence
from datetime import UTC, datetime, timedelta
from hashlib import sha256
from pathlib import Path
from urllib.parse import unquote, urlsplit

from tellwhy.errors import Undelivered, UsageError
from tellwhy.events.event import timestamp
from tellwhy.events.state import RunState
from tellwhy.storage.hash_chain import decode_row
from tellwhy.storage.rollups import OPEN
from tellwhy.storage.store import Store, skip_damaged
from tellwhy.text.files import host_of
from tellwhy.text.json_text import dumps

Send = Callable[[bytes], None]

_FORMATS = ("otlp", "jsonl")
_SETTLING = timedelta(seconds=2)  # a run shows up a little after the time that it bears
_BATCH = 20  # runs
_ENDED = f"""SELECT id, changed_at FROM summaries WHERE is_child = 0 AND NOT ({OPEN})
    AND changed_at > ? AND changed_at <= ? ORDER BY changed_at"""


class Exporter:
    def __init__(self, store: Store, format: str, *, content: bool) -> None:
        if format not in _FORMATS:
            raise UsageError(f"The format is otlp or jsonl, not {format!r}.")
        self._store = store
        self._encode = self._spans if format == "otlp" else self._lines
        self._content = content

    def ended(self, since: str = "") -> list[str]:
        return [row[0] for row in self._store.select(_ENDED, since, timestamp())]

    def export(self, ids: Sequence[str], send: Send, damaged: list[str] | None = None) -> list[str]:
        """Send those that are intact, and return their ids."""
        sent: list[str] = []
        for at in range(0, len(ids), _BATCH):
            if runs := [*skip_damaged(self._store.load, ids[at : at + _BATCH], damaged)]:
                send(self._encode(runs))
                sent += (run.id for run in runs)
        return sent

    def catch_up(self, destination: str, since: str, send: Send) -> None:
        """Send what has ended since this destination last took something."""
        mark = f"exported to {sha256(os.fsencode(destination)).hexdigest()[:16]}"
        after = max(self._store.setting(mark, default=since), since)
        rows = self._store.select(_ENDED, after, timestamp(datetime.now(UTC) - _SETTLING))
        for at in range(0, len(rows), _BATCH):
            batch, following = rows[at : at + _BATCH], rows[at + _BATCH : at + _BATCH + 1]
            self.export([row[0] for row in batch], send)
            if not following or following[0][1] > batch[-1][1]:
                self._store.set(mark, batch[-1][1])

    def _spans(self, runs: list[RunState]) -> bytes:
        try:
            from tellwhy.monitoring.otel_spans import request_of
        except ImportError:
            raise UsageError(
                "OTLP needs protobuf. Install tellwhy with the extra [otlp]."
            ) from None
        return request_of(runs, content=self._content)

    def _lines(self, runs: list[RunState]) -> bytes:
        return "".join(
            line for run in runs for one in run.team() for line in self._of(one)
        ).encode()

    def _of(self, run: RunState) -> Iterator[str]:
        """Yield a run's log lines. A body is one text, or a tool's fields would fill the index."""
        agent = run.start.agent
        for row in self._store.verified_rows(run.id):
            event = decode_row(row._replace(body=None))
            line = {"@timestamp": row.time, "id": f"{run.id}-{row.seq}", "run_id": run.id}
            place = {"agent": agent, "seq": row.seq, "step": row.step, "kind": row.kind}
            if call := run.calls.get(getattr(event, "call", None) or ""):
                event.facts["tool"] = call.tool if self._content else call.listed_tool
            facts = {"facts": event.facts}
            yield dumps(line | place | facts | ({"body": row.body} if self._content else {})) + "\n"


def appending(file: Path) -> Send:
    def send(data: bytes) -> None:
        try:
            with file.open("ab") as stream:
                stream.write(data)
        except OSError as error:
            raise UsageError(f"Cannot write {file}: {error.strerror}.") from None

    return send


def posting(url: str) -> Send:
    """Headers are those of `OTEL_EXPORTER_OTLP_HEADERS`. The address may be a secret."""
    import httpx2

    if not host_of(url):
        raise UsageError("Give the collector's address for HTTP, such as http://localhost:4318.")
    parts = urlsplit(url)
    address = url if parts.path.strip("/") else parts._replace(path="/v1/traces").geturl()
    pairs = (
        one.partition("=") for one in os.environ.get("OTEL_EXPORTER_OTLP_HEADERS", "").split(",")
    )
    headers = {name.strip(): unquote(value.strip()) for name, _, value in pairs if name.strip()}

    def send(data: bytes) -> None:
        kind = {"Content-Type": "application/x-protobuf"}
        try:
            response = httpx2.post(address, content=data, headers=headers | kind, timeout=10)
            problem = None if response.is_success else f"HTTP {response.status_code}"
        except (httpx2.HTTPError, httpx2.InvalidURL, ValueError) as error:
            problem = type(error).__name__
        if problem:
            raise Undelivered(
                f"The collector at {parts.hostname} did not take the runs: {problem}."
            )

    return send
