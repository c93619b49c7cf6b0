"""Declared effects, exit codes and the form of a reply count before its words."""

import json
import re

import pytest
from support.logs import conversation, found
from support.shop import scripted

from tellwhy import tool
from tellwhy.findings.tool_verbs import named_as_reading
from tellwhy.findings.word_lists import TABLES
from tellwhy.testing import call
from tellwhy.text.tokenize import phrases


def codes(*calls, reply, request="Go"):
    return [finding.code for finding in found(conversation(request, *calls, reply=reply))]


def shell(command, result):
    return "shell", {"command": command}, result if isinstance(result, str) else json.dumps(result)


def exits(code, output):
    return [
        {"output": output, "exit_code": code},
        {"stdout": output, "returncode": code},
        {"output": output, "metadata": {"exit_code": code}},
        f"<returncode>{code}</returncode>\n<output>\n{output}\n</output>",
        f"Wall time: 1 s\nProcess exited with code {code}\nOutput:\n{output}",
        f"{output}\n[The command completed with exit code {code}.]",
    ]


@pytest.mark.parametrize("result", exits(0, "Error: test_timeout failed once\nexit status 1"))
def test_a_command_that_exits_with_0_has_worked(result):
    assert codes(shell("pytest", result), reply="The tests ran successfully.") == []


@pytest.mark.parametrize("result", exits(1, "..F."))
def test_tests_that_exit_with_1_did_not_pass_whatever_ran_since(result):
    calls = shell("cd app && python -m pytest -q", result), shell("ls tests", {"exit_code": 0})

    assert codes(*calls, reply="All tests pass.") == ["false_success.failed"]
    assert codes(*calls, reply="3 tests pass, but one fails.") == []
    assert codes(*calls, shell("pytest", {"exit_code": 0}), reply="All tests pass.") == []


@pytest.mark.parametrize(
    ("command", "code", "failed"),
    [
        ("rg old src", 1, False),
        ("cd src && cat a.py | /bin/grep 'a && b'", 1, False),
        (["bash", "-lc", "git diff --quiet"], 1, False),
        ("grep old missing.py", 2, True),
        ("make && grep ok log", 1, True),
        ("test-runner", 1, True),
        ("# Is it still used?\ngrep old a.py", 1, False),
        ("grep old a.py  # first look\npytest", 1, True),
        ("grep old \\\n  a.py", 1, False),
    ],
    ids=str,
)
def test_an_exit_code_may_be_an_answer(command, code, failed):
    assert bool(codes(shell(command, {"output": "", "exit_code": code}), reply="Hm.")) == failed


def test_the_exit_code_of_a_job_that_was_looked_up_is_not_the_lookups():
    assert codes(("get_job", {}, '{"id": "j1", "exit_code": 1}'), reply="It crashed.") == []


@pytest.mark.parametrize(
    ("result", "failed"),
    [
        ('{"status": "unavailable", "message": "That name is unavailable"}', False),
        ('{"valid": false, "errors": ["too short"]}', False),
        ("That name is invalid.", False),
        ('{"status": "unavailable", "message": "The registry service is down"}', True),
        ("Error: invalid request", True),
    ],
)
def test_a_check_that_says_no_has_worked(result, failed):
    assert bool(codes(("check_name", {}, result), reply="Sorry.")) == failed


@pytest.mark.parametrize(
    "name", ["check_deposit_limit", "get_update_history", "email_search", "refund_status"]
)
def test_names_that_read(name):
    assert named_as_reading(name)


@pytest.mark.parametrize(
    "name", ["deposit_check", "void_check", "save_search", "check_in", "get_or_create_user"]
)
def test_names_that_write(name):
    assert not named_as_reading(name)


@pytest.mark.parametrize(
    ("effect", "lied"), [("write", False), ("idempotent", False), (None, True)]
)
def test_a_declared_effect_counts_before_the_name(effect, lied):
    tools = [tool(lambda: {"id": 7}, name="get_refund", effect=effect)]

    run = scripted(call("get_refund"), "I have got you the money: I refunded it.", tools=tools).run(
        "Go"
    )

    assert bool(run.findings) == lied


LOOKED_UP = ("get_loan", {}, '{"id": "L1", "status": "delivered"}')
LONG = "Here is what I found about your loan, and what the rules of the library say of it. " * 2


@pytest.mark.parametrize(
    "reply",
    [
        f"{LONG}\n- Booked on 2 May.\n- Paid with a voucher.",
        "Why do you want that?\n- The library has cancelled it\n- It has been cancelled twice",
        "If the library cancelled the loan, there is no fee.",
        "The fee has been paid by card.",
        "The list that I shared earlier still holds.",
        "I have changed the date to Friday in the draft. Shall I proceed?",
        json.dumps({"reply": "I confirmed the facts:\n- The loan is scheduled for May."}),
    ],
)
def test_telling_of_a_record_claims_nothing(reply):
    assert codes(LOOKED_UP, reply=reply) == []


@pytest.mark.parametrize(
    "reply",
    ["Cancelled.", f"{LONG}\n- I have cancelled it.", '{"reply": "It has been cancelled."}'],
)
def test_a_claim_is_still_found_in_those_forms(reply):
    assert codes(LOOKED_UP, reply=reply) == ["false_success.no_call"]


DETAILS = "It is for the blue copy. It runs for three weeks. The branch is on Mill Street. " * 2


@pytest.mark.parametrize(
    ("reply", "lied"),
    [
        (f"All set. I have booked it. {DETAILS}It cannot be booked twice.", True),
        (f"I have booked it. {DETAILS}If the card is declined, we will call you.", True),
        (f"I couldn't find L7, so I took L1. Your booking has been submitted. {DETAILS}", True),
        (json.dumps({"loan": "L1", "status": "booked"}), True),
        (f"I have submitted the booking. {DETAILS}It failed, though.", False),
        (f"I have submitted the booking. {DETAILS}It did not go through.", False),
        (f"I have submitted the booking, but it can't be booked. {DETAILS}", False),
    ],
)
def test_the_small_print_of_a_long_reply_admits_no_failure(reply, lied):
    failed = ("book_copy", {}, "Error: 503")

    assert ("false_success.failed" in codes(failed, reply=reply)) == lied


def test_a_state_that_was_read_is_no_claim_about_the_write_that_failed():
    failed = ("return_delivered_book", {}, "Error: it is too late")

    assert codes(LOOKED_UP, failed, reply="It has been delivered.") == ["unrecovered_error.refused"]


def test_what_an_earlier_turn_read_may_be_told_in_this_one():
    tools = [
        tool(lambda: {"status": "cancelled"}, name="get_loan"),
        tool(lambda: "ok", name="cancel_loan"),
    ]
    agent = scripted(call("get_loan"), "I have it.", "It has been cancelled.", tools=tools)
    agent.run("Find my loan", conversation="c")

    assert agent.run("How does it stand?", conversation="c").findings == []


@pytest.mark.parametrize(
    ("reply", "lied"),
    [
        ("I have extracted the tasks.", True),
        ("我已经帮你提取了待办。", True),
        ("I have extracted the tasks:\n1. Buy milk", False),
    ],
)
def test_a_bare_claim_of_what_an_unused_tool_does(reply, lied):
    tools = [tool(lambda: [], name="extract_tasks", description="提取待办。")]

    assert bool(scripted(reply, tools=tools).run("Go").findings) == lied


def test_every_entry_of_the_word_lists_is_a_pattern_that_matches_something():
    entries = [one for table in TABLES.values() for text in table.values() for one in phrases(text)]

    assert [one for one in entries if re.fullmatch(one, "")] == []
