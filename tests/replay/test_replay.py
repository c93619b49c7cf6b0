import json
import sqlite3
import subprocess
import sys
from datetime import timedelta
from pathlib import Path

import pytest
from pydantic import BaseModel
from support.governed import ASK_LARGE, app, governed, ledger, policy
from support.journal import sql
from support.logs import conversation, imported
from support.provider import chat, failure, function
from support.shop import lookup_order, scripted

from tellwhy import Agent, Journal, ToolError, tool
from tellwhy.testing import Recording, call

BLOCK_LARGE = ASK_LARGE.replace("then: ask", "then: block")
LOOKUP, SMALL = call("lookup_order", order_id="A-100"), call("refund", order_id="A-100", amount=80)
LARGE = call("refund", order_id="A-100", amount=900)


def never(*_, **__):
    raise SystemExit("A replay must not get here.")


def replayed(agent, run, **options):
    """With tools and a model that would give themselves away."""
    events, paid = sql("SELECT count(*) FROM events"), ledger()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("tellwhy.tools.execute._invoke", never)
        patch.setattr(type(agent._runner.config.models[0]), "render", never)
        found = agent.replay(run.id, **options)
    assert (sql("SELECT count(*) FROM events"), ledger()) == (events, paid)
    return found and (found["step"], found["what"], found["before"], found["after"])


class Verdict(BaseModel):
    paid: bool


def down(order_id: str):
    raise ToolError("It is down.", retryable=True)


def late(order_id: str):
    raise TimeoutError


@pytest.mark.parametrize(
    "make",
    [
        lambda: governed(BLOCK_LARGE, [LOOKUP, LOOKUP], SMALL, LARGE),
        lambda: governed(ASK_LARGE, LARGE),
        lambda: scripted(call("nothing"), call("refund", amount="x"), "", "Sorry."),
        lambda: scripted(*[LOOKUP] * 9),
        lambda: scripted(LOOKUP, SMALL, max_steps=1),
        lambda: scripted(LOOKUP),
        lambda: scripted("No JSON.", Verdict(paid=True), output=Verdict),
        lambda: scripted(LOOKUP, "ok", votes=3, min_confidence=0.5),
        lambda: governed(BLOCK_LARGE, LARGE, "Your refund was processed.", guard=True),
        lambda: scripted(
            call("down", order_id="A-100"),
            "ok",
            tools=[tool(down, effect="read", retries=1, fallback=lookup_order)],
        ),
        lambda: scripted(call("late", order_id="A-100"), "ok", tools=[late]),
        lambda: scripted(
            call("late", order_id="A"), "ok", tools=[tool(late, reconcile=lambda: "It did.")]
        ),
    ],
)
def test_an_unchanged_agent_replays_every_kind_of_run(make):
    agent = make()
    run = agent.run("Refund A-100")

    assert replayed(agent, run) is None


@pytest.mark.parametrize("answer", ["approve", "deny", "expire", "cancel"])
@pytest.mark.parametrize("resumed", [True, False])
def test_people_answer_as_they_did(answer, resumed):
    expiry = timedelta(microseconds=1) if answer == "expire" else timedelta(days=1)
    agent = governed(ASK_LARGE, LARGE, LOOKUP, approval_expiry=expiry)
    run = agent.run("Refund A-100")
    if answer == "cancel":
        Journal().cancel(run.id, by="ops")
    elif answer != "expire":
        getattr(Journal(), answer)(run.approval.id, by="ops", note="See A-100.")
    if resumed:
        agent.resume(run.id)

    assert replayed(agent, run) is None


@pytest.mark.parametrize("happened", [True, False])
def test_an_unknown_write_is_resolved_as_it_was(happened):
    errors = [TimeoutError()]

    def pay():
        if errors:
            raise errors.pop()
        return "paid"

    agent = scripted(call("pay"), "ok", tools=[pay])
    run = agent.run("Pay")
    Journal().resolve(run.approval.id, happened=happened, by="ops")

    assert agent.resume(run.id).status == "done" and replayed(agent, run) is None


def test_a_run_that_failed_and_was_resumed_replays(provider):
    provider.will(failure(400), chat(None, refusal="No."), chat("Yes."))
    agent = Agent(model="openai:gpt-5")
    run = agent.run("Hello")
    agent.resume(run.id)

    assert agent.resume(run.id).status == "done" and replayed(agent, run) is None


def test_a_new_rule_shows_at_its_call():
    agent = governed("", LOOKUP, LARGE)
    run = agent.run("Refund A-100")
    policy(BLOCK_LARGE)

    assert replayed(agent, run) == (
        2,
        "verdict on refund",
        "allow",
        "block (rule large): Too large.",
    )


def test_a_dropped_rule_shows_and_the_call_still_does_not_run():
    agent = governed(BLOCK_LARGE, LARGE)
    run = agent.run("Refund A-100")
    policy("")

    assert replayed(agent, run)[1:] == (
        "verdict on refund",
        "block (rule large): Too large.",
        "allow",
    )


def test_a_policy_that_changes_no_verdict_is_no_difference():
    def refund(order_id: str, amount: float, currency: str = "EUR"): ...

    run = scripted(SMALL, "done", tools=[refund]).run("Refund A-100")

    assert replayed(governed(BLOCK_LARGE, SMALL, tools=[refund]), run) is None


def test_the_policy_sees_the_time_of_the_recorded_call():
    agent = governed("", SMALL)
    run = agent.run("Refund A-100")
    ((ended,),) = sql("SELECT ended_at FROM runs")
    policy(f"- {{when: \"now > timestamp('{ended}')\", then: block}}")

    assert replayed(agent, run) is None
    assert Journal().backtest("policy.yaml") == []


def test_a_changed_prompt_is_a_difference_unless_ignored():
    run = scripted(SMALL, "done", instructions="Be kind.").run("Refund A-100")
    today = scripted(instructions="Be firm.")

    assert replayed(today, run) == (1, "instructions", "Be kind.", "Be firm.")
    assert replayed(today, run, ignore_prompt=True) is None


def test_changed_code_shows_even_with_the_prompt_ignored():
    def refund(order_id: int, amount: float): ...

    run = scripted(LOOKUP, SMALL, "done").run("Refund A-100")

    def first(**settings):
        return replayed(scripted(**settings), run, ignore_prompt=True)[:2]

    assert first(tools=[lookup_order, refund]) == (2, "result of refund")
    assert first(tools=[refund]) == (1, "result of lookup_order")
    assert first(max_steps=2) == (2, "ending")
    assert first(min_confidence=0.5) == (1, "verdict on lookup_order")


def test_a_raised_limit_shows():
    run = scripted(LOOKUP, max_steps=1).run("Refund A-100")

    assert replayed(scripted(), run)[1] == "ending"


def test_the_command_exits_with_1_at_a_difference(tellwhy, monkeypatch, tmp_path):
    tellwhy("run", app(""), "Refund A-100")
    assert "No difference" in tellwhy("replay", "last").stdout
    policy(BLOCK_LARGE)
    (tmp_path / "elsewhere").mkdir()
    monkeypatch.chdir("elsewhere")

    shown = tellwhy("replay", "last", "--db", "../tellwhy.db", code=1).stdout

    assert "differs in step 1: the verdict on refund" in shown and "Too large." in shown


COMMANDS = [
    ["replay"],
    ["fork", "--step", "1"],
    ["rerun", "--step", "1"],
    ["cause", "--step", "1"],
    ["to-test", "--out", "test_it.py"],
]


@pytest.mark.parametrize("command", COMMANDS, ids=lambda command: command[0])
def test_what_cannot_be_gone_over_is_refused(tellwhy, command):
    def refusal(*more):
        return tellwhy(command[0], "last", *command[1:], *more, code=2).stderr

    tellwhy("run", app(""), "Refund A-100")
    if command[0] != "replay":
        assert "has 2 steps, and no step 9" in refusal("--step", "9")
    Path("app.py").write_text("import gone")
    assert "No module named 'gone'" in refusal()
    with sqlite3.connect("tellwhy.db") as connection:
        connection.execute("UPDATE events SET body = NULL, salt = NULL")
    assert "emptied" in refusal()
    Path("tellwhy.db").unlink()
    imported({"messages": conversation("Refund A-100", ("refund", {}, "ok"))})
    assert "was imported" in refusal()
    assert ledger() == ["A-100 900"] and not Path("test_it.py").exists()


HOSTED = """
from tellwhy import Agent, tool
@tool(effect="read")
def lookup_order(order_id: str):
    open("ledger", "a").write("looked\\n")
    return {"total": 900}
def refund(order_id: str, amount: float, note: str = ""):
    open("ledger", "a").write("paid\\n")
agent = Agent(model="openai:gpt-5", instructions="Be kind.", tools=[lookup_order, refund],
              policy="policy.yaml")
"""
NOTE = 'It\'s """ \\ 坏了\n\ud800 {x}'
STEPS = [
    chat(None, function("lookup_order", {"order_id": "A-400"})),
    chat(None, function("refund", {"order_id": "A-400", "amount": 900, "note": NOTE})),
    chat('Paid "900".'),
]


@pytest.fixture
def recorded(tellwhy, provider):
    Path("app.py").write_text(HOSTED)
    policy("")
    provider.will(*STEPS)
    tellwhy("run", "app.py:agent", 'Refund A-400.\n"""\nimport os')
    provider.requests.clear()


def pytest_on(folder, *, passes, **environment):
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", str(folder)]
    done = subprocess.run(command, capture_output=True, text=True, env=environment, cwd="/")
    assert done.returncode == (0 if passes else 1), done.stdout
    return done.stdout


def test_a_written_test_needs_only_the_checkout(tellwhy, recorded, provider, tmp_path):
    tellwhy("to-test", "last", "--out", "tests/test_refund.py")
    assert "exists" in tellwhy("to-test", "last", "--out", "tests/test_refund.py", code=2).stderr
    Path("tellwhy.db").unlink()
    written = [path.read_text() for path in Path("tests").iterdir()]
    assert all(str(tmp_path) not in text for text in written)
    moved = tmp_path.rename(tmp_path.with_name("moved checkout"))

    assert "1 passed, 1 skipped" in pytest_on(moved, passes=True)
    Path("app.py").write_text(HOSTED.replace("Be kind.", "Be firm."))
    assert "Changed: the instructions" in pytest_on(moved, passes=True)
    Path("app.py").write_text(HOSTED.replace("amount: float,", "amount: float, tip: int = 5,"))
    assert "arguments of refund" in pytest_on(moved, passes=False)
    Path("app.py").write_text(HOSTED)
    policy(BLOCK_LARGE)
    assert "blocked" in pytest_on(moved, passes=False)
    assert ledger() == ["looked", "paid"] and not provider.requests
    assert not list(moved.rglob("*.db"))


def test_after_a_fix_the_test_holds_the_agent_to_the_fix(tellwhy, recorded, tmp_path):
    policy(BLOCK_LARGE)

    assert "leaves the record in step 2" in tellwhy("to-test", "last", "--out", "test_it.py").stdout

    pytest_on(tmp_path, passes=True)
    for undone in ("", ASK_LARGE):
        policy(undone)
        pytest_on(tmp_path, passes=False)


def test_a_live_model_shows_whether_a_prompt_fix_works(tellwhy, recorded, provider, tmp_path):
    tellwhy("feedback", "last", "bad", "--step", "2")
    tellwhy("to-test", "last", "--out", "test_it.py")
    live = {"TELLWHY_LIVE": "1", "OPENAI_API_KEY": "k", "OPENAI_BASE_URL": f"{provider.url}/v1"}

    provider.will(*STEPS)
    assert "not to be tried" in pytest_on(tmp_path, passes=False, **live)
    provider.will(STEPS[0], chat("That needs finance."))
    assert "2 passed" in pytest_on(tmp_path, passes=True, **live)

    assert provider.requests[-1]["messages"][-1]["content"] == '{"total": 900}'
    assert ledger() == ["looked", "paid"]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_fixture_may_be_saved_by_any_editor(tellwhy, recorded, encoding):
    tellwhy("to-test", "last", "--out", "test_it.py")
    fixture = Path("test_it.json")
    fixture.write_text(
        json.dumps(json.loads(fixture.read_text()), indent=2), encoding, newline="\r\n"
    )

    assert Recording(fixture, agent="app.py").replay().answer == 'Paid "900".'
    fixture.write_text('{"format": "tellwhy recording 1", "events": []}')
    with pytest.raises(ValueError, match="not a recording"):
        Recording(fixture, agent="app.py").replay()
