"""A count means the same in SQL, `stats`, the overview and /metrics, whatever happens to a run."""

import json
import os
import random
import time
from collections import Counter
from contextlib import suppress
from dataclasses import replace
from datetime import datetime, timedelta
from pathlib import Path

import pytest
from prometheus_client.parser import text_string_to_metric_families
from support.governed import policy
from support.journal import column, restore, sql
from support.shop import lookup_order, scripted
from support.showcase import clerk

from tellwhy import Agent, Journal, TellwhyError, ToolError
from tellwhy.errors import ModelError
from tellwhy.events.model_protocol import Usage
from tellwhy.monitoring.prometheus import exposition
from tellwhy.storage.db import migrations
from tellwhy.testing import ScriptedModel, call
from tellwhy.web.overview import overview

RULES = """
- {name: huge, tool: pay, when: args.amount > %d, then: block}
- {name: large, tool: pay, when: args.amount > 100, then: ask}
- {name: odd, tool: pay, when: args.amount == 7, then: confirm}
"""
# As docs/journal.md defines them.
CALLS = """SELECT CASE WHEN t.status = 'unknown' AND imported IS NOT NULL THEN 'unrecorded'
    ELSE t.status END, count(*) FROM tool_calls t JOIN runs ON id = run_id
    WHERE inherited = 0 AND t.status NOT IN ('waiting', 'running') GROUP BY 1"""
QUERIES = {
    "run": "SELECT status, count(*) FROM runs WHERE status != 'waiting' GROUP BY 1",
    "call": CALLS,
    "verdict": "SELECT verdict, count(*) FROM tool_calls WHERE verdict IS NOT NULL GROUP BY 1",
    "finding": "SELECT kind, count(*) FROM findings GROUP BY 1",
}
LABELS = {
    "run": ("runs", "status"),
    "call": ("tool_calls", "status"),
    "verdict": ("verdicts", "verdict"),
    "finding": ("findings", "kind"),
}


class World:
    """Agents whose models and tools fail at random, and people who do anything to their runs."""

    def __init__(self, seed):
        self.random, self.journal = random.Random(seed), Journal()
        self.agents = {}

    def agent(self, script):
        def pay(amount: int):
            fate = self.random.random()
            if fate < 0.4:
                raise TimeoutError  # after which nobody knows
            if fate < 0.5:
                raise ToolError("The bank refuses.")
            return "paid"

        rules = policy(RULES % self.random.choice([150, 500, 500]))
        helper = Agent(
            name="helper", model=self.model([call("pay", amount=200), "Helped."]), tools=[pay]
        )
        tools = [lookup_order, pay, helper]
        return Agent(name="clerk", model=self.model(script), tools=tools, policy=rules, max_steps=4)

    def model(self, script):
        chance = self.random.random

        class Unreliable(ScriptedModel):
            async def send(self, request, *rest):
                if chance() < 0.2:
                    raise ModelError("The provider is down.")
                return replace(await super().send(request, *rest), usage=Usage(30, 5, 0.25))

        return Unreliable(script)

    def begin(self):
        calls = [
            *(call("pay", amount=amount) for amount in (5, 5, 7, 200, 900, "x")),
            *(call("lookup_order", order_id=order) for order in ("A-100", "A-999")),
            call("made_up"),
            call("helper", task="Pay."),
        ]
        steps = [
            self.random.sample(calls, self.random.randint(1, 2))
            for _ in range(self.random.randint(1, 4))
        ]
        script = [*steps, "I have paid it."]
        self.agents[self.agent(script).run("Pay.").id] = script

    def answer(self):
        for asked in self.random.sample(open := self.journal.approvals(), min(len(open), 2)):
            yes = self.random.random() < 0.7
            if asked.kind == "unknown_outcome":
                self.journal.resolve(asked.id, happened=yes, by="ops")
            else:
                (self.journal.approve if yes else self.journal.deny)(asked.id, by="ops")

    def resume(self):
        for id in self.some(3, "'waiting', 'failed'"):
            self.agent(self.agents[id]).resume(id)

    def cancel(self):
        for id in self.some(1, "'waiting', 'failed'"):
            self.journal.cancel(id, by="ops")

    def fork(self):
        for id in self.some(1, "'done'"):
            self.agent(self.agents[id]).fork(id, 2)

    def erase(self):
        for id in self.some(1, "'done', 'cancelled'"):
            with suppress(TellwhyError):  # it has an open fork, or an unsettled write
                self.journal.erase(id, shrink=False)
                del self.agents[id]

    def bring_in(self):
        made = [{"id": id, "function": {"name": "pay", "arguments": "{}"}} for id in "ab"]
        messages = [
            {"role": "user", "content": f"Pay {self.random.random()}."},
            {"role": "assistant", "tool_calls": made},
            {
                "role": "tool",
                "tool_call_id": "a",
                "content": self.random.choice(["paid", "Error: no"]),
            },
            {"role": "assistant", "content": "Done."},
        ]
        Path("log.json").write_text(json.dumps({"messages": messages}))
        self.journal.import_runs("log.json")

    def some(self, most, statuses):
        found = column(f"SELECT id FROM runs WHERE status IN ({statuses})")
        ids = [id for id in self.agents if id in found]
        return self.random.sample(ids, min(len(ids), most))


def scrape():
    families = text_string_to_metric_families(exposition(Journal()._store).decode())
    return [sample for family in families if family.type != "gauge" for sample in family.samples]


def by_label(samples, name, label=None):
    sums = Counter()
    for one in samples:
        if one.name == f"tellwhy_{name}":
            sums[one.labels.get(label)] += one.value
    return +sums if label else sums[None]


def check_agreement():
    truth = {measure: Counter(dict(sql(query))) for measure, query in QUERIES.items()}
    samples, stats = scrape(), Journal().stats()
    shown = overview(Journal()._store, "1y", None)["totals"]
    calls = truth["call"]
    failed = calls["error"] + calls["unknown"]

    for measure, (name, label) in LABELS.items():
        assert by_label(samples, f"{name}_total", label) == truth[measure], measure
        assert shown[measure] == truth[measure].total(), measure
    for measure in ("run", "call", "verdict"):
        assert {key: shown[f"{measure}:{key}"] for key in truth[measure]} == truth[measure]
    assert Counter(stats["runs"]) - Counter(waiting=10**6) == truth["run"]
    assert Counter(stats["outcomes"]) - Counter(waiting=10**6, running=10**6) == calls
    assert {key: stats[key] for key in truth["verdict"]} == truth["verdict"]
    assert {row["kind"]: row["findings"] for row in stats["findings"]} == truth["finding"]
    assert failed == shown["failed"] == by_label(samples, "tool_failures_total")
    assert failed == sum(row["failures"] for row in stats["tools"])
    assert failed == column("SELECT sum(failures) FROM summaries")[0]
    assert failed + calls["ok"] == shown["ran"] == sum(row["calls"] for row in stats["tools"])
    timed = "SELECT count(*) FROM runs WHERE ended_at IS NOT NULL"
    assert by_label(samples, "run_duration_seconds_count") == column(timed)[0]
    [(tokens, cost)] = sql("SELECT sum(input_tokens), sum(cost) FROM decisions")
    assert (tokens or 0) == shown["tokens:input"]
    assert (tokens or 0) == by_label(samples, "tokens_total", "direction")["input"]
    assert (tokens or 0) == sum(row["input_tokens"] or 0 for row in stats["models"])
    assert (cost or 0) == shown["cost"] == by_label(samples, "cost_dollars_total")
    return {(one.name, *sorted(one.labels.items())): one.value for one in samples}


def check_no_counter_fell(highest, now):
    assert [key for key, value in now.items() if value < highest.get(key, 0) - 1e-9] == []
    highest |= now


def stored_totals():
    query = "SELECT hour, agent, measure, subject, outcome, bucket, times FROM tallies"
    rows = sql(f"{query} WHERE times != 0 AND hour != '-'")
    return {row[:-1] if row[2] == "version" else row for row in rows}  # only their use matters


@pytest.mark.parametrize("seed", range(int(os.environ.get("HISTORIES", "1"))))
def test_all_counts_agree_with_sql_through_a_random_history(database, seed):
    world, highest = World(f"{database} {seed}"), {}
    acts = [world.begin, world.answer, world.resume] * 4
    acts += [world.cancel, world.fork, world.erase, world.bring_in]
    world.begin()

    for _ in range(3):
        for at, act in enumerate(world.random.sample(acts, len(acts))):
            act()
            if at % 4 == 3:
                check_no_counter_fell(highest, check_agreement())

    assert any(label == "revision" for _, *labels in highest for label, _ in labels)
    # The upgrade's SQL counts just as the recorder does.
    as_recorded = stored_totals()
    sql("DELETE FROM tallies WHERE hour = '-' OR measure = 'version'")
    with world.journal._store.transaction() as connection:
        for statement in migrations.MIGRATIONS[1]:
            if "tallies" in statement:
                connection.execute(statement.replace("json_text", "json_extract"))
    assert stored_totals() == as_recorded


def test_a_journal_of_the_release_is_counted_anew_and_its_runs_go_on(database):
    restore(Path(__file__).parents[1] / "cases/recount/1", database)
    assert sql("SELECT sum(times) FROM tallies WHERE hour = '' AND measure = 'run'") == [(6,)]
    journal = Journal()
    journal.verify()

    assert by_label(scrape(), "runs_total", "status") == {"done": 3, "failed": 1}
    assert by_label(scrape(), "tool_calls_total", "status") == {"ok": 2, "unknown": 1, "invalid": 1}
    assert "made_up" not in str(scrape())
    lowered = {one.labels["status"] for one in scrape() if {"revision", "status"} <= {*one.labels}}
    assert lowered == {"failed", "unknown", "cancelled"}

    (unknown,) = journal.approvals()
    journal.resolve(unknown.id, happened=True, by="ops")
    journal.cancel(journal.runs(status="failed")[0].id, by="ops")

    assert by_label(scrape(), "runs_total", "status") == {"done": 3, "cancelled": 1}
    assert by_label(scrape(), "tool_calls_total", "status") == {"ok": 3, "invalid": 1}
    assert sql("SELECT * FROM tallies WHERE times < 0") == []


def test_a_change_of_instructions_or_policy_is_marked_in_its_bar():
    def marks():
        changes = overview(Journal()._store, "24h", None)["changes"]
        return [one["what"] for bar in changes for one in bar]

    def an_hour_passes():
        for hour in column("SELECT DISTINCT hour FROM tallies WHERE hour > '-' ORDER BY 1"):
            earlier = (datetime.fromisoformat(hour) - timedelta(hours=1)).isoformat()[:13]
            sql("UPDATE tallies SET hour = ? WHERE hour = ?", earlier, hour)

    for told, rules, expected in (
        ("Be kind.", "default: allow", []),
        ("Be kind.", "default: allow  # a comment", []),
        ("Be brief.", "default: allow", ["instructions"]),
        ("Be brief.", "default: ask", ["instructions", "policy"]),
        ("Be kind.", "default: ask", ["instructions", "policy", "instructions"]),
    ):
        scripted("Hello.", instructions=told, policy=rules).run("Hi")
        assert marks() == expected
        an_hour_passes()


@pytest.mark.parametrize("zone", ["Asia/Shanghai", "America/New_York"])
def test_the_charts_days_are_those_of_stats(zone, monkeypatch):
    clerk("A-100", 42.5, "Paid.").run("Refund A-100.")
    try:
        with monkeypatch.context() as patch:
            patch.setenv("TZ", zone)
            time.tzset()
            starts = overview(Journal()._store, "30d", None)["starts"]
            days = [f"{datetime.fromisoformat(one).astimezone():%F %R}" for one in starts]
            [today] = Journal().stats(by="day")["over_time"]
    finally:
        time.tzset()

    assert days[-1] == f"{today['period']} 00:00" and {day[-5:] for day in days} == {"00:00"}
