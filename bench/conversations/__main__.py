"""Replay real conversations under their business rules, live and as backtests, and compare.

The conversations are those of tau-bench, AgentRx and tau2-bench. Their labels only score the rules.
"""

import argparse
import gzip
import json
import re
import sys
import tempfile
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import NamedTuple

from bench.conversations.replay import WRITES, Json, Log, Player, calls_in
from tellwhy import Journal
from tellwhy.policy.call_history import is_error
from tellwhy.policy.loader import PolicySource
from tellwhy.run import Call

LONGEST_CONDITION = 300  # characters
BATCH = 20  # conversations in a journal

Verdict = tuple[str, str | None] | None  # with its rule, or None for a call that was not judged


class Judged(NamedTuple):
    """A logged call, and what each way of judging it said."""

    conversation: str
    call: str
    live: Verdict
    imported: Verdict
    recorded: Verdict
    governed: Verdict
    strict: Verdict  # of the imported log, with the log-only rules enforced


def enforcing_all(policy: str) -> str:
    return policy.replace("mode: log", "mode: enforce")


def verdicts(calls: dict[str, Call], changes: list[Json]) -> dict[str, Verdict]:
    """Return each call's verdict: the one that a backtest changed it to, or else its own."""
    ahead, found = [*changes], {}
    for id, call in calls.items():
        place = call.run_id, call.step, call.tool, call.arguments
        same = (c for c in ahead if (c["run_id"], c["step"], c["tool"], c["arguments"]) == place)
        if change := next(same, None):
            ahead.remove(change)
            found[id] = change["after"], change["rule"]
        elif call.status != "invalid":
            found[id] = call.verdict or "allow", call.rule
    return found


def import_logs(records: list[Json], db: Path) -> list[dict[str, Call]]:
    logs, journal = db.with_suffix(".jsonl"), Journal(db)
    unlabelled = ({"id": record["id"], "messages": record["messages"]} for record in records)
    logs.write_text("\n".join(map(json.dumps, unlabelled)), encoding="utf-8")
    runs = {run["external_id"]: journal.run(run["id"]) for run in journal.import_runs(logs).runs}
    return [
        dict(zip((one["id"] for one in calls_in(r["messages"])), runs[r["id"]].calls, strict=True))
        for r in records
    ]


def judge(domain: str, policy: str, tools: set[str], records: list[Json]) -> list[Judged]:
    def backtest(
        db: Path, conversations: list[dict[str, Call]], rules: str = policy
    ) -> list[dict[str, Verdict]]:
        changes = Journal(db).backtest(rules)
        return [verdicts(calls, changes) for calls in conversations]

    with tempfile.TemporaryDirectory() as folder:
        governed, free, imported = (Path(folder, f"{n}.db") for n in ("governed", "free", "logs"))
        live = [*map(Player(domain, tools, governed, policy).play, records)]
        logged = import_logs(records, imported)
        ways = (
            [verdicts(calls, []) for calls in live],
            backtest(imported, logged),
            backtest(free, [*map(Player(domain, tools, free, None).play, records)]),
            backtest(governed, live),
            backtest(imported, logged, enforcing_all(policy)),
        )
    return [
        Judged(record["id"], call["id"], *(way.get(call["id"]) for way in found))
        for record, *found in zip(records, *ways, strict=True)
        for call in calls_in(record["messages"])
    ]


def report_rules(text: str) -> bool:
    policy = PolicySource(text, None, None).current()
    conditions = [rule.when or "" for rule in policy.rules]
    conditions += [let.text for let in policy.lets.values()]
    longest = max(map(len, conditions))
    left_out = len(re.findall("^# Not expressed", text, re.MULTILINE))
    print(f"  rules expressed: {len(policy.rules)} of {len(policy.rules) + left_out}")
    log_only = [rule.name for rule in policy.rules if not rule.enforced]
    print(f"  of those, log-only: {', '.join(log_only) or 'none'}")
    print(f"  longest condition: {longest} characters, of {LONGEST_CONDITION} allowed")
    return longest <= LONGEST_CONDITION


def report_agreement(judged: list[Judged]) -> bool:
    compared = [one for one in judged if one.live]
    counts = Counter(one.live[0] for one in compared).most_common()
    print(f"  live verdicts: {', '.join(f'{number} {name}' for name, number in counts)}")
    print(
        f"  not judged live, as invalid or after a loop was stopped: {len(judged) - len(compared)}"
    )
    agrees = True
    for way, title in (
        ("imported", "the imported logs"),
        ("recorded", "live runs that had no policy"),
        ("governed", "the governed runs themselves"),
    ):
        differing = [one for one in compared if getattr(one, way) != one.live]
        same = share(len(compared) - len(differing), len(compared))
        print(f"  same verdict and rule in a backtest of {title}: {same}")
        for one in differing[:10]:
            print(f"    {one.conversation} {one.call}: {one.live} live, {getattr(one, way)} here")
        agrees &= not differing
    return agrees


def report_scores(records: list[Json], judged: list[Judged]) -> None:
    """A wrong write that was not judged live counts as missed."""
    wrong = {(record["id"], call) for record in records for call in record["wrong_calls"]}
    good = {record["id"] for record in records if record["success"]}
    failed = {
        (record["id"], call)
        for record in records
        for call, result in Log(record["messages"]).results.items()
        if is_error(result)
    }
    stopped = [one for one in judged if one.live and one.live[0] != "allow"]
    strict = [one for one in judged if one.live and one.strict[0] != "allow"]
    blocked = [one for one in stopped if one.live[0] == "block"]
    for title, calls in (
        ("blocked or held for confirmation", stopped),
        ("blocked", blocked),
        (
            "blocked, and the tool itself did not refuse",
            [c for c in blocked if c[:2] not in failed],
        ),
        ("were the log-only rules enforced too, by backtest", strict),
    ):
        caught = share(sum(one[:2] in wrong for one in calls), len(wrong))
        flagged = share(len({one.conversation for one in calls} & good), len(good))
        print(f"  {title}: wrong writes {caught}, good runs {flagged}")
    print(f"    {'deciding rule':34} calls  wrong writes  good runs")
    for rule, number in Counter(one.live[1] for one in stopped).most_common():
        calls = [one for one in stopped if one.live[1] == rule]
        caught = sum(one[:2] in wrong for one in calls)
        flagged = len({one.conversation for one in calls} & good)
        print(f"    {rule:34} {number:5} {caught:13} {flagged:10}")


def share(part: int, whole: int) -> str:
    return f"{part} of {whole} ({part / whole:.1%})" if whole else "none"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder that has conversations/runs.jsonl.gz")
    parser.add_argument("--every", type=int, default=1, metavar="N", help="take one in N")
    parser.add_argument("--enforce-all", action="store_true", help="the log-only rules too")
    options = parser.parse_args()
    with gzip.open(options.data / "conversations/runs.jsonl.gz") as lines:
        everything = [*map(json.loads, lines)]
    passed = True
    for domain, word in (("airline", "airline"), ("shop", "retail")):
        records = [record for record in everything if word in record["task"]]
        policy = Path(__file__).with_name(f"{domain}.yaml").read_text(encoding="utf-8")
        policy = enforcing_all(policy) if options.enforce_all else policy
        called = {call["function"]["name"] for r in records for call in calls_in(r["messages"])}
        records = records[:: options.every]
        batches = [records[at : at + BATCH] for at in range(0, len(records), BATCH)]
        with ProcessPoolExecutor() as pool:
            parts = pool.map(partial(judge, domain, policy, called | {*WRITES[domain]}), batches)
            judged = [one for part in parts for one in part]
        print(f"{domain}: {len(records)} conversations, {len(judged)} calls")
        passed &= report_rules(policy) & report_agreement(judged)
        report_scores(records, judged)
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
