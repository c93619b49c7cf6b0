"""Workers, against real PostgreSQL and Temporal servers."""

import base64
import json
import re
import signal
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from support import servers
from support.fleet import calls, fleet_at, settle, statuses
from support.journal import column, sql
from support.processes import until
from support.shop import scripted

from tellwhy import Journal, TellwhyError
from tellwhy.fleet import submission
from tellwhy.gate import recorder
from tellwhy.targets import load
from tellwhy.testing import call


@pytest.fixture
def fleet(postgres, temporal, monkeypatch):
    monkeypatch.setenv("TELLWHY_DB", postgres.database())
    with fleet_at(temporal) as fleet:
        yield fleet


def test_a_submitted_run_is_done_by_a_worker_and_temporal_sees_only_ids(
    database, temporal, tellwhy
):
    with fleet_at(temporal) as fleet:
        submit = ("submit", "app.py:small", "A secret.", "--temporal", fleet.address, "--json")
        run = json.loads(tellwhy(*submit).stdout)
        assert run["status"] == "queued" and column("SELECT status FROM runs") == ["queued"]
        assert "No worker has it yet" in tellwhy("why", run["id"]).stdout
        fleet.submit("large")

        fleet.worker("small")
        settle("done", "queued")

        assert Journal().run(run["id"]).answer == "Finished." and Journal().verify().ok
        assert load("app.py:small").replay(run["id"]) is None
        (queue,) = set(
            re.findall(rf"(\S+)-{run['id']}", temporal.command("workflow", "list").stdout)
        )
        history = temporal.command("workflow", "show", "-w", f"{queue}-{run['id']}", "-o", "json")
        sent = {base64.b64decode(one) for one in re.findall(r'"data": *"(.*?)"', history.stdout)}
        assert sent == {f'"{run["id"]}"'.encode()} and "small" not in history.stdout


def test_one_key_makes_one_run(fleet, tellwhy):
    def submit(prompt, code=0):
        arguments = ("app.py:small", prompt, "--key", "订单 7", "--temporal", fleet.address)
        return tellwhy("submit", *arguments, code=code)

    with ThreadPoolExecutor(3) as pool:
        assert len({done.stdout for done in pool.map(submit, ["Go"] * 3)}) == 1
    assert statuses() == ["queued"] and "another request" in submit("Stop", code=2).stderr


def test_an_answer_a_cancel_or_an_expiry_wakes_a_run_that_holds_no_worker(fleet):
    fleet.worker("large", "hasty", "boss", options=("--concurrency", "1"))
    (approved, denied, cancelled), journal = fleet.submit("large", 3), Journal()
    (boss,) = fleet.submit("boss")
    settle(*["waiting"] * 4)

    # None of these knows where Temporal is, so none sends a signal.
    journal.approve(journal.run(approved).approval.id, by="finance")
    journal.approve(journal.run(boss).approval.id, by="finance")
    journal.deny(journal.run(denied).approval.id, by="finance")
    journal.cancel(cancelled, by="finance")
    (expired,) = fleet.submit("hasty")

    settle("cancelled", *["done"] * 4)
    assert len(calls("refund")) == 3 and "Nobody approved it in time" in journal.run(expired).why()
    until(lambda: not sql("SELECT * FROM wakeups"))


def test_a_killed_workers_runs_are_taken_over_and_no_write_is_repeated(fleet):
    workers = [fleet.worker("small", options=("--concurrency", "6")) for _ in range(2)]
    Path("hold-refund").touch()
    fleet.submit("small", 6)
    until(lambda: len(calls("refund")) == 6)
    Path("hold-look").touch()
    fleet.submit("small", 14)
    until(lambda: len(calls("look")) == 12)
    victim = max(workers, key=lambda worker: len(calls("refund", worker)))
    writing = len(calls("refund", victim))

    victim.kill()
    victim.wait()
    for hold in ("hold-refund", "hold-look"):
        Path(hold).unlink()

    settle(*["waiting"] * writing, *["done"] * (20 - writing))  # which allows 60 s
    assert len(calls("refund")) == len(set(calls("refund"))) == 20 and Journal().verify().ok
    assert [one.kind for one in Journal().approvals()] == ["unknown_outcome"] * writing
    for one in Journal().approvals():
        Journal().resolve(one.id, happened=True, by="finance")
    settle(*["done"] * 20)
    assert len(calls("refund")) == 20


def test_a_frozen_worker_that_wakes_after_a_takeover_does_nothing(fleet):
    frozen = fleet.worker("small")
    hold = Path(f"hold-look-{frozen.pid}")
    hold.touch()
    fleet.submit("small", 3)
    until(lambda: len(calls("look")) == 3)
    frozen.send_signal(signal.SIGSTOP)
    hold.unlink()
    fleet.worker("small")
    settle(*["done"] * 3)
    receipt = Journal().receipt()["runs"]

    frozen.send_signal(signal.SIGCONT)
    frozen.terminate()  # it ends only once its runs have

    assert frozen.wait(60) == 0 and Journal().receipt()["runs"] == receipt
    assert calls("refund", frozen) == [] and len(calls("look", frozen)) == len(calls("refund")) == 3


def test_a_process_that_stood_still_after_its_intent_does_not_start_the_tool(monkeypatch):
    proceed, paid = recorder.Recorder.checkpoint, []

    async def stand_still(self, *, durable=False):
        await proceed(self, durable=durable)
        if durable:
            sql("UPDATE leases SET token = 'another'")
            self._sure_at -= 11

    def pay() -> None:
        paid.append(1)

    monkeypatch.setattr(recorder.Recorder, "checkpoint", stand_still)
    with pytest.raises(TellwhyError, match="taken over"):
        scripted(call("pay"), "Paid.", tools=[pay]).run("Go")
    assert not paid


def test_a_database_that_crashes_under_load_loses_nothing(postgres, temporal, monkeypatch):
    with servers.Postgres() as server, fleet_at(temporal) as fleet:
        monkeypatch.setenv("TELLWHY_DB", server.url())
        Path("hold-look").touch()
        fleet.submit("small", 80)
        workers = [fleet.worker("small") for _ in range(2)]
        Path("hold-look").unlink()
        until(lambda: len(calls("refund")) >= 10)
        receipt = Journal().receipt()

        server.stop()
        assert len(calls("look")) < 160
        until(lambda: all("Waiting up to" in one.log.read_text() for one in workers))
        server.start()

        settle(*["done"] * 80)
        assert len(calls("refund")) == len(set(calls("refund"))) == 80
        assert Journal().verify(against=receipt).ok
        assert column("SELECT sum(times) FROM tallies WHERE hour = '' AND measure = 'run'") == [80]
        assert all(servers.PASSWORD not in one.log.read_text() for one in workers)


def test_a_temporal_that_is_away_or_forgets_loses_no_run(temporal, monkeypatch, caplog):
    monkeypatch.setattr(submission, "PATIENCE", 0)
    with servers.Temporal() as server, fleet_at(server) as fleet:
        fleet.submit("small")
        server.stop()
        fleet.submit("small")
        assert "queued all the same" in caplog.text
        sql("UPDATE wakeups SET due = due - 30")  # as if that time had passed
        worker = fleet.worker("small", ready=False)
        until(lambda: "Trying again" in worker.log.read_text())

        server.start()

        settle("done", "done")


def test_a_worker_that_is_stopped_hands_its_runs_over_at_the_end_of_a_step(fleet):
    leaving = fleet.worker("boss")
    Path("hold-refund").touch()
    fleet.submit("boss")
    until(lambda: calls("refund"))

    leaving.terminate()
    until(lambda: "Stopping" in leaving.log.read_text())
    Path("hold-refund").unlink()

    assert leaving.wait(60) == 0 and column("SELECT status FROM runs") == ["queued"] * 2
    assert column("SELECT status FROM tool_calls WHERE tool = 'refund'") == ["ok"]
    fleet.worker("boss")
    settle("waiting")
    assert len(calls("refund")) == 1 and len(calls("look")) == 2


def test_a_run_that_crashes_every_worker_fails_and_takes_no_other_with_it(fleet):
    Path("hold-look").touch()
    fleet.submit("small")
    worker = fleet.worker("fatal", "small")
    until(lambda: calls("look"))
    (fatal,) = fleet.submit("fatal")
    worker.wait(60)
    Path("hold-look").unlink()

    for _ in range(2):
        fleet.worker("fatal", "small", ready=False).wait(60)
    fleet.worker("fatal", "small")

    settle("failed", "done")
    assert len(calls("crash")) == 3 and "died 3 times" in Journal().run(fatal).why()


def test_temporals_own_settings_apply(fleet, tellwhy, monkeypatch):
    submit = ("submit", "app.py:small", "Go")
    monkeypatch.setenv("TEMPORAL_ADDRESS", fleet.address)

    assert "Cannot use" not in tellwhy(*submit).stderr
    assert "Cannot use Temporal" in tellwhy(*submit, TEMPORAL_TLS="true").stderr  # it has none
    assert (
        "nowhere" in tellwhy("worker", "app.py:small", code=2, TEMPORAL_NAMESPACE="nowhere").stderr
    )
    assert "HOST:PORT" in tellwhy(*submit, "--temporal", "http://a:b@c", code=2).stderr
    assert statuses() == ["queued"] * 2
