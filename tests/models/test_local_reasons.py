"""The local model's reason and alternatives. An engine that is told what to pick stands in."""

import json
import random
import re

import pytest
from support.governed import policy
from support.journal import in_files, sql

from tellwhy import Agent, Journal, Memory, ToolError, tool
from tellwhy.models.local import local_model
from tellwhy.models.local.draft_checks import Draft
from tellwhy.models.local.llama_engine import Generation, Token
from tellwhy.models.local.plain_prompt import ACTION, ASK, GOAL, LACKING, REPLY
from tellwhy.models.local.quotes import quote
from tellwhy.models.local.scores import Scores, weigh
from tellwhy.testing import ScriptedModel
from tellwhy.text.placeholders import PLACEHOLDER
from tellwhy.threads import Lock

LOOK = ("lookup_order", {"order_id": "A-100"})
PAY = ("refund", {"order_id": "A-100", "amount": 42.5})


@tool(effect="read")
def lookup_order(order_id: str) -> dict:
    """Find an order by its id."""
    if order_id != "A-100":
        raise ToolError(f"There is no order {order_id}.")
    note = "Left at the side door, as nobody was at home."
    return {"item": "desk lamp", "total": 42.5, "buyer": "olive@example.com", "note": note}


def refund(order_id: str, amount: float) -> dict:
    """Pay money back for an order."""
    return {"status": "refunded", "receipt": "R-7"}


def send_mail(to: str, body: str) -> str:
    """Send a mail."""
    return "queued"


class Puppet:
    """Gives 90% to its goal and to each step in turn: an action, and what is written after it."""

    inherited = False

    def __init__(self, goal, steps, lacking):
        self.lock, self.goal, self.steps, self.lacking = Lock(), goal, [*steps], lacking

    def tokenize(self, text):
        return [0]

    def warm(self, prefixes):
        self.action, self.written = self.steps.pop(0)

    def score_words(self, prompt, words, end):
        best = {GOAL: self.goal, ACTION: self.action}.get(prompt.rpartition("\n")[2], "yes")
        rest = 0.1 if best in words else 1
        return {w: 0.9 if w == best else rest / (len(words) - (best in words)) for w in words}

    def generate(self, prompt, grammar, keep_going):
        written = self.written(prompt) if callable(self.written) else self.written
        text = self.lacking if prompt.endswith(LACKING) else json.dumps(written, ensure_ascii=False)
        pieces = re.findall(r"[\d.]+|[^\d.]+", f" {text}\n")
        tokens = [Token(piece, 0.8 if piece == "42.5" else 1) for piece in pieces]
        keep_going(tokens)
        return Generation(tokens, complete=True)


@pytest.fixture
def reasons(monkeypatch):
    def run(prompt, goal, *steps, lacking="nothing", conversation=None, **settings):
        steps = [(REPLY, step) if isinstance(step, str) else step for step in steps]
        monkeypatch.setitem(local_model._engines, "puppet", Puppet(goal, steps, lacking))
        agent = Agent(model="local:puppet", tools=[lookup_order, refund, send_mail], **settings)
        done = agent.run(prompt, conversation=conversation)
        assert done.status == "done", done.why()
        query = "SELECT reason FROM decisions WHERE run_id = ? AND reason_method = 'derived'"
        return [row[0] for row in sql(f"{query} ORDER BY step", done.id)]

    return run


def test_each_step_names_the_words_and_the_fields_that_it_acted_on(reasons):
    asked = "Good morning. Please refund order A-100. Thanks a lot!"
    answer = "Your Desk Lamp is refunded: $42.50, receipt R-7."

    assert reasons(asked, "refund", LOOK, PAY, answer, lacking="amount") == [
        "The request says “Please refund order A-100”. That calls for refund, whose amount the "
        "model noted as missing, and lookup_order scored highest as the first step.",
        "The request says “Please refund order A-100”, and lookup_order returned total 42.5.",
        "The answer repeats status “refunded” and receipt “R-7” from refund, and item “desk lamp” "
        "and total 42.5 from lookup_order.",
    ]


def test_a_fact_is_remembered_though_the_user_asks_for_nothing(reasons, monkeypatch):
    asked, score = [], Puppet.score_words

    def doubting(self, prompt, words, end):
        asked.append(prompt)
        no = {"yes": 0.01, "Yes": 0, "no": 0.99, "No": 0}
        return no if "yes" in words else score(self, prompt, words, end)

    monkeypatch.setattr(Puppet, "score_words", doubting)
    memory, keep = Memory(embedder=None), ("remember", {"fact": "I keep bees."})

    reasons("I keep bees.", "remember", keep, "Noted.", memory=memory, memory_tools=True)

    assert [entry.text for entry in memory.entries()] == ["I keep bees."]
    assert "Final tool: correct_memory" in asked[0]


def test_memory_is_not_searched_again_for_the_request(reasons):
    settings = {"memory": Memory(embedder=None), "memory_tools": True}

    (reason,) = reasons("What a wet day.", "search_memory", "It is.", **settings)

    assert reason.startswith("No tool fits the request")


def test_a_chinese_request_is_quoted_for_its_value_and_for_its_action(reasons):
    told = reasons("你好。订单A-100的灯碎了。请退款。谢谢！", "refund", LOOK, PAY, "已退42.5元。")

    assert told[1:] == [
        "The request says “订单A-100的灯碎了” and “请退款”, and lookup_order returned total 42.5.",
        "The answer repeats total 42.5 from lookup_order.",
    ]


def test_a_later_turn_names_the_turn_that_gave_each_value(reasons):
    reasons("Hi. Where is order A-100?", "lookup_order", LOOK, "It came.", conversation="c")

    assert reasons("Yes, do that.", "refund", PAY, "Done.", conversation="c") == [
        "The request says “Yes, do that”, an earlier message says “Where is order A-100?”, and in "
        "turn 1 lookup_order returned total 42.5.",
        "After refund succeeded, answering scored highest. Nothing is traced to its result.",
    ]


def test_a_failure_and_a_block_are_quoted(reasons):
    rule = policy("- {name: no, tool: refund, then: block, reason: Ask finance.}")
    missing = ("lookup_order", {"order_id": "Z-9"})

    failed = reasons("Where is Z-9?", "lookup_order", missing, "I cannot find it.")
    blocked = reasons("Refund 42.5 for A-100.", "refund", PAY, "I may not.", policy=rule)

    assert failed[1] == "lookup_order returned the error “There is no order Z-9”."
    assert blocked[1].startswith("refund returned the error “Blocked by policy")
    assert blocked[1].endswith("Ask finance”.")


def test_declining_and_asking(reasons):
    def guess(prompt):
        return "Which order?" if ASK in prompt.rpartition("\n")[2] else PAY[1]

    (declined,) = reasons("Who wrote Emma?", "none", "Jane Austen.")
    (asked,) = reasons("Hello. I want a refund.", "refund", ("refund", guess))

    assert declined.startswith("No tool fits the request “Who wrote Emma?”: the closest, ")
    assert asked.startswith(
        'The request says “I want a refund”. It passed over refund (order_id = "A-100" would have '
        "been a guess)"
    )
    assert asked.endswith(", and asked for order_id.")


def test_only_what_is_really_shared_or_traced_is_named(reasons):
    mail = ("send_mail", {"to": "olive@example.com", "body": "The lamp is at the side door."})
    asked, answer = "Nice day. Tell the buyer of A-100.", "It is at the side door of a home."

    told = reasons(asked, "send_mail", LOOK, mail, answer)

    assert told[1:] == [
        "lookup_order returned buyer “olive@example.com”.",
        "The answer repeats “at the side door” in note from lookup_order.",
    ]


def test_a_value_that_is_worked_out_or_spelt_otherwise(reasons):
    told = reasons(
        "Look at A-100. Then pay twenty-five.",
        "refund",
        ("refund", {"order_id": "A-100", "amount": 25}),
        ("refund", {"order_id": "B-2", "amount": 25}),
        "Done.",
        instructions="The test order is B-2.",
    )

    assert told[0] == "The request says “Look at A-100” and “Then pay twenty-five”."
    assert told[1].endswith("“Then pay twenty-five”, and the instructions give order_id.")


def test_a_masked_run_quotes_placeholders_whole_and_no_original(reasons):
    def mail(prompt):
        return {"to": PLACEHOLDER.search(prompt)[0], "body": "The lamp has been sent."}

    asked = f"{'Well, ' * 30}write to ann.quince@example.com about the lamp{', please' * 30}."

    told = reasons(asked, "send_mail", ("send_mail", mail), "It is queued.", mask=True)

    assert re.fullmatch(r"The request says “….* \[EMAIL_\w{8}\] about the lamp.*…”\.", told[0])
    assert len(told[0]) < 110 and in_files("ann.quince") == []


def test_a_quote_never_cuts_a_word_or_a_placeholder_and_holds_its_place():
    chance = random.Random(0)
    words = ["refund", "A-100", "[EMAIL_3f9a1c2b]", "1,200.50", "退", "款"]
    for _ in range(300):
        before, after = (chance.choices(words, k=chance.randint(0, 30)) for _ in range(2))
        text = " ".join([*before, "HERE", *after])
        at = text.index("HERE")

        quoted = quote(text, (at, at + 4)).strip("“…”")

        assert "HERE" in quoted and quoted in text and len(quoted) <= 80
        assert set(quoted.split()) <= {"HERE", *words}


def test_a_reader_of_why_and_of_the_page_can_add_up_to_100(reasons, site):
    reasons("Refund 42.5 for A-100.", "refund", PAY, "Done.")
    run = Journal().run("last")

    told = " ".join(run.why().split()).partition("Sources")[0].partition("Confidence")[2]
    page = site.get(f"/runs/{run.id}").text

    assert "refund with another amount 18%" in told and "that no tool fits 1%" in told
    assert abs(sum(map(int, re.findall(r"(\d+)%", told))) - 100) <= 2
    assert "refund with another amount 18%" in page


def test_token_probabilities_are_not_listed_beside_a_voted_confidence(reasons):
    reasons("Who wrote Emma?", "none", "Austen.", votes=[ScriptedModel(["Austen."])])

    assert sql("SELECT confidence, alternatives FROM decisions") == [(1, None)]


def any_scores(chance, path):
    tools = [f"tool{number}" for number in range(chance.randint(1, 12))]
    actions = [*tools, REPLY, *([ASK] if path == "ask" or chance.random() < 0.7 else [])]
    weights = [chance.choice([0, chance.random(), chance.random() ** 8]) for _ in actions]
    weights[0] += 1e-6
    scores = Scores(odds={one: w / sum(weights) for one, w in zip(actions, weights, strict=True)})
    if path == "declined" or chance.random() < 0.5:
        scores.goal, scores.fit = chance.choice(tools), chance.random()
    for name in chance.sample(tools, chance.randint(0, min(3, len(tools)))):
        sure = chance.choice([0, chance.random()])
        scores.drafts[name] = Draft(probability=sure, weakest="x", objection="it was a guess")
    scores.declined, scores.chosen = path == "declined", ASK if path == "ask" else REPLY
    if path == "call":
        scores.chosen = chance.choice(tools)
        scores.drafts[scores.chosen] = Draft(probability=chance.random(), weakest="amount")
    return scores


@pytest.mark.parametrize("path", ["call", "reply", "ask", "declined"])
def test_confidence_and_alternatives_add_up(path):
    chance = random.Random(path)
    for _ in range(500):
        scores = any_scores(chance, path)

        confidence, others = weigh(scores, {name: name for name in scores.odds})

        shares = [confidence, *(other["probability"] for other in others)]
        assert sum(shares) == pytest.approx(1, abs=0.00005 * (len(shares) + 2)) and min(shares) >= 0
        assert len(others) <= 9 and scores.chosen not in [other["action"] for other in others]
        if path == "call":
            odds, draft = scores.odds[scores.chosen], scores.drafts[scores.chosen]
            assert confidence == round(scores.fit * odds * draft.probability, 4)
        if path != "declined":
            passed = {other["action"] for other in others if "passed_over" in other}
            assert passed == {*scores.objections}


def test_a_chinese_reader_gets_the_reasons_in_chinese_and_the_record_keeps_english(
    reasons, monkeypatch
):
    monkeypatch.setenv("TELLWHY_LANG", "zh")
    rule = policy("- {name: 禁止退款, tool: refund, then: block, reason: 请联系财务。}")

    stored = reasons("请给订单A-100退款。", "refund", LOOK, PAY, "不能退款。", policy=rule)
    told = re.sub(r"\n {14}", "", Journal().run("last").why())

    assert stored[1].startswith("The request says “请给订单A-100退款”")
    assert "用户说“请给订单A-100退款”；lookup_order 返回了 total 42.5。[推导]" in told
    assert "这需要调用 refund，因此第一步中 lookup_order 得分最高。" in told
    assert "refund 报错“被策略拦截，refund 没有执行：请联系财务。”" in told
    assert "refund（换一个 amount）" in told and "询问用户" in told
    assert not re.search("scored|returned|says|answering|asking|another|else", told)
