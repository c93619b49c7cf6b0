import json

from support.governed import ASK_LARGE, governed, ledger, policy
from support.logs import conversation, imported
from support.shop import scripted

from tellwhy import Journal
from tellwhy.testing import call

LOOKUP = call("lookup_order", order_id="A-100")


def paying(*amounts):
    return [call("refund", order_id="A-100", amount=amount) for amount in amounts]


def changes(rules, default="allow"):
    found = Journal().backtest(policy(rules, default))
    return [(one["step"], one["before"], one["after"], one["rule"]) for one in found]


RULES = """
- {name: looked, tool: refund, when: "!called('lookup_order')", then: block}
- {name: guessed, tool: refund, when: source.amount == 'none', then: block}
- {name: budget, tool: refund, when: "total('refund.amount') + args.amount > 200", then: block}
- {name: role, when: user.role != 'support' || agent != 'refunds', then: block}
"""


def test_a_backtest_says_what_the_policy_would_have_said_live():
    script = [*paying(80), LOOKUP, *paying(80, 33.3, 80), paying(80, 40), call("refund")]
    live = governed(RULES, *script, db="live.db").run("Refund 80 or 40", user={"role": "support"})
    governed("", *script).run("Refund 80 or 40", user={"role": "support"})
    blocked = [c for c in live._state.calls.values() if c.status == "blocked"]
    paid = ledger()

    found = changes(RULES)

    assert found == [(c.step, "allow", "block", c.intent.facts["rule"]) for c in blocked]
    assert [rule for *_, rule in found] == ["looked", "guessed", "budget"] and ledger() == paid
    assert Journal("live.db").backtest("policy.yaml") == []


def test_a_looser_policy_shows_too_and_min_confidence_is_not_the_policys():
    governed(ASK_LARGE, *paying(900)).run("Refund A-100")
    governed("", LOOKUP, min_confidence=0.9).run("Find A-100")

    assert changes("") == [(1, "ask", "allow", None)]


def test_a_default_that_nothing_judged_then_counts():
    def refund(amount: float = 900): ...

    scripted(call("refund"), "ok", tools=[refund]).run("Refund")

    assert changes(ASK_LARGE) == [(1, "allow", "ask", "large")]


def test_imported_runs_need_no_schemas():
    calls = [
        ("get_order", {"id": "A-100"}, '{"card": "visa_7712"}'),
        ("refund", {"amount": 900, "to": "visa_7712"}, "ok"),
        ("refund", {"amount": 5, "to": "visa_9999"}, "ok"),
    ]
    imported({"messages": conversation("Refund A-100", *calls)})
    own_card = (
        "- {name: own, tool: refund, when: \"!came_from(args.to, 'get_order')\", then: block}"
    )
    reads = "- {name: reads, when: tool.effect == 'read', then: allow}"

    assert changes(f"{ASK_LARGE}\n{own_card}") == [
        (2, None, "ask", "large"),
        (3, None, "block", "own"),
    ]
    assert [step for step, *_ in changes(reads, "block")] == [2, 3]


def test_the_command_warns_of_rules_that_cannot_work(tellwhy):
    run = governed("", *paying(900)).run("Refund A-100")
    policy("- {name: a, tool: refnud, then: ask}\n- {name: b, when: args.amuont > 5, then: ask}")

    done = tellwhy("backtest", "policy.yaml", "--json")

    (change,) = json.loads(done.stdout)
    assert (change["run_id"], change["after"], change["undecided"]) == (run.id, "block", True)
    assert "condition failed on 1 call" in done.stderr and "covered by: a." in done.stderr
    assert "allow → block" in tellwhy("backtest", "policy.yaml").stdout
    assert "0 verdicts" in tellwhy("backtest", "policy.yaml", "--agent", "other").stdout
