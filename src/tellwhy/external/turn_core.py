"""One turn of a loop that is not ours: its replies, and each call on its way through the gate."""

import asyncio
import dataclasses
import inspect
import secrets
import time
from collections import Counter
from collections.abc import Callable, Coroutine, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, TypeVar

from tellwhy.errors import UsageError
from tellwhy.events.event import without_empty
from tellwhy.events.explanation import WHY
from tellwhy.events.kinds import CallStatus
from tellwhy.events.model_protocol import ProposedCall, Reply
from tellwhy.events.pending import Approval, approval_of, commands
from tellwhy.events.state import RunState
from tellwhy.events.steps import Call, Outcome, failure, interrupted
from tellwhy.external.gate_core import GateCore
from tellwhy.external.open_runs import Decided, Opening
from tellwhy.gate.call_events import NEVER_BEGAN
from tellwhy.gate.recorder import milliseconds_since
from tellwhy.run import Run
from tellwhy.runtime import agent_options
from tellwhy.text.display import checked_name
from tellwhy.text.json_repair import read_json
from tellwhy.text.json_text import Json, as_text, dumps, plain_mapping
from tellwhy.threads import BackgroundTask, in_thread, uninterrupted
from tellwhy.tools.exceptions import outcome_of_error
from tellwhy.tools.results import NotData, ResultReader

T = TypeVar("T")

# The conversations whose tools the present code runs inside.
_callers: ContextVar[Iterable[str | None]] = ContextVar("callers", default=())
_OUTSIDE_CONVERSATION = (
    "An agent inside a tool runs outside its caller's conversation, so with `history: "
    "conversation` neither sees the other's calls. A `limit` counts the calls of both."
)


class Postponed(Exception):
    """A tool has paused in its framework's own way, which will call it again from its top."""


@dataclass(frozen=True)
class Proposal:
    """A call that a model has chosen, and that has yet to pass the gate."""

    tool: str
    arguments: Any
    _key: str
    _decided: Decided


@dataclass(frozen=True)
class Result:
    """What came of a call. `value` is for the model, whatever the `status`.

    With an `approval`, it waits for a person: bring it again once that is answered. `ran` tells
    whether the function was called just now, and `error` is what it raised.
    """

    _INTERNAL = ("was_changed",)

    status: CallStatus
    value: Any
    approval: Approval | None = None
    ran: bool = False
    error: Exception | None = None
    was_changed: bool = False  # by an approver, which `value` then says too

    @property
    def text(self) -> str:
        return as_text(self.value)


class TurnCore:
    """The inside of a `Turn`. An adapter makes one anew, of its framework's messages, at each hook.

    `history` is called only to begin a run. With no `instructions`, those on record hold. `key` is
    that of a turn which was begun before, and stands in for its `id`. `supersedes` gives the ids
    of earlier turns that the framework can no longer resume, now that this one has begun.
    """

    def __init__(
        self,
        gate: GateCore,
        framework: str,
        prompt: str,
        id: str | None,
        conversation: object,
        user: Mapping[str, Any] | None,
        history: Callable[[], list[Any]],
        instructions: str = "",
        key: str | None = None,
        supersedes: Callable[[], Iterable[object]] = tuple,
    ) -> None:
        name = None if conversation is None else checked_name(conversation, "conversation")
        # A conversation has one turn at a time, so a sub-agent would wait for its own caller.
        is_nested = name is not None and name in _callers.get()

        def read() -> Json:
            given = plain_mapping(user, "user")
            known = without_empty(user=given)
            if is_nested:
                if config.policy and config.policy.history == "conversation":
                    gate.warn_once(_OUTSIDE_CONVERSATION)
            elif name is not None:
                scope = checked_name(given["id"], "user") if "id" in given else None
                known |= without_empty(conversation=name, scope=scope)
            return {"prompt": prompt and agent_options.prompt(prompt), "history": history, **known}

        def key_for(turn_id: object) -> str:
            return gate.digest(name, str(turn_id))

        config = gate.config(instructions or "")
        if name and config.policy and (warning := config.policy.one_turn_warning):
            gate.warn_once(warning)
        self.key = key or key_for(secrets.token_hex(16) if id is None else id)
        self._gate, self._runs, self._conversation = gate, gate.runs, name
        self._opening = Opening(
            self.key, framework, config, read, lambda: map(key_for, supersedes())
        )

    def propose(
        self,
        step: int,
        calls: Iterable[tuple[str, Any]],
        text: str = "",
        model: str | None = None,
        tokens: tuple[int, int] | None = None,
    ) -> list[Proposal]:
        """Name a step's calls. A provider's ids will not do: they repeat, and change on a retry."""
        listed, seen, keys = [*calls], Counter[str](), []
        for name, arguments in listed:
            seen[what := canonical(name, arguments)] += 1
            keys.append(self._gate.digest(self.key, step, what, seen[what]))
        reply = Reply(_plain(text), [ProposedCall(name, arguments) for name, arguments in listed])
        decided = Decided(reply, keys, _measures(model, tokens))
        config = self._gate.config(self._opening.config.instructions, (name for name, _ in listed))
        if config is not self._opening.config:
            self._opening = dataclasses.replace(self._opening, config=config)
        return [Proposal(*one, key, decided) for one, key in zip(listed, keys, strict=True)]

    @staticmethod
    def key_of(proposal: Proposal) -> str:
        return proposal._key

    @staticmethod
    def proposal_of(key: str, tool: str, arguments: Any) -> Proposal:
        """Name a call whose key was kept. Without `arguments`, it can only be looked up."""
        keys = [] if arguments is None else [key]
        decided = Decided(Reply(calls=[ProposedCall(tool, arguments)]), keys, {})
        return Proposal(tool, arguments, key, decided)

    async def record(
        self, proposals: Sequence[Proposal], aliases: Mapping[str, str] | None = None
    ) -> None:
        """Record the reply that made them, with any `aliases` by which it can be found again."""
        if proposals:
            await self._runs.decide(self._opening, proposals[0]._decided, aliases or {})

    async def peek(self, proposal: Proposal) -> tuple[Result | None, Json]:
        """Return what a call has come to unless it may run, and its arguments. Nothing starts."""
        run, call, may_run = await self._checking(proposal, start=False)
        return None if may_run else _result(run, call), _arguments(run, call)

    def call(self, proposal: Proposal, function: Callable[..., Any]) -> Result:
        """Judge a call, and if it may run, call `function` with its arguments as keywords."""
        run, call, may_run = wait_for(self._checking(proposal, start=True))
        if not may_run:
            return _result(run, call)
        began, reader = time.perf_counter(), ResultReader()
        try:
            with _inside_tool_of(self._conversation):
                value = function(**_arguments(run, call))
            if inspect.iscoroutine(value):
                value.close()
                raise UsageError("That function is async. Use `await turn.acall(...)`.")
        except BaseException as error:
            return _raised(wait_for(self._failing(proposal, call, error, began)), error)
        with suppress(Exception):
            reader.read(value)
        return wait_for(self._finishing(proposal, reader, began))

    async def acall(self, proposal: Proposal, function: Callable[..., Any]) -> Result:
        """`call`, for an async loop. A sync function runs in a thread."""
        checking = asyncio.create_task(self._checking(proposal, start=True))
        try:
            run, call, may_run = await asyncio.shield(checking)
        except asyncio.CancelledError:
            if (await checking)[2]:
                await uninterrupted(self._runs.finish(self._opening, proposal._key, NEVER_BEGAN, 0))
            raise
        if not may_run:
            return _result(run, call)
        began, reader = time.perf_counter(), ResultReader()
        try:
            arguments = _arguments(run, call)
            with _inside_tool_of(self._conversation):
                if inspect.iscoroutinefunction(function):
                    value = function(**arguments)
                else:
                    value = await in_thread(lambda: function(**arguments))
                value = await value if inspect.isawaitable(value) else value
        except BaseException as error:
            return _raised(await uninterrupted(self._failing(proposal, call, error, began)), error)
        with suppress(Exception):
            reader.read(value)
        return await uninterrupted(self._finishing(proposal, reader, began))

    async def answer(self, text: str, model: str | None, tokens: tuple[int, int] | None) -> Run:
        """Record the model's last reply, which ends the run."""
        decided = Decided(Reply(text := _plain(text)), [], _measures(model, tokens))
        ended = await uninterrupted(self._runs.end(self._opening, decided, text))
        return Run(ended, for_its_caller=True)

    async def end(self) -> None:
        """End the run with no reply."""
        await uninterrupted(self._runs.end(self._opening, None, None))

    async def flush(self) -> None:
        """Commit what was recorded, before a pause that is the framework's own."""
        await self._runs.flush(self._opening)

    async def _checking(self, proposal: Proposal, *, start: bool) -> tuple[RunState, Call, bool]:
        return await self._runs.check(self._opening, proposal._decided, proposal._key, start=start)

    async def _finishing(self, proposal: Proposal, reader: ResultReader, began: float) -> Result:
        took, outcome = milliseconds_since(began), Outcome("ok", None)
        try:
            outcome = Outcome("ok", await reader.finish(), files=reader.files)
        except NotData as error:
            outcome.value = f"It worked, but its result holds {error}."
        _, call = await self._runs.finish(self._opening, proposal._key, outcome, took)
        if call.edited:
            value = call.shown.value | {"result": outcome.value}
            return Result("ok", value, ran=True, was_changed=True)
        return Result("ok", outcome.value, ran=True)

    async def _failing(
        self, proposal: Proposal, call: Call, error: BaseException, began: float
    ) -> Result:
        effect = (call.intent and call.intent.effect) or "write"
        if isinstance(error, Postponed):
            outcome = failure("cancelled", "cancelled", "It paused, and will be called again.")
        elif isinstance(error, Exception):
            outcome = outcome_of_error(call.tool, effect, error)
        else:
            outcome = interrupted(call.tool, effect, "cancelled", "was interrupted")
        took, again = milliseconds_since(began), isinstance(error, Postponed)
        return _result(
            *await self._runs.finish(self._opening, proposal._key, outcome, took, again=again)
        )


@contextmanager
def _inside_tool_of(conversation: str | None) -> Iterator[None]:
    callers = [*_callers.get(), conversation]
    token = _callers.set(callers)
    try:
        yield
    finally:
        callers.clear()  # a task that the tool started may outlive it, with a copy of the context
        _callers.reset(token)


def canonical(tool: str, arguments: Any) -> str:
    """Write a call so that its spelling and its stated reason make no difference."""

    def plain(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: plain(value[key]) for key in sorted(value, key=str) if key != WHY}
        if isinstance(value, list):
            return [*map(plain, value)]
        return int(value) if isinstance(value, float) and value.is_integer() else value

    if isinstance(arguments, str):
        with suppress(ValueError):
            arguments = read_json(arguments or "{}")[0]
    return dumps([tool, plain(arguments or {})])


def _arguments(run: RunState, call: Call) -> Json:
    """Return the arguments as they were judged, or else as an approver left them."""
    is_judged = call.intent is not None and call.intent.started
    return dict(run.unmasked(call.arguments if is_judged else call.edited or call.arguments))


def _plain(text: object) -> str:
    """A reply with no text has None, and LangChain's text is a subclass of `str`."""
    return "" if text is None else str.__str__(as_text(text))


def wait_for(work: Coroutine[Any, Any, T]) -> T:
    return BackgroundTask(work).outcome.result()


def _measures(model: str | None, tokens: tuple[int, int] | None) -> Json:
    given, written = tokens or (None, None)
    return without_empty(model=model or None, input_tokens=given, output_tokens=written)


def _result(run: RunState, call: Call) -> Result:
    if call.question and (approval := approval_of(run, call)):
        steps = " or ".join(commands(dataclasses.asdict(approval)))
        what = (
            "may or may not have taken effect"
            if call.result
            else "has not run, and waits for a person"
        )
        message = f"{call.tool} {what}: {approval.cause.rstrip('.')}. To answer: {steps}"
        return Result(call.status, failure(call.status, call.status, message).value, approval)
    if not call.result:
        return Result("cancelled", NEVER_BEGAN.value)
    return Result(call.status, run.unmasked(call.shown.value))


def _raised(result: Result, error: BaseException) -> Result:
    if not isinstance(error, Exception):
        raise error
    return dataclasses.replace(result, ran=True, error=error)
