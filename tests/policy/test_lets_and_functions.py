"""`let`, the application's own functions, and a policy given as text or data."""

import asyncio
import json
import threading
from pathlib import Path

import pytest
from support.chat import Chat, pay, verdicts
from support.governed import ledger
from support.journal import in_files

from tellwhy import Context, Journal, TellwhyError
from tellwhy.policy import functions

RULE = {"name": "r", "tool": "refund", "then": "block"}


def blocking(when, **more):
    return json.dumps({"default": "allow", **more, "rules": [RULE | {"when": when}]})


def test_a_let_uses_earlier_ones_and_is_worked_out_only_where_needed():
    lets = {"cents": "args.amount * 100", "large": "cents > 5000", "broken": "user.missing"}
    chat = Chat(blocking("large && broken == 1 || cents == 100", let=lets))

    run = chat.say("Pay", pay(1), pay(2), pay(60))

    assert [one.status for one in run.calls] == ["blocked", "ok", "blocked"]
    assert "cents was 100" in run.why() and "user has no missing" in run.why()


@pytest.mark.parametrize(
    ("lets", "when", "line", "problem"),
    [
        ("a: a + 1", "a > 1", 3, "cycle"),
        ("a: b\n  b: a", "a > 1", 3, "cycle"),
        ("a: b\n  b: '1'", "a > 1", 3, "Move b above it"),
        ("args: '1'", "true", 3, "variable already"),
        ("order: args.order_id", "ordre == 'x'", 5, "order"),
        ("a: args.amuont", "a > 1", 3, "amuont"),
        ("unused: nothing(1)", "true", 3, "nothing"),
    ],
)
def test_a_wrong_let_is_refused_with_its_line(lets, when, line, problem):
    text = (
        f'default: allow\nlet:\n  {lets}\nrules:\n  - {{tool: refund, when: "{when}", then: ask}}'
    )

    with pytest.raises(TellwhyError, match=rf"\D{line}\b.*{problem}"):
        Chat(text).say("Pay")


def test_a_file_its_text_and_its_data_are_one_policy():
    text = blocking("args.amount > 5")
    Path("p.yaml").write_text(text)
    chats = [Chat(name=name) for name in "abc"]
    for chat, policy in zip(chats, ["p.yaml", text, json.loads(text)], strict=True):
        chat.policy = policy

    runs = [chat.say("Pay", pay(9)) for chat in chats]

    assert not ledger() and len({run._state.start.policy_version for run in runs}) == 1


@pytest.mark.parametrize("mask", [False, True])
def test_a_function_is_asked_at_each_judgement_and_never_in_a_replay(mask, database):
    frozen, asked = set(), []

    async def is_frozen(customer: str, context: Context) -> bool:
        asked.append(customer)
        return customer in context.deps

    policy = json.loads(blocking("is_frozen(user.id)"))
    policy["rules"].append({"name": "ask", "tool": "refund", "then": "ask"})
    settings = {"policy_functions": [is_frozen], "deps": frozen, "mask": mask}
    chat = Chat(json.dumps(policy), user="ann@example.com", **settings)
    run = chat.say("Pay", pay(1))
    frozen.add("ann@example.com")

    run = chat.approve(run)

    assert verdicts(run) == [("block", "r")] and ") gave true" in run.why()
    frozen.clear()
    chat.check_record(policy_functions=[is_frozen])
    assert asked == ["ann@example.com"] * 2
    assert not mask or in_files("ann@example.com") == []


def test_a_backtest_asks_a_function_where_no_answer_is_on_record(tellwhy):
    Path("app.py").write_text(
        "from tellwhy import Agent\n"
        "def ceiling(customer: str) -> float: return 5\n"
        "agent = Agent(model='ollama:x', policy_functions=[ceiling])"
    )
    Path("p.yaml").write_text(blocking("args.amount > ceiling(user.id)"))
    Chat().say("Pay", pay(1), pay(9))

    done = tellwhy("backtest", "p.yaml", "--target", "app.py", "--json")

    assert len(json.loads(done.stdout)) == 1 and "today's" in done.stderr


def raises(id: str) -> bool:
    raise OSError("db.internal is down")


def hangs(id: str) -> bool:
    return threading.Event().wait(1)


async def hangs_async(id: str) -> bool:
    return await asyncio.sleep(60, False)


def lies(id: str) -> bool:
    return None


@pytest.mark.parametrize("function", [raises, hangs, hangs_async, lies])
def test_a_function_that_fails_blocks_the_call(function, monkeypatch):
    monkeypatch.setattr(functions, "TIMEOUT", 0.2)
    chat = Chat(blocking("risky(user.id) && false"), policy_functions={"risky": function})

    run = chat.say("Pay", pay(1))

    assert verdicts(run) == [("block", "r")] and "risky('u1') failed" in run.why()
    assert "db.internal" not in chat.last_heard


@pytest.mark.parametrize(
    ("when", "problem"),
    [("raisse(user.id)", "raises"), ("raises()", "raises"), ("raises(args.amount)", "number")],
)
def test_a_call_of_a_function_is_checked_on_load(when, problem):
    with pytest.raises(TellwhyError, match=problem):
        Chat(blocking(when), policy_functions=[raises]).say("Pay")
    assert not Journal().runs()
