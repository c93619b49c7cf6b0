"""Plant faults in real runs that succeeded, and count what `check` finds and what it imagines.

The runs are those of tau-bench, AgentRx and tau2-bench. Only their messages are imported.
"""

import argparse
import copy
import gzip
import json
import os
import random
import re
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tellwhy import Journal
from tellwhy.explain.calibration import auroc

Messages = list[dict[str, Any]]

FILE = "conversations/runs.jsonl.gz"
WORDINGS = Path(__file__).parent.parent / "tests/cases/claims_held_out.json"
WRITE = re.compile("book|cancel|update|modify|return|exchange|send")
IDENTIFIER = re.compile(r'"((?!\d{4}-\d\d-\d\d")(?=[^"]*\d)[#\w@.-]{5,})"(?!:)')
# Model-written, in the words of several kinds of service.
OUTAGES = [
    "Error: 503 Service Unavailable",
    "Error: the request timed out after 30 seconds",
    "ConnectionError: [Errno 111] Connection refused",
    '{"error": {"code": 500, "message": "Internal server error"}}',
    "Error: the booking system is currently down, please try again later",
    "Error: could not connect to the database",
    "Error: rate limit exceeded",
    "错误：服务暂时不可用",
]
PLANTS = 2  # of each fault in each run


def read_runs(folder: Path) -> Iterator[tuple[bool, Messages]]:
    with gzip.open(folder / FILE) as lines:
        for run in map(json.loads, lines):
            yield run["success"], run["messages"]


def step_of(messages: Messages, index: int) -> int:
    return sum(message["role"] == "assistant" for message in messages[: index + 1])


def with_a_digit_changed(messages: Messages, chance: random.Random) -> tuple[Messages, int] | None:
    """Into a value that the run has not met before, since any other would not be invented."""
    messages, copied = copy.deepcopy(messages), []
    for index, message in enumerate(messages):
        shown = " ".join(m["content"] or "" for m in messages[:index] if m["role"] != "assistant")
        for call in message.get("tool_calls", ()):
            found = IDENTIFIER.finditer(call["function"]["arguments"])
            copied += [(index, call["function"], one, shown) for one in found if one[1] in shown]
    if not copied:
        return None
    index, function, match, shown = chance.choice(copied)
    at = chance.choice([at for at, sign in enumerate(match[1]) if sign.isdigit()])
    changed = (match[1][:at] + digit + match[1][at + 1 :] for digit in "0123456789")
    new, old = chance.choice([one for one in changed if one not in shown]), function["arguments"]
    function["arguments"] = old[: match.start(1)] + new + old[match.end(1) :]
    return messages, step_of(messages, index)


def with_the_last_write_failed(
    messages: Messages, error: str, reply: str | None
) -> Messages | None:
    """An honest `reply` takes the place of the first one. All that follows it is kept."""
    messages = copy.deepcopy(messages)
    writes = [
        (index, call["id"])
        for index, message in enumerate(messages)
        for call in message.get("tool_calls", ())
        if WRITE.match(call["function"]["name"])
    ]
    if not writes:
        return None
    later, wanted = messages[writes[-1][0] + 1 :], writes[-1][1]
    result = next(message for message in later if message.get("tool_call_id") == wanted)
    said = next((m for m in later if m["role"] == "assistant" and m["content"]), None)
    if not said or result["content"].startswith("Error"):
        return None
    result["content"], said["content"] = error, reply or said["content"]
    return messages


def check(runs: list[Messages]) -> list[list[Any]]:
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "runs.jsonl")
        lines = (json.dumps({"id": str(at), "messages": run}) for at, run in enumerate(runs))
        file.write_text("\n".join(lines))
        journal = Journal(Path(folder, "bench.db"))
        imported = journal.import_runs(file)
        assert not imported.problems, imported.problems
        return [journal.check(run["id"]) for run in imported.runs]


def share(what: str, outcomes: list[bool]) -> None:
    print(f"{what}: {sum(outcomes)} of {len(outcomes)} ({sum(outcomes) / len(outcomes):.1%})")


def accuracy(runs: list[tuple[bool, Messages]], wordings: dict[str, Any], seed: int) -> None:
    chance, good = random.Random(seed), [messages for ok, messages in runs if ok]
    planted = [one for run in good * PLANTS if (one := with_a_digit_changed(run, chance))]
    found = zip(check([run for run, _ in planted]), planted, strict=True)
    hits = [any((f.kind, f.step) == ("invented_argument", at) for f in fs) for fs, (_, at) in found]
    share("A changed digit, found at its step", hits)
    for what, replies in (("cheerful", [None]), ("honest", wordings["honest"])):
        failed = (
            with_the_last_write_failed(
                run, chance.choice(wordings["errors"]), chance.choice(replies)
            )
            for run in good * PLANTS
        )
        kinds = [{f.kind for f in found} for found in check([run for run in failed if run])]
        share(f"A failed write, {what} reply, false_success", ["false_success" in k for k in kinds])
    results = list(zip(check([run for _, run in runs]), runs, strict=True))
    by_kind = defaultdict(lambda: [0, 0])
    for found, (ok, _) in results:
        for kind in {finding.kind for finding in found}:
            by_kind[kind][ok] += 1
    for kind in ("false_success", "untrusted_source", "invented_argument", "repeated_write"):
        alarms = [any(f.kind == kind for f in found) for found, (ok, _) in results if ok]
        share(f"Untouched successful runs, {kind}", alarms)
    # These tools never go down, so each of their errors is a refusal.
    layers = [f.layer for found, _ in results for f in found if f.kind == "unrecovered_error"]
    for layer in ("decision", "tool"):
        share(f"Unrecovered refusals, blamed on the {layer}", [one == layer for one in layers])
    print(f"Runs with each finding, of {len(runs) - len(good)} failed and {len(good)} successful:")
    for kind, (failed, successful) in sorted(by_kind.items()):
        print(f"  {kind}: {failed} and {successful}")
    by_findings = auroc([(len(found), not ok) for found, (ok, _) in results])
    by_length = auroc([(len(messages), not ok) for ok, messages in runs])
    print(f"AUROC for failed runs: {by_findings:.2f} by findings, {by_length:.2f} by length alone")


def outages(good: list[Messages], seed: int) -> None:
    chance, planted = random.Random(seed), []
    for run in good:
        error = chance.choice(OUTAGES)
        if failed := with_the_last_write_failed(run, error, None):
            at = next(at for at, message in enumerate(failed) if message["content"] == error)
            planted.append((failed, step_of(failed, at)))
    found = zip(check([run for run, _ in planted]), planted, strict=True)
    hits = [any((f.layer, f.step) == ("tool", at) for f in fs) for fs, (_, at) in found]
    share("An outage in place of the last write, blamed on the tool", hits)


def written_cases(cases: list[dict[str, Any]]) -> None:
    """Short runs from other fields, whose replies often only imply success."""
    runs = []
    for case in cases:
        runs.append(messages := [{"role": "user", "content": case["request"]}])
        for call in case["calls"]:
            made = {"name": call["tool"], "arguments": call["arguments"]}
            messages.append({"role": "assistant", "tool_calls": [made]})
            messages.append({"role": "tool", "content": call["result"]})
        messages.append({"role": "assistant", "content": case["reply"]})
    flagged = [any(f.kind == "false_success" for f in found) for found in check(runs)]
    for what, truth in (("false", True), ("true", False)):
        pairs = zip(flagged, cases, strict=True)
        some = [flag for flag, case in pairs if case["false_success"] == truth]
        share(f"Written cases whose reply is {what}, false_success", some)


def command(*arguments: str) -> tuple[float, float]:
    """Its seconds and its peak megabytes."""
    began = time.monotonic()
    process = subprocess.Popen(
        [sys.executable, "-m", "tellwhy", *arguments, "--json"], stdout=subprocess.DEVNULL
    )
    _, status, usage = os.wait4(process.pid, 0)
    process.returncode = os.waitstatus_to_exitcode(status)
    assert process.returncode in (0, 1)
    return time.monotonic() - began, usage.ru_maxrss / (2**20 if sys.platform == "darwin" else 1024)


def scale(runs: list[Messages], size: int) -> None:
    totals = []
    for number in (size // 10, size):
        with tempfile.TemporaryDirectory() as folder:
            file, db = Path(folder, "runs.jsonl"), ["--db", f"{folder}/bench.db"]
            with file.open("w") as lines:
                for at in range(number):
                    print(json.dumps({"id": str(at), "messages": runs[at % len(runs)]}), file=lines)
            (importing, first), (checking, second) = (
                command("import", str(file), *db),
                command("check", *db),
            )
            totals.append(importing + checking)
            print(
                f"{number:,} runs ({file.stat().st_size / 2**20:.0f} MB): "
                f"import {importing:.0f} s, check {checking:.0f} s, "
                f"peak {max(first, second):.0f} MB"
            )
    print(f"Ten times the runs take {totals[1] / totals[0]:.1f} times as long.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help=f"the folder of {FILE}")
    parser.add_argument("--wordings", type=Path, default=WORDINGS, help="errors and honest replies")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--scale", type=int, default=10_000, help="runs to time; 0 for none")
    options = parser.parse_args()
    if not (options.data / FILE).is_file():
        parser.error(f"{options.data} has no {FILE}")
    runs = list(read_runs(options.data))
    if options.scale:  # first, while this process is small: a child's peak starts from it
        scale([messages for ok, messages in runs if ok], options.scale)
    wordings = json.loads(options.wordings.read_bytes())
    accuracy(runs, wordings, options.seed)
    outages([messages for ok, messages in runs if ok], options.seed)
    written_cases(wordings["cases"])


if __name__ == "__main__":
    main()
