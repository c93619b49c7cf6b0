"""The rules that keep, correct and forget what a user says, and what later runs are shown."""

import json

import pytest
from support.shop import lookup_order, scripted

from tellwhy import Agent, Journal, Memory, TellwhyError, ToolError, Workflow, tool
from tellwhy.testing import ScriptedModel, call

pytestmark = pytest.mark.usefixtures("database")


@pytest.fixture
def memory():
    return Memory(embedder=None)


def told(memory, *messages, **given):
    for message in messages:
        run = scripted("Noted.", memory=memory).run(message, **given)
    return run


def shown(run, step=1):
    return [one["text"] for e in run._state.recalls if e.step == step for one in e.memories]


def current(memory):
    return [entry.text for entry in memory.entries()]


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("I am a vegetarian.", "I am no longer a vegetarian."),
        ("My address is 12 Elm Road.", "My address is now 4 Mill Lane."),
        ("我的电话是 5550100。", "我的电话改成 5550199。"),
        ("I live in Leeds.", "I moved to York."),
    ],
)
def test_a_sure_correction_replaces_its_fact(memory, before, after):
    told(memory, before, after)

    assert current(memory) == [after]
    assert [entry.text for entry in memory.entries(past=True)] == [after, before]


def test_an_unsure_one_keeps_both_with_the_newer_first(memory):
    told(memory, "I work at a bakery.", "I got promoted to head office.")

    run = told(memory, "Write my bio: I'd like it to mention the bakery.")

    assert shown(run) == ["I got promoted to head office.", "I work at a bakery."]
    assert "a later one may have changed it" in run.why()


@pytest.mark.parametrize(
    "remark",
    [
        "My address is hard to find.",
        "帮我订三点以后的高铁。",
        "记住，",
        "If I lived in Rome, what would I eat?",
        "Translate “My address is 9 Long Street, always” into French.",
    ],
)
def test_a_remark_or_a_request_changes_nothing(memory, remark):
    told(memory, "My address is 12 Elm Road.", remark)

    assert current(memory) == ["My address is 12 Elm Road."]


@pytest.mark.parametrize("asking", ["Forget my card.", "Please delete my card details."])
def test_a_request_to_forget_erases_that_fact_alone(memory, asking):
    told(memory, "I am allergic to peanuts.", "Remember that my card ends in 4242.")

    run = told(memory, asking)

    assert current(memory) == ["I am allergic to peanuts."]
    assert not any("4242" in entry.text for entry in memory.entries(past=True))
    assert "Forgot" in run.why()


@pytest.mark.parametrize("saying", ["Don't forget my card.", "Remove the lamp from my order."])
def test_other_talk_of_forgetting_erases_nothing(memory, saying):
    told(memory, "Remember that my card ends in 4242.", saying)

    assert "Remember that my card ends in 4242." in current(memory)


def test_standing_facts_are_shown_unasked_and_health_comes_first(memory):
    memory.add("The user is allergic to peanuts.")
    for number in range(30):
        memory.add(f"The user collects model {number} trains.", standing=True)
    memory.add("The office closes at six.")

    listed = shown(scripted("Done.", memory=memory, standing_budget=60).run("Order lunch."))

    assert "The user is allergic to peanuts." in listed and len(listed) < 5
    assert shown(scripted("Done.", memory=memory, standing_budget=0).run("Order lunch.")) == []


def test_recall_follows_what_a_step_brings_up(memory):
    @tool(effect="read")
    def next_ticket():
        return {"customer": "C-7731"}

    memory.add("C-7731 must be written to in French.")

    run = scripted(call("next_ticket"), "Done.", tools=[next_ticket], memory=memory).run("Go on.")

    assert shown(run, 1) == [] and shown(run, 2) == ["C-7731 must be written to in French."]


def test_recall_takes_a_filter_and_a_count(memory):
    for shop in ("north", "south"):
        for day in ("Monday", "Tuesday", "Friday"):
            memory.add(f"Opening hours of {shop}, {day}: nine to five.", metadata={"shop": shop})
    where = {"recall_where": lambda context: {"shop": context.user["shop"]}}

    run = scripted("Nine.", memory=memory, recall_count=2, **where).run(
        "Opening hours?", user={"shop": "south"}
    )

    assert len(shown(run)) == 2 and all("south" in text for text in shown(run))


def test_a_less_trusted_memory_ranks_lower(memory):
    memory.add("The warehouse gate code is in the blue folder.", trust="high")
    memory.add("The warehouse gate code is in the pink folder.", trust="low")

    first, second = memory.search("warehouse gate code")

    assert (first.trust, second.parts["trust"] < 0) == ("high", True)


def test_an_entity_has_its_values_their_history_and_what_was_tried(memory, tellwhy):
    def resend(order_id: str):
        raise ToolError("Out of stock.")

    memory.add("Ada ordered A-100.", values=[("Ada", "order", "A-100"), ("A-100", "item", "bulb")])
    steps = call("lookup_order", order_id="A-100"), call("resend", order_id="A-100"), "Sorry."
    run = scripted(*steps, tools=[lookup_order, resend], memory=memory).run("Resend A-100.")

    order = memory.entity("a-100")

    items = [(one["value"], one["trust"], one["source_run"]) for one in order["attributes"]["item"]]
    assert items == [("lamp", "medium", run.id), ("bulb", "high", None)]
    assert "Out of stock" in order["attributes"]["tried"][0]["value"]
    assert [(one["entity"], one["attribute"]) for one in order["named_by"]] == [("Ada", "order")]
    assert memory.entity("A-100", scope="other")["attributes"] == {}
    printed = tellwhy("memory", "entity", "A-100").stdout
    assert "lamp" in printed and "order of Ada" in printed


def test_a_forgotten_memory_takes_its_values_along(memory):
    id = memory.add("Ada's tier is gold.", values=[("Ada", "tier", "gold")])

    memory.forget(id)

    assert memory.entity("Ada")["attributes"] == {}


def test_an_erased_run_takes_its_facts_and_values_along(memory):
    run = told(memory, "My address is 12 Elm Road.")
    assert memory.entity("user")["attributes"]["address"][0]["value"] == "12 Elm Road"

    Journal().erase(run.id, by="dpo")

    assert current(memory) == [] and memory.entity("user")["attributes"] == {}


def by_colour(texts):
    words = [("red", "crimson"), ("blue", "navy"), ("green", "olive")]
    return [[float(any(w in text for w in alike)) for alike in words] + [0.1] for text in texts]


def test_an_embedder_of_ones_own_is_used(tellwhy):
    memory = Memory(embedder=by_colour, reranker=None)
    for text in ("a crimson kite", "a navy coat", "an olive van"):
        memory.add(text)

    assert memory.search("blue", threshold=False)[0].text == "a navy coat"
    found = tellwhy("memory", "search", "coat", "--json")
    assert [one["text"] for one in json.loads(found.stdout)] == ["a navy coat"]


def test_an_embedder_that_misbehaves_is_named():
    with pytest.raises(TellwhyError, match="one vector for each text"):
        Memory(embedder=lambda texts: [1.0, 2.0]).add("a kite")


def test_a_workflow_recalls_and_remembers(memory):
    states = {
        "greet": {"tool": "echo", "with": {"text": "${{ memories[0].text }}"}, "next": "done"},
        "done": {"end": "${{ results.greet }}"},
    }

    def echo(text: str):
        return text

    told(memory, "I am allergic to peanuts.")
    run = Workflow(start="greet", states=states, tools=[echo], memory=memory).run("Lunch, please.")

    assert run.answer == "I am allergic to peanuts."
    assert "comes from memory" in run.why()
    assert any(entry.source_run == run.id for entry in memory.entries())


def test_an_oversized_result_is_summarised_and_can_be_read_whole():
    @tool(effect="read")
    def read_log():
        return "".join(f"line {number} is fine. " for number in range(2_000))

    def reading(request):
        name = request.messages[-1].text.split('result="')[1].split('"')[0]
        return call("read_clipped_result", result=name, start=0)

    class Reader(ScriptedModel):
        async def send(self, request, rendered):
            script = [call("read_log"), None, "All fine."]
            made = sum(bool(getattr(one, "tool", None)) for one in request.messages)
            script[1] = reading(request) if made == 1 else call("read_log")
            return await ScriptedModel(script).send(request, rendered)

    summariser = ScriptedModel(["No line reports a fault."])
    agent = Agent(model=Reader([]), tools=[read_log], context_budget=2_000, summarise=summariser)

    run = agent.run("Is there a fault in the log?")

    assert "Summarised" in run.why() and "No line reports a fault." in run.why()
    assert "line 0 is fine." in json.dumps(run.calls[1].result)
