"""An agent as another's tool, and a question to a person as a tool."""

import asyncio
import re
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

from pydantic import BaseModel, Field

from tellwhy.events import pending
from tellwhy.events.causes import Cause
from tellwhy.events.event import without_empty
from tellwhy.events.kinds import Decision
from tellwhy.events.state import RunState
from tellwhy.events.steps import Call, Outcome, failure
from tellwhy.gate import approvals
from tellwhy.gate.given_results import results_left
from tellwhy.gate.recorder import Recorder
from tellwhy.gate.session import Session
from tellwhy.gate.settings import RuntimeTool
from tellwhy.runtime.config import AgentConfig
from tellwhy.text.json_text import Json, as_text
from tellwhy.threads import off_loop


@dataclass(frozen=True)
class Parent:
    """The run that a sub-agent works for, at the call that began it."""

    config: AgentConfig
    recorder: Recorder
    session: Session
    call: Call
    above: "Parent | None"
    judging: asyncio.Lock  # the whole team's: one call is judged and recorded at a time
    deciding: set[asyncio.Future[None]]  # one for each run below that is deciding a step

    def line(self) -> Iterator["Parent"]:
        """Yield this one, and those above it."""
        yield self
        if self.above:
            yield from self.above.line()

    def adopt(self, child: Recorder) -> None:
        assert self.call.child
        self.recorder.state.children[self.call.child] = child.state
        child.listener, child.stopping = self.recorder.listener, self.recorder.stopping
        child.deps = self.recorder.deps


def overspent(above: Sequence[Parent]) -> Cause | None:
    """Return the cause to stop a child with, if a budget that it shares is spent."""
    for parent in above:
        if cause := parent.config.limits.spent(parent.recorder.state):
            return Cause("shared_budget", agent=parent.config.name, cause=str(cause))
    return None


@asynccontextmanager
async def within_budgets(above: Sequence[Parent]) -> AsyncIterator[Cause | None]:
    """Let a child decide a step, or give the cause that stops it.

    Children take turns once the requests that are on their way could use a budget up.
    """
    while crowded := next(filter(_is_crowded, above), None):
        await asyncio.wait(crowded.deciding, return_when=asyncio.FIRST_COMPLETED)
    done = asyncio.get_running_loop().create_future()
    for parent in above:
        parent.deciding.add(done)
    try:
        yield overspent(above)
    finally:
        for parent in above:
            parent.deciding.remove(done)
        done.set_result(None)


def _is_crowded(parent: Parent) -> bool:
    others = len(parent.deciding)
    return others > 0 and not parent.config.limits.has_room(parent.recorder.state, others)


def side_by_side(decision: Decision, config: AgentConfig, run: RunState) -> Decision:
    """Mark a decision as parallel if it calls several sub-agents that only read.

    The mark is on record, so a run that had them one at a time is replayed that way.
    """
    tools = (config.tools.get(call["tool"]) for call in decision.calls)
    readers = sum(isinstance(tool, AgentTool) and tool.effect == "read" for tool in tools)
    if readers < 2 or "results" in run.fork:  # a scenario's results are handed out in turn
        return decision
    return decision.replace(decision.facts | {"parallel": True})


async def cancel_waiting_children(recorder: Recorder) -> None:
    """End those that began to wait while a run that is now over had others at work."""
    run, store = recorder.state, recorder.store
    if not store or run.status not in ("stopped", "cancelled"):
        return
    signed = recorder.lease.cancel or {"by": "tellwhy", "note": f"Its parent was {run.status}."}
    for call in run.last_calls:
        child = run.children.get(call.child or "")
        if child and child.status == "waiting" and child.works_for == run.id:
            cancel = partial(
                approvals.cancel, store, child.id, signed["by"], signed.get("note", "")
            )
            run.children[child.id] = await off_loop(cancel)


class _Task(BaseModel):
    task: str


class _Input(BaseModel):
    task: Any


class _Asked(BaseModel):
    question: str


class _AskedOfUser(BaseModel):
    question: str = Field(min_length=1)


QUESTION = RuntimeTool("question", "ask_person", "", _Asked)
ASK_USER = RuntimeTool(
    "question",
    pending.ASK_USER,
    "Ask the user one question, and get their reply. Use it where you would otherwise guess.",
    _AskedOfUser,
)


class AgentTool(RuntimeTool):
    """An agent as a tool. A workflow's `prompt` is one that has no tools."""

    def __init__(
        self,
        description: str,
        takes: type[BaseModel] | None,
        config_under: Callable[[AgentConfig | None], AgentConfig],
        run: Callable[[Parent, Json, Json], Awaitable[RunState]],
        *,
        prompt: bool,
    ) -> None:
        own = config_under(None)
        self.typed = takes is not None
        self.config_under = config_under
        self.run = run
        self.version: str | None = None  # of a prompt's template, which is all its instructions
        self._keeps_type = own.plan is not None
        super().__init__(
            "prompt" if prompt else "agent",
            re.sub(r"\s+", "_", own.name.strip()),
            description,
            takes or (_Input if own.plan else _Task),
            own.governed_specs,
        )

    def task_from(self, given: Any) -> Any:
        """Make a task of a workflow's `with`, where one value needs no name."""
        value = next(iter(given.values())) if isinstance(given, dict) and len(given) == 1 else given
        return value if self._keeps_type else as_text(value)

    def opening(self, parent: Parent, arguments: Json) -> tuple[Json, Json]:
        """Return the child's first facts and body. It has its parent's user, and any stubs."""
        run, given = parent.recorder.state, arguments if self.typed else arguments["task"]
        is_prompt = self.role == "prompt" or None
        facts = without_empty(parent_id=run.id, parent_step=parent.call.step, prompt=is_prompt)
        facts |= without_empty(instructions=self.version)
        body: Json = {"prompt": as_text(given)}
        if not isinstance(given, str):
            body["input"] = given
        body |= run.unmasked(without_empty(user=run.start.user, scope=run.start.scope))
        fork = without_empty(trial=run.is_trial or None, results=results_left(run))
        if "stubs" in run.fork:
            fork["stubs"] = []
        return facts, body | without_empty(fork=fork)


def outcome_of(child: RunState) -> Outcome:
    if child.status == "waiting":
        return Outcome("waiting", None)
    if child.status == "done":
        return Outcome("ok", child.unmasked(child.answer))
    calls = [*child.calls.values(), *child.below(child.calls.values())]
    changed = any(call.ran and call.intent and call.intent.effect != "read" for call in calls)
    problem = f"{child.start.agent} {child.status}. {child.cause}"
    if changed:
        problem += " It may have made some changes before that."
    return Outcome("error", failure("error", "agent_failed", problem).value, sure=not changed)
