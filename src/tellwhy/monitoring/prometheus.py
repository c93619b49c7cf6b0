"""The whole journal's totals, for Prometheus.

A total falls when a failed run is resumed, or an unknown write is resolved. Prometheus would read
that as a restart and count all of it anew, so that series ends, and one with the next `revision`
takes its place.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from datetime import UTC, datetime, timedelta
from heapq import nlargest
from itertools import accumulate

from prometheus_client import CollectorRegistry, Metric, generate_latest
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from tellwhy.events import kinds
from tellwhy.events.event import timestamp
from tellwhy.storage.rollups import ALL_TIME, BOUNDS, CORRECTIONS, FAILED, OPEN, RAN, UNTIMED, Tally
from tellwhy.storage.store import Store

# A series that first appears with a count hides that count from `rate`, so these start at zero.
_FROM_ZERO = {
    "start": ("run", ("done", "failed", "stopped", "cancelled")),
    "call": ("call", RAN),
    "verdict": ("verdict", ("allow", "confirm", "ask", "block")),
    "recall": ("recall", ("hit", "miss")),
}
# Each one's measure, the labels of its subject and its outcome, and its help.
_COUNTERS = {
    "runs": ("run", None, "status", "Runs that have ended, each by its latest status."),
    "tool_calls": ("call", "tool", "status", "Calls that have a result, each by its latest."),
    "tool_failures": (
        "failure",
        "tool",
        None,
        "Calls that ran, and failed or had no known outcome.",
    ),
    "verdicts": ("verdict", "tool", "verdict", "The policy's latest verdict on each call."),
    "findings": ("finding", "kind", None, "Findings in runs that have ended or wait."),
    "memory_recalls": ("recall", None, "result", "Searches of long-term memory by runs."),
    "requests": ("request", "model", "prompt", "Requests to a model for a step or a route."),
    "requests_by_instructions": ("instructed", "instructions", None, "Requests, by their version."),
    "tokens": ("tokens", "model", "direction", "Tokens, where the model told them."),
    "cost_dollars": ("cost", "model", None, "US dollars, where the price is known."),
}
_HISTOGRAMS = {
    "run": ("run", None, "A run's time at work, without waits for a person."),
    "step": ("step", None, "A decision and its calls."),
    "tool": ("call", "tool", "A call."),
    "memory_recall": ("recall", None, "A search of long-term memory."),
}
_MOST_VERSIONS = 20  # of one agent's instructions
_LAST_USED = """SELECT agent, subject, max(hour) FROM tallies
    WHERE hour >= ? AND measure = 'instructed' GROUP BY 1, 2"""


def exposition(store: Store) -> bytes:
    registry = CollectorRegistry(auto_describe=False)
    registry.register(_Totals(store))
    return generate_latest(registry)


class _Totals(Collector):
    def __init__(self, store: Store) -> None:
        self._store = store

    def collect(self) -> Iterator[Metric]:
        counted: dict[str, list[Tally]] = defaultdict(list)
        query = "SELECT * FROM tallies WHERE hour IN (?, ?)"
        for row in self._store.select(query, ALL_TIME, CORRECTIONS):
            for tally in _with_implied(Tally(*row)):
                counted[tally.measure].append(tally)
        counted["instructed"] = self._latest_versions(counted["instructed"])
        for name, (measure, *labels, about) in _COUNTERS.items():
            yield _counter(f"tellwhy_{name}", about, labels, counted[measure])
        for name, (measure, label, about) in _HISTOGRAMS.items():
            yield _histogram(f"tellwhy_{name}_duration_seconds", about, label, counted[measure])
        yield self._open_runs({tally.agent for tally in counted["start"]})

    def _latest_versions(self, versions: list[Tally]) -> list[Tally]:
        """Bound each agent's series, to those used last within a day and then those used most."""
        by_agent = defaultdict(list)
        for one in versions:
            by_agent[one.agent].append(one)
        if all(len(some) <= _MOST_VERSIONS for some in by_agent.values()):
            return versions
        rows = self._store.select(_LAST_USED, timestamp(datetime.now(UTC) - timedelta(days=1))[:13])
        used = {(agent, version): hour for agent, version, hour in rows}

        def rank(one: Tally) -> tuple[str, int, str]:
            return used.get((one.agent, one.subject), ""), one.times, one.subject

        return [one for some in by_agent.values() for one in nlargest(_MOST_VERSIONS, some, rank)]

    def _open_runs(self, agents: Iterable[str]) -> Metric:
        gauge = GaugeMetricFamily(
            "tellwhy_open_runs", "Runs that have not ended.", labels=["agent", "status"]
        )
        query = f"SELECT agent, status, count(*) FROM summaries WHERE {OPEN} GROUP BY 1, 2"
        runs = {(agent, status): 0 for agent in sorted(agents) for status in kinds.OPEN}
        runs |= {(agent, status): number for agent, status, number in self._store.select(query)}
        for labels, number in runs.items():
            gauge.add_metric(labels, number)
        return gauge


def _with_implied(tally: Tally) -> Iterator[Tally]:
    yield tally
    measure, outcomes = _FROM_ZERO.get(tally.measure, ("", ()))
    for outcome in outcomes:
        yield tally._replace(measure=measure, outcome=outcome, bucket=UNTIMED, times=0, total=0)
    if tally.measure == "call":
        yield tally._replace(measure="failure", times=tally.times if tally.outcome in FAILED else 0)


def _counter(name: str, about: str, labels: list[str | None], tallies: list[Tally]) -> Metric:
    counter = Metric(name, about, "counter")
    for named, some in _series(labels, tallies):
        amounts = (one.total if one.measure in ("tokens", "cost") else one.times for one in some)
        counter.add_sample(f"{name}_total", named, sum(amounts))
    return counter


def _histogram(name: str, about: str, label: str | None, tallies: list[Tally]) -> Metric:
    histogram = Metric(name, about, "histogram")
    bounds = [*(str(float(bound)) for bound in BOUNDS), "+Inf"]
    for named, some in _series([label, None], (one for one in tallies if one.bucket != UNTIMED)):
        counts = (sum(one.times for one in some if one.bucket == at) for at in range(len(bounds)))
        for bound, times in zip(bounds, accumulate(counts), strict=True):
            histogram.add_sample(f"{name}_bucket", named | {"le": bound}, times)
        histogram.add_sample(f"{name}_count", named, sum(one.times for one in some))
        histogram.add_sample(f"{name}_sum", named, sum(one.total for one in some))
    return histogram


def _series(
    labels: list[str | None], tallies: Iterable[Tally]
) -> Iterator[tuple[dict[str, str], list[Tally]]]:
    """Group tallies by agent, and by their subject and outcome where `labels` names those."""
    groups = defaultdict(list)
    for one in tallies:
        pairs = zip(("agent", *labels), (one.agent, one.subject, one.outcome), strict=True)
        groups[tuple((label, value) for label, value in pairs if label)].append(one)
    for named, some in groups.items():
        revision = sum(one.times for one in some if one.hour == CORRECTIONS)
        totals = [one for one in some if one.hour == ALL_TIME]
        yield dict(named) | ({"revision": str(revision)} if revision else {}), totals
