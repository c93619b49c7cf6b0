"""A result is recorded whole, or as an error that says why not."""

import asyncio
import functools
import io
import itertools
import json
import sqlite3
import threading
from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass
from datetime import date
from decimal import Decimal
from ipaddress import ip_network
from pathlib import Path
from types import MappingProxyType, SimpleNamespace
from typing import Any
from uuid import UUID

import httpx2
import numpy as np
import pandas as pd
import pytest
from pydantic import BaseModel, Field, SecretStr
from support.journal import column, errors, sql
from support.shop import scripted

from tellwhy import ToolError, tool
from tellwhy.testing import call


class Box(BaseModel):
    held: Any = Field(serialization_alias="Held")
    key: SecretStr = SecretStr("hush")


class Stream(BaseModel):
    numbers: Iterable[int]


@dataclass
class Reading:
    values: Any


class Order:
    def __init__(self):
        self.id, self._total, self._session = "A-100", Decimal(80), threading.Lock()
        self.lines = [SimpleNamespace(order=self)]

    @property
    def total(self):
        return self._total


class Slotted:
    __slots__ = ("unset", "x")

    def __init__(self):
        self.x = np.int8(1)


class ObjectId:
    def __init__(self):
        self.binary = b"\xff"

    def __str__(self):
        return "65f1"


class Table:
    """A frame of the polars kind."""

    def to_dicts(self):
        return [{"on": date(2026, 1, 2)}]

    def __str__(self):
        return "shape: (1, 1) …"


class Abbreviated:
    def __len__(self):
        return 2000

    def __repr__(self):
        return "Abbreviated([0, 1, ..., 1999])"


def query(statement, rows=None):
    db = sqlite3.connect(":memory:")
    db.execute("CREATE TABLE paid (amount)")
    db.row_factory = rows
    return db.execute(statement)


async def each(*items):
    for item in items:
        yield item


async def for_ever():
    while True:
        yield 1


def written():
    file = io.StringIO()
    file.write("a,b\n")
    return file


def opened():
    Path("notes").write_text("one\ntwo\n")
    return Path("notes").open("rb")


def as_async(function):
    async def make():
        return function()

    return make


def made(function, **settings):
    """The status and the value of each result."""
    scripted(call("make"), "Done.", tools=[tool(function, name="make", **settings)]).run("Go")
    rows = sql("SELECT facts, body FROM events WHERE kind = 'result' ORDER BY seq")
    return [(json.loads(facts)["status"], json.loads(body)["value"]) for facts, body in rows]


DAYS = ["2026-01-02", None]
RESULTS = [
    (lambda: None, None),
    (lambda: {date(2026, 3, 10): Decimal("1.10"), (1, 2): 3}, {"2026-03-10": "1.10", "1,2": 3}),
    (lambda: [float("nan"), (1, 2), {3}, deque([4])], ["NaN", [1, 2], [3], [4]]),
    (lambda: [Path("a"), ObjectId(), ip_network("10.0.0.0/8")], ["a", "65f1", "10.0.0.0/8"]),
    (lambda: UUID(int=0), "00000000-0000-0000-0000-000000000000"),
    (lambda: {"text": "é".encode(), "raw": b"\xff"}, {"text": "é", "raw": r"b'\xff'"}),
    (lambda: np.arange(2000), list(range(2000))),
    (lambda: {np.int64(5): np.bool_(False), "x": np.float32("nan")}, {"5": False, "x": "NaN"}),
    (lambda: [np.array(3), np.longdouble(1.5), np.eye(1)], [3, "1.5", [[1.0]]]),
    (lambda: np.ma.array([1, 2], mask=[0, 1]), [1, None]),
    (lambda: np.array(DAYS, "M8[ns]"), ["2026-01-02T00:00:00.000000000", None]),
    (lambda: np.timedelta64(5, "ns"), "5 nanoseconds"),
    (lambda: np.array([(1, DAYS[0])], [("n", "i4"), ("on", "M8[D]")]), [{"n": 1, "on": DAYS[0]}]),
    (lambda: pd.DataFrame({"n": range(100)}), [{"n": n} for n in range(100)]),
    (
        lambda: pd.DataFrame({"on": pd.to_datetime(DAYS), "n": pd.array([1, None])}),
        [{"on": "2026-01-02T00:00:00", "n": 1}, {"on": None, "n": None}],
    ),
    (lambda: pd.DataFrame({"n": [5]}, index=["a"]), [{"index": "a", "n": 5}]),
    (
        lambda: pd.DataFrame({"a": [0], "b": ["x"], "n": [5]}).groupby(["a", "b"]).sum(),
        [{"a": 0, "b": "x", "n": 5}],
    ),
    (lambda: [pd.Series([5, 6]), pd.Series({"a": 5}), pd.Index(["a"])], [[5, 6], {"a": 5}, ["a"]]),
    (lambda: pd.Series([5, 6], index=["a", "a"]), [["a", 5], ["a", 6]]),
    (lambda: pd.to_datetime(DAYS, utc=True), ["2026-01-02T00:00:00Z", None]),
    (lambda: pd.DataFrame({"n": [1]}).dtypes, {"n": "int64"}),
    (lambda: Table(), [{"on": "2026-01-02"}]),
    (lambda: {"rows": query("SELECT 4711 AS total")}, {"rows": [{"total": 4711}]}),
    (lambda: query("SELECT * FROM paid"), []),
    (lambda: query("SELECT 1 AS total", sqlite3.Row).fetchone(), {"total": 1}),
    (lambda: query("SELECT 1 AS id, 2 AS id", sqlite3.Row), [[["id", 1], ["id", 2]]]),
    (lambda: query("INSERT INTO paid VALUES (80)"), {"rowcount": 1, "lastrowid": 1}),
    (lambda: (range(n) for n in (1, 2)), [[0], [0, 1]]),
    (lambda: [map(str, [1]), filter(None, [0, 1]), zip("a", "b")], [["1"], [1], [["a", "b"]]]),  # noqa: B905
    (lambda: [{"a": 1}.items(), MappingProxyType({"a": 1})], [[["a", 1]], {"a": 1}]),
    (lambda: {"all": each(1, each(np.int8(2)), iter([3]))}, {"all": [1, [2], [3]]}),
    (lambda: [written(), opened()], ["a,b\n", "one\ntwo\n"]),
    (lambda: httpx2.Response(201, text="made"), {"status_code": 201, "text": "made"}),
    (lambda: Box(held=date(2026, 1, 2)), {"Held": "2026-01-02", "key": "**********"}),
    (lambda: Box(held=[np.arange(2), b"\xff"]), {"Held": [[0, 1], r"b'\xff'"], "key": "*" * 10}),
    (lambda: Box(held=pd.NaT), {"Held": None, "key": "**********"}),
    (lambda: Reading(each(Slotted())), {"values": [{"x": 1}]}),
    (Order, {"id": "A-100", "total": "80", "lines": [{"order": "(the Order that holds this)"}]}),
]


@pytest.mark.parametrize("kind", [lambda make: lambda: make(), as_async], ids=["sync", "async"])
@pytest.mark.parametrize(("result", "recorded"), RESULTS)
def test_a_result_is_recorded_as_its_data(result, recorded, kind):
    assert made(kind(result)) == [("ok", recorded)]


def failing(error):
    yield "first"
    raise error


@pytest.mark.parametrize(
    ("result", "said"),
    [
        (lambda: object(), "type object"),
        (lambda: {"deep": [SimpleNamespace(db=sqlite3.connect(":memory:"))]}, "sqlite3.Connection"),
        (lambda: [print], "builtin_function_or_method"),
        (lambda: Abbreviated(), "Abbreviated"),
        (lambda: functools.reduce(lambda inner, _: [inner], range(100_000), []), "RecursionError"),
        (lambda: itertools.count(), "more than 1,000 items"),
        (lambda: Stream(numbers=itertools.count()), "more than 1,000 items"),
        (lambda: for_ever(), "more than 1,000 items"),
        (lambda: itertools.repeat("x" * 10**6), "more than 32,000,000 characters"),
        (lambda: failing(OSError("The database went away.")), "The database went away."),
        (lambda: failing(ConnectionRefusedError()), "ConnectionRefusedError"),
        (lambda: failing(ToolError("Busy.", retryable=True)), "Busy."),
    ],
)
def test_a_write_whose_result_cannot_be_read_is_not_made_again(result, said, monkeypatch):
    monkeypatch.setattr("tellwhy.tools.results.MOST_ITEMS", 1000)
    paid = []

    def pay():
        paid.append("gateway")
        return result()

    def backup():
        paid.append("backup")

    ((status, value),) = made(pay, retries=2, fallback=backup)

    assert (status, paid, value["error"]["retryable"]) == ("error", ["gateway"], False)
    assert said in value["error"]["message"] and "make ran" in value["error"]["message"]
    assert "unsure" in column("SELECT facts FROM events WHERE kind = 'result'")[0]


def test_a_read_whose_generator_fails_is_retried(monkeypatch):
    monkeypatch.setattr("tellwhy.runtime.environment.backoff", lambda _: 0)
    attempts = [failing(ConnectionResetError()), iter([1, 2])]

    assert made(lambda: attempts.pop(0), effect="read", retries=1) == [("ok", [1, 2])]


@pytest.mark.parametrize("kind", [lambda make: make, as_async], ids=["sync", "async"])
def test_a_generator_is_drained_off_the_loop_and_no_further_than_its_timeout(kind):
    go_on, closed, paid = threading.Event(), threading.Event(), []

    def payments():
        try:
            for number in range(5):
                go_on.wait(30)
                paid.append(number)
                yield number
        finally:
            closed.set()

    ((status, _),) = made(kind(lambda: payments()), timeout=0.5)

    go_on.set()
    assert status == "unknown" and closed.wait(30) and paid == [0]


def test_an_async_generator_is_under_the_timeout():
    async def stalling():
        yield 1
        await asyncio.Event().wait()

    made(lambda: stalling(), effect="read", timeout=0.05)

    assert [error["kind"] for error in errors()] == ["timeout"]


@pytest.mark.parametrize(
    ("lookup", "statuses"),
    [
        (lambda: query("SELECT * FROM paid"), ["unknown"]),
        (lambda: pd.DataFrame(), ["unknown"]),
        (lambda: Decimal(0), ["unknown"]),
        (lambda: query("SELECT 80 AS amount"), ["unknown", "ok"]),
        (lambda: np.array([1, 2]), ["unknown", "ok"]),
    ],
)
def test_a_reconcile_function_that_finds_no_rows_confirms_nothing(lookup, statuses):
    def pay():
        raise TimeoutError

    assert [status for status, _ in made(pay, reconcile=lookup)] == statuses
