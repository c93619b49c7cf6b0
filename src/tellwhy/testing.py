"""Test an agent: script or replay its replies and assert on the calls, or try scenarios."""

import os
import warnings
from collections import ChainMap
from collections.abc import Iterable, Iterator, Sequence
from contextlib import chdir, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

from pydantic import BaseModel
from pydantic_core import to_jsonable_python

from tellwhy.agent import Agent
from tellwhy.errors import ModelError, UsageError
from tellwhy.evaluation.evaluate import TRIALS, evaluate
from tellwhy.evaluation.failures import account_of
from tellwhy.evaluation.scenarios import Scenario, read_scenarios
from tellwhy.events.context import tools_in
from tellwhy.events.messages import MEDIA_TYPES
from tellwhy.events.model_protocol import ProposedCall, Reply, Request, Usage
from tellwhy.events.state import RunState
from tellwhy.events.steps import Call
from tellwhy.explain.diff import in_prompt
from tellwhy.models.names import Models
from tellwhy.replay.live_replay import LiveReplay
from tellwhy.replay.offline_replay import Replay
from tellwhy.replay.to_test import outcomes_of, read_fixture
from tellwhy.run import Run
from tellwhy.runtime.config import AgentConfig
from tellwhy.storage.records import Records
from tellwhy.targets import load
from tellwhy.text.display import call_text, count
from tellwhy.text.json_text import Json
from tellwhy.text.placeholders import unmasked
from tellwhy.threads import BackgroundTask

__all__ = [
    "Recording",
    "ScriptedModel",
    "assert_called",
    "assert_calls",
    "assert_not_called",
    "assert_not_tried",
    "assert_passes",
    "call",
    "outcomes",
    "scenarios",
]


@dataclass(frozen=True)
class _Call:
    tool: str
    arguments: Json

    def __repr__(self) -> str:
        return call_text(self.tool, self.arguments)

    def describes(self, made: Call, run: "_Runs") -> bool:
        """Tell whether a call has these arguments, as recorded or with nothing masked."""
        if made.tool != self.tool:
            return False
        team = (state for one in _each(run) for state in one._state.team())
        originals = ChainMap(*(state.originals for state in team))
        forms = (made.arguments, unmasked(made.arguments, originals))
        return any(self.arguments.items() <= arguments.items() for arguments in forms)


_Script = Sequence[_Call | Sequence[_Call] | str | BaseModel]
_Runs = Run | Sequence[Run]  # such as the turns of a conversation, in order


def call(tool: str, /, **arguments: Any) -> _Call:
    """Describe a call, for a script or an assertion. In a script, `_why={...}` explains it."""
    return _Call(tool, {name: _as_json(value) for name, value in arguments.items()})


class ScriptedModel:
    """A model that gives these replies in turn. Every run starts at the first.

    A reply is a `call(...)`, a list of them, or the answer: a string or a pydantic object.
    """

    name = "scripted"
    media_types = MEDIA_TYPES

    def __init__(self, replies: _Script) -> None:
        if isinstance(replies, str | _Call):
            raise UsageError(f"A script is a list of replies: ScriptedModel([{replies!r}]).")
        self._replies = _replies(replies)
        self._turns: list[list[Reply]] = []

    @classmethod
    def conversation(cls, *turns: _Script | str | BaseModel) -> Self:
        """Script a conversation: for each turn a list of replies, or only its answer.

        A run's place in its conversation picks the turn, so any process can take the next.
        """
        if not turns or any(isinstance(turn, _Call) for turn in turns):
            example = 'ScriptedModel.conversation([call(...), "Found."], "Goodbye.")'
            raise UsageError(f"Give each turn as a list of replies: {example}.")
        model = cls([])
        model._turns = [_replies([t] if isinstance(t, str | BaseModel) else t) for t in turns]
        return model

    def render(self, request: Request) -> Json:
        return {}

    async def send(self, request: Request, rendered: Json) -> Reply:
        script, replies = "The script", self._replies
        if request.turn > len(self._turns) > 0:
            turns = count(len(self._turns), "turn")
            raise ModelError(f"The script has {turns}, and this is turn {request.turn}.")
        if self._turns:
            script, replies = f"Turn {request.turn} of the script", self._turns[request.turn - 1]
        if request.step > len(replies):
            raise ModelError(f"{script} has {count(len(replies), 'item')} and no answer.")
        reply = replies[request.step - 1]
        if request.on_text and reply.text:
            request.on_text(reply.text)
        return reply


class Recording:
    """A run that `tellwhy to-test` has saved, and the agent to put in its place. No tool runs.

    `agent` is a TARGET, loaded in `folder`, which is relative to `file`.
    """

    def __init__(
        self, file: str | os.PathLike[str], *, agent: str, folder: str | os.PathLike[str] = "."
    ) -> None:
        self._file = Path(file).absolute()
        self._target = agent
        self._folder = self._file.parent / folder

    def replay(self) -> Run:
        """Run it with the recorded replies, and stop it once it differs from the recording."""
        with self._loaded(None) as (record, config, records):
            if changed := [one["what"] for one in in_prompt(record.manifest, config.manifest)]:
                advice = "The recorded replies cannot show what a model makes of that."
                warnings.warn(f"Changed: the {', the '.join(changed)}. {advice}", stacklevel=2)
            replay = Replay(record, config, records, ignore_prompt=True)
            BackgroundTask(replay.play()).result()
        return Run(replay.state, None if "alone" in record.fork else config.output)

    def live(self, model: Models | None = None) -> Run:
        """Run it with the agent's own model, or this one. A call gets its recorded result.

        A read that was not recorded fails, and such a write is stubbed.
        """
        with self._loaded(model) as (record, config, records):
            return Run(
                BackgroundTask(LiveReplay(record, config, records).play()).result(), config.output
            )

    @contextmanager
    def _loaded(self, model: Models | None) -> Iterator[tuple[RunState, AgentConfig, Records]]:
        record, records = read_fixture(self._file)
        with chdir(self._folder):
            config = load(self._target, model)._runner.config_for(record)
            yield record, config.instructed_as(record), records


def outcomes(run: _Runs) -> list[tuple[str, str | None, str]]:
    """List each call in short, with its verdict and its status."""
    return [outcome for one in _each(run) for outcome in outcomes_of(one._state)]


def assert_called(run: _Runs, tool: str, /, **arguments: Any) -> None:
    """Assert that the tool ran with at least these arguments. A refused call did not run."""
    __tracebackhide__ = True
    expected = call(tool, **arguments)
    if not any(expected.describes(made, run) for made in _ran(run)):
        raise _mismatch(f"Expected {expected} to run.", run)


def assert_not_called(run: _Runs, tool: str, /, **arguments: Any) -> None:
    """Assert that the tool never ran with these arguments, or at all if none are given."""
    __tracebackhide__ = True
    _assert_none(call(tool, **arguments), _ran(run), run, "run")


def assert_not_tried(run: _Runs, tool: str, /, **arguments: Any) -> None:
    """Assert that the model never chose this call, whether or not it was then refused."""
    __tracebackhide__ = True
    _assert_none(call(tool, **arguments), _made(run), run, "be tried")


def assert_calls(run: _Runs, calls: Sequence[_Call]) -> None:
    """Assert that just these calls ran, in this order, each with at least these arguments."""
    __tracebackhide__ = True
    ran = _ran(run)
    matches = (expected.describes(made, run) for expected, made in zip(calls, ran, strict=True))
    if len(ran) != len(calls) or not all(matches):
        raise _mismatch(f"Expected exactly {list(calls)} to run.", run)


def scenarios(file: str | os.PathLike[str]) -> list[Scenario]:
    """Read a file of scenarios, for `pytest.mark.parametrize`. Each prints as its name."""
    return read_scenarios(file)


def assert_passes(
    agent: Agent,
    scenario: Scenario,
    *,
    trials: int = TRIALS,
    run_writes: bool = False,
    deps: Any = None,
) -> None:
    """Assert that every trial of one of `scenarios` passes, as `tellwhy eval` does."""
    __tracebackhide__ = True
    if not isinstance(scenario, Scenario):
        raise UsageError(f"Give one of the scenarios that scenarios(FILE) lists, not {scenario!r}.")
    runner = agent._runner
    work = evaluate(runner, [scenario], trials=trials, run_writes=run_writes, deps=deps)
    (summary,) = runner.finish(work)
    if summary.passed < trials:
        lines = [f"{scenario.name}: {summary.passed} of {count(trials, 'trial')} passed."]
        for said, commands in account_of(summary, runner.store.location):
            lines += [said, *(f"  {command}" for command in commands)]
        raise AssertionError("\n".join(lines))


def _assert_none(unwanted: _Call, calls: Iterable[Call], run: _Runs, verb: str) -> None:
    __tracebackhide__ = True
    tool, known = unwanted.tool, []
    for state in (one._state for one in _each(run)):
        known += [entry["name"] for one in state.team() for entry in tools_in(one.manifest)]
        known += state.manifest.get("tools_below", ())
    if tool not in known and all(made.tool != tool for made in _made(run)):
        raise AssertionError(f"The agent has no tool named {tool}, so this check could never fail.")
    if any(unwanted.describes(made, run) for made in calls):
        raise _mismatch(f"Expected {unwanted} not to {verb}.", run)


def _ran(run: _Runs) -> list[Call]:
    return [made for made in _made(run) if made.ran]


def _made(run: _Runs) -> list[Call]:
    """List the runs' calls, each followed by those that its sub-agent made."""
    made = []
    for state in (one._state for one in _each(run)):
        made += [one for call in state.calls.values() for one in (call, *state.below([call]))]
    return made


def _each(run: _Runs) -> Sequence[Run]:
    if isinstance(run, Run):
        return [run]
    if not (isinstance(run, Sequence) and run and all(isinstance(one, Run) for one in run)):
        raise UsageError(f"Give a run, or a list of one or more, not {run!r}.")
    return run


def _mismatch(expectation: str, run: _Runs) -> AssertionError:
    return AssertionError(f"{expectation} " + "\n".join(map(_account, _each(run))))


def _account(run: Run) -> str:
    lines = [
        f"  step {made.step}: {call_text(made.tool, made.arguments)} -> {made.status}"
        for made in _made(run)
    ]
    heading = f"Run {run.id} ({run.status}) made {count(len(lines), 'call')}"
    return "\n".join([heading + (":" if lines else "."), *lines])


def _as_json(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [_as_json(item) for item in value]
    if isinstance(value, dict) and all(isinstance(key, str) for key in value):
        return {key: _as_json(item) for key, item in value.items()}
    if isinstance(value, str | int | float | None):
        return value
    return to_jsonable_python(value)  # a date, say, which a model would write as text


def _replies(script: _Script) -> list[Reply]:
    return [replace(_reply(item), usage=Usage(0, 0, 0)) for item in script]


def _reply(item: object) -> Reply:
    if isinstance(item, str):
        return Reply(text=item)
    if isinstance(item, BaseModel):
        return Reply(text=item.model_dump_json(by_alias=True))
    calls: Sequence[Any] = item if isinstance(item, list | tuple) else [item]
    if not all(isinstance(one, _Call) for one in calls):
        raise UsageError(
            f"A scripted reply is a call(...), a list of them or a text, not {item!r}."
        )
    return Reply(calls=[ProposedCall(one.tool, one.arguments) for one in calls])
