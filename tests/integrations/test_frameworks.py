"""The real frameworks, on a loopback model. What holds for one holds for all."""

import json
import multiprocessing
import os
from importlib import metadata
from pathlib import Path

import pytest
from support.journal import column, sql
from support.processes import until
from support.provider import Teller

from tellwhy import Journal, TellwhyError
from tellwhy.events.explanation import WHY
from tellwhy.gate import session
from tellwhy.integrations._shared import check_version

POLICY = """
history: conversation
default: allow
rules:
  - {name: large, tool: refund, when: args.amount > 100, then: ask}
  - {tool: refund, when: "args.order_id == 'A-7' && count('lookup_order') == 0", then: block}
  - {name: no-mail, tool: send_mail, then: block}
"""
LOOKUP, MAIL = ("lookup_order", {"order_id": "A-1"}), ("send_mail", {"to": "x@example.com"})
LARGE, SMALL = (("refund", {"order_id": "A-1", "amount": amount}) for amount in (450, 20))
REASON = {"reason": "The lamp is broken.", "confidence": 0.9}
SCRIPTS = {
    "Do three things for A-1.": [[LOOKUP, LARGE, MAIL]],
    "Look A-1 up, and refund it.": [[LOOKUP], [LARGE]],
    "Refund 20 of A-1.": [[SMALL]],
    "Refund 20 of A-1 twice.": [[SMALL, SMALL]],
    "Refund it twice in full.": [[LARGE, ("refund", {"order_id": "A-2", "amount": 450})]],
    "Where is A-1?": [[LOOKUP]],
    "Where is A-0?": [[("lookup_order", {"order_id": "A-0"})]],
    "Refund A-7.": [[("refund", {"order_id": "A-7", "amount": 5})]],
    "Refund it, and say why.": [[("refund", SMALL[1] | {WHY: REASON})]],
    "Refund the usual.": [[("refund", {"order_id": "Z-99", "amount": 450})]],
    "Hello.": [],
}
FRAMEWORKS = ["langchain", "pydantic-ai", "openai-agents"]
PAUSED, DONE = "(paused)", "That is all."


@pytest.fixture(autouse=True)
def teller(monkeypatch):
    Path("policy.yaml").write_text(POLICY)
    with Teller(SCRIPTS) as server:
        monkeypatch.setenv("OPENAI_BASE_URL", f"{server.url}/v1")
        monkeypatch.setenv("OPENAI_API_KEY", "sk-test-0123456789")
        yield server


@pytest.fixture(params=FRAMEWORKS)
def framework(request):
    return request.param


@pytest.fixture
def shop(framework):
    from support.frameworks import SHOPS

    return SHOPS[framework]


@pytest.fixture
def elsewhere(framework):
    """Each call is a process of its own. They are forked from one that has made the imports."""
    from support.frameworks import in_a_process

    context = multiprocessing.get_context("forkserver")
    adapters = [f"tellwhy.integrations.{name.replace('-', '_')}" for name in FRAMEWORKS]
    clients = ["langchain_openai", "pydantic_ai.models.openai", "openai.resources", "psycopg"]
    context.set_forkserver_preload([*adapters, *clients])

    def start(method, *arguments):
        given = (Path.cwd(), dict(os.environ), framework, method, *arguments)
        (process := context.Process(target=in_a_process, args=given, daemon=True)).start()
        return process

    return start


def answer_of(process):
    process.join(120)
    assert process.exitcode == 0
    return Path(f"answer-{process.pid}").read_text()


def ledger():
    return Path("ledger").read_text().splitlines() if Path("ledger").exists() else []


def statuses():
    return sorted(sql("SELECT tool, status FROM tool_calls"))


def approve(**more):
    for one in Journal().approvals():
        Journal().approve(one.id, by="ops", **more)


def test_an_approved_payment_is_made_once_however_it_is_resumed(elsewhere, database, teller):
    assert answer_of(elsewhere("say", "Do three things for A-1.")) == PAUSED
    assert answer_of(elsewhere("resume")) == PAUSED, "the framework's own approval is not enough"
    assert not ledger() and [one.tool for one in Journal().approvals()] == ["refund"]

    approve()
    assert answer_of(elsewhere("resume")) == DONE
    assert ledger() == ["A-1 450"] and "Refunded 450." in teller.results

    assert answer_of(elsewhere("resume")) == DONE
    assert answer_of(elsewhere("replay")) == DONE
    assert [*map(answer_of, [elsewhere("replay") for _ in range(4)])] == [DONE] * 4
    assert ledger() == ["A-1 450"] and "Refunded 450." in teller.results
    assert not Path("mailed").exists() and "no-mail" in str(teller.results)
    assert statuses() == [("lookup_order", "ok"), ("refund", "ok"), ("send_mail", "blocked")]
    assert column("SELECT status FROM runs") == ["done"] and Journal().verify().ok


def test_four_first_resumes_at_once_pay_once(elsewhere, database):
    answer_of(elsewhere("say", "Look A-1 up, and refund it."))
    approve()

    answers = [*map(answer_of, [elsewhere("resume") for _ in range(4)])]

    assert answers == [DONE] * 4 and ledger() == ["A-1 450"]
    assert statuses() == [("lookup_order", "ok"), ("refund", "ok")] and Journal().verify().ok


@pytest.mark.parametrize("happened", [True, False])
def test_a_kill_inside_a_write_leaves_it_unknown(elsewhere, shop, happened):
    shop().say("Look A-1 up, and refund it.")
    approve()
    Path("hold").touch()
    paying = elsewhere("resume")
    until(lambda: ledger() or not paying.is_alive())
    paying.kill()
    paying.join()
    Path("hold").unlink()

    assert [shop().resume(), shop().resume()] == [PAUSED, PAUSED]
    assert ledger() == ["A-1 450"] and ("refund", "unknown") in statuses()

    Journal().resolve(Journal().approvals()[0].id, happened=happened, by="ops")
    assert shop().resume() == DONE and len(ledger()) == (1 if happened else 2)


def test_an_id_that_comes_again_in_a_later_turn_is_a_new_call(shop):
    assert [shop().say("Refund 20 of A-1.") for _ in range(2)] == [DONE, DONE]

    assert ledger() == ["A-1 20", "A-1 20"]
    assert sql("SELECT status, prompt FROM runs") == [("done", "Refund 20 of A-1.")] * 2


def test_an_approval_does_not_pass_to_the_same_call_in_a_later_turn(shop):
    shop().say("Look A-1 up, and refund it.")
    approve()
    shop().resume()

    assert shop().say("Look A-1 up, and refund it.") == PAUSED and len(ledger()) == 1
    approve()
    assert shop().resume() == DONE and len(ledger()) == 2


def test_two_equal_calls_of_one_reply_are_two_calls(shop):
    shop().say("Refund 20 of A-1 twice.")

    assert ledger() == ["A-1 20", "A-1 20"]


@pytest.mark.parametrize("way", ["sync", "async", "streamed"])
def test_every_way_to_run_is_recorded_with_true_sources(shop, way, framework):
    assert shop(way).say("Look A-1 up, and refund it.") == PAUSED
    (asked,) = Journal().approvals()
    approve()
    assert shop(way).resume() == DONE

    run = Journal().run(asked.run_id)
    assert (run.status, run.answer, ledger()) == ("done", DONE, ["A-1 450"])
    assert asked.user == {"id": "u1"} and asked.prompt == "Look A-1 up, and refund it."
    assert asked.sources["order_id"]["kind"] == "user"
    assert asked.sources["amount"]["tool"] == "lookup_order"
    assert sql("SELECT model, input_tokens FROM decisions") == [("shop-1", 1000)] * 3
    assert "lookup_order" in run.why() and not run.findings


def test_the_instructions_are_still_a_source_when_another_gate_resumes(shop):
    rules = [
        {"tool": "refund", "then": "ask"},
        {"tool": "refund", "when": "source.order_id.kind == 'none'", "then": "block"},
    ]
    policy = {"default": "allow", "history": "conversation", "rules": rules}
    assert shop(policy=policy).say("Refund the usual.") == PAUSED
    approve()

    assert shop(policy=policy).resume() == DONE and ledger() == ["Z-99 450"]


def test_an_allowed_call_is_judged_once(shop, monkeypatch):
    monkeypatch.setattr(session, "_PREVIEW_SECONDS", 3600)  # however slow the machine
    asked = []

    def ceiling() -> float:
        asked.append(1)
        return 100

    rule = {"tool": "refund", "when": "args.amount > ceiling()", "then": "ask"}
    policy = {"default": "allow", "history": "run", "rules": [rule]}
    shop(policy=policy, policy_functions=[ceiling]).say("Refund 20 of A-1.")

    assert ledger() == ["A-1 20"] and len(asked) == 1


def test_a_call_is_judged_after_the_one_beside_it(shop):
    rule = {"tool": "refund", "when": "total('refund.amount') + args.amount > 30", "then": "block"}

    shop(policy={"default": "allow", "history": "run", "rules": [rule]}).say(
        "Refund 20 of A-1 twice."
    )

    assert ledger() == ["A-1 20"]


def test_two_requests_of_one_reply_are_answered_apart(shop):
    assert shop().say("Refund it twice in full.") == PAUSED
    first, second = sorted(Journal().approvals(), key=lambda one: one.arguments["order_id"])

    Journal().approve(second.id, by="ops")
    assert shop().resume() == PAUSED
    Journal().deny(first.id, by="ops", note="Once is enough.")

    assert shop().resume() == DONE and ledger() == ["A-2 450"]


def test_the_model_hears_of_a_denial(shop, teller):
    shop().say("Look A-1 up, and refund it.")
    Journal().deny(Journal().approvals()[0].id, by="ops", note="It was used.")

    assert shop().resume() == DONE and not ledger() and "It was used." in teller.results[-1]


def test_an_approvers_change_is_what_runs(shop, teller):
    shop().say("Look A-1 up, and refund it.")
    approve(arguments={"amount": 200})

    assert shop().resume() == DONE and ledger() == ["A-1 200"]
    assert "Refunded 200." in teller.results[-1] and "changed" in teller.results[-1]


def test_the_policy_sees_earlier_turns(shop):
    for text in ("Refund A-7.", "Hello.", "Where is A-1?", "Refund A-7."):
        shop().say(text)

    assert statuses() == [("lookup_order", "ok"), ("refund", "blocked"), ("refund", "ok")]


def test_the_policy_reads_what_both_sides_said(shop):
    when = "user_said.contains('20') && agent_said.contains('all') && size(user_messages) == 2"
    rules = [{"tool": "refund", "when": when, "then": "allow"}]
    for text in ("Hello.", "Refund 20 of A-1."):
        shop(policy={"default": "block", "rules": rules}).say(text)

    assert ledger() == ["A-1 20"]


def test_a_limit_holds_across_turns(shop):
    rule = "{tool: refund, limit: {sum: args.amount, max: 50, per: user.id}, then: block}"
    Path("policy.yaml").write_text(f"{{default: allow, rules: [{rule}]}}")

    for text in ("Refund 20 of A-1.", "Refund 20 of A-1 twice."):
        shop().say(text)

    assert ledger() == ["A-1 20", "A-1 20"] and ("refund", "blocked") in statuses()


def test_the_policy_is_checked_against_the_frameworks_tools(shop, teller):
    Path("policy.yaml").write_text(POLICY.replace("args.amount", "args.amuont"))

    with pytest.raises(TellwhyError, match="amuont"):
        shop().say("Refund 20 of A-1.")
    assert not teller.requests


def test_a_call_that_cannot_be_recorded_does_not_run(shop):
    Path("file").touch()

    with pytest.raises(Exception, match="journal"):
        shop(db="file/journal.db").say("Refund 20 of A-1.")
    assert not ledger()


def test_a_tools_exception_goes_its_frameworks_way_and_the_conversation_goes_on(shop, framework):
    if framework == "openai-agents":
        assert shop().say("Where is A-0?") == DONE
    else:
        with pytest.raises(LookupError, match="shelf"):
            shop().say("Where is A-0?")

    assert statuses() == [("lookup_order", "error")]
    assert shop().say("Hello.") == DONE and Journal().verify().ok


def test_the_model_can_be_asked_for_its_reasons(shop, teller):
    assert shop(explain="brief").say("Refund it, and say why.") == DONE

    offered = [one["function"]["parameters"] for one in teller.requests[-1]["tools"]]
    assert all(WHY in one["required"] for one in offered) and ledger() == ["A-1 20"]
    assert sql("SELECT reason, reason_method FROM decisions")[0] == (REASON["reason"], "stated")


def test_requests_are_as_the_framework_made_them(shop, teller):
    shop().say("Hello.")

    assert WHY not in json.dumps(teller.requests[0]["tools"])


def test_its_runs_are_ordinary_runs(shop):
    shop().say("Look A-1 up, and refund it.")
    Path("strict.yaml").write_text("{default: allow, rules: [{tool: refund, then: block}]}")
    assert "tellwhy resume" not in Journal().run("last").why()
    approve()
    shop().resume()

    assert [one["tool"] for one in Journal().backtest("strict.yaml")] == ["refund"]
    assert Journal().backtest("policy.yaml") == []


@pytest.mark.parametrize(
    ("found", "complaint"), [("0.3.27", "0.3.27 is installed"), (None, "extra")]
)
def test_another_version_is_told_which_are_supported(found, complaint, monkeypatch):
    def version(name):
        if not found:
            raise metadata.PackageNotFoundError(name)
        return found

    monkeypatch.setattr(metadata, "version", version)

    with pytest.raises(TellwhyError, match=rf"langchain 1\.7 up to, but not, 2\.0.*{complaint}"):
        check_version("langchain", "langchain", (1, 7), (2, 0))
