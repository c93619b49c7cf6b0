"""A parallel state: branches side by side, under the same policy, record and recovery."""

import asyncio
import json
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from support.flows import flow, made, path, written
from support.governed import policy
from support.journal import column, sql
from support.meeting import PATIENCE, Signals, meeting, until_recorded
from support.processes import until

from tellwhy import Agent, Journal, TellwhyError, ToolError, Workflow, tool
from tellwhy.events.pending import is_held_up
from tellwhy.fleet.advancer import advancers_for
from tellwhy.runtime import tool_calls
from tellwhy.testing import ScriptedModel, call

TOTAL = "- {name: cap, tool: pay, when: total('pay.amount') + args.amount > 500, then: block}"
LIMIT = "- {name: cap, tool: pay, limit: {sum: args.amount, max: 500}, then: block}"
ASK = "- {name: large, tool: pay, when: args.amount >= 300, then: ask}"
FAN = """
    start: fan
    states:
      fan:
        parallel:
          a: {tool: pay, with: {amount: 1}}
          b: {tool: pay, with: {amount: 2}}
          c: {tool: echo, with: {value: "${{ input }}"}}
        next: [{when: result.c != '', to: done}]
      done: {end: "${{ results.fan.c }}"}
"""


class Bank:
    def __init__(self, before=lambda to: None):
        self.paid, self.keys = [], []

        def pay(to: str, idempotency_key: str, amount: float = 1):
            self.keys.append((to, idempotency_key))
            before(to)
            self.paid.append(to)
            return f"paid {to}"

        self.pay = tool(pay)

    def branches(self, **amounts):
        return {
            to: {"tool": self.pay, "with": {"to": to, "amount": n}} for to, n in amounts.items()
        }

    def agents(self, **amounts):
        def payer(to, amount):
            script = ScriptedModel([call("pay", to=to, amount=amount), "Finished."])
            return Agent(name=f"for_{to}", model=script, tools=[self.pay])

        return {to: {"agent": payer(to, amount)} for to, amount in amounts.items()}


def fan(branches, on_error="skip", **settings):
    states = {
        "fan": {"parallel": branches, "on_error": on_error, "next": "done"},
        "done": {"end": "${{ result }}"},
    }
    if "other" in str(on_error):
        states["other"] = {"end": {"error": "${{ error }}", "got": "${{ results.fan }}"}}
    return Workflow(start="fan", states=states, **settings)


def waiting():
    return {one.arguments["to"]: one.id for one in Journal().approvals()}


def changes(tellwhy, rules):
    done = tellwhy("backtest", policy(rules), "--json")
    return [(one["arguments"]["to"], one["after"]) for one in json.loads(done.stdout)]


def test_every_kind_of_branch_runs_at_once_after_its_intent_is_committed(database):
    meet, intents = meeting(5), []

    def write():
        intents.append(
            len(sql("SELECT 1 FROM tool_calls WHERE started = 1 AND tool LIKE '%write'"))
        )
        meet()
        return "written"

    async def async_write():
        return await asyncio.to_thread(write)

    @tool(effect="read")
    def read():
        meet()
        return "met"

    class Meeting(ScriptedModel):
        async def send(self, request, rendered):
            await asyncio.to_thread(meet)
            return await super().send(request, rendered)

    child = Agent(name="child", model=ScriptedModel([call("read"), "Read."]), tools=[read])
    branches = {
        "sync": {"tool": write},
        "async": {"tool": async_write},
        "read": {"tool": read},
        "agent": {"agent": child, "with": "Read"},
        "prompt": {"prompt": "Greet ${{ input }}"},
    }
    workflow = fan(branches, model=Meeting(["Hello."]))

    run = workflow.run("them")

    assert [*run.answer.items()] == [
        *{"sync": "written", "async": "written", "read": "met"}.items(),
        *{"agent": "Read.", "prompt": "Hello."}.items(),
    ]
    assert intents == [2, 2]
    assert workflow.replay(run.id) is None
    assert Journal().verify()


@pytest.mark.parametrize("rule", [TOTAL, LIMIT])
@pytest.mark.parametrize("kind", ["branches", "agents"])
def test_branches_never_pass_a_cap_together(database, rule, kind):
    meet = meeting(2)
    bank = Bank(lambda to: meet())
    workflow = fan(getattr(bank, kind)(a=200, b=200, c=200, d=200), policy=policy(rule))

    run = workflow.run("Go")

    assert len(bank.paid) == 2
    assert column("SELECT rule FROM tool_calls WHERE status = 'blocked'") == ["cap"] * 2
    assert workflow.replay(run.id) is None


def test_children_do_not_pass_a_total_while_one_reads_a_limit(database):
    bank = Bank()
    rules = policy(f"{TOTAL}\n{LIMIT.replace('cap', 'wide').replace('500', '9999')}")

    fan(bank.agents(**dict.fromkeys("abcdef", 200)), policy=rules).run("Go")

    assert len(bank.paid) == 2


def test_a_replay_and_a_backtest_keep_the_order_in_which_children_were_judged(tellwhy):
    bank = Bank()

    @tool(effect="read")
    def dawdle():
        until_recorded("SELECT 1 FROM runs WHERE agent = 'for_b' AND status = 'done'")

    script = ScriptedModel([call("dawdle"), call("pay", to="a", amount=400), "Finished."])
    slow = Agent(name="slow", model=script, tools=[dawdle, bank.pay])
    workflow = fan({"a": {"agent": slow}} | bank.agents(b=400), policy=policy(TOTAL))

    run = workflow.run("Go")

    assert bank.paid == ["b"]
    assert workflow.replay(run.id) is None
    assert changes(tellwhy, TOTAL) == []
    assert changes(tellwhy, TOTAL.replace("500", "800")) == [("a", "allow")]
    assert changes(tellwhy, LIMIT) == []


def test_a_backtest_counts_the_branches_that_were_judged_before(tellwhy):
    fan(Bank().branches(a=300, b=300, c=100)).run("Go")

    assert changes(tellwhy, TOTAL) == changes(tellwhy, LIMIT) == [("b", "block")]


@pytest.mark.parametrize("kind", ["branches", "agents"])
def test_several_wait_while_the_others_settle_and_each_goes_on_alone(database, hook, kind):
    bank = Bank()
    branches = getattr(bank, kind)(a=300, b=1, c=300, d=300)
    workflow = fan(branches, policy=policy(f"{ASK}\n{TOTAL}"), notify=hook.url)

    run = workflow.run("Go")

    assert (run.status, bank.paid, {*waiting()}) == ("waiting", ["b"], {*"acd"})
    assert all(id in run.why() for id in waiting().values())
    assert is_held_up(workflow.resume(run.id)._state)
    Journal().approve(waiting()["c"], by="me")
    assert not is_held_up(Journal().run(run.id)._state)
    assert workflow.replay(run.id) is None
    Journal().deny(waiting()["d"], by="me")
    Journal().approve(approved := waiting()["a"], by="me")
    run = workflow.resume(run.id)

    assert run.status == "done"
    assert len(bank.paid) == 2  # the cap is read again as each starts
    assert sorted(one["arguments"]["to"] for one in hook.received) == [*"acd"]
    assert approved in [one["id"] for one in hook.received]
    assert workflow.replay(run.id) is None


def test_a_later_branch_that_was_approved_first_counts_for_an_earlier_one(hook, tellwhy):
    bank, rules = Bank(), f"{ASK}\n{TOTAL}"
    workflow = fan(bank.branches(a=300, b=300), policy=policy(rules), notify=hook.url)
    run = workflow.run("Go")

    for to in "ba":
        Journal().approve(waiting()[to], by="me")
        run = workflow.resume(run.id)

    assert (run.answer, bank.paid) == ({"a": None, "b": "paid b"}, ["b"])
    assert len(hook.received) == 2
    assert workflow.replay(run.id) is None
    assert changes(tellwhy, rules) == []


def test_a_reply_goes_to_the_branch_that_asks_a_question():
    script = ScriptedModel([call("ask_user", question="Which?"), "Thanks."])
    asker = Agent(name="asker", model=script, ask_user=True)
    workflow = fan(Bank().branches(a=300) | {"b": {"agent": asker}}, policy=policy(ASK))

    run = workflow.resume(workflow.run("Go").id, reply="That one")

    assert [one.tool for one in Journal().approvals()] == ["pay"] == [run.approval.tool]


def test_a_kill_among_the_branches_repeats_no_write(database, tellwhy):
    more = "d: {tool: pay}\n          e: {agent: clerk}\n        next:"
    target = written(FAN.replace("        next:", f"          {more}"))
    Path("hold-pay").touch()
    process = subprocess.Popen([sys.executable, "-m", "tellwhy", "run", target, "Go"])
    try:
        until(lambda: made().count("pay") == 4, process)
        until_recorded("SELECT 1 FROM tool_calls WHERE tool = 'echo' AND status = 'ok'")
    finally:
        process.kill()
        process.wait()
        Path("hold-pay").unlink()
    workflow, run = Workflow.load(target), Journal().run("last")

    assert "In all, 4 calls wait" in tellwhy("resume", "last", code=3).stderr

    first, *others = Journal().approvals()
    assert {one.kind for one in (first, *others)} == {"unknown_outcome"}
    Journal().resolve(first.id, happened=False, by="me")
    assert (workflow.resume(run.id).status, made().count("pay")) == ("waiting", 5)
    for one in others:
        Journal().resolve(one.id, happened=True, by="me")
    assert (workflow.resume(run.id).answer, made().count("pay")) == ("Go", 5)
    assert column("SELECT count(*) FROM tool_calls WHERE tool = 'echo'") == [1]
    assert workflow.replay(run.id) is None
    assert Journal().verify()


def test_a_cancel_stops_reads_at_once_and_lets_a_write_finish(database, monkeypatch):
    monkeypatch.setattr(tool_calls, "GRACE_SECONDS", PATIENCE)
    signals = Signals()
    bank = Bank(lambda to: signals["writing"].set() or signals.wait("stopped"))

    @tool(effect="read")
    async def read():
        signals["reading"].set()
        try:
            await asyncio.Event().wait()
        finally:
            signals["stopped"].set()

    script = ScriptedModel([call("read"), call("pay", to="late"), "Finished."])
    child = Agent(name="child", model=script, tools=[read, bank.pay])
    workflow = fan(bank.branches(a=1, b=300) | {"c": {"agent": child}}, policy=policy(ASK))
    with ThreadPoolExecutor() as pool:
        running = pool.submit(workflow.run, "Go")
        signals.wait("writing")
        signals.wait("reading")
        Journal().cancel("last", by="me")

    run = running.result()
    assert [one.status for one in run._state.last_calls] == ["ok", "cancelled", "cancelled"]
    assert column("SELECT status FROM runs") == ["cancelled"] * 2
    assert (bank.paid, Journal().approvals()) == (["a"], [])
    assert workflow.replay(run.id) is None


def test_a_cancel_while_branches_are_judged_leaves_no_write_unknown():
    signals, bank = Signals(), Bank()

    async def is_fine(to: str) -> bool:
        if to == "b":
            signals["judging"].set()
            await asyncio.Event().wait()
        return True

    rules = policy(f"{LIMIT}\n- {{tool: pay, when: '!is_fine(args.to)', then: block}}")
    workflow = fan(bank.branches(a=1, b=1), policy=rules, policy_functions=[is_fine])
    with ThreadPoolExecutor() as pool:
        pool.submit(workflow.run, "Go")
        signals.wait("judging")
        Journal().cancel("last", by="me")

    assert column("SELECT status FROM tool_calls") == ["cancelled"] * 2
    assert (bank.paid, sql("SELECT 1 FROM limit_charges")) == ([], [])


def test_a_run_that_is_interrupted_leaves_no_child_waiting():
    @tool(effect="read")
    async def read():
        await asyncio.Event().wait()

    workflow = fan(Bank().agents(a=300) | {"b": {"tool": read}}, policy=policy(ASK))

    async def interrupt():
        running = asyncio.create_task(workflow.arun("Go"))
        await asyncio.to_thread(until, lambda: Path("tellwhy.db").exists() and waiting())
        running.cancel()
        await asyncio.wait([running])

    asyncio.run(interrupt())

    assert (column("SELECT status FROM runs"), waiting()) == (["cancelled"] * 2, {})


def test_a_worker_that_stops_lets_the_other_branches_finish():
    stopping, meet = threading.Event(), meeting(2)

    def before(to):
        meet()
        stopping.set()
        if to == "a":
            until_recorded("SELECT 1 FROM runs WHERE status = 'queued'")

    bank = Bank(before)
    workflow = fan(bank.branches(a=1) | bank.agents(b=1))
    runner = workflow._runner
    queued = runner.queue(runner.opening("Go", None, None, None), None, "queue")

    state, _ = runner.finish(advancers_for([runner], stopping)[runner.name].advance(queued.id))

    assert state.status == "queued"
    assert workflow.resume(queued.id).answer == {"a": "paid a", "b": "Finished."}
    assert sorted(bank.paid) == ["a", "b"]


def failing(**errors):
    """A bank in which each of these payees has its errors in turn."""

    def before(to):
        if errors.get(to):
            raise errors[to].pop(0)

    return Bank(before)


def test_a_failed_branch_takes_the_error_route_once_the_others_have_settled():
    def before(to):
        if to == "a":
            raise ToolError("It is down.")
        until_recorded("SELECT 1 FROM tool_calls WHERE status = 'error'")

    run = fan(Bank(before).branches(a=1, b=1), {"degradable": "other"}).run("Go")

    assert run.answer == {
        "error": {"state": "fan", "kind": "degradable", "message": "It is down.", "branch": "a"},
        "got": {"a": None, "b": "paid b"},
    }
    assert "fan failed in its branch a (degradable): It is down." in run.why()
    assert not run.findings


def test_a_retry_redoes_only_the_failed_branches_with_their_keys_and_arguments():
    busy = ToolError("It is busy.", retryable=True)
    bank = failing(b=[busy], c=[busy, busy])
    branches = {to: {"tool": bank.pay, "with": {"to": f"${{{{ result.{to} }}}}"}} for to in "abc"}
    states = {
        "names": {
            "tool": tool(lambda: dict(zip("abc", "abc", strict=True)), name="names"),
            "next": "fan",
        },
        "fan": {"parallel": branches, "next": "done"},
        "done": {"end": "${{ result }}"},
    }
    workflow = Workflow(start="names", states=states)

    run = workflow.run("Go")

    assert path(run) == "names fan retry:fan retry:fan done"
    assert run.answer == {to: f"paid {to}" for to in "abc"}
    assert (bank.paid, len(bank.keys), len({key for _, key in bank.keys})) == ([*"abc"], 6, 3)
    assert workflow.replay(run.id) is None


@pytest.mark.parametrize("way", ["end", "ask", "fan"])
def test_whatever_tries_a_failed_state_again_leaves_its_finished_branches_alone(way):
    bank = failing(b=[ToolError("It is down.")])
    workflow = fan(bank.branches(a=1, b=1), way)

    run = workflow.resume(workflow.run("Go").id, reply="retry" if way == "ask" else None)

    assert (run.answer, bank.paid) == ({"a": "paid a", "b": "paid b"}, ["a", "b"])
    assert workflow.replay(run.id) is None


def test_the_gravest_failure_routes_the_state():
    bank = failing(a=[ToolError("It is busy.", retryable=True)], b=[KeyError("total")])

    run = fan(bank.branches(a=1, b=1), {"logic": "other"}).run("Go")

    assert (path(run), run.answer["error"]["branch"]) == ("fan error:other", "b")


def test_a_branchs_fallback_stands_in_for_it():
    def spare():
        return "spare"

    @tool(fallback=tool(spare))
    def main():
        raise ToolError("It is down.")

    workflow = fan({"a": {"tool": main}} | Bank().branches(b=1))
    run = workflow.run("Go")

    assert (run.answer, workflow.replay(run.id)) == ({"a": "spare", "b": "paid b"}, None)


def test_results_keep_their_names_in_whatever_order_they_come():
    def before(to):
        if to == "a":
            until_recorded("SELECT 1 FROM tool_calls WHERE status = 'ok'")

    bank = Bank(before)
    workflow = fan(bank.branches(a=1, b=1))
    run = workflow.run("Go")

    assert bank.paid == ["b", "a"]
    assert [*run.answer.items()] == [("a", "paid a"), ("b", "paid b")]
    assert workflow.replay(run.id) is None
    assert workflow.fork(run.id, 1).answer == workflow.fork(run.id, 2).answer == run.answer
    forked = workflow.fork(run.id, 1, result="no", call="b")
    assert (forked.answer, workflow.replay(forked.id)) == ({"a": "paid a", "b": "no"}, None)
    assert bank.paid == ["b", "a"]
    found = fan(bank.branches(a=1, b=2)).replay(run.id)
    assert (found["step"], found["what"]) == (1, "decision")


def test_a_generated_test_holds_the_branches_and_their_approvals(tellwhy):
    rules = policy("- {tool: pay, when: args.amount < 3, then: ask}")
    text = FAN.replace("        next:", "          d: {agent: clerk}\n        next:")
    workflow = flow(f"{text}    policy: {rules}")
    run = workflow.run("Go")
    for approval in Journal().approvals()[::-1]:
        Journal().approve(approval.id, by="me")
        workflow.resume(run.id)
    tellwhy("to-test", run.id, "--out", "kept/test_flow.py")
    Path("tellwhy.db").unlink()
    test = {"__file__": str(Path("kept/test_flow.py").absolute())}
    exec(Path("kept/test_flow.py").read_text(), test)

    test["test_with_the_recorded_replies"]()
    test["test_with_a_live_model"]()
    policy(TOTAL)
    with pytest.raises(AssertionError):
        test["test_with_the_recorded_replies"]()
    assert made().count("pay") == 3


def test_why_the_graph_and_the_viewer_name_the_branches(site):
    workflow = flow(FAN)
    run = workflow.run("Go")

    assert "fan: 3 calls, side by side\n   a: pay(amount=1)\n" in run.why()
    node = 's0{{"fan<br>parallel<br>a: tool pay<br>b: tool pay<br>c: tool echo"}}'
    assert node in workflow.graph(run.id)
    assert '<span class="state">c</span> <code data-call' in site.get(f"/runs/{run.id}").text
    Journal().erase(run.id)
    assert "fan: 3 calls" in Journal().run(run.id).why()


@pytest.mark.parametrize(
    ("old", "new", "line", "problem"),
    [
        ("tool: echo", "tool: ehco", 8, "no tool ehco. Did you mean echo"),
        ("amount: 2", "amont: 2", 7, "takes no amont. Did you mean amount"),
        ("tool: echo", "tol: echo", 8, "no key tol. Did you mean tool"),
        ("b: {", "a: {", 7, "given twice"),
        ("b: {", "b b: {", 7, "a branch's name is one word"),
        ("tool: echo", "ask: Well", 8, "the branch c needs exactly one of tool, agent, prompt"),
        ("tool: echo", "parallel: {}", 8, "the branch c needs exactly one of"),
        ("tool: echo", "tool: echo, next: done", 8, "Give it to the state fan"),
        ("tool: echo", "tool: echo, model: local", 8, "no use for `model`"),
        ("result.c", "result.cc", 9, "result has no cc. Did you mean c"),
        ("results.fan.c", "results.fan.x", 10, "results.fan has no x"),
        ("{end: ", "{parallel: {}, next: fan} #", 10, "from 1 to 100 branches"),
        ("{end: ", "{parallel: [a], next: fan} #", 10, "Name each branch"),
        ("        next:", "        with: {}\n        next:", 9, "no use for `with`"),
    ],
)
def test_what_could_not_work_is_refused_with_its_line(old, new, line, problem):
    with pytest.raises(TellwhyError, match=rf"flow\.yaml, line {line}: .*{problem}"):
        flow(FAN.replace(old, new))


def test_in_python_a_mistake_is_named_by_its_place():
    with pytest.raises(TellwhyError, match=r"In workflow.states.fan.parallel.a.with: pay needs to"):
        fan({"a": {"tool": Bank().pay, "with": {}}})
