"""Test the cause of each write as it is decided. A test that fails never fails its run."""

import asyncio
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from tellwhy.diagnosis.cause import LEAST_BUDGET, CauseTest
from tellwhy.errors import ModelError, UsageError
from tellwhy.events.context import tools_in
from tellwhy.events.kinds import CauseTested, RequestSent
from tellwhy.events.model_protocol import Model
from tellwhy.events.steps import Step
from tellwhy.gate.recorder import Recorder
from tellwhy.runtime.model_calls import SideLog
from tellwhy.text.json_text import Json
from tellwhy.text.language import NP_

BUDGET = 20  # requests


@dataclass(frozen=True)
class WriteTester:
    budget: int = BUDGET

    async def test(
        self,
        recorder: Recorder,
        step: Step,
        models: Sequence[Model],
        log: SideLog,
        affordable: Callable[[Json], bool],
    ) -> None:
        state, made = recorder.state, step.decision
        assert made
        if state.is_workflow or made.inherited or not _writes(step):
            return
        # After a resume with another model, the one that decided may be gone.
        model = next((one for one in models if one.name == made.model), None)
        if not model or step.number in state.tested_causes():
            return
        test, error = CauseTest(state, step.number, model, self.budget), None
        begun = sum((e.purpose, e.step) == ("cause", step.number) for e in state.noted(RequestSent))
        try:
            # A test that its process did not survive is not paid for twice.
            await test.search(log, (lambda _: False) if begun else affordable)
        except ModelError as failure:
            error = str(failure)
        except asyncio.CancelledError:
            _record(recorder, step, test.result(), NP_("failure", "The run ended first."))
            raise
        result = test.result()
        if begun:
            result = result.replace(result.facts | {"requests": begun})
            error = NP_("failure", "Its process died.")
        _record(recorder, step, result, error)


def write_tester(given: bool | int) -> WriteTester | None:
    """Check the option `test_causes`."""
    if isinstance(given, bool | None):
        return WriteTester() if given else None
    if type(given) is not int or given < LEAST_BUDGET:
        raise UsageError(
            f"test_causes is True, or a number of requests from {LEAST_BUDGET} up, not {given!r}."
        )
    return WriteTester(given)


def _writes(step: Step) -> bool:
    """Tell whether it has a call that could be read, of a tool that is not declared a read."""
    writing = {one["name"] for one in tools_in(step.manifest) if one["effect"] != "read"}
    return any(call.tool in writing and "problem" not in call.decided for call in step.calls)


def _record(recorder: Recorder, step: Step, result: CauseTested, error: str | None) -> None:
    facts, body = result.facts | {"in_run": True}, result.body
    if error:
        facts, body = facts | {"outcome": "failed"}, body | {"error": error}
    recorder.record(step.number, CauseTested.of(facts, body))
