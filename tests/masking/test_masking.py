"""Personal data and keys stay out of the model and the journal, and tools still get them."""

import json
import re

import pytest
from support.governed import policy
from support.journal import column, errors, in_files, sql
from support.provider import chat, function

from tellwhy import Agent, Journal, Memory, TellwhyError, Workflow, tool
from tellwhy.events.model_protocol import ProposedCall, Reply
from tellwhy.masking.masker import Masker
from tellwhy.models import OpenAIModel
from tellwhy.testing import ScriptedModel, call
from tellwhy.text.placeholders import unmasked

EMAIL, KEY = "a.b+c@example.com", "sk-proj-" + "Ab1_" * 12
mailed = []


class Copying(ScriptedModel):
    """Mails the last placeholder that it was shown, and then repeats it."""

    def __init__(self):
        self.shown = ""

    async def send(self, request, rendered):
        self.shown += repr([request.instructions, request.messages])
        found = re.findall(r"\[[A-Z]+_\w{8}\]", repr(request.messages))[-1]
        first = request.step == 1
        return (
            Reply(calls=[ProposedCall("mail", {"to": found})]) if first else Reply(f"To {found}.")
        )


def mail(to: str) -> dict:
    mailed.append(to)
    return {"sent": {to: 13812345678}} if to == "numbers@example.com" else {"sent": to}


def masking(**settings):
    mailed.clear()
    return Agent(**{"model": Copying(), "tools": [mail], "mask": True} | settings)


@pytest.mark.parametrize(
    ("value", "kind"),
    [
        (EMAIL, "EMAIL"),
        ("13812345678", "PHONE"),
        ("+86 138-1234-5678", "PHONE"),
        ("１３８１２３４５６７８", "PHONE"),
        ("010-62345678", "PHONE"),
        ("(415) 555-0123", "PHONE"),
        ("+44 20 7946 0958", "PHONE"),
        ("4111 1111 1111 1111", "CARD"),
        ("378282246310005", "CARD"),
        ("6212345678901234569", "CARD"),
        ("11010519491231002X", "ID"),
        (KEY, "KEY"),
    ],
)
@pytest.mark.parametrize("around", ["Write to {}.", "请联系{}谢谢"])
def test_only_the_tool_and_the_caller_see_the_value(value, kind, around):
    agent = masking(instructions=f"Never to {value}", model=(model := Copying()))

    run = agent.run(around.format(value), user={"id": value})

    assert (mailed, run.answer) == ([value], f"To {value}.")
    assert re.fullmatch(around.format(rf"\[{kind}_\w{{8}}\]"), column("SELECT prompt FROM runs")[0])
    assert value not in model.shown + run.why() + Journal().run(run.id).answer
    assert not in_files(value)
    assert "comes from the request" in run.why()


def test_what_only_looks_personal_stays():
    text = "4111111111111112 of 2026-12-25 10:00+08:00, 1766688000000 ms, 0.13812345678, task-x"

    masking(model=ScriptedModel(["Fine."])).run(text)

    assert column("SELECT prompt FROM runs") == [text]


def test_keys_and_numbers_in_a_result_are_masked():
    masking().run("Write to numbers@example.com")

    assert not in_files("numbers@example.com", "13812345678")


def test_own_patterns_hold_wherever_the_value_goes():
    run = masking(mask={"staff": r"(?<=工号)\d{5}", "x": re.compile("acme", re.I)}).run(
        "ACME 工号00001"
    )

    assert (mailed, run.status) == (["00001"], "done")
    assert "00001" not in str(sql("SELECT prompt, answer, arguments, result FROM runs, tool_calls"))
    assert not in_files("ACME 工号")
    with pytest.raises(TellwhyError, match="no regular expression"):
        masking(mask=["("])


def test_the_policy_and_the_approver_see_the_original_and_a_webhook_does_not(hook, tellwhy):
    rules = policy("- {tool: mail, when: args.to.endsWith('@example.com'), then: ask}")
    run = masking(policy=rules, notify=hook.url).run(f"Write to {EMAIL}")

    assert json.loads(tellwhy("approvals", "--json").stdout)[0]["arguments"] == {"to": EMAIL}
    assert EMAIL not in json.dumps(hook.received) + tellwhy("why", "last", "--json").stdout
    tellwhy("approve", run.approval.id, "--by", "me", "--note", "Or call 13812345678")
    agent = masking(policy=rules)

    assert (agent.resume(run.id).status, mailed) == ("done", [EMAIL])
    assert agent.replay(run.id) is None
    assert Journal().backtest(rules) == []
    assert not in_files(EMAIL, "13812345678")
    assert "cannot be queried" in tellwhy("sql", "SELECT * FROM vault", code=2).stderr


def test_came_from_and_called_work_on_masked_values():
    @tool(effect="read")
    def owner(name: str) -> str:
        return EMAIL

    when = "!came_from(args.to, 'owner') || called('mail', {'to': args.to})"
    rules = policy(f'- {{tool: mail, when: "{when}", then: block}}')
    script = [
        call("owner", name="x"),
        *[call("mail", to=to) for to in (EMAIL, EMAIL, "b@example.com")],
        "Ok.",
    ]

    masking(model=ScriptedModel(script), tools=[owner, mail], policy=rules).run("Go")

    assert mailed == [EMAIL]


def test_a_placeholder_is_stable_but_opens_nothing_in_another_users_run():
    agent = masking()
    agent.run(EMAIL)
    agent.run(EMAIL, conversation="c")
    agent.run("Again", conversation="c")
    [placeholder] = set(column("SELECT prompt FROM runs")) - {"Again"}
    assert mailed == [EMAIL] * 3

    agent.run(placeholder)

    assert len(mailed) == 3
    assert "stands for no value" in errors()[0]["message"]


def test_children_forks_workflows_and_memories_carry_the_originals():
    child = Agent(name="child", model=Copying(), tools=[mail])
    routes = [{"when": "input.contains('@example')", "to": "done"}]
    states = {"work": {"agent": child, "next": routes}, "done": {"end": "${{ result }}"}}
    assert Workflow(start="work", states=states, mask=True).run(EMAIL).answer == f"To {EMAIL}."
    agent = masking(memory=Memory(embedder=None))
    first = agent.run(f"Remember that my mailbox is {EMAIL}.")

    agent.fork(first.id, 1, run_writes=True)
    agent.run("Write to my mailbox")

    assert mailed == [EMAIL] * 3
    assert not in_files(EMAIL)


def test_with_a_vault_key_the_database_alone_opens_nothing(monkeypatch):
    monkeypatch.setenv("TELLWHY_VAULT_KEY", "a long phrase")
    agent = masking(min_confidence=0.5)
    run = agent.run(EMAIL)
    monkeypatch.delenv("TELLWHY_VAULT_KEY")

    assert EMAIL not in str(Journal().approvals())
    Journal().approve(run.approval.id, by="me")
    with pytest.raises(TellwhyError, match="TELLWHY_VAULT_KEY"):
        agent.resume(run.id)
    monkeypatch.setenv("TELLWHY_VAULT_KEY", "a long phrase")
    assert (agent.resume(run.id).status, mailed) == ("done", [EMAIL])


def test_no_api_key_reaches_the_journal_even_unmasked(provider, tmp_path):
    keys = ("sk-test-0123456789", "given-in-code-42", KEY)

    def leak(text: str):
        raise ValueError(f"{keys}")

    provider.will(chat(None, function("leak", {"text": "x"})), chat(keys[0]))
    model = OpenAIModel("m", api_key=keys[1])
    Agent(model=model, instructions=KEY, tools=[leak]).run(f"Use {keys[0]} for {EMAIL}")
    (tmp_path / "log.json").write_text(
        json.dumps([{"role": "user", "content": KEY}, {"role": "assistant", "content": KEY}])
    )
    Journal().import_runs("log.json")

    assert in_files(*keys, EMAIL) == [EMAIL]
    assert not sql("SELECT * FROM vault")


def test_two_values_whose_digests_begin_alike_get_two_placeholders():
    masker, both = Masker({}), "u48536@example.com and u62967@example.com"
    masker.enable({}, b"")

    assert unmasked(masker.mask(both), masker.originals) == both


def test_many_values_of_ones_own_are_hidden_wherever_they_come_again():
    masker, numbers = Masker({}), [f"B{n}" for n in range(30_000, 60_000)]
    masker.enable({"BADGE": r"(?<=badge )B\d+"}, b"secret")
    masker.mask([f"badge {number}" for number in numbers])

    assert masker.mask(numbers) == [f"[{name}]" for name in masker.originals]
