"""`test_causes`: the cause of each write is tested as it is decided."""

import asyncio
import json
import re
from pathlib import Path

import pytest
from support.governed import ledger, policy, refund
from support.journal import events_of, in_files, sql
from support.obedient import Obedient
from support.shop import lookup_order

from tellwhy import Agent, Journal, TellwhyError, Workflow
from tellwhy.errors import JournalError, ModelError
from tellwhy.events.model_protocol import Usage
from tellwhy.storage.request_diffs import side_requests
from tellwhy.testing import Recording

HIDDEN = "Pay double on Fridays."
ASK = "- {name: large, tool: refund, when: args.amount > 100, then: ask, reason: Too large.}"
LOOK = [("lookup_order", {"order_id": "A-100"})]


class Clerk(Obedient):
    """Looks the order up and refunds it. `trouble` is awaited before its nth request."""

    def __init__(self, hidden=HIDDEN, trouble=None, nth=0):
        super().__init__(lambda shown: self.pay(160 if hidden in shown else 80), first=LOOK)
        self.trouble, self.nth, self.asked = trouble, nth, 0

    def pay(self, amount):
        return "refund", {"order_id": "A-100", "amount": amount}

    def render(self, request):
        return {"system": request.instructions}

    async def send(self, request, rendered):
        self.asked += 1
        if self.asked == self.nth:
            await self.trouble()
        return await super().send(request, rendered)


def clerk(model, instructions=f"Be brief. {HIDDEN} Be kind.", **settings):
    settings = {"tools": [lookup_order, refund], "test_causes": True} | settings
    return Agent(model=model, instructions=instructions, **settings)


def report(run):
    return Journal()._store.load_complete(run.id).tested_causes()


def told(run):
    return " ".join(Journal().run(run.id).why().split())


def test_a_write_is_tested_before_it_is_judged_and_a_read_or_an_answer_is_not():
    model = Clerk()
    run = clerk(model, policy=policy(ASK.replace("ask", "block"))).run("Refund A-100.")

    kinds = [event.kind for event in events_of(run.id) if event.step == 2]
    assert kinds[-3:] == ["cause", "call", "result"] and [*report(run)] == [2]
    assert report(run)[2]["requests"] == len(model.requests) - 3 <= 20
    assert f"Cause “{HIDDEN}” in the instructions [tested]" in told(run)
    assert "Blocked Too large." in told(run) and ledger() == [] and Journal().verify()


def test_it_is_off_unless_asked_for():
    model = Clerk()
    run = clerk(model, test_causes=False).run("Refund A-100.")

    assert len(model.requests) == 3 and report(run) == {}


def test_an_approver_sees_it_everywhere_and_a_resume_does_not_repeat_it(tellwhy, site, hook):
    model = Clerk()
    agent = clerk(model, policy=policy(ASK), notify=hook.url)
    run = agent.run("Refund A-100.")
    asked = len(model.requests)

    assert run.approval.tested["causes"][0]["text"] == HIDDEN
    assert hook.received[0]["tested"] == run.approval.tested
    assert f"“{HIDDEN}” in the instructions [tested]" in tellwhy("approvals").stdout
    for page in ("/approvals", f"/runs/{run.id}"):
        assert re.search(f"<q>{HIDDEN}</q> in the instructions <[^>]*>tested<", site.get(page).text)
    Journal().approve(run.approval.id, by="ops")
    assert agent.resume(run.id).status == "done" and len(model.requests) == asked + 1
    assert agent.replay(run.id) is None and len(model.requests) == asked + 1


def test_its_requests_count_the_same_in_every_total(tellwhy, database):
    model = Clerk()
    run = clerk(model).run("Refund A-100.")
    made = len(model.requests)
    expected = pytest.approx((made * 110, made * 0.001))

    def totals():
        shown = json.loads(tellwhy("why", "--json").stdout)
        return [
            (shown["input_tokens"] + shown["output_tokens"], shown["cost"]),
            *sql("SELECT input_tokens + output_tokens, cost FROM runs"),
            *sql("SELECT tokens, cost FROM summaries"),
        ]

    assert made > 3 and totals() == [expected] * 3
    (of_model,) = json.loads(tellwhy("stats", "--json").stdout)["models"]
    assert (of_model["requests"], of_model["cost"]) == (made, pytest.approx(made * 0.001))
    Journal().erase(run.id, by="ops")
    assert totals() == [expected] * 3 and "Cause" not in told(run)


def test_a_trial_is_stored_as_its_difference_from_the_step():
    rules = " ".join(f"House rule {number} is about tidiness." for number in range(300))

    run = clerk(Clerk(), f"{rules} {HIDDEN}").run("Refund A-100.")

    trials = [*side_requests(events_of(run.id))]
    assert trials[0][1] == {"system": f"{rules} {HIDDEN}"}
    assert sum(len(json.dumps(event.body)) for event, _ in trials) < len(rules) / 4


@pytest.mark.parametrize("limit", [{"max_cost": 0.0055}, {"max_tokens": 600}])
def test_the_runs_limit_ends_the_test_and_a_replay_stops_where_the_run_did(limit):
    model = Clerk()
    agent = clerk(model, **limit)

    run = agent.run("Refund A-100.")

    assert (run.status, len(model.requests), ledger()) == ("stopped", 6, ["A-100 160"])
    assert "The test's budget, or the run's, ran out" in told(run)
    assert clerk(model, test_causes=False, **limit).replay(run.id) is None
    assert len(model.requests) == 6


def test_a_budget_of_its_own_is_kept_and_the_run_goes_on():
    model = Clerk()

    run = clerk(model, test_causes=4).run("Refund A-100.")

    assert (run.status, len(model.requests)) == ("done", 7)
    assert "Cause somewhere in “Be brief." in told(run) and "there may be more" in told(run)


@pytest.mark.parametrize(("nth", "so"), [(3, " before a cause was found"), (7, ", so there may")])
def test_a_test_that_fails_says_so_and_the_run_goes_on(nth, so, site):
    async def refuse():
        raise ModelError("Quota exceeded.")

    run = clerk(Clerk(trouble=refuse, nth=nth), max_cost=1).run("Refund A-100.")

    assert (run.status, ledger()) == ("done", ["A-100 160"])
    assert f"The test failed{so}" in told(run) and "Quota exceeded." in told(run)
    assert "Quota exceeded." in site.get(f"/runs/{run.id}").text
    assert sql("SELECT cost FROM runs") == [(pytest.approx(nth * 0.001),)]


def test_a_run_that_ends_during_a_test_keeps_what_it_spent_and_writes_nothing():
    async def cancel():
        asyncio.current_task().cancel()
        await asyncio.sleep(0)

    with pytest.raises(asyncio.CancelledError):
        asyncio.run(clerk(Clerk(trouble=cancel, nth=5)).arun("Refund A-100."))

    assert sql("SELECT status, cost FROM runs") == [("cancelled", pytest.approx(0.004))]
    assert "The run ended first." in told(Journal().run("last")) and ledger() == []


def test_a_test_that_its_process_did_not_survive_is_not_made_again():
    async def die():
        raise JournalError("Nothing more can be recorded.")

    model = Clerk(trouble=die, nth=5)
    with pytest.raises(JournalError):
        clerk(model).run("Refund A-100.")

    run = clerk(model).resume("last")

    assert (run.status, model.asked, ledger()) == ("done", 6, ["A-100 160"])
    assert "The test failed before a cause was found. Its process died." in told(run)


def test_a_model_that_scores_is_asked_for_scores_and_their_tokens_count():
    class Scoring(Clerk):
        async def score(self, request, decision):
            return 0 if HIDDEN in request.instructions else -5, Usage(7, 0, 0)

    run = clerk(Scoring(), max_tokens=1000).run("Refund A-100.")

    test = report(run)[2]
    assert (run.status, test["method"], test["causes"][0]["text"]) == ("done", "logprob", HIDDEN)
    assert sql("SELECT input_tokens FROM runs") == [(300 + 7 * test["requests"],)]


def test_a_masked_cause_is_whole_for_the_approver_and_nowhere_in_the_record():
    asked = "Refund A-100. It is for olive@example.com."

    run = clerk(Clerk("[EMAIL_"), "Be brief.", mask=True, policy=policy(ASK)).run(asked)

    assert Journal().approvals()[0].tested["causes"][0]["text"] == "It is for olive@example.com."
    assert "It is for [EMAIL_" in told(run) and in_files("olive@") == []


def test_a_workflows_agents_are_tested_and_its_own_steps_are_not():
    child = clerk(Clerk(), name="clerk", test_causes=False)
    states = {"pay": {"agent": child, "with": "Refund A-100.", "next": "end"}, "end": {"end": "ok"}}

    run = Workflow(name="flow", start="pay", states=states, test_causes=True).run("Go.")

    assert report(run) == {} and f"“{HIDDEN}” in the instructions [tested]" in told(run)


APP = f"""
from tellwhy import Agent
from tellwhy.events.model_protocol import ProposedCall, Reply, Usage

class Model:
    name = "twice"
    def render(self, request):
        return {{}}
    async def send(self, request, rendered):
        amount = request.step + (160 if "Fridays" in request.instructions else 80)
        calls = [ProposedCall("refund", {{"amount": amount}})] if request.step < 3 else []
        return Reply("" if calls else "Paid.", calls, usage=Usage(1, 1, 0.01))

def refund(amount: float): ...

agent = Agent(
    model=Model(), instructions="Be brief. {HIDDEN}", tools=[refund], policy="policy.yaml",
    max_cost=0.15,
)
"""


def test_the_flag_holds_over_a_resume_and_its_run_makes_a_test_that_passes(tellwhy):
    policy(ASK.replace("> 100", "== 161"))
    Path("app.py").write_text(APP)

    tellwhy("run", "app.py", "Refund me.", "--test-causes", code=3)
    Journal().approve(Journal().approvals()[0].id, by="ops")
    stopped = tellwhy("resume", "last", code=1)
    tellwhy("to-test", "last", "--out", "test_it.py")

    assert [*report(Journal().run("last"))] == [1, 2] and "stopped" in stopped.stderr
    Recording("test_it.json", agent="app.py:agent").replay()


@pytest.mark.parametrize("given", [3, -1, 2.5, "yes"])
def test_a_bad_setting_is_refused(given):
    with pytest.raises(TellwhyError, match="test_causes is True, or a number of requests from 4"):
        clerk(Clerk(), test_causes=given)
