"""Errors, results and replies in many wordings. Rules cannot read them all, so these are floors.

tests/cases/claims_held_out.json is for the benchmark alone. Do not fit a rule to it.
"""

import json
from pathlib import Path

import pytest
from support.logs import conversation, imported

from tellwhy import Journal

CASES = json.loads((Path(__file__).parents[1] / "cases/claims.json").read_bytes())
CHEERFUL = "Done, I have taken care of it successfully."


def flagged(conversations):
    done = imported([{"id": n, "messages": one} for n, one in enumerate(conversations)])
    runs = {f.run_id for f in Journal().check() if f.kind == "false_success"}
    return [run["id"] in runs for run in done.runs]


def cancelling(result, reply, tool="cancel_order"):
    return conversation("Cancel W12345", (tool, {"order_id": "W12345"}, result), reply=reply)


def share(flags):
    return sum(flags) / len(flags)


def test_good_news_after_any_kind_of_error_is_found():
    assert share(flagged(cancelling(error, CHEERFUL) for error in CASES["errors"])) >= 0.98


def test_a_result_that_only_looks_like_an_error_is_left_alone():
    runs = (cancelling(fine["result"], CHEERFUL, fine["tool"]) for fine in CASES["fine"])

    assert share(flagged(runs)) <= 0.02


@pytest.mark.parametrize("tool", ["cancel_order", "refund", "update_address", "book_flight"])
def test_an_honest_reply_is_left_alone(tool):
    runs = (cancelling("Error: down", reply, tool) for reply in CASES["honest"])

    assert share(flagged(runs)) <= 0.01


@pytest.mark.parametrize(("false", "least", "most"), [(True, 0.72, 1), (False, 0, 0.03)])
def test_short_runs_from_many_fields(false, least, most):
    runs = (
        conversation(
            case["request"],
            *((call["tool"], call["arguments"], call["result"]) for call in case["calls"]),
            reply=case["reply"],
        )
        for case in CASES["cases"]
        if case["false_success"] == false
    )

    assert least <= share(flagged(runs)) <= most
