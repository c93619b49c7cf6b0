"""Agents as tools: linked runs, no more permission than the parent, one budget, one wait."""

import asyncio
import json
from dataclasses import replace
from pathlib import Path

import pytest
from pydantic import BaseModel
from support.flows import STEPS, made
from support.governed import ASK_LARGE, ledger, policy, refund
from support.journal import column, sql
from support.meeting import meeting, until_recorded
from support.processes import killed_inside
from support.provider import chat, function
from support.shop import lookup_order

from tellwhy import Agent, Journal, TellwhyError, tool
from tellwhy.events.model_protocol import Usage
from tellwhy.runtime import environment
from tellwhy.testing import ScriptedModel, assert_called, assert_not_called, call

pytestmark = pytest.mark.usefixtures("database")

LARGE = call("refund", order_id="A-100", amount=900)
HAND_ON = call("clerk", task="Refund A-100")


def agent(name, *replies, **settings):
    return Agent(name=name, model=ScriptedModel(replies), **settings)


def clerk(*replies, **settings):
    return agent("clerk", *replies, tools=[lookup_order, refund], **settings)


def boss(child, *replies, **settings):
    return agent("boss", *(replies or [HAND_ON]), "Finished.", tools=[child], **settings)


def test_a_child_has_typed_input_and_output_and_a_linked_run(tellwhy):
    class Job(BaseModel):
        order_id: str

    class Verdict(BaseModel):
        total: float

    looking = call("lookup_order", order_id="A-100")
    child = clerk(looking, Verdict(total=80), input=Job, output=Verdict)

    run = boss(child, call("clerk", order=1), call("clerk", order_id="A-100")).run("See A-100")

    assert sql("SELECT status, result FROM tool_calls WHERE run_id = ? AND step = 2", run.id) == [
        ("ok", '{"total":80.0}')
    ]
    assert sql("SELECT parent_id, parent_step FROM runs WHERE agent = 'clerk'") == [(run.id, 2)]
    assert_called(run, "lookup_order")
    told = tellwhy("why", "last").stdout
    assert '│ 1  lookup_order(order_id="A-100")' in told
    assert f"comes from the request of run {run.id}" in told


@pytest.mark.parametrize("depth", [1, 2])
def test_a_child_never_has_more_permission_than_any_agent_above_it(depth):
    Path("own.yaml").write_text("default: allow")
    child = clerk(LARGE, "No.", policy="own.yaml")
    child = agent("clerk", HAND_ON, "No.", tools=[child]) if depth == 2 else child

    run = boss(child, policy=policy(ASK_LARGE.replace("ask", "block"))).run("Go")

    assert not ledger()
    assert_not_called(run, "refund")
    assert column("SELECT rule FROM tool_calls WHERE status = 'blocked'") == ["large"]


def test_a_childs_own_policy_holds_too():
    boss(clerk(LARGE, "No.", policy=policy(default="block"))).run("Go")

    assert not ledger()


def test_a_parents_total_counts_what_every_child_paid():
    rule = "- {tool: refund, when: total('refund.amount') + args.amount > 2700, then: block}"

    boss(clerk(LARGE, LARGE, "Paid."), [HAND_ON] * 2, HAND_ON, policy=policy(rule)).run("Go")

    assert len(ledger()) == 3


@pytest.mark.parametrize(("request_", "paid"), [("Refund 900", 1), ("Refund something", 0)])
def test_a_value_that_the_parent_made_up_is_no_users_word_in_the_child(request_, paid):
    rules = policy("- {tool: refund, when: source.amount != 'user', then: block}")

    boss(clerk(LARGE, "Ok."), call("clerk", task="Pay 900"), policy=rules).run(request_)

    assert len(ledger()) == paid


def test_the_budget_is_shared_and_a_child_without_a_model_has_its_parents(provider):
    looking = chat(None, function("lookup_order", {"order_id": "A-100"}))
    provider.will(chat(None, function("clerk", {"task": "Look"})), *[looking] * 9)
    child = Agent(name="clerk", tools=[lookup_order])

    run = Agent(model="openai:m", tools=[child], max_tokens=3000).run("Go")

    assert (run.status, len(provider.requests)) == ("stopped", 3)
    assert "shares the budget" in column("SELECT cause FROM runs WHERE agent = 'clerk'")[0]


def test_a_childs_wait_pauses_the_parent_each_time():
    team = boss(
        clerk(LARGE, call("refund", order_id="A-100", amount=901), "Paid."),
        policy=policy(ASK_LARGE),
    )
    run = team.run("Go")

    for paid in (0, 1):
        assert (run.status, len(ledger())) == ("waiting", paid)
        assert team.resume(run.id).approval == run.approval
        assert Journal().approvals() == [run.approval]
        Journal().approve(run.approval.id, by="me")
        assert Journal().run(run.id).approval is None
        run = team.resume(run.approval.run_id)

    assert (run.answer, len(ledger())) == ("Finished.", 2)
    assert column("SELECT status FROM runs") == ["done", "done"]
    assert team.replay(run.id) is None
    assert Journal().verify()


def test_cancelling_a_parent_cancels_its_waiting_child():
    run = boss(clerk(LARGE, "Paid."), policy=policy(ASK_LARGE)).run("Go")

    Journal().cancel(run.id, by="me")

    assert column("SELECT status FROM runs") == ["cancelled"] * 2
    assert not Journal().approvals()


def test_a_failed_child_is_an_error_that_warns_of_its_changes():
    run = boss(clerk(LARGE)).run("Go")

    [result] = column("SELECT result FROM tool_calls WHERE run_id = ?", run.id)
    assert "may have made some changes" in result


@pytest.mark.parametrize("inside", ["fetch", "pay"])
def test_a_child_that_is_killed_goes_on_and_is_not_begun_again(tellwhy, inside):
    script = 'ScriptedModel([call("clerk", task="Pay"), "Finished."])'
    Path("app.py").write_text(f"{STEPS}\nboss = Agent(model={script}, tools=[clerk])")
    killed_inside(inside, "run", "app.py:boss", "Go")

    tellwhy("resume", "last", code=3 if inside == "pay" else 0)
    for approval in Journal().approvals():
        assert (approval.kind, approval.agent) == ("unknown_outcome", "clerk")
        Journal().resolve(approval.id, happened=True, by="me")

    assert json.loads(tellwhy("resume", "last", "--json").stdout)["answer"] == "Finished."
    assert made().count("pay") == 1
    assert column("SELECT status FROM runs") == ["done", "done"]
    tellwhy("replay", "last")


def test_a_replay_finds_a_difference_inside_a_child_and_a_fork_stubs_its_writes():
    run = boss(clerk(LARGE, "Paid.")).run("Go")
    [child] = column("SELECT id FROM runs WHERE agent = 'clerk'")

    found = boss(clerk(LARGE, "Paid."), policy=policy(ASK_LARGE)).replay(run.id)
    forked = boss(clerk(LARGE, "Paid.")).fork(run.id, 1)

    assert (found["step"], found["what"]) == (1, "verdict on refund (step 1 of clerk)")
    assert (forked.status, len(ledger())) == ("done", 1)
    with pytest.raises(TellwhyError, match="worked for run"):
        clerk(LARGE, "Paid.").fork(child, 1, run_writes=True)


def test_stats_tell_how_often_each_agents_output_was_used(tellwhy):
    helpers = [
        agent("finder", "The receipt is R-7781."),
        agent("poet", "Roses bloom."),
        agent("mute"),
    ]
    calls = [call(one.name, task="Help") for one in helpers]
    agent("boss", *calls, "Your receipt: R-7781.", tools=helpers).run("Go")

    rows = {row["agent"]: row for row in Journal().stats()["agents"]}

    figures = {name: (r["as_child"], r["failures"], r["used"]) for name, r in rows.items()}
    assert figures == {"boss": (0, 0, 0), "finder": (1, 0, 1), "poet": (1, 0, 0), "mute": (1, 1, 0)}
    assert "1 of 1" in tellwhy("stats").stdout


def team_of(children, *more, **settings):
    """A boss who hands a task to each child in one step."""
    calls = [call(child.name, task="Look") for child in children]
    return agent("boss", [*calls, *more], "Finished.", tools=[*children, refund], **settings)


def looker(name, look, *replies, **settings):
    looking = tool(look, name="look", effect="read")
    return agent(name, call("look", key=name), *replies, "Seen.", tools=[looking], **settings)


def test_children_that_only_read_at_any_depth_run_side_by_side():
    meet = meeting(3)

    def look(key: str):
        return meet() >= 0

    middle = agent("middle", call("deep", task="Look"), "Seen.", tools=[looker("deep", look)])
    team = team_of([looker("a", look), middle, looker("b", look)], LARGE)

    run = team.run("Go")

    assert column("SELECT DISTINCT status FROM tool_calls") == ["ok"]
    ended = column("SELECT max(ended_at) FROM runs WHERE parent_id IS NOT NULL")
    assert ended < column("SELECT called_at FROM tool_calls WHERE tool = 'refund'")
    assert team.replay(run.id) is None


def test_children_that_may_write_at_any_depth_take_turns():
    children = [agent(name, "Fine.", tools=[clerk()]) for name in "ab"]

    team_of(children).run("Go")

    times = sql("SELECT started_at, ended_at FROM runs WHERE parent_id IS NOT NULL ORDER BY agent")
    assert times[0][1] < times[1][0]


def test_a_parents_count_holds_over_children_side_by_side_in_any_order(tellwhy):
    @tool(effect="read")
    def dawdle():
        until_recorded("SELECT 1 FROM runs WHERE agent = 'b' AND status = 'done'")

    def look(key: str):
        return "found"

    tools = [dawdle, tool(look, effect="read")]
    slow = agent("a", call("dawdle"), call("look", key="a"), "Seen.", tools=tools)
    rules = policy("- {tool: look, when: count('look') >= 1, then: block}")
    team = team_of([slow, looker("b", look)], policy=rules)

    run = team.run("Go")

    assert column("SELECT arguments FROM tool_calls WHERE status = 'blocked'") == ['{"key":"a"}']
    assert team.replay(run.id) is None
    assert json.loads(tellwhy("backtest", rules, "--json").stdout) == []


def test_came_from_looks_into_the_child_that_asks():
    meet = meeting(2)

    def look(key: str):
        if key in ("a", "b"):
            meet()
        return f"R-77{key}81"

    children = [looker(name, look, call("look", key=f"R-77{name}81")) for name in "ab"]
    rules = (
        "- {tool: look, when: \"size(args.key) > 1 && !came_from(args.key, 'look')\", then: block}"
    )

    team_of(children, policy=policy(rules)).run("Go")

    assert column("SELECT DISTINCT status FROM tool_calls") == ["ok"]


def test_children_side_by_side_wait_together_and_go_on_apart():
    looked = []

    def look(key: str):
        looked.append(key)

    rules = policy("- {tool: look, when: args.key != 'b', then: ask}")
    team = team_of([looker(name, look) for name in "abc"], policy=rules)
    run = team.run("Go")

    for name in "ca":
        asked = {one.agent: one.id for one in Journal().approvals()}
        assert (run.status, run.approval.agent, len(asked) + len(looked)) == ("waiting", "a", 3)
        assert team.replay(run.id) is None
        Journal().approve(asked[name], by="me")
        run = team.resume(run.id)

    assert (run.answer, looked) == ("Finished.", [*"bca"])
    assert team.replay(run.id) is None


class Priced(ScriptedModel):
    async def send(self, request, rendered):
        await asyncio.sleep(0)
        return replace(await super().send(request, rendered), usage=Usage(900, 100, 0.25))


@pytest.mark.parametrize("budget", [{"max_tokens": 3500}, {"max_cost": 0.8}])
def test_children_side_by_side_pass_a_budget_by_no_more_than_one_request(budget):
    def team(**budget):
        script = Priced([call("lookup_order", order_id="A-100"), "Seen."])
        children = [Agent(name=name, model=script, tools=[lookup_order]) for name in "abcdef"]
        calls = [call(child.name, task="Look") for child in children]
        return Agent(model=Priced([calls, "Finished."]), tools=children, **budget)

    run = team(**budget).run("Go")

    assert (run.status, column("SELECT sum(cost) FROM decisions")) == ("stopped", [1])
    assert team(**budget).replay(run.id) is None
    assert team().replay(run.id)["step"] == 1


def test_max_seconds_ends_every_child():
    async def look(key: str):
        await asyncio.Event().wait()

    team = team_of([looker(name, look) for name in "ab"], max_seconds=0.3)

    run = team.run("Go")

    assert (run.status, run._state.cause_code) == ("stopped", "max_seconds")
    assert not sql("SELECT 1 FROM runs WHERE status = 'running'")
    assert team.replay(run.id) is None


def test_a_run_that_had_its_children_one_at_a_time_replays_that_way(monkeypatch):
    rules = policy("- {tool: b, when: \"!called('look')\", then: block}")
    team = team_of([looker(name, lambda key: "found") for name in "ab"], policy=rules)
    with monkeypatch.context() as as_released:
        as_released.setattr(environment, "side_by_side", lambda decision, *_: decision)
        run = team.run("Go")

    assert column("SELECT DISTINCT status FROM tool_calls") == ["ok"]
    assert team.replay(run.id) is None


def test_a_backtest_counts_only_a_childs_earlier_calls(tellwhy):
    boss(clerk(LARGE, call("refund", order_id="A-100", amount=901), "Paid.")).run("Go")
    rules = policy(
        "- {tool: refund, when: total('refund.amount') + args.amount > 1000, then: block}"
    )

    changed = json.loads(tellwhy("backtest", rules, "--json").stdout)

    assert [one["arguments"]["amount"] for one in changed] == [901]
