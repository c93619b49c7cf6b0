"""With and without masking, tools get the same arguments and the policy gives the same verdicts."""

import json
import re
from typing import Any
from urllib.parse import quote

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import BaseModel
from support.governed import policy
from support.journal import in_files

from tellwhy import Agent, Journal, Workflow, tool
from tellwhy.events.model_protocol import ProposedCall, Reply
from tellwhy.masking.masker import Masker
from tellwhy.testing import ScriptedModel, call, outcomes
from tellwhy.text.placeholders import unmasked

PHONE, CARD, EMAIL = 13812345678, 4111111111111111, "olive@example.org"
# Few values, and several forms of each, so that the rules meet the same one again.
SCALARS = st.sampled_from(
    [
        *(EMAIL, EMAIL.upper(), "example.org", "zoë@example.org", f"Write to {EMAIL} today"),
        *(PHONE, float(PHONE), -PHONE, str(PHONE), "138-1234-5678", "+86 138 1234 5678"),
        *(4155550132, "4155550132", "(415) 555-0132", 5678),
        *(CARD, float(CARD), str(CARD), "4111 1111 1111 1111", 15_000_000_000, 2.5, None),
        f"https://example.com/?to={quote(EMAIL)}&tel={quote('+86 138 1234 5678')}",
    ]
)
KEYS = st.sampled_from(["phone", "card", "note", EMAIL, str(PHONE)])
VALUES = st.recursive(
    SCALARS,
    lambda inner: (
        st.lists(inner, min_size=1, max_size=2)
        | st.dictionaries(KEYS, inner, min_size=1, max_size=2)
        | inner.map(lambda value: json.dumps({"note": "To:\n" + EMAIL, "phone": value}))
    ),
    max_leaves=3,
)
CONDITIONS = st.sampled_from(
    [
        "called('act', {'value': args.value})",
        "!called('typed', {'number': args.value})",
        "came_from(args.value, 'look')",
        "!came_from(args.value, 'look')",
        "total('typed.number') > 14000000000",
        "total('act.value') > 14000000000",
        "count('act') > 1",
        "calls.exists(c, c.tool == 'act' && [c.args.value] == [args.value])",
        "calls.exists(c, c.tool == 'look' && args.value in c.result)",
        "source.value == 'tool'",
        "source.value in ['none', 'derived']",
        "source.value.field == '[0]'",
        "args.value in [user.phone, user.mail]",
        "args.value > 14000000000",
        "string(args.value).endsWith('.org')",
    ]
)
RULES = st.lists(st.tuples(CONDITIONS, st.sampled_from(["ask", "block"])), min_size=1, max_size=2)
# A tool, which of the values it is given, and whether the model copies that or writes it out.
STEPS = st.lists(
    st.tuples(st.sampled_from(["act", "act", "typed"]), st.integers(0, 2), st.booleans()),
    min_size=1,
    max_size=4,
)


class Picking(ScriptedModel):
    """Looks the values up, and then passes on one in each step."""

    def __init__(self, values, steps):
        self.values, self.steps = values, steps

    async def send(self, request, rendered):
        if request.step == 1:
            return Reply(calls=[ProposedCall("look", {})])
        if request.step > len(self.steps) + 1:
            return Reply("Done.")
        name, index, copies = self.steps[request.step - 2]
        shown = next(m.value for m in request.messages if getattr(m, "tool", "") == "look")
        value = (shown if copies else self.values)[index]
        return Reply(calls=[ProposedCall(name, {"value" if name == "act" else "number": value})])


def course(values, steps, rules, answers, mask):
    """Return, as JSON so that types count, all that tools, the policy and an approver met."""
    got, seen = [], []

    @tool(effect="read")
    def look():
        return values

    def act(value: Any):
        got.append(value)
        return {"did": value}

    def typed(number: int):
        got.append(number)

    def agent():  # a new one has only the journal to go by
        model = Picking(values, steps)
        return Agent(model=model, tools=[look, act, typed], policy=rules, mask=mask)

    run = agent().run(f"I am {EMAIL}, 138 1234 5678", user={"phone": PHONE, "mail": EMAIL})
    while run.status == "waiting":
        [asked] = Journal().approvals()
        seen.append([asked.arguments, asked.received, asked.user, asked.rule])
        answer = Journal().approve if answers[len(seen) % 2] else Journal().deny
        answer(asked.id, by="finance")
        run = agent().resume(run.id)
    assert agent().replay(run.id) is None
    return json.dumps([got, seen, [one[1:] for one in outcomes(run)], run.status])


@settings(max_examples=60)
@given(st.lists(VALUES, min_size=3, max_size=3), STEPS, RULES, st.tuples(*[st.booleans()] * 2))
def test_tools_the_policy_and_approvers_meet_the_same(values, steps, rules, answers):
    written = (f'- {{tool: act, when: "{when}", then: {then}}}' for when, then in rules)
    file = policy("\n".join(written))

    plain, masked = (course(values, steps, file, answers, mask) for mask in (False, True))

    assert masked == plain


@given(VALUES)
def test_what_is_hidden_comes_back_exactly(value):
    masker = Masker({})
    masker.enable({}, b"secret")

    hidden = masker.mask(value)

    assert json.dumps(unmasked(hidden, masker.originals)) == json.dumps(value)
    assert not re.search(f"olive|{CARD}|{PHONE}", json.dumps(hidden))


class Extracting(ScriptedModel):
    """Passes on the placeholder of a result: alone, in a sentence, and with the whole result."""

    def __init__(self):
        pass

    async def send(self, request, rendered):
        if request.step != 2:
            return Reply(calls=[ProposedCall("look", {})]) if request.step == 1 else Reply("Done.")
        shown = request.messages[-1].text
        [found] = re.findall(r"\[[A-Z]+_\w{8}\]", shown)
        return Reply(calls=[ProposedCall("act", {"value": [found, f"To {found}.", shown]})])


@pytest.mark.parametrize(
    ("text", "value"),
    [
        (json.dumps({"body": f"Reply to:\n{EMAIL}"}), EMAIL),
        (r'{"to": "olive\u0040example.org"}', EMAIL),
        (json.dumps({"tel": "１３８１２３４５６７８"}), "１３８１２３４５６７８"),
        (f"See https://example.com/stop?to={quote(EMAIL)}&all=1", EMAIL),
        (json.dumps({"ids": [1, CARD]}), CARD),
        (json.dumps({"id": float(PHONE)}), float(PHONE)),
        (json.dumps({"id": str(PHONE)}), str(PHONE)),
    ],
)
def test_a_value_taken_out_of_json_or_a_link_is_the_true_one(text, value):
    got = []
    tools = [tool(lambda: text, name="look"), tool(lambda value: got.extend(value), name="act")]

    Agent(model=Extracting(), tools=tools, mask=True).run("Go")

    assert json.dumps(got) == json.dumps([value, f"To {str(value).removesuffix('.0')}.", text])


def test_a_workflow_computes_with_a_masked_number_and_answers_with_one():
    states = {
        "look": {"tool": tool(lambda: PHONE, name="look"), "next": "done"},
        "done": {"end": "${{ result + 1 }}"},
    }

    assert Workflow(start="look", states=states, mask=True).run("Go").answer == PHONE + 1
    assert not in_files(str(PHONE))


class Found(BaseModel):
    anything: Any


class Repeating(ScriptedModel):
    """Answers with the result that it was shown."""

    def __init__(self, written):
        self.written = written

    async def send(self, request, rendered):
        if request.step == 1:
            return Reply(calls=[ProposedCall("look", {})])
        return Reply(self.written(request.messages[-1].value))


@pytest.mark.parametrize(
    ("output", "written", "answer"),
    [
        (None, str, str(PHONE)),
        (Found, lambda shown: json.dumps({"anything": shown}), Found(anything=PHONE)),
    ],
)
def test_an_answer_has_a_masked_number_and_its_source(output, written, answer):
    tools = [tool(lambda: PHONE, name="look", effect="read")]

    run = Agent(model=Repeating(written), tools=tools, output=output, mask=True).run("Go")

    assert (run.answer, run.findings) == (answer, [])


def test_a_backtest_of_a_masked_run_sees_its_numbers():
    tools = [tool(lambda: {"id": CARD}, name="look"), tool(lambda value: None, name="act")]
    model = ScriptedModel([call("look"), *[call("act", value=CARD)] * 2, "Done."])
    Agent(model=model, tools=tools, mask=True).run("Go")
    when = f"!came_from(args.value, 'look') || called('act', {{'value': {CARD}}})"

    changes = Journal().backtest(policy(f'- {{tool: act, when: "{when}", then: block}}'))

    assert [change["step"] for change in changes] == [3]


def test_a_value_that_only_its_field_gives_away_stays_hidden_in_the_run_and_its_team():
    def owner(name: str):
        return {"note": "Try 4155550132 first", "phone": "4155550132"}

    def dial(digits: int):
        return f"Dialled {digits}"

    child = Agent(name="child", model=ScriptedModel(["Rang 4155550132"]))
    finder = Agent(name="finder", model=ScriptedModel([call("find"), "It is 2125550188"]),
                   tools=[tool(lambda: {"phone": "2125550188"}, name="find")])  # fmt: skip
    script = [call("owner", name="x"), call("dial", digits="4155550132")]
    script += [call("child", task="Ring 4155550132"), call("finder", task="Find it"), "Done."]

    run = Agent(model=ScriptedModel(script), tools=[owner, dial, child, finder], mask=True).run(
        "Go"
    )

    assert [status for *_, status in outcomes(run)] == ["ok"] * 5
    assert not in_files("4155550132", "2125550188")
