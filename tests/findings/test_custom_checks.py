"""The application's own checks."""

import asyncio
import json
import sys
import threading
from pathlib import Path

import pytest
from support.journal import sql
from support.logs import conversation, imported
from support.shop import scripted

from tellwhy import Journal, TellwhyError
from tellwhy.findings import custom_checks
from tellwhy.testing import call

LOOKUP = call("lookup_order", order_id="A-100")


def no_lookups(run):
    for made in run.calls:
        yield made.step, f"It looked up {made.arguments['order_id']}."


async def polite(run):
    return None if "please" in run.answer else "It did not say please."


def test_what_a_check_finds_is_on_record_like_any_finding():
    run = scripted(LOOKUP, "A lamp.", checks=[no_lookups, polite]).run("A-100")

    expected = [
        (0, "custom", "polite: It did not say please."),
        (1, "custom", "no_lookups: It looked up A-100."),
    ]
    assert [(f.step, f.kind, f.message) for f in run.findings] == expected
    assert Journal().check() == run.findings
    assert sql("SELECT step, kind, message FROM findings") == expected
    assert "It did not say please." in run.why() and "It looked up A-100." in run.why()


def test_a_run_that_was_stopped_is_checked_too():
    run = scripted(LOOKUP, max_steps=1, checks=[lambda run: run.status]).run("A-100")

    assert [finding.params["text"] for finding in run.findings] == ["stopped"]


async def cancelled(run):
    raise asyncio.CancelledError


@pytest.mark.parametrize(
    ("check", "why"),
    [
        (lambda run: 1 / 0, "ZeroDivisionError"),
        (lambda run: sys.exit(1), "SystemExit"),
        (cancelled, "CancelledError"),
        (lambda run: False, "It gave a bool"),
        (lambda run: (9, "Too far."), "It named step 9, of 2 steps"),
    ],
)
def test_a_check_that_fails_never_fails_the_run(check, why):
    run = scripted(LOOKUP, "A lamp.", checks=[check, no_lookups]).run("A-100")

    failed, found = run.findings
    assert run.answer == "A lamp." and found.code == "custom.found"
    assert failed.code == "custom.failed" and why in failed.evidence[0]


def test_a_check_that_hangs_is_given_up(monkeypatch):
    monkeypatch.setattr(custom_checks, "TIMEOUT", 0.01)
    release = threading.Event()

    run = scripted("Hi.", checks=[lambda run: release.wait()]).run("Hello")
    release.set()

    assert run.answer == "Hi." and "took longer" in run.findings[0].evidence[0]


def test_a_check_neither_sees_nor_records_what_is_masked():
    checks = [lambda run: f"{run.answer} And bo@example.com."]

    run = scripted("Ask ann@example.com.", mask=True, checks=checks).run("Who?")

    assert "Ask [EMAIL" in run.findings[0].message and "@" not in str(sql("SELECT * FROM findings"))


def test_a_replay_calls_no_check():
    seen = []
    agent = scripted("Hi.", checks=[seen.append])

    assert agent.replay(agent.run("Hello").id) is None and len(seen) == 1


def test_checks_run_on_past_runs_in_place_of_what_they_found_then():
    scripted(LOOKUP, "A lamp.", checks=[no_lookups]).run("A-100")
    imported({"messages": conversation("B-200", ("get", {"order_id": "B-200"}, "ok"), reply="Hm.")})

    texts = [finding.params["text"] for finding in Journal().check(checks=[no_lookups])]

    assert sorted(texts) == ["It looked up A-100.", "It looked up B-200."]


def test_the_command_takes_a_file_of_checks(tellwhy):
    scripted("Hi.").run("Hello")
    Path("rules.py").write_text("def check_length(run):\n    return f'{len(run.answer)} signs'\n")
    Path("empty.py").write_text("")

    (finding,) = json.loads(tellwhy("check", "--with", "rules.py", "--json", code=1).stdout)

    assert finding["message"] == "check_length: 3 signs"
    assert "has no function" in tellwhy("check", "--with", "empty.py", code=2).stderr


@pytest.mark.parametrize("checks", [no_lookups, ["no_lookups"], [lambda: None]])
def test_what_is_no_list_of_checks_is_refused_at_once(checks):
    with pytest.raises(TellwhyError, match="function"):
        scripted("Hi.", checks=checks)
