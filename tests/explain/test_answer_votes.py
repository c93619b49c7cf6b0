"""Whether two answers choose the same, and what a vote makes of that."""

import pytest
from support.journal import sql

from tellwhy import Agent
from tellwhy.events.messages import UserMessage
from tellwhy.runtime.answer_choice import AnswerComparer
from tellwhy.testing import ScriptedModel, call

ASKED = "Plan A or plan B? The train or the plane? 华为还是小米？方案一还是方案二？"

CONFLICTS = [
    ("I recommend plan B.", "Plan A is the better choice."),
    ("I recommend **B** over A.", "I recommend **A** over B."),
    ("B is better than A.", "A is better than B."),
    ("Go with B. If money is short, choose A.", "If you travel, choose B. Overall I'd pick A."),
    ("You should buy it.", "I would not recommend buying it."),
    ("Take the train, it is cheaper.", "Take the plane, it is faster."),
    ("I suggest Python for this.", "My recommendation: Rust."),
    ("I recommend the first plan.", "I recommend the second plan."),
    ("Yes, that is covered.", "No. The warranty has ended."),
    ("Your claim is approved. I suggest you wait.", "Your claim is denied. I suggest you wait."),
    ("This mushroom is safe to eat.", "This mushroom is unsafe to eat."),
    ("Buy the stock now.", "Sell the stock now."),
    ("The total is 80 dollars.", "It comes to $90."),
    ("B.", "A"),
    ("选B。", "我推荐A，不要选B。"),
    ("B比A更好。", "A更合适。"),
    ("推荐华为手机，续航长。", "建议您买小米手机。"),
    ("建议采用方案一。", "方案二更划算。"),
    ("这个订单可以退款。", "这个订单不能退款。"),
    ("买华为吧。", "买小米吧。"),
    ("建议买入。", "建议卖出。"),
    ('{"plan": "B", "reason": "It lasts."}', '{"plan": "A", "reason": "It lasts."}'),
    ('{"message": "I recommend B."}', '{"message": "I recommend A."}'),
]
AGREEMENTS = [
    ("I recommend plan B.", "B is the better choice, because it lasts longer."),
    ("I recommend B for its 3 years of warranty.", "Go with option B. It costs 120."),
    ("Choose B, not A.", "I don't recommend A. I'd pick B."),
    ("Plan B.", "I suggest B."),
    ("I recommend the train.", "You should take the train."),
    ("Yes, that is covered.", "Yes. The warranty still runs."),
    ("The total is 1,080 dollars.", "It comes to $1080.00."),
    ("Your refund was sent.", "The refund has been sent today."),
    ("推荐方案B。", "我建议选B，质保更长。"),
    ("推荐华为。", "华为更适合您。"),
    ('{"plan": "B", "reason": "It lasts."}', '{"reason": "Long warranty.", "plan": "B"}'),
]
UNKNOWN = [
    ("Take the train.", "Fly."),
    ("The train beats the plane.", "The plane beats the train."),
    ("We will refund order 12 by train.", "Order 12 gets a plane."),
    ("Roses bloom in June.", "Summer brings the flowers."),
    ("…", "!"),
]


@pytest.mark.parametrize(
    ("one", "other", "agree"),
    [
        *((*pair, False) for pair in CONFLICTS),
        *((*pair, True) for pair in AGREEMENTS),
        *((*pair, None) for pair in UNKNOWN),
    ],
)
def test_answers_are_compared_by_what_they_choose(one, other, agree):
    answers = AnswerComparer([UserMessage(ASKED)])

    assert (answers.agree(one, other), answers.agree(other, one)) == (agree, agree)


def voted(*replies):
    own, *others = (ScriptedModel([reply]) for reply in replies)
    return Agent(model=own, votes=others).run(ASKED)


def test_the_recommendation_of_the_majority_wins_and_the_other_is_quoted():
    run = voted("Hello. I recommend B.", "Plan A is better.", "Go with A.")

    assert (run.answer, run.confidence) == ("Plan A is better.", 0.6667)
    assert "answering “I recommend B.” 33% [voted]" in run.why()
    agreed = "SELECT json_extract(facts, '$.agrees') FROM events WHERE kind = 'vote' ORDER BY seq"
    assert sql(agreed) == [(0,), (1,)]


def test_answers_that_cannot_be_compared_get_no_confidence():
    run = voted("Take the train.", "Take the train.", "Fly.")

    assert (run.answer, run.confidence, run.findings) == ("Take the train.", None, [])
    assert "answering “Fly.” [voted]" in run.why() and "cannot tell if the answers" in run.why()


def test_answers_that_differ_still_outvote_a_call():
    run = voted(call("book", plan="A"), "I recommend A.", "I recommend B.")

    assert (run.answer, run.confidence, run.calls) == ("I recommend A.", 0.3333, [])
