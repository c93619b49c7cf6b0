"""The one loop. Sync, async, streamed, resumed, forked and replayed runs are all views of it.

ask a model -> record its decision -> check the calls -> commit intent -> run -> commit results

It keeps no place of its own. What comes next follows from the recorded state, so a run that is
resumed simply goes on.
"""

import asyncio
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial

from tellwhy.errors import ContextOverflow, ModelError
from tellwhy.events.causes import Cause
from tellwhy.events.context import READER, instructions_of
from tellwhy.events.kinds import CatalogueChanged, NoticeSent, RunEnded, RunQueued
from tellwhy.events.model_protocol import Request
from tellwhy.events.steps import Step
from tellwhy.findings.false_success import FalseSuccessCheck, contradiction
from tellwhy.findings.registry import as_recorded
from tellwhy.findings.repetition import RepetitionDetector
from tellwhy.gate import call_events
from tellwhy.gate.recorder import Recorder
from tellwhy.gate.session import Session
from tellwhy.runtime.compaction import ContextCompactor
from tellwhy.runtime.config import AgentConfig
from tellwhy.runtime.environment import Environment, LiveEnvironment
from tellwhy.runtime.parse_reply import NoAnswer, read_answer
from tellwhy.runtime.recall import recall
from tellwhy.runtime.subagents import Parent, cancel_waiting_children
from tellwhy.runtime.tool_calls import CancellableTask, ToolRunner
from tellwhy.runtime.votes import Candidate
from tellwhy.text.display import clip
from tellwhy.text.json_text import Json
from tellwhy.text.language import NP_
from tellwhy.text.placeholders import unmasked_text
from tellwhy.text.recorded import english
from tellwhy.threads import paced

_CORRECTIONS = 2  # how often in a row a model is asked to repair its answer


class Stop(Exception):
    """A limit or a loop ends the run, or a replay has come to the end of its record."""

    def __init__(self, cause: Cause) -> None:
        self.cause = cause


class Handover(Exception):
    """Its worker is stopping, so the run was put back in its queue."""


class Loop:
    def __init__(
        self,
        config: AgentConfig,
        recorder: Recorder,
        environment: Environment | None = None,
        parent: Parent | None = None,
    ) -> None:
        self._recorder = recorder
        self._state = recorder.state
        self._parent = parent
        self._environment = environment or LiveEnvironment(config, recorder)
        self._task = CancellableTask()
        self._instructions = recorder.masker.mask(
            instructions_of(config.instructions, config.server_notes)
        )
        self._workflow = config.plan and config.plan.decider(recorder, self._environment)
        self._above = [*parent.line()] if parent else []
        # A workflow has guards of its own.
        self._repetition = None if config.plan else RepetitionDetector(config.max_repeats)
        self._false_success = FalseSuccessCheck(self._state) if config.guard else None
        self._reviewed = 0  # steps
        self._deadline: asyncio.Timeout | None = None  # of max_seconds
        self._found: list[Json] = []  # by the application's checks
        self._equip(config)

    def _equip(self, config: AgentConfig) -> None:
        """Set up all that depends on the agent's tools, which an MCP server may change."""
        recorder, parent, self._config = self._recorder, self._parent, config
        self._session = Session(
            config,
            recorder,
            (parent.session, parent.call) if parent else None,
            config.plan.written["states"] if config.plan else None,
        )
        for step in self._state.steps[: self._reviewed]:
            self._session.add_step(step)
        self._tools = ToolRunner(
            config, recorder, self._session, self._environment, self._task, parent
        )
        self._compactor = ContextCompactor(config, recorder, self._environment)

    async def run(self) -> None:
        """Go on until the run ends or waits. Only the journal, a cancel or a handover raises."""
        recorder, limits, loop = self._recorder, self._config.limits, asyncio.get_running_loop()
        work = self._task
        work.start(self._steps_then_checks())
        recorder.lease.alarm = lambda: loop.call_soon_threadsafe(work.cancel)
        seconds = limits.max_seconds - self._state.seconds_worked if limits.max_seconds else None
        try:
            async with asyncio.timeout(seconds) as self._deadline:
                await work
        except ModelError as error:
            call_events.end(recorder, "failed", Cause("error", message=str(error)), self._found)
        except Handover:
            recorder.record(len(self._state.steps), RunQueued(status="queued"))
            await recorder.finish()
            raise
        except Stop as stop:
            call_events.end(recorder, "stopped", stop.cause, self._found)
        except TimeoutError:
            if not work.succeeded:
                call_events.end(recorder, "stopped", Cause("max_seconds", limit=limits.max_seconds))
        except asyncio.CancelledError:
            request, task = recorder.lease.cancel, asyncio.current_task()
            if request and not work.succeeded:
                call_events.end(recorder, "cancelled", Cause("cancelled", **request))
                root = self._above[-1].recorder if self._above else recorder
                await recorder.save(durable=True, last=True, wakes=root.state.id)
            elif not work.succeeded:
                call_events.end(recorder, "cancelled", Cause("interrupted"))
            if not request or (task and task.cancelling()):
                await recorder.finish()
                await cancel_waiting_children(recorder)
                raise
        await recorder.finish()
        await cancel_waiting_children(recorder)

    async def _steps_then_checks(self) -> None:
        try:
            await self._steps()
        except ModelError as error:
            await self._check(RunEnded(status="failed", cause=str(error)))
            raise
        except Stop as stop:
            await self._check(RunEnded(status="stopped", cause=str(stop.cause)))
            raise

    async def _check(self, ending: RunEnded) -> None:
        """Show the application's checks the run as it is about to end. A replay calls none."""
        if not (self._config.checks and self._recorder.store):
            return
        if self._deadline and not self._deadline.expired():
            self._deadline.reschedule(None)  # a slow check must not stop the run
        ending = ending.replace(body=self._recorder.masker.mask(ending.body))
        found = await self._config.checks.findings(replace(self._state, turn=ending))
        self._found = as_recorded(found)

    async def _steps(self) -> None:
        state, began = self._state, time.monotonic() - self._state.seconds_worked
        decide = self._decide_by_workflow if self._workflow else self._decide_by_model
        while True:
            if self._recorder.is_among_others:
                await paced()
            self._add_finished_steps()
            if (stopping := self._recorder.stopping) and stopping.is_set():
                raise Handover
            if state.steps and not state.steps[-1].settled:
                if not (state.steps[-1].test or state.steps[-1].calls[0].intent):
                    await self._environment.test_cause(state.steps[-1], self._can_afford)
                self._compactor.serve(state.steps[-1])
                if call := await self._tools.run(state.steps[-1]):
                    return await self._session.wait(call)
            elif "alone" in state.fork:
                return call_events.end_with_result(self._recorder, state.steps[-1].calls[0])
            else:
                async with self._environment.budgets(self._above) as overspent:
                    seconds = time.monotonic() - began
                    if cause := overspent or self._config.limits.reached(state, seconds):
                        raise Stop(cause)
                    if await decide(state.next_step):
                        return None

    def _can_afford(self, unrecorded: Json) -> bool:
        runs = [(self._config, self._recorder), *((p.config, p.recorder) for p in self._above)]
        return not any(config.limits.spent(recorder.state, unrecorded) for config, recorder in runs)

    async def _decide_by_workflow(self, number: int) -> bool:
        """Decide a step, and tell whether the workflow came to an end."""
        assert self._workflow
        self._environment.approach(number)
        if number == 1:
            await self._recall(number)
        decision = await self._workflow.decide(number)
        self._recorder.record(number, decision)
        if not decision.has_answer:
            return False
        if listener := self._recorder.text_listener(number):
            await self._recorder.save()
            listener(decision.text)
        await self._answer(decision.answer)
        return True

    async def _decide_by_model(self, number: int) -> bool:
        """Decide a step, and tell whether the model gave its answer."""
        config, recorder = self._config, self._recorder
        listener = recorder.text_listener(number)
        # Text that may yet be sent back, outvoted or unmasked is not shown as it is written.
        held_back = bool(self._false_success or config.voters or self._state.originals)
        reply, decision = await self._ask_model(number, None if held_back else listener)
        recorder.record(number, decision)
        step = self._state.steps[-1]
        if reply.finish == "refused":
            raise ModelError(
                english(
                    "failure",
                    "{model} refused to answer. {text}",
                    model=decision.model,
                    text=reply.text,
                ).strip()
            )
        if step.calls or reply.finish == "paused":
            return False
        try:
            answer = read_answer(reply, config.output, self._state.originals)
        except NoAnswer as problem:
            self._ask_to_correct(number, problem)
            return False
        if self._return_false_claim(step):
            return False
        if listener and held_back:
            listener(unmasked_text(reply.text, self._state.originals))
        await self._answer(answer)
        return True

    async def _answer(self, answer: object) -> None:
        sources = self._session.sources.tracer.trace_answer(self._recorder.masker.mask(answer))
        traced = {word: source.recorded() for word, source in sources.items()}
        await self._check(RunEnded(status="done", answer=answer))
        call_events.end_with_answer(self._recorder, answer, traced, self._found)

    async def _ask_model(self, number: int, on_text: Callable[[str], None] | None) -> Candidate:
        await self._recall(number)
        await self._update_catalogue(number)
        config, state, tools = self._config, self._state, self._config.specs
        if state.offered is not None:
            tools = [config.all_specs[name] for name in state.offered]
        while True:
            messages = await self._compactor.fit(number)
            request = Request(
                step=number,
                instructions=self._instructions,
                tools=[*tools, READER] if state.clipped else tools,
                messages=messages,
                explain=config.explain,
                output=config.output_schema,
                trace=self._session.sources.tracer.trace,
                on_text=on_text,
                turn=state.start.turn or 1,
                turn_id=state.id if state.start.turn else None,
                may_be_cut=self._compactor.can_shrink(number, messages),
            )
            try:
                return await self._environment.decide(request)
            except ContextOverflow as error:
                self._compactor.shrink(number, error)

    async def _recall(self, number: int) -> None:
        if self._config.memory:
            find = partial(self._environment.recall, self._session.context)
            await recall(self._recorder, find, number)

    async def _update_catalogue(self, number: int) -> None:
        before, state = self._config, self._state
        if not (
            before.tool_filter
            or before.served_entries
            or before.servers
            or state.offered is not None
        ):
            return
        config, offered = await self._environment.catalogue(number, before, self._session.context)
        if offered is not None:
            offered = [name for name in offered if name in config.tools]
        if config is not before or offered != state.offered:
            served = None if config is before else config.served_entries
            self._recorder.record(number, CatalogueChanged(offered=offered, served=served))
        if config is not before:
            self._equip(config)

    def _return_false_claim(self, step: Step) -> bool:
        """Send a false claim back, once in a run, and only if a step is left to correct it in."""
        if not self._false_success or step.number >= self._config.limits.max_steps:
            return False
        if any(s.notice and s.notice.about == "claim" for s in self._state.steps):
            return False
        if claim := next(self._false_success.judge(step), None):
            but = contradiction(claim)
            if claim.failure:
                template = NP_("contradiction", "{what:contradiction} ({failure:result})")
                but = english("contradiction", template, what=but, failure=clip(claim.failure, 200))
            text = english(
                "notice",
                "The user has not seen that reply. It says “{quote}”, but {but:contradiction}. "
                "Reply again, saying only what the results confirm.",
                quote=clip(claim.quote, 240),
                but=but,
            )
            self._recorder.record(step.number, NoticeSent(about="claim", text=text))
        return claim is not None

    def _ask_to_correct(self, number: int, problem: NoAnswer) -> None:
        earlier = self._state.steps[-_CORRECTIONS - 1 : -1]
        corrected = [step for step in earlier if step.notice and step.notice.about == "answer"]
        if len(corrected) == _CORRECTIONS:
            raise ModelError(
                english(
                    "failure",
                    "The model gave no usable answer in three tries. {problem:notice}",
                    problem=problem,
                )
            )
        text = english(
            "notice", "{problem:notice} {advice:notice}", problem=problem, advice=problem.advice
        )
        self._recorder.record(number, NoticeSent(about="answer", text=text))

    def _add_finished_steps(self) -> None:
        """Take in each step that is over. After a resume, that is all the earlier ones."""
        steps = self._state.steps
        for step in steps[self._reviewed :]:
            if step.decision and step.settled:
                self._reviewed += 1
                self._session.add_step(step)
                if self._false_success:
                    self._false_success.add_step(step)
                loop = self._repetition.see(step.calls) if self._repetition else None
                if loop and step is steps[-1]:
                    self._stop_or_warn(step, loop.times, loop.description.rstrip("."))

    def _stop_or_warn(self, step: Step, times: int, description: str) -> None:
        if times >= self._config.max_repeats:
            raise Stop(Cause("loop", description=description))
        if not step.notice:
            text = english(
                "notice",
                "You are in a loop: {description:loop}. Do something different, or tell "
                "the user what is in the way. If you keep repeating it, the run will be "
                "stopped.",
                description=description,
            )
            self._recorder.record(step.number, NoticeSent(about="loop", text=text))
