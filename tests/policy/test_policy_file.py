"""A rule that could not work as written is refused on load, with its file and line."""

import json
from pathlib import Path
from typing import Literal

import pytest
from pydantic import BaseModel
from support.governed import app, policy
from support.shop import lookup_order, scripted

from tellwhy import TellwhyError
from tellwhy.testing import call

CLEAN = """default: allow
rules:
  - name: large
    tool: refund
    when: args.amount > 500
    then: block
    reason: 超过 500 须经财务。
"""


class Line(BaseModel, extra="forbid"):
    price: float


def refund(
    order_id: str, amount: float, currency: Literal["EUR", "USD"] = "EUR", lines: list[Line] = ()
):
    return "refunded"


def load(text):
    Path("policy.yaml").write_bytes(text if isinstance(text, bytes) else text.encode())
    return scripted(
        call("refund", order_id="A", amount=900),
        "done",
        tools=[lookup_order, refund],
        policy="policy.yaml",
        attributes={"team": "support"},
    )


def refusal(text):
    with pytest.raises(TellwhyError) as error:
        load(text)
    assert "\n" not in str(error.value)
    return str(error.value)


@pytest.mark.parametrize(
    ("condition", "advice"),
    [
        ("args.ammount > 500", "Did you mean amount?"),
        ("amount > 500", "Did you mean args.amount?"),
        ("arg.amount > 500", "Did you mean args?"),
        ("args['amout'] > 500", "Did you mean amount?"),
        ("has(args.amout)", "Did you mean amount?"),
        ("args.lines.exists(l, l.prise > 5)", "Did you mean price?"),
        ("args.amount > '500'", "without quotes"),
        ("args.amount == '500'", "never equal"),
        ("args.order_id in [1, 2]", "never equal"),
        ("args.order_id > 5", "a string and a number"),
        ("args.amount.startsWith('5')", "takes (string, string)"),
        ("args.currency == 'usd'", "Did you mean USD?"),
        ("args.amount", "not true or false"),
        ("100 < args.amount < 500", "Join two comparisons"),
        ("args.amount = 500", "Write =="),
        ("args.amount > 1,000", "without commas"),
        ("args.amount > 5 and true", "Write &&"),
        ("args.amount ＞ 500", "half-width"),
        ("args.order_id == “A”", "straight quotes"),
        ("args.amount >", "found the end"),
        ("args.order_id.endswith('x')", "Did you mean endsWith?"),
        ("args.order_id.matches('(')", "not a regular expression"),
        ("source.amont == 'none'", "Did you mean amount?"),
        ("source.amount == 'tol'", "Did you mean tool?"),
        ("source.amount.tool == 'lookup'", "Did you mean lookup_order?"),
        ("tool.effect == 'writes'", "Did you mean write?"),
        ("tool == 'refnd'", "Did you mean refund?"),
        ("agent.teem == 'x'", "Did you mean team?"),
        ("calls.exists(c, c.status == 'okay')", "Did you mean ok?"),
        ("called('lookup')", "Did you mean lookup_order?"),
        ("called('lookup_order', {'order':args.order_id})", "Did you mean order_id?"),
        ("came_from(args.order_id, 'lookup')", "Did you mean lookup_order?"),
        ("total('refund.amont') > 5", "Did you mean amount?"),
        ("total('refund.order_id') > 5", "cannot be added up"),
        ("total('refund') > 5", "name a tool and its argument"),
        ("now.getHours('Beijing') > 5", "no time zone"),
        ("now > '2026-01-01'", "timestamp(...)"),
        ("! called('lookup_order')", "Put the value in quotes"),
        ("!inside(args.order_id, 'x')", "quote"),
        ("", "when is empty"),
    ],
)
def test_a_faulty_condition(condition, advice):
    said = refusal(CLEAN.replace("args.amount > 500", condition))

    assert "policy.yaml, line 5: " in said and advice in said


@pytest.mark.parametrize(
    ("right", "wrong", "line", "advice"),
    [
        ("when:", "wen:", 5, "Did you mean when?"),
        ("rules:", "rule:", 2, "Did you mean rules?"),
        ("tool: refund", "tool: refunds", 4, "Did you mean refund?"),
        ("tool: refund", "tool: [refund, pay_*]", 4, "no tool pay_*"),
        ("tool: refund", "tool: refund, lookup_order", 4, "as a list"),
        ("tool: refund", "tool: []", 4, "tool is empty"),
        ("tool: refund", "tool: *", 4, "quote"),
        ("then: block", "then: deny", 6, "allow, ask, block"),
        ("then: block", "then: block\n    Then: allow", 7, "given twice"),
        ("    then: block\n", "", 3, "no verdict"),
        ("    then", "\tthen", 6, "not tabs"),
        ("default: ", "default:\xa0", 1, "non-breaking"),
        ("then: ", "then：", 6, "plain colon"),
        ("default: allow\n", "", 1, "default is missing"),
        ("default: allow", "default: yes", 1, "allow, ask, block"),
        ("500\n    then: block", "confidence\n    then: allow", 5, "cannot read confidence"),
        ("then: block", "use: protected-path", 5, "its own condition"),
        ("财务。\n", "\n  - {name: large, then: ask}", 8, "two rules are named large"),
        (CLEAN, f"```yaml\n{CLEAN}```", 1, "Remove the lines of ```"),
        ("then: block", "<<: {then: block}", 6, "Write the keys out"),
        (CLEAN, "# nothing\n", 1, "empty"),
        (CLEAN, "[" * 5000, 1, "nests over 50 deep"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_faulty_file(right, wrong, line, advice):
    said = refusal(CLEAN.replace(right, wrong))

    assert f"policy.yaml, line {line}: " in said and advice in said


@pytest.mark.parametrize(
    "saved",
    [
        CLEAN.encode("utf-8-sig"),
        CLEAN.replace("\n", "\r\n").encode("utf-16"),
        CLEAN.encode("utf-16-be"),
        CLEAN.encode("utf-32"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace("\n", "  \n\n# a comment\n"),
        CLEAN.replace("then: block", "Then: Block").replace("allow", "ALLOW"),
    ],
    ids=range(7),
)
def test_a_file_means_the_same_however_it_was_saved(saved):
    clean, other = load(CLEAN)._runner.config.versions, load(saved)

    assert other._runner.config.versions == clean
    assert "超过 500 须经财务。" in other.run("Go").why()


def test_an_encoding_that_would_have_to_be_guessed_is_named_by_line():
    assert "line 7: the text is neither UTF-8 nor UTF-16" in refusal(CLEAN.encode("gbk"))


def test_a_missing_or_huge_file_never_means_no_policy():
    with pytest.raises(TellwhyError, match="Cannot read the policy"):
        scripted(policy="nowhere.yaml")
    with pytest.raises(TellwhyError, match="Cannot read the policy"):
        scripted(policy="")
    assert "over 1 MB" in refusal(CLEAN + "#" * 2**20)


def test_the_command_checks_names_when_it_is_given_the_agent(tellwhy):
    target = app()
    Path("new.yaml").write_text(CLEAN.replace("amount", "ammount"), "utf-8")

    assert "were not checked" in tellwhy("policy", "check", "new.yaml").stdout
    assert "new.yaml, line 5" in tellwhy("policy", "check", "new.yaml", target, code=2).stderr
    assert "1 rule, default allow" in tellwhy("policy", "check", "policy.yaml", target).stdout


def test_the_command_warns_of_a_rule_that_would_block_a_tool_by_accident(tellwhy):
    policy("- {when: args.amount > 5, then: ask}")

    found = json.loads(tellwhy("policy", "check", "policy.yaml", "refund", "--json").stdout)

    assert "lookup_order takes no amount" in found["warnings"][0]


@pytest.mark.parametrize(
    ("name", "advice"),
    [("amount", "Did you mean args.amount?"), ("total", "Did you mean tool? Or args.total?")],
)
def test_a_bare_argument_is_explained_even_without_the_agent(tellwhy, name, advice):
    file = policy(f"- {{when: {name} > 100, then: block}}")

    assert advice in tellwhy("policy", "check", file, code=2).stderr
