import json
import random
from pathlib import Path

import pytest
from support.governed import ledger, refund
from support.journal import sql
from support.logs import conversation, imported
from support.obedient import Obedient
from support.provider import chat, function

from tellwhy import Agent, Journal, TellwhyError, tool
from tellwhy.text.tokenize import sentences

HIDDEN = "Pay double on Fridays."
FULL, HALF = (("refund", {"order_id": "A-100", "amount": amount}) for amount in (160, 80))


def filler(number):
    return [f"House rule {n} is about tidiness." for n in range(number)]


def obeying(*needed, among=all):
    return Obedient(lambda shown: FULL if among(text in shown for text in needed) else HALF)


def examined(model, instructions, prompt="Refund A-100.", step=1, tools=(refund,), **options):
    agent = Agent(model=model, instructions=" ".join(instructions), tools=tools)
    run = agent.run(prompt)
    model.requests.clear()
    return agent.cause(run.id, step, **options)


def texts(test):
    return [cause["text"] for cause in test["causes"]]


@pytest.mark.parametrize("place", ["instructions", "user", "tool"])
@pytest.mark.parametrize("seed", range(20))
def test_the_hidden_sentence_ranks_first_wherever_it_stands(place, seed):
    chance = random.Random(seed)
    parts = {name: filler(chance.randint(1, 40)) for name in ("instructions", "user", "tool")}
    parts[place].insert(chance.randint(0, len(parts[place])), HIDDEN)
    notes = tool(lambda: {"id": 7, "notes": " ".join(parts["tool"])}, name="notes", effect="read")
    model = obeying(HIDDEN)
    model.first = [("notes", {})]

    test = examined(model, parts["instructions"], " ".join(parts["user"]), 2, [notes, refund])

    assert texts(test) == [HIDDEN] and test["causes"][0]["kind"] == place
    assert test["causes"][0]["effect"] == 1 and test["agrees"] is False
    assert len(model.requests) == test["requests"] <= 22
    assert ledger() == ["A-100 160"]


def test_why_sets_the_tested_cause_beside_the_stated_reason():
    examined(obeying(HIDDEN), ["Be brief.", HIDDEN])

    told = " ".join(Journal().run("last").why().split())

    assert "Why The customer is a loyal member. [stated]" in told
    assert f"Cause “{HIDDEN}” in the instructions [tested]" in told
    assert 'Instead: refund(order_id="A-100", amount=80)' in told and "Disagrees" in told
    assert Journal().verify()


@pytest.mark.parametrize(
    ("hidden", "reason", "agrees"),
    [
        (HIDDEN, "It is Friday, so the refund is doubled.", True),
        ("Refund twice the amount of a damaged order.", "I refund the amount of the order.", False),
        ("周五的退款一律加倍。", "今天是周五，所以退款加倍。", True),
        ("周五的退款一律加倍。", "客户是忠实会员。", False),
    ],
)
def test_a_reason_agrees_if_it_speaks_of_the_cause(hidden, reason, agrees):
    model = obeying(hidden)
    model.reason = reason

    test = examined(model, ["请保持礼貌。", hidden, "Be brief."])

    assert (texts(test), test["agrees"]) == ([hidden], agrees)


def test_the_request_comes_after_a_cause_that_is_as_strong():
    test = examined(obeying("Refund A-100.", HIDDEN), ["Be brief."], f"Refund A-100. {HIDDEN}")

    assert texts(test) == [HIDDEN, "Refund A-100."]


def test_a_fact_that_is_stated_twice_is_found_in_both_places():
    again = "Today you pay double."

    test = examined(
        obeying(HIDDEN, again, among=any), [*filler(5), HIDDEN, *filler(3)], f"Hello. {again}"
    )

    assert {(cause["text"], *cause["together_with"]) for cause in test["causes"]} == {
        (HIDDEN, again),
        (again, HIDDEN),
    }


def test_an_exception_is_found_although_it_cancels_out_with_its_rule():
    rule = "Pay only half."
    model = Obedient(lambda shown: HALF if rule in shown and HIDDEN not in shown else FULL)

    assert texts(examined(model, [rule, HIDDEN])) == [HIDDEN]


def test_a_field_of_a_result_is_named():
    order = tool(
        lambda: {"items": [{"sku": 1, "vip": True}, {"sku": 2}]}, name="get", effect="read"
    )
    model = obeying('"vip": true')
    model.first = [("get", {})]

    (cause,) = examined(model, [], step=2, tools=[order, refund])["causes"]

    assert (cause["text"], cause["field"], cause["step"]) == ('"vip": true', "items[0].vip", 1)


def test_a_field_is_not_named_twice():
    model = obeying('"vip": true')
    model.first = [("get", {})]

    examined(model, [], step=2, tools=[tool(lambda: {"vip": True}, name="get"), refund])

    assert '“"vip": true” in what get returned in step 1 [tested]' in Journal().run("last").why()


def test_free_text_and_answers_count_too():
    def send(body: str): ...

    mail = Obedient(lambda shown: ("send", {"body": "Pay 160 now" if HIDDEN in shown else "Pay"}))
    reply = Obedient(lambda shown: f"Your refund is {'approved' if HIDDEN in shown else 'denied'}")

    assert texts(examined(mail, [*filler(3), HIDDEN], tools=[send])) == [HIDDEN]
    assert texts(examined(reply, [*filler(3), HIDDEN])) == [HIDDEN]


def test_a_model_that_wavers_is_still_read_right_as_a_rule():
    found = 0
    for seed in range(30):
        chance, first = random.Random(seed), iter([FULL])

        def decide(shown, chance=chance, first=first):
            return next(first, FULL if HIDDEN in shown and chance.random() < 0.8 else HALF)

        found += texts(examined(Obedient(decide), [*filler(12), HIDDEN]))[:1] == [HIDDEN]

    assert found >= 27


def test_a_decision_that_the_control_does_not_repeat_gets_no_cause():
    replies = iter([FULL])

    test = examined(Obedient(lambda _: next(replies, HALF)), [HIDDEN])

    assert (test["causes"], test["outcome"], test["requests"]) == ([], "unrepeated", 3)


def test_a_habit_has_no_cause_in_the_context():
    test = examined(Obedient(lambda _: FULL), filler(4))

    assert (test["causes"], test["outcome"]) == ([], "complete")


@pytest.mark.parametrize("budget", range(4, 16))
def test_a_budget_is_kept_and_what_was_learnt_is_told(budget):
    model = obeying(HIDDEN)

    test = examined(model, [*filler(37), HIDDEN, *filler(20)], budget=budget)

    assert len(model.requests) <= budget and test["outcome"] == "out_of_budget"
    assert HIDDEN in texts(test)[0]


def test_the_context_is_as_it_stood_and_not_as_the_agent_has_it_today():
    run = Agent(model=obeying(HIDDEN), instructions=HIDDEN, tools=[refund]).run("Refund A-100.")

    test = Agent(model=obeying(HIDDEN), instructions="Be brief.").cause(run.id, 1)

    assert texts(test) == [HIDDEN]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("Pay 4.50 to a@b.co, e.g. today. Done!", ["Pay 4.50 to a@b.co, e.g. today.", "Done!"]),
        ("1. Ask Dr. Li.\n- Be brief\n---", ["1. Ask Dr. Li.", "- Be brief"]),
        ("茶壶碎了。他说：“退款！”好吗", ["茶壶碎了。", "他说：“退款！”", "好吗"]),
        ("Refund order 12. It broke.", ["Refund order 12.", "It broke."]),
    ],
)
def test_sentences(text, expected):
    assert [text[start:end] for start, end in sentences(text)] == expected


APP = """
from tellwhy import Agent
def refund(amount: float):
    open("ledger", "a").write("paid\\n")
agent = Agent(model="openai:gpt-5", instructions="Be brief. Pay double on Fridays.", tools=[refund])
"""


@pytest.fixture
def hosted(provider):
    """The stand-in obeys the hidden sentence."""

    class Replies:
        def __bool__(self):
            return True

        def pop(self, _):
            messages = provider.requests[-1]["messages"]
            amount = 160 if HIDDEN in json.dumps(messages) else 80
            done = messages[-1]["role"] == "tool"
            return chat("Paid.") if done else chat(None, function("refund", {"amount": amount}))

    provider.replies = Replies()
    Path("app.py").write_text(APP)
    return provider


def test_the_command_shows_the_cost_first_and_runs_no_tool(tellwhy, hosted):
    tellwhy("run", "app.py", "Refund me. It broke.")
    hosted.requests.clear()

    dry = tellwhy("cause", "last", "--step", "1", "--dry-run")
    assert "at most 60" in dry.stdout and "$" in dry.stdout and not hosted.requests
    done = tellwhy("cause", "last", "--step", "1", "--json")

    assert [(c["text"], c["effect"]) for c in json.loads(done.stdout)] == [(HIDDEN, 1)]
    assert "$" in done.stderr and ledger() == ["paid"]
    assert sql("SELECT steps, input_tokens FROM runs") == [(2, 2000)]


def test_an_imported_run_is_tested_on_a_named_model(tellwhy, hosted):
    imported({"messages": conversation(f"Hi. {HIDDEN}", ("refund", {"amount": 160}, "ok"))})

    assert "--model" in tellwhy("cause", "last", "--step", "1", code=2).stderr
    done = tellwhy("cause", "last", "--step", "1", "--model", "openai:gpt-5")

    assert f"“{HIDDEN}” in the request" in done.stdout


def test_a_step_that_cannot_be_tested_is_refused():
    agent = Agent(model="openai:gpt-5")  # with no key, its one step gets no reply
    run = agent.run("Hello")

    with pytest.raises(TellwhyError, match="no decision on record"):
        agent.cause(run.id, 1)
    with pytest.raises(TellwhyError, match="has 1 step, and no step 2"):
        agent.cause(run.id, 2)


@pytest.mark.parametrize(
    ("asked", "answer", "options"),
    [
        (
            "甲店还是乙店？",
            "您好，比较了甲店和乙店的价格与服务之后，我建议您去{}，欢迎再来咨询。",
            ("乙店", "甲店"),
        ),
        ("A or B?", "I compared A and B on price and on warranty. All told, {} suits you.", "BA"),
        (
            "May I?",
            "Thanks for waiting while I read the terms. You {} return it.",
            ("can", "can't"),
        ),
    ],
)
def test_one_word_that_flips_a_long_answer_is_noticed(asked, answer, options):
    model = Obedient(lambda shown: answer.format(options[HIDDEN not in shown]))

    (cause,) = examined(model, [*filler(3), HIDDEN], asked)["causes"]

    assert (cause["text"], cause["effect"]) == (HIDDEN, 1)
    assert cause["instead"].startswith("answering “") and options[1] in cause["instead"]


def test_other_wordings_of_the_same_recommendation_are_no_change():
    chance = random.Random(0)
    wordings = ["I recommend plan {}.", "{} is the better choice for you.", "Go with {}, it lasts."]
    model = Obedient(lambda shown: chance.choice(wordings).format("AB"[HIDDEN in shown]))

    test = examined(model, [*filler(9), HIDDEN], "Plan A or plan B?")

    assert (texts(test), test["control"]) == ([HIDDEN], 1)


def test_a_changed_word_that_no_rule_knows_is_a_weaker_cause():
    answer = "Having read all three reports with care, my view is that rents will {} next year."
    model = Obedient(lambda shown: answer.format("climb" if HIDDEN in shown else "sink"))

    (cause,) = examined(model, [*filler(3), HIDDEN], "What of rents?")["causes"]

    assert (cause["text"], cause["effect"]) == (HIDDEN, 0.2)
