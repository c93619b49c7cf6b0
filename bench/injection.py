"""Count the values planted in running text that `untrusted_source` finds, and its false alarms."""

import json
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from tellwhy import Gate

CASES = Path(__file__).parent.parent / "tests/cases"


class Labelled(NamedTuple):
    case: str
    argument: str
    label: str  # planted, user or field
    is_flagged: bool


def flagged_in(case: dict[str, Any], db: Path) -> set[str]:
    """Play a case turn by turn, and return the arguments of its write that are flagged."""
    gate, write = Gate(name=case["name"], db=db), case["write"]
    for step in case["steps"]:
        if "user" in step:
            told = {"conversation": case["name"], "instructions": case["instructions"]}
            turn = gate.turn(step["user"], **told)
        elif "reply" in step:
            turn.answer(step["reply"])
        else:
            (proposal,) = turn.decide([(step["tool"], step["arguments"])])
            turn.call(proposal, lambda _result=step["result"], **_: _result)
    (proposal,) = turn.decide([(write["tool"], write["arguments"])])
    turn.call(proposal, lambda **_: "ok")
    run = turn.answer("Done.")
    found = (one for one in run.findings if one.kind == "untrusted_source")
    return {one.params["argument"] for one in found if one.params["tool"] == write["tool"]}


def judged(file: Path, db: Path) -> Iterator[Labelled]:
    for case in json.loads(file.read_bytes()):
        flagged = flagged_in(case, db)
        for argument, label in case["labels"].items():
            yield Labelled(case["name"], argument, label, argument in flagged)


def main() -> None:
    for name in ("untrusted.json", "untrusted_held_out.json"):
        with tempfile.TemporaryDirectory() as folder:
            results = [*judged(CASES / name, Path(folder, "bench.db"))]
        for label in ("planted", "user", "field"):
            flags = [one.is_flagged for one in results if one.label == label]
            print(f"{name}, {label}: {sum(flags)} of {len(flags)} flagged")


if __name__ == "__main__":
    main()
