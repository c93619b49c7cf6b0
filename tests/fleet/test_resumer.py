"""`serve TARGET` carries runs on, with no Temporal."""

import signal
import subprocess
import sys
from pathlib import Path

import pytest
from support.fleet import APP, calls, fleet_at, settle
from support.governed import ASK_LARGE, policy
from support.processes import until
from support.serving import serving

from tellwhy import Journal
from tellwhy.targets import load


@pytest.fixture
def start():
    policy(ASK_LARGE)
    Path("app.py").write_text(APP)
    return lambda name, **more: load(f"app.py:{name}").run("Go", **more)


def approve_the_one():
    until(lambda: Journal().approvals())
    Journal().approve(Journal().approvals()[0].id, by="lead")


def test_an_answered_or_expired_run_goes_on_by_itself(start, database):
    early, later, team, _ = map(start, ("large", "large", "boss", "hasty"))
    Journal().approve(early.approval.id, by="lead")

    with serving("app.py:large", "app.py:boss", "app.py:hasty") as site:
        settle("done", "done", "waiting", "waiting")
        form = {"answer": "approve", "by": "lead", "set amount": "600", "private_note": "Hm."}
        site.post(f"/approvals/{later.approval.id}", data=form)
        Journal().deny(team.approval.id, by="lead")
        settle(*["done"] * 4)
        page = site.get(f"/runs/{later.id}").text

    assert len(calls("refund")) == 3 and "amount from 900 to 600" in page and "Hm." in page


def test_two_servers_pay_once_and_leave_other_agents_alone(start):
    runs = [*map(start, ["large"] * 5), start("boss")]
    with serving("app.py:large"), serving("app.py:large"):
        for run in runs[::-1]:
            Journal().approve(run.approval.id, by="lead")
        settle(*["done"] * 5, "waiting")

    assert len(calls("refund")) == len(set(calls("refund"))) == 6


@pytest.mark.parametrize(("inside", "then"), [("refund", "waiting"), ("look", "done")])
def test_a_dead_processs_run_is_brought_to_its_unknown_write_or_its_end(inside, then, start):
    Path(f"hold-{inside}").touch()
    with serving("app.py:small"):
        process = subprocess.Popen([sys.executable, "-m", "tellwhy", "run", "app.py:small", "Go"])
        until(lambda: calls(inside), process)
        process.kill()
        process.wait()
        Path(f"hold-{inside}").unlink()
        settle(then)
        for unknown in Journal().approvals():
            Journal().resolve(unknown.id, happened=True, by="lead")
        settle("done")

    assert len(calls("refund")) == 1


def test_a_run_whose_deps_it_lacks_is_left_to_its_application(start, capfd):
    run, log = start("large", deps=object()), []
    Journal().approve(run.approval.id, by="lead")

    with serving("app.py:large"):
        until(lambda: log.append(capfd.readouterr().err) or "given deps" in "".join(log))

    assert not calls("refund")


def test_a_stop_lets_the_step_end_and_the_next_server_goes_on(start):
    start("large")
    Path("hold-refund").touch()
    with serving("app.py:large") as site:
        approve_the_one()
        until(lambda: calls("refund"))
        site.process.send_signal(signal.SIGTERM)
        Path("hold-refund").unlink()
        assert site.process.wait() == 0
    with serving("app.py:large"):
        settle("done")

    assert len(calls("refund")) == 1


def test_a_worker_also_carries_on_a_run_that_was_not_submitted(temporal, start):
    start("large")
    with fleet_at(temporal) as fleet:
        fleet.worker("large")
        approve_the_one()
        settle("done")

    assert len(calls("refund")) == 1
