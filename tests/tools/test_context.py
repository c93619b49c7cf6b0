"""A tool knows its user, and gets the application's own objects."""

from pathlib import Path

import pytest
from support.chat import Chat
from support.journal import in_files

from tellwhy import Agent, Context, Journal, TellwhyError, tool
from tellwhy.testing import ScriptedModel, call


def whoami(greeting: str, context: Context[str]):
    return [greeting, context.user, len(context.deps), context.run_id, context.conversation]


HELLO = call("whoami", greeting="Hi")


@pytest.mark.parametrize("mask", [False, True])
def test_it_is_filled_in_hidden_from_the_model_and_never_recorded(mask):
    chat = Chat(tools=[whoami], user="ann@example.com", deps="default", mask=mask)

    first, second = chat.say("Go", HELLO), chat.say("Go", HELLO, deps="the handle")

    assert first.calls[0].result == ["Hi", {"id": "ann@example.com"}, 7, first.id, "c"]
    assert second.calls[0].result[2] == 10 and in_files("the handle") == []
    assert [*tool(whoami).parameters["properties"]] == ["greeting"]
    chat.check_record()


def test_a_model_cannot_fill_it_in():
    forged = call("whoami", greeting="Hi", context={"user": {"id": "admin"}})

    assert Chat(tools=[whoami], deps="x").say("Go", forged).calls[0].status == "invalid"


def test_a_child_has_its_parents_after_a_wait_too():
    clerk = Agent(name="clerk", model=ScriptedModel([HELLO, "Done."]), tools=[whoami])
    chat = Chat("default: allow\nrules: [{tool: whoami, then: ask}]", tools=[clerk])
    run = chat.say("Go", call("clerk", task="Go"), deps="first")
    Journal().approve(run.approval.id, by="lead")

    made = chat.of(run).resume(run.id, deps="second!").calls[1]

    assert made.result == ["Hi", {"id": "u1"}, 7, made.run_id, "c"]


def test_another_process_has_the_user_and_the_agents_own_deps(tellwhy):
    Path("app.py").write_text(
        "from tellwhy import Agent, Context\n"
        "from tellwhy.testing import ScriptedModel, call\n"
        "def pay(context: Context): return f\"{context.user['id']} {context.deps}\"\n"
        "script = ScriptedModel([call('pay'), 'Done.'])\n"
        "agent = Agent(model=script, tools=[pay], policy='default: ask', deps='db', mask=True)"
    )
    tellwhy("run", "app.py", "Go", "--user", "id=u1", code=3)
    Journal().approve(Journal().approvals()[0].id, by="lead")

    tellwhy("resume", "last")

    assert Journal().run("last").calls[0].result == "u1 db"


def test_instructions_are_a_function_of_it_and_stay_for_the_run():
    tiers = {"u1": "gold"}

    async def instructions(context):
        return f"The customer is {context.deps[context.user['id']]}."

    chat = Chat("default: ask", instructions=instructions, deps=tiers)
    run = chat.say("Go", call("mail", to="a"))
    tiers["u1"] = "silver"

    told = [one._state.manifest["instructions"] for one in (chat.approve(run), chat.say("Hm."))]

    assert told == ["The customer is gold.", "The customer is silver."]
    tiers.clear()
    chat.check_record()
    with pytest.raises(TellwhyError, match="instructions function failed: KeyError"):
        chat.say("Hm.")
