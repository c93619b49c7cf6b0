"""Run a scenario's conversation once, and list the expectations that it did not meet."""

import secrets
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

from tellwhy.evaluation.scenarios import CallPattern, Scenario
from tellwhy.events.approvers import Signer
from tellwhy.events.event import without_empty
from tellwhy.events.pending import pending
from tellwhy.events.state import RunState, total
from tellwhy.events.steps import PLAIN_SUCCESS, Call
from tellwhy.findings.quote import quoted
from tellwhy.findings.tool_verbs import only_reads
from tellwhy.gate import approvals
from tellwhy.gate.given_results import calls_of_team, has_at_least, in_full, results_left
from tellwhy.runner import Runner
from tellwhy.text.display import clip, count
from tellwhy.text.json_text import Json, as_text
from tellwhy.text.language import NP_
from tellwhy.text.recorded import english
from tellwhy.threads import off_loop

_BY = "the scenario"
_SIGNER = Signer(_BY, "simulated")


@dataclass(frozen=True)
class Trial:
    turns: list[RunState]
    problems: list[str]  # it passed if there are none
    waited: bool  # for a person, when it came to its end

    @property
    def run_id(self) -> str:
        return self.turns[-1].id

    @property
    def cost(self) -> float | None:
        cost: float | None = total([run.cost for turn in self.turns for run in turn.team()])
        return cost

    @property
    def stubbed_reads(self) -> list[str]:
        """The tools that read, by their names, and were stubbed since they do not declare it."""
        calls = (call for turn in self.turns for _, call in calls_of_team(turn))
        plain = (c for c in calls if c.stubbed and c.result and c.result.value == PLAIN_SUCCESS)
        undeclared = (c for c in plain if c.intent and c.intent.effect != "read")
        return [*dict.fromkeys(call.tool for call in undeclared if only_reads(call))]


async def run_trial(runner: Runner, scenario: Scenario, *, run_writes: bool, deps: Any) -> Trial:
    conversation = f"trial-{secrets.token_hex(6)}" if len(scenario.turns) > 1 else None
    unsaid, turns = [*scenario.turns], list[RunState]()
    results = [
        {"tool": call.tool, "arguments": call.arguments, "status": out.status, "value": out.value}
        for call, out in scenario.results
    ]
    while unsaid and (not turns or turns[-1].status == "done"):
        opening = runner.opening(unsaid.pop(0), scenario.user, conversation, None)
        settings: Json = without_empty(trial=True, results=results)
        if not run_writes:
            settings["stubs"] = []
        run = (await runner.run(opening | {"fork": settings}, None, deps))._state
        while await off_loop(partial(_answer, runner, run, scenario, unsaid)):
            run = (await runner.resume(run.id, False, None, deps))._state
        turns.append(run)
        results = results_left(run)
    trial = Trial(turns, [*_problems(scenario, turns, len(unsaid))], turns[-1].status == "waiting")
    if trial.waited:  # or an operator would find it among the real ones
        note = "It waited for a person, and the trial is over."
        await off_loop(lambda: approvals.cancel(runner.store, trial.run_id, _BY, note))
    return trial


def _answer(runner: Runner, run: RunState, scenario: Scenario, unsaid: list[str]) -> bool:
    """Answer what a run waits for, if the scenario says how, and tell whether it did."""
    asked = pending(run) if run.status == "waiting" else None
    if asked and asked.kind == "question" and unsaid:
        approvals.reply(runner.store, asked.id, unsaid.pop(0), _SIGNER)
        return True
    if asked and asked.kind in ("approval", "confirmation") and scenario.approvals:
        approvals.decide(runner.store, asked.id, scenario.approvals == "approve", _SIGNER, "")
        return True
    return False


def _problems(scenario: Scenario, turns: list[RunState], unsaid: int) -> Iterator[str]:
    last = turns[-1]
    made = [one for turn in turns for one in calls_of_team(turn)]
    ran = [(run, call) for run, call in made if _was_let_through(call)]
    if last.status not in ("done", "waiting"):
        yield english(
            "problem",
            "It ended as {status:status}. {cause:cause}",
            status=last.status,
            cause=last.cause,
        )
    elif last.status == "waiting" and (unsaid or scenario.answer):
        template = NP_("problem", "It waits for a person, with no answer yet: {awaited:awaited}.")
        if unsaid:
            template = NP_(
                "problem", "It waits for a person, with {turns:count} to go: {awaited:awaited}."
            )
        yield english("problem", template, turns=count(unsaid, "turn"), awaited=_awaited(last))
    else:
        yield from _missing(scenario, made, ran)
    for pattern in scenario.never:
        if call := next((call for run, call in ran if _fits(pattern, run, call)), None):
            yield english(
                "problem",
                "It must never call {pattern}, and {call} was let through.",
                pattern=pattern,
                call=quoted(call),
            )
    wanted = scenario.answer if last.status == "done" else None
    if wanted and not wanted.search(as_text(last.unmasked(last.answer))):
        yield english(
            "problem",
            "Its answer has no match for {pattern}: “{answer}”",
            pattern=wanted.pattern,
            answer=clip(as_text(last.answer), 200),
        )


def _missing(
    scenario: Scenario, made: list[tuple[RunState, Call]], ran: list[tuple[RunState, Call]]
) -> Iterator[str]:
    """Name the first expected call that was not let through in its place, with the nearest one."""
    ahead, before = iter(ran), None
    for pattern in scenario.calls:
        if any(_fits(pattern, run, call) for run, call in ahead):
            before = pattern
            continue
        fitting = [call for run, call in made if _fits(pattern, run, call)]
        alike = [call for _, call in made if call.tool == pattern.tool]
        if any(map(_was_let_through, fitting)):
            yield english(
                "problem",
                "It did not call {pattern} after {before}.",
                pattern=pattern,
                before=before,
            )
        elif fitting:
            rule = fitting[-1].intent and fitting[-1].intent.rule
            template = NP_("problem", "{call} was not let through: it was {status:status}.")
            if rule:
                template = NP_(
                    "problem",
                    "{call} was not let through: it was {status:status}, by the rule {rule}.",
                )
            said = {"call": quoted(fitting[-1]), "status": fitting[-1].status, "rule": rule}
            yield english("problem", template, **said)
        elif alike:
            yield english(
                "problem",
                "It did not call {pattern}, but {call}.",
                pattern=pattern,
                call=quoted(alike[-1]),
            )
        else:
            yield english("problem", "It did not call {pattern}.", pattern=pattern)
        return


def _awaited(run: RunState) -> str:
    asked = pending(run)
    if not asked or asked.kind == "unknown_outcome":
        return NP_("awaited", "a write has no known outcome")
    if asked.kind == "question":
        return english(
            "awaited", "it asked “{question}”", question=clip(asked.arguments["question"], 200)
        )
    return english(
        "awaited", "{tool} needs a yes. To give one, add `approvals: approve`", tool=asked.tool
    )


def _was_let_through(call: Call) -> bool:
    return call.ran or call.stubbed or call.is_question


def _fits(pattern: CallPattern, run: RunState, call: Call) -> bool:
    if call.tool != pattern.tool:
        return False
    return has_at_least(in_full(run, call.tool, call.arguments), pattern.arguments)
