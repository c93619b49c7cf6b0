"""State machines on the one loop: routes, errors, guards, questions and crashes."""

import asyncio
import json
import time
from datetime import timedelta
from pathlib import Path

import pytest
from support.flows import flow, made, path, plan, written
from support.governed import policy
from support.journal import column, sql
from support.processes import killed_inside
from support.provider import chat, failure

from tellwhy import Agent, Journal, TellwhyError, Workflow, tool
from tellwhy.testing import ScriptedModel

GRADED = """
    start: draft
    escape: hand_over
    states:
      draft: {tool: echo, with: {value: "${{ input }}"}, next: grade}
      grade:
        tool: fetch
        max_visits: 5
        progress: result.score
        next:
          - {when: result.score > 85, to: publish}
          - {when: result.score >= 60, to: draft}
          - {to: hand_over}
      publish: {end: "${{ results.draft }}"}
      hand_over: {ask: "Stuck at ${{ results.grade.score }}. What now?", next: draft}
"""
CHOSEN = """
    start: look
    states:
      look:
        tool: fetch
        next:
          - {when: result == 'plain', to: left}
          - {choose: {left: Go left., right: Go right.}, default: lost, %s}
      left: {end: left}
      right: {end: right}
      lost: {end: lost}
"""
RIGHT = chat('{"reason": "It leans right.", "state": "right", "confidence": 0.8}')


def scores(*values):
    plan(*({"score": value} for value in values))


def failing(own="{}", shared="{}", tool="fetch", **settings):
    text = f"""
        start: first
        on_error: {shared}
        states:
          first: {{tool: {tool}, on_error: {own}, next: [{{when: 'false', to: other}}, done]}}
          other: {{end: "Instead: ${{{{ error.kind }}}}, ${{{{ error.message }}}}"}}
          done: {{end: "Got ${{{{ results.first }}}}"}}
    """
    return flow(text, **settings)


def test_the_first_matching_rule_decides_and_is_given_as_the_reason():
    scores(60, 85, 86)

    run = flow(GRADED).run("Copy")

    assert path(run) == "draft grade rule:draft grade rule:draft grade rule:publish"
    assert run.answer == "Copy"
    assert "After grade, result.score > 85. [rule]" in run.why()
    assert not run.findings


@pytest.mark.parametrize("text", ["${{ 1 + 1 }}", "{{ user }} {0} %s $x", "a\n${{ results }}"])
def test_a_users_text_is_never_a_template(text):
    scores(99)

    assert flow(GRADED).run(text).answer == text


def test_it_can_be_built_in_python_with_the_objects_themselves():
    @tool(effect="read")
    def double(number: int) -> int:
        return number * 2

    states = {
        "work": {"tool": double, "with": {"number": "${{ int(input) }}"}, "next": "done"},
        "done": {"end": {"twice": "${{ result }}", "code": "007"}},
    }

    assert Workflow(start="work", states=states).run("21").answer == {"twice": 42, "code": "007"}
    with pytest.raises(TellwhyError, match=r"In workflow.states.work.next: there is no state dne"):
        Workflow(start="work", states=states | {"work": states["work"] | {"next": "dne"}})


def test_one_visit_too_many_escapes():
    scores(60, 62, 64, 66, 68, 70)

    run = flow(GRADED).run("Copy")

    assert made() == ["fetch"] * 5
    assert path(run).endswith("draft escape:hand_over")
    assert [(f.kind, f.message) for f in run.findings] == [
        ("loop", "It was stuck: grade has had its 5 visits.")
    ]


@pytest.mark.parametrize(
    ("values", "visits"),
    [((70, 70.5, 71), 3), ((80, 70, 60), 3), ((70, 70, 75, 75, 75), 5), ((70, 70, 90), None)],
)
def test_under_one_percent_better_twice_running_escapes(values, visits):
    scores(*values)

    run = flow(GRADED).run("Copy")

    assert path(run).endswith("grade escape:hand_over" if visits else "rule:publish")
    assert len(made()) == len(values)


def test_a_reply_carries_a_stuck_run_on_with_fresh_visits(tellwhy):
    scores(70, 70, 70, 70, 90)
    waiting = tellwhy("run", written(GRADED), "Copy", code=3)
    assert "Stuck at 70. What now?" in waiting.stderr
    [question] = json.loads(tellwhy("approvals", "--json").stdout)
    assert "is a question" in tellwhy("approve", question["id"], "--by", "me", code=2).stderr
    tellwhy("resume", "last", code=3)

    done = tellwhy("resume", "last", "--reply", "再试一次", "--by", "me", "--json")

    assert json.loads(done.stdout)["answer"] == "Copy"
    assert sql("SELECT answer, answered_by, note FROM answers") == [("replied", "me", "再试一次")]
    assert "no open question" in tellwhy("resume", "last", "--reply", "x", code=2).stderr
    assert "No difference" in tellwhy("replay", "last").stdout
    assert 'stuck: step 7"| s3' in tellwhy("graph", "flow.yaml", "--run", "last").stdout
    tellwhy("verify")


@pytest.mark.parametrize("escape", ["", "escape: a"])
def test_with_no_way_out_a_loop_stops_the_run(escape):
    states = "{a: {tool: fetch, next: b}, b: {tool: fetch, max_visits: 2, next: a}}"

    run = flow(f"start: a\n{escape}\nstates: {states}").run("Go")

    assert run.status == "stopped"
    assert len(made()) <= 6
    assert run.findings[-1].kind == "loop"


def test_a_question_that_nobody_answers_expires():
    workflow = flow(
        "start: a\nstates: {a: {ask: Well?, next: b}, b: {end: ok}}",
        approval_expiry=timedelta(milliseconds=200),
    )
    run = workflow.run("Go")
    time.sleep(0.25)

    assert "Nobody replied in time" in workflow.resume(run.id)._state.cause


def test_a_retriable_error_backs_off_and_keeps_its_key():
    plan("busy", "busy", "paid")

    run = failing("{retriable: {retries: 2, wait: 20ms}}", tool="pay").run("Go")

    assert (path(run), run.answer) == ("first retry:first retry:first rule:done", "Got paid")
    assert len(set(Path("ledger").read_text().splitlines())) == 1
    waits = column("SELECT json_extract(facts, '$.waited') FROM events WHERE kind = 'decision'")
    assert 0.015 <= waits[1] <= 0.02 < waits[2]


def test_retries_that_run_out_degrade():
    plan(*["busy"] * 9)

    run = failing(shared="{degradable: other}").run("Go")

    assert (len(made()), run.answer) == (4, "Instead: retriable, It is busy.")


def test_a_degradable_error_goes_to_its_fallback_state():
    plan("down")

    run = failing("{degradable: other}").run("Go")

    assert (path(run), run.answer) == ("first error:other", "Instead: degradable, It is down.")
    assert not run.findings


@pytest.mark.parametrize(
    ("reply", "status", "calls"),
    [("Retry.", "done", 2), ("跳过", "done", 1), ("end", "failed", 1), ("hm", "waiting", 1)],
)
def test_an_error_that_needs_a_person_waits_and_notifies(hook, reply, status, calls):
    plan("locked")
    workflow = failing(notify=hook.url)
    run = workflow.run("Go")
    assert run.approval.kind == "question"
    assert "The account is locked" in hook.received[0]["cause"]

    assert workflow.resume(run.id, reply=reply).status == status
    assert len(made()) == calls


def test_a_logic_failure_is_skipped_if_the_state_says_so():
    plan("bug")

    run = failing("{logic: skip}", "{logic: other}").run("Go")

    assert (path(run), run.answer) == ("first skip:done", "Got ")
    assert [finding.kind for finding in run.findings] == ["unrecovered_error"]


def test_a_logic_failure_otherwise_ends_with_a_summary_and_can_be_resumed():
    plan("fine", "bug")
    workflow = flow(
        "start: a\nstates: {a: {tool: pay, next: b}, b: {tool: fetch, next: c}, c: {end: ok}}"
    )
    run = workflow.run("Go")
    with pytest.raises(TellwhyError, match=r"b failed \(logic\): KeyError.*Done before that: a"):
        _ = run.answer

    assert workflow.resume(run.id).answer == "ok"
    assert made() == ["pay", "fetch", "fetch"]
    assert workflow.replay(run.id) is None


def test_a_route_that_cannot_be_decided_is_a_logic_failure():
    plan("no score")

    assert "route could not be decided" in flow(GRADED).run("Copy")._state.cause


def test_a_file_is_loaded_under_another_name_and_with_other_tools():
    def fetch():
        return {"score": 99}

    run = flow(GRADED, name="trial", tools=[fetch]).run("Copy")

    assert (run.answer, made(), column("SELECT agent FROM runs")) == ("Copy", [], ["trial"])


def test_progress_too_large_to_measure_is_no_better():
    scores(*[10**400] * 3)

    run = flow(GRADED.replace("result.score > 85", "result.score == 0")).run("Copy")

    assert path(run).endswith("escape:hand_over")


def test_a_mistyped_field_of_a_result_gets_a_suggestion():
    scores(90)

    run = flow(GRADED.replace("result.score > 85", "result.scor > 85")).run("Copy")

    assert "result has no scor. Did you mean score? Done before" in run._state.cause
    with pytest.raises(TellwhyError, match=r"Did you mean result\.score\?"):
        flow(GRADED.replace("result.score > 85", "score > 85"))


def test_a_write_of_unknown_outcome_is_never_retried():
    plan("timeout")
    workflow = failing("{retriable: {retries: 5}, any: other}", tool="pay")

    run = workflow.resume(workflow.run("Go").id)

    assert (run.approval.kind, made()) == ("unknown_outcome", ["pay"])


def test_the_policy_judges_a_workflows_calls():
    rules = policy("- {tool: pay, then: block, reason: Not today.}")

    run = failing("{refused: other}", tool="pay", policy=rules).run("Go")

    assert "Not today." in run.answer
    assert not made()


def test_no_model_is_asked_where_a_rule_matches(provider):
    plan("plain")

    assert flow(CHOSEN % "", model="openai:m").run("Go").answer == "left"
    assert not provider.requests


def test_a_model_chooses_at_temperature_zero_and_equal_situations_reuse_that(provider):
    provider.will(RIGHT, chat("left"))
    workflow = flow(CHOSEN % "", model="openai:m")

    runs = [workflow.run("Go"), flow(CHOSEN % "", model="openai:m").run("Go"), workflow.run("Else")]

    assert [*map(path, runs)] == ["look model:right", "look cache:right", "look model:left"]
    assert [request["temperature"] for request in provider.requests] == [0, 0]
    query = "SELECT reason, reason_method, confidence FROM decisions WHERE state = 'right'"
    assert sql(query) == [("It leans right.", "stated", 0.8)] * 2
    assert runs[0].id in runs[1].why()
    assert [workflow.replay(run.id) for run in runs] == [None] * 3
    assert len(provider.requests) == 2


def test_each_trial_of_a_scenario_asks_the_model_anew(provider):
    provider.will(RIGHT, RIGHT)
    Path("scenarios.yaml").write_text("scenarios: [{turns: Go}]")

    (found,) = flow(CHOSEN % "", model="openai:m").eval("scenarios.yaml", trials=2, concurrency=1)

    assert (found["passed"], len(provider.requests)) == (2, 2)


def test_the_digest_of_a_situation_is_erased_with_its_run(provider):
    provider.will(RIGHT)
    run = flow(CHOSEN % "", model="openai:m").run("Go")
    (digest,) = filter(None, column("SELECT json_extract(body, '$.situation') FROM events"))

    Journal().erase(run.id)

    assert digest not in str(sql("SELECT facts, body FROM events"))


def test_a_choice_that_was_edited_is_not_taken_from_the_cache(provider, caplog):
    provider.will(RIGHT, RIGHT)
    workflow = flow(CHOSEN % "", model="openai:m")
    edited = workflow.run("Go")
    sql("UPDATE events SET facts = replace(facts, 'right', 'left')")

    assert path(workflow.run("Go")) == "look model:right"
    assert f"Run {edited.id} is damaged" in caplog.text


@pytest.mark.parametrize("cache", ["off", "50ms"])
def test_the_cache_expires_and_is_optional(provider, cache):
    provider.will(RIGHT, RIGHT)
    workflow = flow(CHOSEN % f"cache: {cache}", model="openai:m")
    workflow.run("Go")
    time.sleep(0.06)

    assert path(workflow.run("Go")) == "look model:right"


@pytest.mark.parametrize("reply", [chat("Hmm."), chat('{"state": "lost"}'), failure(401)])
def test_nonsense_takes_the_default_which_is_not_cached(provider, reply):
    provider.will(reply, RIGHT)
    workflow = flow(CHOSEN % "", model="openai:m")
    first = workflow.run("Go")

    assert [path(first), path(workflow.run("Go"))] == ["look default:lost", "look model:right"]
    assert workflow.replay(first.id) is None


def test_a_timeout_takes_the_default():
    class Silent(ScriptedModel):
        async def send(self, request, rendered):
            await asyncio.Event().wait()

    run = flow(CHOSEN % "timeout: 50ms", model=Silent([])).run("Go")

    assert path(run) == "look default:lost"
    assert "no answer in 50 ms" in run.why()


def test_a_model_that_has_no_temperature_is_asked_without(provider):
    provider.will(failure(400, "Unsupported value: 'temperature' does not support 0"), RIGHT)

    assert flow(CHOSEN % "", model="openai:m").run("Go").answer == "right"
    assert ["temperature" in request for request in provider.requests] == [True, False]


@pytest.mark.parametrize("reply", [RIGHT, chat("Hmm.")])
def test_an_unpriced_route_costs_null_whatever_the_model_says(provider, reply):
    provider.will(reply)

    run = flow(CHOSEN % "", model="openai:m").run("Go")

    assert sql("SELECT input_tokens, cost FROM decisions ORDER BY step") == [(0, 0), (1000, None)]
    assert sql("SELECT cost FROM runs WHERE id = ?", run.id) == [(None,)]


def test_a_route_whose_tokens_are_not_told_has_none(provider):
    provider.will(RIGHT | {"json": {"choices": RIGHT["json"]["choices"]}})

    flow(CHOSEN % "", model="openai:m").run("Go")

    assert sql("SELECT input_tokens, output_tokens FROM decisions WHERE step = 2") == [(None, None)]


@pytest.mark.parametrize(
    ("budget", "code"), [({"max_cost": 1}, "cost_unknown"), ({"max_tokens": 500}, "max_tokens")]
)
def test_a_route_that_chose_nothing_spends_the_budget_also_in_a_replay(provider, budget, code):
    provider.will(chat("Hmm."))
    text = CHOSEN.replace("lost: {end: lost}", "lost: {tool: fetch, next: left}") % ""
    workflow = flow(text, model="openai:m", **budget)

    run = workflow.run("Go")

    assert (run.status, run._state.cause_code) == ("stopped", code)
    assert workflow.replay(run.id) is None


LIGHTER = """
    start: say
    model: openai:gpt-5
    states:
      say: {prompt: Greet, next: short}
      short:
        prompt: Shorten
        model: openai:gpt-5-mini
        next: {choose: [left, right], default: left, model: "openai:%s"}
      left: {end: left}
      right: {end: right}
"""


def test_a_state_and_a_route_ask_the_models_that_they_name(provider):
    provider.will(chat("Hello there."), chat("Hello."), RIGHT)
    workflow = flow(LIGHTER % "gpt-5-nano")

    run = workflow.run("Go")

    asked = ["gpt-5", "gpt-5-mini", "gpt-5-nano"]
    assert [request["model"] for request in provider.requests] == asked
    paid = sql("SELECT model, cost FROM decisions WHERE model IS NOT NULL ORDER BY cost DESC")
    assert [model for model, cost in paid if cost > 0] == [f"openai:{name}" for name in asked]
    assert "by openai:gpt-5-nano, as no rule" in run.why()
    assert (run.answer, workflow.replay(run.id), len(provider.requests)) == ("right", None, 3)


def test_a_choice_is_not_cached_for_another_model(provider):
    provider.will(*[chat("Hello."), chat("Hello."), RIGHT] * 3)

    runs = [flow(LIGHTER % name).run("Go") for name in ("a", "b", "b")]

    assert [path(run).split()[-1] for run in runs] == ["model:right", "model:right", "cache:right"]


def test_in_python_a_state_and_a_route_may_hold_their_models():
    helper, stubborn = Agent(name="helper"), Agent(name="stubborn", model=ScriptedModel(["Own."]))
    route = {"choose": ["done", "say"], "default": "say", "model": ScriptedModel(["done"])}
    branches = {
        "a": {"prompt": "Greet", "model": ScriptedModel(["Branch."])},
        "b": {"agent": helper},
        "c": {"agent": stubborn},
    }
    states = {
        "say": {"parallel": branches, "model": [ScriptedModel(["State."])], "next": [route]},
        "done": {"end": "${{ result }}"},
    }

    run = Workflow(start="say", states=states, model=ScriptedModel([])).run("Go")

    assert run.answer == {"a": "Branch.", "b": "State.", "c": "Own."}
    assert path(run) == "say model:done"


KEEPING = """
    start: draft
    states:
      draft: {tool: fetch, keep: text, next: review}
      review:
        ask: "${{ kept.text }}?"
        keep: {notes: "${{ (kept.notes == null ? [] : kept.notes) + [result] }}"}
        next: [{when: result == 'ok', to: done}, refine]
      refine: {tool: fetch, keep: {text: "${{ result.text }}"}, on_error: done, next: review}
      done: {end: {kept: "${{ kept }}", error: "${{ error }}"}}
"""


def test_named_values_follow_from_the_record_on_resume_and_in_a_fork():
    plan("one", {"text": "two"})
    run = flow(KEEPING).run("Go")
    assert run.approval.cause == "one?"
    assert flow(KEEPING).resume(run.id, reply="shorter").approval.cause == "two?"

    done = flow(KEEPING).resume(run.id, reply="ok")

    assert done.answer["kept"] == {"text": "two", "notes": ["shorter", "ok"]}
    assert flow(KEEPING).replay(run.id) is None
    assert flow(KEEPING).fork(run.id, 3, result={"text": "three"}).approval.cause == "three?"


def test_a_value_that_cannot_be_kept_is_a_logic_failure_and_the_old_one_stays():
    plan("one", {"txet": "two"})
    workflow = flow(KEEPING)

    answer = workflow.resume(workflow.run("Go").id, reply="shorter").answer

    assert answer["kept"]["text"] == "one"
    assert "could not keep text: " in answer["error"]["message"]
    assert "Did you mean txet" in answer["error"]["message"]


def test_prompts_agents_and_other_workflows_are_states_with_runs_of_their_own():
    written('start: a\nstates: {a: {end: "${{ input.n + 1 }}"}}', "inner.yaml")
    text = """
        start: say
        states:
          say: {prompt: "Greet ${{ input }}", next: work}
          work: {agent: clerk, with: "${{ result }}", next: add}
          add: {workflow: inner.yaml, with: {n: 1, m: 2}, next: done}
          done: {end: "${{ results.say }} ${{ results.work }} ${{ result }}"}
    """
    workflow = flow(text, model=ScriptedModel(["Hello."]))

    run = workflow.run("them")

    assert run.answer == "Hello. Paid. 2"
    assert sql(
        "SELECT agent, prompt FROM runs WHERE parent_id = ? ORDER BY parent_step", run.id
    ) == [
        ("flow.say", "Greet them"),
        ("clerk", "Hello."),
        ("inner", '{"n": 1, "m": 2}'),
    ]
    assert workflow.replay(run.id) is None
    assert workflow.fork(run.id, 1, result="Hi.").answer == "Hi. Paid. 2"
    assert made().count("pay") == 1


@pytest.mark.parametrize(("inside", "calls"), [("fetch", 3), ("pay", 1)])
def test_a_workflow_that_is_killed_goes_on_and_repeats_no_write(tellwhy, inside, calls):
    states = "{a: {tool: pay, next: b}, b: {tool: fetch, next: c}, c: {end: ok}}"
    killed_inside(inside, "run", written(f"start: a\nstates: {states}"), "Go")

    tellwhy("resume", "last", code=0 if inside == "fetch" else 3)

    assert (len(made()), made().count("pay")) == (calls, 1)
    for approval in Journal().approvals():
        Journal().resolve(approval.id, happened=True, by="me")
    assert tellwhy("resume", "last").stdout == "ok\n"
    assert made().count("pay") == 1


def test_a_changed_workflow_is_refused_until_accepted_and_shows_in_a_replay():
    scores(10)
    run = flow(GRADED).run("Copy")
    changed = flow(GRADED.replace("85", "5"))

    found = changed.replay(run.id)

    assert found == {"step": 3, "what": "state", "before": "hand_over", "after": "publish"}
    with pytest.raises(TellwhyError, match="the workflow"):
        changed.resume(run.id)
    assert changed.resume(run.id, accept_changes=True).status == "waiting"


def test_a_generated_test_holds_a_workflow_and_its_child(tellwhy):
    target = written("start: a\nstates: {a: {agent: clerk, next: b}, b: {end: {ok: true}}}")
    tellwhy("run", target, "Go")
    tellwhy("to-test", "last", "--out", "kept/test_flow.py")
    Path("tellwhy.db").unlink()
    test = {"__file__": str(Path("kept/test_flow.py").absolute())}
    exec(Path("kept/test_flow.py").read_text(), test)

    test["test_with_the_recorded_replies"]()
    test["test_with_a_live_model"]()
    Path(target).write_text(
        Path(target).read_text() + f"policy: {policy('- {tool: pay, then: block}')}"
    )
    with pytest.raises(AssertionError):
        test["test_with_the_recorded_replies"]()
    assert made() == ["fetch", "pay"]


@pytest.mark.parametrize(
    ("old", "new", "line", "problem"),
    [
        ("next: grade", "next: grde", 5, "no state grde. Did you mean grade"),
        ("tool: fetch", "tool: fetsh", 7, "no tool fetsh. Did you mean fetch"),
        ("max_visits", "max_visit", 8, "no key max_visit"),
        ("max_visits: 5", "max_visits: 0", 8, "whole number from 1"),
        ("{value:", "{valeu:", 5, "takes no valeu"),
        ("score > 85", "score >", 11, ""),
        ("results.draft", "results.drat", 14, "drat"),
        ('{{ input }}"', '{{ input"', 5, "not closed"),
        ("to: publish", "to: draft", 14, "nothing leads to the state publish"),
        ("  publish:", "  draft:", 14, "given twice"),
        ("{when: result.score >= 60, to", "{to", 13, "never reached"),
        ("{end:", "{tool: fetch, end:", 14, "exactly one of"),
        (", next: draft}", "}", 15, "leads nowhere"),
        ("tool: fetch", "workflow: flow.yaml", 7, "calls itself"),
        ("results.draft", "kept.draft", 14, "kept has no draft"),
        ("max_visits: 5", "keep: '${{ result }}'", 8, "no name for a value"),
        ("max_visits: 5", "keep: {best: '${{ kept.bset }}'}", 8, "Did you mean best"),
        ("{end:", "{keep: it, end:", 14, "no use for `keep`"),
        ("max_visits: 5", "model: gpt-5", 8, "Unknown model"),
        ("max_visits: 5", "model: openai:m", 8, "nothing here would ask this model"),
        ("tool: echo,", "agent: clerk, model: 'openai:m',", 5, "no model of its own"),
        ("start: draft", "start: &a [*a]", 2, "nests"),
    ],
)
def test_what_could_not_work_is_refused_with_its_line(old, new, line, problem):
    with pytest.raises(TellwhyError, match=rf"flow\.yaml, line {line}: .*{problem}"):
        flow(GRADED.replace(old, new))

    assert not Path("tellwhy.db").exists()


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_as_windows_saves_it_reads_the_same(encoding):
    file = Path(written(GRADED.replace("What now", "怎么办")))
    clean = Workflow.load(file)._definition.written
    file.write_bytes(file.read_text("utf-8").replace("\n", "\r\n").encode(encoding))

    assert Workflow.load(file)._definition.written == clean
