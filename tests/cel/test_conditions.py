"""Our CEL, held against an independent one wherever the two are meant to agree."""

from datetime import UTC, datetime

import cel as reference
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tellwhy.cel import cost
from tellwhy.cel.builtins import STANDARD
from tellwhy.cel.evaluator import program
from tellwhy.cel.parser import ConditionError, parse
from tellwhy.cel.type_checker import Checker
from tellwhy.cel.values import ANY

SCOPE = {"n": 7, "s": "refund", "xs": [1, 2, 3], "m": {"a": 1, "b": {"c": "x"}}}
FRIDAY_NIGHT = datetime(2026, 3, 6, 23, 30, tzinfo=UTC)


def value(text, **more):
    scope, tree = SCOPE | more, parse(text)
    Checker(dict.fromkeys(scope, ANY), STANDARD).type_of(tree)
    return program(tree, STANDARD)(scope)


def joined(form, *parts):
    return st.tuples(*parts).map(lambda texts: form.format(*texts))


numbers = st.recursive(
    st.sampled_from(["0", "1", "7", "0x10", "n", "m.a", "xs[1]", "size(xs)", "m['a']"]),
    lambda inner: joined("{} {} {}", inner, st.sampled_from("+-*"), inner) | joined("({})", inner),
    max_leaves=6,
)
texts = st.sampled_from(["s", "'re'", '"fund"', "m.b.c", "''", "'a\\n'", "r'a\\n'", "s + 'x'"])
tests = st.recursive(
    joined("{} {} {}", numbers, st.sampled_from(["<", "<=", ">", ">=", "==", "!="]), numbers)
    | joined("({}).{}({})", texts, st.sampled_from(["contains", "startsWith", "endsWith"]), texts)
    | joined("{} {} {}", texts, st.sampled_from(["<", "==", ">="]), texts)
    | joined("{} in xs", numbers)
    | joined("xs.{}(x, x > {})", st.sampled_from(["all", "exists", "exists_one"]), numbers)
    | joined("size(xs.filter(x, x < {}).map(y, y * 2)) == 2", numbers)
    | st.sampled_from(["true", "false", "has(m.a)", "has(m.z)", "'b' in m", "s.matches('^r.f')"]),
    lambda inner: (
        joined("{} {} {}", inner, st.sampled_from(["&&", "||"]), inner)
        | joined("!({})", inner)
        | joined("({} ? ({}) : {})", inner, inner, inner)
    ),
    max_leaves=6,
)


@settings(max_examples=500, derandomize=True, deadline=None)
@given(tests)
def test_it_agrees_with_another_implementation(text):
    assert value(text) is reference.evaluate(text, SCOPE)


@pytest.mark.parametrize(
    "text",
    [
        "100.5 * 2 == 201 && 80.0 == 80 && 7 / 2 == 3.5 && -7 % 2 == -1",
        "0.1 + 0.2 <= 0.3 && [0.1, 0.2].sum() == 0.3 && [].sum() == 0",
        "size('退款') == 2 && '退款单'.matches('^退.单$') && '\\u9000' == '退'",
        "dyn([1]) != dyn([true]) && m != 'a' && n != null && !(1 in [dyn(true), dyn(2)])",
        "' A '.trim().lowerAscii() == 'a' && 'a@b'.split('@')[1] == 'b' && string(80.0) == '80'",
        "double('1.5') == 1.5 && int(2.9) == 2 && xs.max() == 3 && xs.map(x, x > 1, x) == [2, 3]",
        "now.getHours() == 23 && now.getHours('Asia/Shanghai') == 7",
        "now.getHours('-01:00') == 22",
        "now.getDayOfWeek() == 5 && now.getMonth() == 2 && now.getDate() == 6",
        "now - timestamp('2026-03-06T22:00:00Z') == duration('1h30m')",
        "(m.missing > 1 || true) && !(m.missing > 1 && false)  // one side settles it",
        "!has(empty.note)",
    ],
)
def test_what_a_policy_needs_holds(text):
    assert value(text, now=FRIDAY_NIGHT, empty={"note": None}) is True


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        ("m.missing > 1 || false", "m has no missing"),
        ("s > n", "> does not work on a string and a number"),
        ("n == s", "a number is compared with a string"),
        ("s in xs", "a string is compared with a number"),
        ("n && true", "not true or false"),
        ("xs[3] == 1 || xs[-1] == 1", "no item 3"),
        ("n / 0 > 1", "division by zero"),
        ("double('nan') > 1", "not a finite number"),
        ("1e308 * 10 > 1", "not a finite number"),
        ("'r' in s", "in does not work"),
        ("s.exists(x, true)", "not a list"),
    ],
)
def test_what_cannot_be_decided_is_an_error_and_never_false(text, problem):
    with pytest.raises(ConditionError, match=problem):
        value(text)


def test_no_text_makes_a_pattern_backtrack_for_ever():
    assert value("s.matches('^(a+)+$')", s="a" * 5000 + "!") is False


@settings(max_examples=1000, derandomize=True, deadline=None)
@given(st.lists(st.sampled_from([*"()[]{}.,:?!-+*<'\"\\ 1ns", "xs", "all", "has", " in ", "&&"])))
def test_any_text_is_a_value_or_a_condition_error(pieces):
    try:
        found = value("".join(pieces))
    except ConditionError as error:
        assert str(error)
    else:
        assert isinstance(found, bool | int | float | str | list | dict)


@pytest.mark.parametrize("text", ["(" * 5000, "!" * 5000 + "n", "n" + " + n" * 2000, "n" * 30_000])
def test_a_condition_past_the_limits_is_refused(text):
    with pytest.raises(ConditionError, match="Split the rule"):
        parse(text)


MANY = list(range(100_000))
TWICE = "[s]" + ".map(x, [x, x])" * 40


@pytest.mark.parametrize(
    "text",
    [
        "many.all(x, x >= 0 && x < n * 100000) && many.filter(x, x % 2 == 0).size() == 50000",
        f"many.map(x, string(x)).exists(x, x in {[f'C{n}' for n in range(250)]} || x == '99999')",
        "many.all(x, x < size(many) && many[x] == x && string(x) in known)",
        "calls.exists(c, c.args == args || c.result.lowerAscii().contains('refused')) == false",
        "calls.all(a, calls.exists(b, b.step <= a.step))",
        r"!long.matches(r'\d{4}-\d{4}-\d{4}|\x{9000}{2}') && long.replace('a', 'bb') != ''",
    ],
    ids=range(6),
)
def test_the_budget_is_far_above_real_use(text):
    calls = [{"step": n, "args": {"ids": [n]}, "result": "Paid. " * 300} for n in range(10_000)]
    known = dict.fromkeys(map(str, MANY))
    assert value(text, many=MANY, known=known, calls=calls, args={"ids": MANY}, long="a" * 10**7)


@pytest.mark.parametrize(
    "text",
    [
        "xs.all(x, " * 20 + "true" + ")" * 20,
        "many.exists(a, many.exists(b, m.missing))",
        "[s]" + ".map(x, x + x)" * 40,
        "[xs]" + ".map(x, x + x)" * 40,
        "long.replace('a', long).size() > 0",
        TWICE,
        f"{TWICE} == {TWICE}",
        f"{TWICE} in [{TWICE}]",
        "many.all(x, x in many)",
        "many.all(x, many.sum() > 0)",
        "many.all(x, !long.contains('b'))",
        "many.all(x, !long.matches('b'))",
        "many.map(x, long.upperAscii())",
        "many.map(x, long.split('a'))",
    ],
    ids=range(14),
)
def test_runaway_work_ends_at_the_budget(text, monkeypatch):
    monkeypatch.setattr(cost, "MOST_STEPS", 200_000)
    with pytest.raises(ConditionError, match="steps of work"):
        value(text, many=MANY, long="a" * 10**6)


def test_each_evaluation_has_its_own_budget(monkeypatch):
    monkeypatch.setattr(cost, "MOST_STEPS", 30)
    run = program(parse("xs.all(x, x > 0)"), STANDARD)

    assert run(SCOPE) and run(SCOPE)
    with pytest.raises(ConditionError, match="steps of work"):
        run({"xs": [1] * 9})


def test_a_pattern_counts_as_it_would_be_written_out():
    assert value("s.matches('a([ab]{100}){50}c')", s="ab" * 100) is False
    with pytest.raises(ConditionError, match="over 10,000,000 steps"):
        value("s.matches('a([ab]{100}){50}c')", s="ab" * 10**6)
