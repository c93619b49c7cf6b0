import asyncio
import itertools
import json
from pathlib import Path
from textwrap import indent

import pytest
from support.journal import sql
from support.logs import conversation, imported
from support.shop import lookup_order, scripted

from tellwhy import Agent, Journal, TellwhyError, tool
from tellwhy.memory import model_cache
from tellwhy.models import ProposedCall, Reply, Usage
from tellwhy.testing import ScriptedModel, assert_passes, call, scenarios

LOOKUP, PAY = call("lookup_order", order_id="A-100"), call("refund", order_id="A-100", amount=80)
ASK_FIRST = {"default": "allow", "rules": [{"name": "eyes", "tool": "refund", "then": "ask"}]}
APP = """
from tellwhy import Agent, tool
from tellwhy.testing import ScriptedModel, call

def refund(order_id: str, amount: float):
    open("paid", "w").close()

model = ScriptedModel([call("refund", order_id="A-100", amount={}), "Done."])
agent = Agent(model=model, tools=[refund], instructions="{}")
"""
paid = []


def refund(order_id: str, amount: float, note: str = "", method: str = "card"):
    paid.append(amount)
    return "refunded"


def send_mail(to: str):
    raise AssertionError("It ran.")


TOOLS = [lookup_order, refund, send_mail]


@pytest.fixture(autouse=True)
def nothing_paid():
    paid.clear()


def shop(*replies, **settings):
    return scripted(*replies, tools=TOOLS, **settings)


def chat(*turns, tools=TOOLS, **settings):
    return Agent(model=ScriptedModel.conversation(*turns), tools=tools, **settings)


def file_of(keys, turns="[Refund A-100]"):
    text = f"scenarios:\n  - name: lamp\n    turns: {turns}\n{indent(keys, '    ')}\n"
    Path("scenarios.yaml").write_text(text, encoding="utf-8")
    return "scenarios.yaml"


def tried(agent, keys="", turns="[Refund A-100]", **options):
    (found,) = agent.eval(file_of(keys, turns), **{"trials": 1} | options)
    return found


def problems(agent, keys="", turns="[Refund A-100]"):
    return [said for one in tried(agent, keys, turns)["failures"] for said in one["problems"]]


def results_in(found):
    return [one.result for one in Journal().run(found["runs"][0]).calls]


class Wavering:
    """Refunds each of the amounts in one trial, once `together` trials have begun."""

    name = "wavering"

    def __init__(self, *amounts, together=1):
        self.amounts, self.barrier = [*amounts], asyncio.Barrier(together)
        self.at_work = self.most_at_work = 0

    def render(self, request):
        return {}

    async def send(self, request, rendered):
        if request.step > 1:
            self.at_work -= 1
            return Reply(text="Done.", usage=Usage(10, 1, 0.25))
        self.at_work += 1
        self.most_at_work = max(self.most_at_work, self.at_work)
        await asyncio.wait_for(self.barrier.wait(), 60)
        made = ProposedCall("refund", {"order_id": "A-100", "amount": self.amounts.pop(0)})
        return Reply(calls=[made], usage=Usage(10, 1, 0.25))


def test_each_trial_is_a_conversation_of_its_own_with_its_writes_stubbed(database):
    agent = chat([LOOKUP, "It is a lamp."], [PAY, "You get 80.00 back."])
    keys = r"""user: {id: u1}
calls: [lookup_order, {tool: refund, args: {amount: 80.0, method: card}}]
never: [send_mail, {tool: refund, args: {amount: 8}}]
answer: '80\.00'"""

    found = tried(agent, keys, '["Where is A-100?", "Refund it."]', trials=3)

    runs = [*map(Journal().run, found["runs"])]
    assert (found["name"], found["trials"], found["passed"], paid) == ("lamp", 3, 3, [])
    assert len({run.conversation for run in runs}) == 3 and len(Journal().runs(user="u1")) == 6
    assert "Stubbed" in runs[0].why() and agent.replay(runs[0].id) is None
    assert tried(agent, keys, "[One, Two]")["last"]["changed"] == ["scenario"]


def test_writes_run_when_asked_for_unless_their_result_is_given():
    tried(shop(PAY, "Done."), run_writes=True)
    tried(shop(PAY, "Done."), "results: [{tool: refund, result: ok}]", run_writes=True)

    assert paid == [80]


@pytest.mark.parametrize(
    ("keys", "problem"),
    [
        ("calls: send_mail", "It did not call send_mail."),
        ("calls: [{tool: refund, args: {amount: 8}}]", "not call refund(amount=8), but refund("),
        ("calls: [refund, lookup_order]", "It did not call lookup_order after refund."),
        ("calls: [refund, refund]", "It did not call refund after refund."),
        ("never: [refund]", "It must never call refund, and refund("),
        ("answer: '^80'", "no match for ^80: “Paid 80.”"),
    ],
)
def test_a_trial_says_what_it_fell_short_of(keys, problem):
    (said,) = problems(shop(LOOKUP, PAY, "Paid 80."), keys)

    assert problem in said


def test_a_blocked_call_was_not_let_through():
    agent = shop(PAY, "I cannot.", policy="default: allow\nrules: [{name: no, then: block}]")

    assert problems(agent, "never: [refund]") == []
    assert "was blocked, by the rule no" in problems(agent, "calls: [refund]")[0]


def test_a_run_that_fails_passes_nothing():
    assert "It ended as failed" in problems(shop(), "never: [refund]")[0]


def test_a_trial_that_waits_troubles_nobody(hook):
    agent = shop(PAY, "Done.", policy=ASK_FIRST, notify=hook.url)

    assert problems(agent, "never: [refund]") == []
    assert "was waiting, by the rule eyes" in problems(agent, "calls: [refund]")[0]
    assert "add `approvals: approve`" in problems(agent, turns="[One, Two]")[0]
    assert "no answer yet" in problems(agent, "answer: Done")[0]
    assert Journal().approvals() == []
    assert sql("SELECT 1 FROM events WHERE kind = 'announced'") == []


def test_a_scenario_answers_approvals_and_its_next_turn_answers_a_question():
    agent = shop(call("ask_user", question="Which?"), PAY, "Done.", policy=ASK_FIRST, ask_user=True)
    turns = "[Refund it, A-100]"

    found = tried(agent, "approvals: approve\ncalls: [ask_user, refund]\nanswer: Done", turns)

    assert (found["passed"], results_in(found), paid) == (1, ["A-100", {"status": "ok"}], [])
    assert problems(agent, "approvals: deny\nnever: refund\nanswer: Done", turns) == []


def test_given_results_go_by_arguments_and_in_turn_and_other_reads_are_real():
    other = call("lookup_order", order_id="7")
    keys = """results:
  - {tool: lookup_order, args: {order_id: 7}, result: {state: open}}
  - {tool: lookup_order, args: {order_id: 7}, result: null}
  - {tool: refund, error: The bank is down.}"""
    agent = chat([other, "Open."], [other, LOOKUP, other, PAY, "Sorry."])

    *reads, failed = results_in(tried(agent, keys, "[One, Two]"))

    assert reads == [None, {"item": "lamp", "total": 80}, None]
    assert failed["error"]["message"] == "The bank is down."


def test_a_given_error_brings_in_the_fallback_and_a_fork_keeps_what_was_given():
    def archive(order_id: str):
        return "archived"

    lookup = tool(lookup_order.function, effect="read", fallback=archive)
    agent = scripted(LOOKUP, "Done.", tools=[lookup])

    found = tried(agent, "results: [{tool: lookup_order, error: Down.}]\ncalls: [archive]")

    assert found["passed"] == 1 and results_in(found)[1] == "archived"
    assert agent.fork(found["runs"][0], 1).calls[0].status == "error"


def test_sub_agents_are_stubbed_and_given_results_too():
    clerk = Agent(name="clerk", model=ScriptedModel([LOOKUP, PAY, "Paid."]), tools=TOOLS)
    agent = scripted(call("clerk", task="Pay"), "Done.", tools=[clerk])

    found = tried(agent, "results: [{tool: lookup_order, result: 5}]\ncalls: [clerk, refund]")

    assert (found["passed"], results_in(found), paid) == (1, ["Paid.", 5, {"status": "ok"}], [])
    assert results_in(tried(agent, "results: [{tool: clerk, result: Busy.}]")) == ["Busy."]


def test_a_masking_agent_is_held_to_the_originals_and_records_none():
    agent = shop(LOOKUP, call("send_mail", to="ann@example.com"), "Sent.", mask=True)
    keys = """results: [{tool: lookup_order, result: {mail: ann@example.com}}]
calls: [{tool: send_mail, args: {to: ann@example.com}}]"""

    assert problems(agent, keys) == []
    assert sql("SELECT 1 FROM events WHERE body LIKE '%ann@example%'") == []


def test_trials_run_together_and_the_odd_one_is_named():
    model = Wavering(80, 80, 8, 80, together=2)
    keys = "calls: [{tool: refund, args: {amount: 80}}]"

    found = tried(Agent(model=model, tools=TOOLS), keys, trials=4, concurrency=2)

    odd = [one["run_id"] for one in found["outliers"] if one["step"] == 1]
    assert (found["passed"], found["cost"], model.most_at_work) == (3, 2.0, 2)
    assert odd == [one["run_id"] for one in found["failures"]]


def test_an_error_outside_a_run_ends_every_trial_on_record():
    def instructions(context):
        if next(begun) == 1:
            raise KeyError("tenant")
        return "Refund."

    begun, model = itertools.count(), Wavering(together=3)  # which leaves the others waiting

    with pytest.raises(TellwhyError, match="instructions function failed: KeyError"):
        tried(Agent(model=model, tools=TOOLS, instructions=instructions), trials=3)

    assert {run.status for run in Journal().runs()} <= {"cancelled"}
    assert tried(Agent(model=Wavering(80), tools=TOOLS))["last"] is None


def test_under_pytest_a_failure_links_to_its_why():
    (scenario,) = scenarios(file_of("calls: [{tool: refund, args: {amount: 80}}]"))
    assert_passes(shop(PAY, "Done."), scenario)

    with pytest.raises(AssertionError, match="lamp: 2 of 3 trials passed") as failure:
        assert_passes(Agent(model=Wavering(80, 8, 80), tools=TOOLS, db="other.db"), scenario)

    run_id, _, db = str(failure.value).partition("tellwhy why ")[2].split()
    assert Journal(db).run(run_id).calls[0].arguments["amount"] == 8
    assert "Unlike most trials: step 1" in str(failure.value) and str(scenario) == "lamp"


def test_a_lookup_that_was_stubbed_for_want_of_an_effect_is_pointed_out():
    (scenario,) = scenarios(file_of("answer: lamp"))

    with pytest.raises(AssertionError, match=r"Stubbed as a write: lookup_order\. If"):
        assert_passes(scripted(LOOKUP, PAY, "?", tools=[lookup_order.function, refund]), scenario)


def test_a_trial_saves_no_memory(monkeypatch):
    monkeypatch.setattr(model_cache, "_load", lambda role, name: None)
    agent, said = shop(PAY, "Done.", memory=True), "Remember that I prefer store credit."

    tried(agent, turns=said, run_writes=True)

    assert sql("SELECT 1 FROM memories") == []
    agent.run(said)
    assert sql("SELECT 1 FROM memories")


@pytest.mark.parametrize(
    ("keys", "complaint"),
    [
        ("nevr: [refund]", "line 4: a scenario has no key nevr. Did you mean never"),
        ("calls:\n  - tool: refnud", "line 5: the agent has no tool refnud. Did you mean refund"),
        ("never: [send_mial]", "line 4: the agent has no tool send_mial"),
        ("never: refund, send_mail", "line 4: .* Write several as a list"),
        ("results: [{tool: nope, result: 1}]", "line 4: the agent has no tool nope"),
        ("results: [{tool: ask_user, result: 1}]", "line 4: ask_user asks a person"),
        ("results: [{tool: refund}]", "line 4: give either"),
        ("calls:\n  - tool: refund\n    args:\n      amuont: 1", "line 7: .* no argument amuont"),
        ("calls: [{tool: refund, args: {amount: lots}}]", "line 4: refund cannot take that"),
        ("calls: [{args: {amount: 1}}]", "line 4: a call names no tool"),
        ("calls: [{tool: refund, args: 5}]", "line 4: args needs lines of"),
        ("answer: '(80'", "line 4: answer is no regular expression"),
        ("answer: 'a{99999999999999999999}'", "line 4: answer is no regular expression"),
        ("answer:", "line 4: answer is empty"),
        ("user: ann", "line 4: user needs lines of"),
        ("user: {id: [1]}", "line 4: the user's id is a text"),
        ("approvals: yes", "line 4: approvals cannot be yes"),
    ],
)
def test_a_bad_scenario_is_refused_with_its_line_before_any_request(keys, complaint):
    text = Path(file_of(keys)).read_text().replace(":\n", ":\n  - turns: [Good]\n", 1)
    Path("scenarios.yaml").write_text(text.replace("- name: lamp\n    turns", "- turns"))

    with pytest.raises(TellwhyError, match=f"scenarios.yaml, {complaint}"):
        shop("Hello.", ask_user=True).eval("scenarios.yaml")

    assert Journal().runs() == []


@pytest.mark.parametrize(
    ("text", "options", "complaint"),
    [
        ("scenarios: []", {}, "line 1: there is no scenario"),
        ("- turns: [Hi]", {}, "line 1: .* Its keys are scenarios"),
        ("scenarios:\n- name: a", {}, "line 2: the scenario has no turns"),
        ("scenarios:\n- turns: Hi\n- turns: Hi", {}, "line 3: two scenarios are named Hi"),
        ("scenarios:\n- turns:\n  - Note: hi", {}, "line 3: a turn is one value"),
        ("scenarios:\n- turns: Hello", {"only": "Helo"}, "no scenario 'Helo'. Did you mean"),
        ("scenarios:\n- turns: Hello", {"trials": 0}, "trials is a whole number"),
    ],
)
def test_a_bad_file_or_option_is_refused(text, options, complaint):
    Path("scenarios.yaml").write_text(text)

    with pytest.raises(TellwhyError, match=complaint):
        shop("Hello.").eval("scenarios.yaml", **options)


def test_the_command_compares_with_the_last_time(tellwhy):
    file = file_of("calls: [{tool: refund, args: {amount: 80}}]")
    Path("good.py").write_text(APP.format(80, "Pay."))
    Path("bad.py").write_text(APP.format(8, "Pay less."))
    first = tellwhy("eval", "good.py", file, "--json")

    shown = tellwhy("eval", "bad.py", file, "--trials", "2", code=1).stdout

    (found,) = json.loads(first.stdout)
    assert (found["passed"], found["last"]) == (3, None) and "3/3 passed: lamp" in first.stderr
    assert "3/3 for $0.0000, now worse" in shown and "0 of 2 trials passed (0%)" in shown
    assert "Changed since the last time: the instructions." in shown
    assert all(f"tellwhy why {run.id}\n" in shown for run in Journal().runs(limit=2))
    assert not Path("paid").exists()


def test_a_recorded_conversation_becomes_a_scenario_that_needs_no_tool(tellwhy):
    def agent_paying(amount, note, tools=TOOLS):
        pay = call("refund", order_id="A-100", amount=amount, note=note)
        return chat([LOOKUP, "A lamp."], [pay, "Paid."], tools=tools, policy=ASK_FIRST, mask=True)

    agent = agent_paying(80, "Broken")
    agent.run('I am ann@example.com: "台灯"\x85# where?', conversation="c", user={"id": "007"})
    run = agent.run("Refund it.", conversation="c", user={"id": "007"})
    Journal().approve(run.approval.id, by="ops")
    agent.resume(run.id)
    Path("s.yaml").write_text("scenarios:\n# Ours\n- turns: [Hello]")

    tellwhy("to-scenario", "last", "--out", "s.yaml", "--name", "lamp")

    offline = [tool(lambda order_id: 1 / 0, name="lookup_order", effect="read"), *TOOLS[1:]]
    (same,) = agent_paying(80, "Damaged", offline).eval("s.yaml", only="lamp", trials=1)
    (other,) = agent_paying(8, "Broken").eval("s.yaml", only="lamp", trials=1)
    assert (same["passed"], other["passed"], results_in(same), paid) == (1, 0, ["refunded"], [80])
    assert sql("SELECT 1 FROM tool_calls WHERE status = 'error'") == []
    text = Path("s.yaml").read_text("utf-8")
    assert "# Ours" in text and "ann@" not in text and scenarios("s.yaml")[1].user == {"id": "007"}
    again = tellwhy("to-scenario", run.id, "--out", "s.yaml", "--name", "lamp", code=2)
    assert "Give another --name" in again.stderr


def test_a_run_that_changed_nothing_becomes_a_scenario_that_forbids_changes(tellwhy):
    shop(LOOKUP, "It is too late.").run("Refund A-100")

    tellwhy("to-scenario", "last", "--out", "new/s.yaml")

    agents = shop("No."), shop(PAY, "Paid.")
    assert [agent.eval("new/s.yaml", trials=1)[0]["passed"] for agent in agents] == [1, 0]


def test_an_imported_run_becomes_one_too(tellwhy):
    messages = conversation("Refund it", ("refund", {"order_id": "A-100", "amount": 80}, "R-1"))
    imported({"messages": messages + conversation("Thanks")})

    Path("s.yaml").write_text(tellwhy("to-scenario", "last").stdout)

    (found,) = chat([PAY, "Paid."], "Bye.").eval("s.yaml", trials=1)
    assert found["passed"] == 1 and scenarios("s.yaml")[0].turns == ["Refund it", "Thanks"]
