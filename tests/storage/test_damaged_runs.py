"""No reader takes an edited run for true, and one such run does not hide the others."""

import json
from datetime import timedelta

import pytest
from support.governed import ASK_LARGE, governed
from support.journal import sql

from tellwhy import Journal, TellwhyError
from tellwhy.testing import call


def refunded(amount):
    return governed(ASK_LARGE, call("refund", order_id="A-100", amount=amount)).run("Go")


def edit(run, kind="call"):
    change = "UPDATE events SET body = replace(body, '{', '{ ') WHERE run_id = ? AND kind = ?"
    sql(change, run.id, kind)


@pytest.mark.parametrize("kind", ["call", "request"])
def test_every_reader_in_python_refuses_an_edited_run(database, kind):
    run, other, journal = refunded(80), refunded(70), Journal()
    journal.feedback(run.id, good=True, by="support")
    edit(run, kind)

    for read in (
        lambda: journal.run(run.id),
        lambda: journal.check(run.id),
        journal.check,
        journal.calibrate,
        lambda: journal.backtest("policy.yaml"),
        lambda: journal.diff(other.id, run.id),
        lambda: journal.working_memory(run.id),
        lambda: journal.feedback(run.id, good=False, step=1, by="support"),
    ):
        with pytest.raises(TellwhyError, match=f"Run {run.id} is damaged"):
            read()
    assert journal.run(other.id).status == "done"


@pytest.mark.parametrize("command", [["check"], ["export"], ["backtest", "policy.yaml", "--json"]])
def test_a_command_over_all_runs_names_the_damaged_one_and_does_the_rest(tellwhy, command):
    damaged, other = refunded(80), refunded(70)
    edit(damaged)
    governed(ASK_LARGE.replace("ask", "block").replace(">", "<"))

    done = tellwhy(*command, code=2)

    assert f"Run {damaged.id} is damaged" in done.stderr
    assert other.id in done.stdout and damaged.id not in done.stdout


def test_a_damaged_run_does_not_hide_other_approvals(tellwhy, site, caplog):
    damaged, other = refunded(900), refunded(800)
    edit(damaged)
    named = f"Run {damaged.id} is damaged"

    assert Journal().approvals() == [other.approval] and named in caplog.text
    listed = tellwhy("approvals", "--json")
    assert [one["run_id"] for one in json.loads(listed.stdout)] == [other.id]
    assert named in listed.stderr
    for token in ("operator", "reader"):
        page = site.get("/approvals", headers={"Authorization": f"Bearer {token}"}).text
        assert named in page and other.id in page
    with pytest.raises(TellwhyError, match=named):
        Journal().approve(damaged.approval.id, by="finance")


def test_the_overview_names_a_judged_run_that_is_damaged(site):
    run = Journal().feedback(refunded(80).id, good=True, by="support")
    edit(run)

    assert f"Run {run.id} is damaged" in site.get("/overview").text


def test_pruning_keeps_a_damaged_run_and_goes_on(caplog):
    damaged, other = (governed(ASK_LARGE).run("Go") for _ in range(2))
    edit(damaged, "decision")

    pruned = Journal().prune(timedelta(0), keep=0)

    assert (pruned["dropped"], pruned["kept"]) == ([other.id], {"damaged": 1})
    assert damaged.id in caplog.text
