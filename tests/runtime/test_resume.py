"""Crashes, takeovers and cancels. A write that began is never made again on a guess."""

import asyncio
import json
import signal
import subprocess
import sys
import threading
from contextlib import contextmanager
from pathlib import Path

import pytest
from support.governed import APP, ASK_LARGE, app, governed, ledger, refund
from support.journal import column, sql
from support.processes import until
from support.provider import chat, failure, function
from support.shop import scripted

from tellwhy import Agent, Journal, RunHeld, TellwhyError, tool
from tellwhy.runtime import tool_calls
from tellwhy.storage import leases
from tellwhy.testing import call

pytestmark = pytest.mark.usefixtures("database")

ROOT = Path(__file__).parents[2]
LARGE = call("refund", order_id="A-100", amount=900)


@contextmanager
def inside_the_refund(code=APP):
    """A process whose refund has paid, and does not return while the file `hold` exists."""
    Path("hold").touch()
    target = app("")
    Path("app.py").write_text(code)
    process = subprocess.Popen([sys.executable, "-m", "tellwhy", "run", target, "Go"])
    try:
        until(ledger, process)
        yield process
    finally:
        process.kill()
        process.wait()
        Path("hold").unlink(missing_ok=True)


def crash():
    with inside_the_refund():
        pass


@pytest.mark.parametrize("database", ["sqlite"], indirect=True)  # the benchmark uses no other
@pytest.mark.parametrize(
    "options", [["--every-moment", "--only", "kill"], ["--faults", "40", "--seed", "7"]]
)
def test_a_run_disturbed_anywhere_repeats_no_write_and_loses_no_event(options):
    command = [sys.executable, "-m", "bench.crashes", *options]

    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=600)

    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout.splitlines()[0])["faults"] >= 40


@pytest.mark.parametrize(("word", "payments"), [("--happened", 1), ("--not-happened", 2)])
def test_a_write_cut_off_by_a_crash_waits_until_a_person_says_what_happened(
    tellwhy, word, payments
):
    crash()

    for _ in range(2):
        assert "tellwhy resolve" in tellwhy("resume", "last", code=3).stderr
    (asked,) = Journal().approvals()
    assert len(ledger()) == 1 and column("SELECT status FROM tool_calls") == ["unknown"]
    assert "may already have run" in tellwhy("approve", asked.id, "--by", "ops", code=2).stderr

    tellwhy("resolve", asked.id, word, "--by", "ops")
    tellwhy("resume", "last")

    assert len(ledger()) == payments and column("SELECT status FROM tool_calls") == ["ok"]


@pytest.mark.parametrize(
    ("finding", "status", "payments"),
    [
        (lambda order_id: {"receipt": order_id}, "done", 1),
        (lambda idempotency_key: False, "done", 2),
        (lambda **_: None, "waiting", 1),
        (lambda: [], "waiting", 1),
        (lambda: 1 / 0, "waiting", 1),
    ],
)
def test_a_reconcile_function_is_believed_only_when_it_is_definite(finding, status, payments):
    crash()

    run = scripted(LARGE, "done", tools=[tool(refund, reconcile=finding)]).resume("last")

    assert (run.status, len(ledger())) == (status, payments)


@pytest.mark.parametrize(("found", "status"), [(True, "done"), (False, "waiting")])
def test_after_a_timeout_not_yet_is_no_proof(found, status):
    async def slow():
        await asyncio.Event().wait()

    agent = scripted(
        call("slow"), "done", tools=[tool(slow, timeout=0.01, reconcile=lambda: found)]
    )

    assert agent.resume(agent.run("Go").id).status == status


class ReadTimeout(Exception): ...


class ConnectTimeout(TimeoutError): ...


@pytest.mark.parametrize(
    ("error", "status"),
    [
        (TimeoutError(), "unknown"),
        (ReadTimeout(), "unknown"),
        (ConnectionResetError(), "unknown"),
        (ConnectTimeout(), "error"),
        (ConnectionRefusedError(), "error"),
    ],
)
def test_a_write_whose_request_went_unanswered_is_unknown_and_never_retried(error, status):
    tried = []

    def send():
        tried.append(1)
        raise RuntimeError("wrapped") from error

    scripted(call("send"), "done", tools=[tool(send, retries=2)]).run("Go")

    assert column("SELECT status FROM tool_calls") == [status] and tried == [1]


def test_a_run_at_work_cannot_be_resumed_by_another_process(tellwhy):
    with inside_the_refund() as process:
        assert f"held by process {process.pid}" in tellwhy("resume", "last", code=1).stderr
        Path("hold").unlink()
        assert process.wait(60) == 0

    assert tellwhy("resume", "last").stdout == "Finished.\n" and len(ledger()) == 1


def test_a_frozen_process_that_wakes_after_a_takeover_records_nothing():
    with inside_the_refund() as process:
        process.send_signal(signal.SIGSTOP)
        sql("UPDATE leases SET expires = expires - ?", leases.LEASE_SECONDS + 1)
        assert scripted(LARGE, "done", tools=[refund]).resume("last").status == "waiting"
        before = Journal().receipt()["runs"]

        Path("hold").unlink()
        process.send_signal(signal.SIGCONT)

        assert process.wait(60) == 1 and Journal().receipt()["runs"] == before


def test_a_lease_outlasts_a_tool_that_blocks_the_event_loop(monkeypatch):
    monkeypatch.setattr(leases, "LEASE_SECONDS", 2)

    async def block():
        first = column("SELECT expires FROM leases")
        until(lambda: column("SELECT expires FROM leases") > first)

    assert scripted(call("block"), "done", tools=[block]).run("Go").status == "done"
    assert column("SELECT status FROM tool_calls") == ["ok"] and not sql("SELECT * FROM leases")


def test_a_cancel_reaches_a_run_in_another_process_and_its_write_can_be_resolved(tellwhy):
    with inside_the_refund() as process:
        tellwhy("cancel", "last", "--by", "ops")
        assert process.wait(60) == 1

    assert sql("SELECT status, cause FROM runs") == [("cancelled", "It was cancelled by ops.")]
    (asked,) = Journal().approvals()
    assert f"tellwhy resolve {asked.id}" in tellwhy("why").stdout
    Journal().resolve(asked.id, happened=True, by="ops", result={"receipt": 7})
    assert column("SELECT result FROM tool_calls") == ['{"receipt":7}']
    assert column("SELECT status FROM runs") == ["cancelled"]


def test_after_a_cancel_a_write_in_flight_may_finish_and_no_other_begins():
    def first():
        threading.Thread(target=lambda: Journal().cancel("last", by="ops")).start()
        until(lambda: column("SELECT cancel FROM leases") != [None])

    run = scripted([call("first"), LARGE], "done", tools=[first, refund]).run("Go")

    assert run.status == "cancelled" and ledger() == []
    assert column("SELECT status FROM tool_calls") == ["ok", "cancelled"]


@pytest.mark.parametrize(
    ("takes", "cancels", "status"), [(0.05, 1, "ok"), (60, 1, "unknown"), (0.3, 2, "unknown")]
)
def test_a_write_gets_a_moment_when_its_task_is_cancelled(takes, cancels, status, monkeypatch):
    async def pay() -> str:
        for _ in range(cancels):
            running.cancel()
        await asyncio.sleep(takes)
        return "paid"

    async def interrupted():
        nonlocal running
        running = asyncio.create_task(scripted(call("pay"), "Paid.", tools=[pay]).arun("Go"))
        await asyncio.wait([running])

    running = None
    monkeypatch.setattr(tool_calls, "GRACE_SECONDS", 1)
    asyncio.run(interrupted())

    assert running.cancelled() and sql("SELECT status, steps FROM runs") == [("cancelled", 1)]
    assert column("SELECT status FROM tool_calls") == [status]


def test_a_failed_run_goes_on_where_it_was_and_its_requests_can_still_be_read(provider, tellwhy):
    provider.will(chat(None, function("refund", {"order_id": "A", "amount": 1})), failure(400))
    agent = Agent(model="openai:m", tools=[refund])
    run = agent.run("Go")
    assert run.status == "failed"

    assert asyncio.run(agent.aresume(run.id)).answer == "done"

    assert ledger() == ["A 1"] and provider.requests[2] == provider.requests[1]
    assert json.loads(tellwhy("why", "--step", "2", "--sent").stdout) == provider.requests[2]
    assert sql("SELECT status, steps FROM runs") == [("done", 2)]


def test_a_resumed_run_keeps_the_model_that_it_was_started_with(provider, tellwhy):
    provider.will(chat(None, function("refund", {"order_id": "A", "amount": 900})))
    tellwhy("run", app(), "Go", "--model", "openai:chosen", code=3)
    Journal().approve(Journal().approvals()[0].id, by="finance")

    assert tellwhy("resume", "last").stdout == "done\n"
    assert provider.requests[1]["model"] == "chosen"


def test_a_pending_tool_that_has_changed_is_refused_until_accepted(tellwhy):
    tellwhy("run", app(), "Go", code=3)
    Journal().approve(Journal().approvals()[0].id, by="finance")
    Path("app.py").write_text(APP.replace("amount: float", "amount: float, cents: bool = True"))

    assert "--accept-changes" in tellwhy("resume", "last", code=2).stderr and not ledger()
    tellwhy("resume", "last", "--accept-changes")
    assert ledger() == ["A-100 900"]


def test_a_script_that_runs_its_agent_is_resumed_without_running_it_again(tellwhy):
    app()
    Path("app.py").write_text(f"{APP}\nagent.run('Go')\n")
    subprocess.run([sys.executable, "app.py"], check=True)
    Journal().approve(Journal().approvals()[0].id, by="finance")

    tellwhy("resume", "last")

    assert column("SELECT status FROM runs") == ["done"] and len(ledger()) == 1


def test_a_run_is_resumed_only_by_its_own_agent(tellwhy):
    run = governed(ASK_LARGE, LARGE).run("Go")

    with pytest.raises(TellwhyError, match="belongs to the agent refunds"):
        Agent(name="other", tools=[refund]).resume(run.id)
    assert "--target" in tellwhy("resume", run.id, code=2).stderr
    assert not sql("SELECT * FROM leases")


def test_one_process_cannot_resume_its_own_run_twice_at_once():
    async def reenter():
        with pytest.raises(RunHeld):
            await agent.aresume("last")

    agent = scripted(call("reenter"), "done", tools=[reenter])
    agent.run("Go")

    assert column("SELECT status FROM tool_calls") == ["ok"]


def test_a_call_that_began_is_not_put_on_record_as_blocked():
    with inside_the_refund(APP.replace("[refund]", '[tool(refund, effect="idempotent")]')):
        pass
    agent = governed("", LARGE, tools=[tool(refund, effect="idempotent")], default="block")

    assert agent.resume("last").approval.kind == "unknown_outcome"
    assert sql("SELECT policy_verdict, status FROM flight_events") == [("ALLOWED", "unknown")]


def test_a_variable_that_held_several_agents_resumes_none_of_them(tellwhy):
    app()
    remade = APP.splitlines()[-1]
    Path("app.py").write_text(f"{APP}\nagent.run('Go')\n{remade}\nagent.run('Go')\n")
    subprocess.run([sys.executable, "app.py"], check=True)

    assert "--target" in tellwhy("resume", "last", code=2).stderr


def test_loading_a_script_gives_none_of_its_answers(tellwhy):
    tellwhy("run", app(), "Go", code=3)
    answering = "for a in Journal().approvals(): Journal().approve(a.id, by='script')"
    Path("app.py").write_text(f"{APP}\nfrom tellwhy import Journal\n{answering}\n")

    tellwhy("tools", "app.py:agent")

    assert len(Journal().approvals()) == 1
