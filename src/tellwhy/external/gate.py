"""`Gate`: the policy, the approvals and the journal, for an agent that runs elsewhere."""

import asyncio
import dataclasses
import hashlib
import inspect
import logging
import secrets
import time
from collections import Counter
from collections.abc import Callable, Coroutine, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import timedelta
from fnmatch import fnmatchcase
from functools import cached_property
from typing import Any, TypeVar, get_args

from tellwhy.errors import UsageError
from tellwhy.events.event import without_empty
from tellwhy.events.explanation import WHY, Detail
from tellwhy.events.kinds import CallStatus, Effect
from tellwhy.events.model_protocol import ProposedCall, Reply
from tellwhy.events.pending import Approval, approval_of, commands
from tellwhy.events.state import RunState
from tellwhy.events.steps import Call, Outcome, failure, interrupted
from tellwhy.external.turns import Decided, Opening, Turns
from tellwhy.gate.call_events import NEVER_BEGAN
from tellwhy.gate.recorder import milliseconds_since
from tellwhy.policy.functions import PolicyFunctions
from tellwhy.policy.loader import PolicyGiven, PolicySource, file_of
from tellwhy.run import Run
from tellwhy.runtime import agent_options as checked
from tellwhy.runtime.agent_options import Patterns
from tellwhy.runtime.config import AgentConfig, Limits
from tellwhy.storage.db.location import Db, locate
from tellwhy.storage.store import Store
from tellwhy.text.display import checked_name
from tellwhy.text.json_repair import read_json
from tellwhy.text.json_text import Json, as_text, dumps, plain_mapping
from tellwhy.threads import BackgroundTask, in_thread, uninterrupted
from tellwhy.tools.exceptions import outcome_of_error
from tellwhy.tools.mcp import served_tool
from tellwhy.tools.results import NotData, ResultReader
from tellwhy.tools.tool import Tool, tool

T = TypeVar("T")
Schema = tuple[str, str, Json | None]  # a tool's name, description and parameters

_NO_LIMITS = Limits(10**9, None, None, None)
_POLICY_SECONDS = 1.0  # for which a policy's file is not read again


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

    status: CallStatus
    value: Any
    approval: Approval | None = None
    ran: bool = False
    error: Exception | None = None
    was_changed: bool = False  # by an approver, which `value` then says too

    @property
    def text(self) -> str:
        return as_text(self.value)


class Gate:
    """Checks and records the calls of an agent that has a loop of its own.

    Args:
        name: Names its runs in the journal.
        effects: "read" or "idempotent", by a tool's name or a glob. Every other tool is a write.
        tools: Functions or OpenAI's tool schemas, against which the policy and each call are
            checked. An adapter adds its framework's.
        explain: Have an adapter ask the model for its reasons: "brief", "full" or "confidence".
        mask: Keep personal data out of the journal. The model is not ours, and still sees it.

    The others are as for `Agent`.
    """

    def __init__(
        self,
        *,
        name: str = "agent",
        policy: PolicyGiven | None = None,
        effects: Mapping[str, Effect] | None = None,
        tools: Iterable[Callable[..., Any] | Mapping[str, Any]] = (),
        db: Db | None = None,
        policy_functions: PolicyFunctions = (),
        attributes: Mapping[str, Any] | None = None,
        deps: Any = None,
        explain: Detail = "off",
        min_confidence: float | None = None,
        approval_expiry: timedelta = timedelta(days=7),
        notify: str | None = None,
        mask: bool | Patterns = False,
    ) -> None:
        self.name = checked.name(name)
        self._effects = dict(effects or {})
        if unknown := set(self._effects.values()) - {*get_args(Effect)}:
            raise UsageError(f"An effect is read, idempotent or write, not {unknown.pop()!r}.")
        self._store = Store(locate(db))
        self._turns = Turns(self._store)
        file = None if policy is None else file_of(policy)
        self._policy = file.absolute() if file else policy
        self._functions = (
            policy_functions if isinstance(policy_functions, Mapping) else [*policy_functions]
        )
        self._config = AgentConfig(
            name=name,
            attributes=plain_mapping(attributes, "attributes") | {"name": name},
            models=[],
            limits=_NO_LIMITS,
            explain=checked.explain(explain),
            min_confidence=checked.min_confidence(min_confidence),
            approval_expiry=checked.approval_expiry(approval_expiry),
            deps=deps,
            mask=checked.mask(mask),
            webhook=checked.webhook(notify),
            talk_while_waiting=True,
        )
        self._schemas: dict[str, Schema] = {}
        self._source: PolicySource | None = None
        self._read_at, self._warned = 0.0, False
        self._ungated: set[str] = set()  # a framework's tools that were warned of
        self._sees_every_call = False  # as a gateway's policy does, which has no turns
        self._know([*map(_schema_of, tools)])

    def turn(
        self,
        prompt: str,
        *,
        id: str | None = None,
        conversation: str | None = None,
        user: Mapping[str, Any] | None = None,
        history: Iterable[Mapping[str, Any]] = (),
        instructions: str = "",
    ) -> "Turn":
        """Stand beside the work on one message of a user's, which is one run in the journal.

        Give the same `id` to go on with it later, in any process: a call that was made at the
        same step before is not made again. `history` is as for `Agent.run`.
        """
        prompt, said = checked.prompt(prompt), [*history]
        return self._turn("own loop", prompt, id, conversation, user, lambda: said, instructions)

    def __repr__(self) -> str:
        return f"Gate(name={self.name!r})"

    def _turn(
        self,
        framework: str,
        prompt: str,
        id: str | None,
        conversation: object,
        user: Mapping[str, Any] | None,
        history: Callable[[], list[Any]],
        instructions: str,
    ) -> "Turn":
        name = None if conversation is None else checked_name(conversation, "conversation")

        def read() -> Json:
            given = plain_mapping(user, "user")
            scope = None if name is None or "id" not in given else checked_name(given["id"], "user")
            known = without_empty(user=given, conversation=name, scope=scope)
            return {"prompt": prompt and checked.prompt(prompt), "history": history, **known}

        key = self._digest(name, secrets.token_hex(16) if id is None else str(id))
        return Turn(self, Opening(key, framework, self._today(instructions, name), read))

    def _today(self, instructions: str, conversation: str | None) -> AgentConfig:
        """Return the configuration, which is the same object for as long as it is the same."""
        config = self._config
        if self._source and abs(time.monotonic() - self._read_at) > _POLICY_SECONDS:
            policy, self._read_at = self._source.current(), time.monotonic()
            if self._sees_every_call and not policy.stated_history:
                policy = dataclasses.replace(policy, stated_history="conversation")
            if not config.policy or policy.version != config.policy.version:
                config = dataclasses.replace(config, policy=policy)
        if instructions and instructions != config.instructions:
            config = dataclasses.replace(config, instructions=_plain(instructions))
        if conversation and config.policy and config.policy.one_turn_warning and not self._warned:
            self._warned = True
            logging.getLogger("tellwhy").warning(
                "%s: %s", self.name, config.policy.one_turn_warning
            )
        self._config = config
        return config

    def _know(self, schemas: Sequence[Schema]) -> None:
        """Add tools, and check the policy against all that are known."""
        new = {one[0]: one for one in schemas if self._schemas.get(one[0]) != one}
        if not new and (self._source or self._policy is None):
            return
        tools = {**self._config.tools, **{name: self._tool(*one) for name, one in new.items()}}
        config = dataclasses.replace(self._config, tools=tools, all_tools=tools, policy=None)
        if self._policy is not None:
            specs = config.governed_specs if tools else None
            source = PolicySource(self._policy, specs, config.attributes, self._functions)
            config = dataclasses.replace(config, policy=source.current())
            self._source, self._read_at = source, float("-inf")
        self._config, self._schemas = config, self._schemas | new

    def _with_unlisted(self, config: AgentConfig, names: Iterable[str]) -> AgentConfig:
        """A gate that was given no tools takes any, with any arguments."""
        if self._schemas or not (new := [name for name in names if name not in config.tools]):
            return config
        tools = {**config.tools, **{name: self._tool(name, "", None) for name in new}}
        self._config = dataclasses.replace(config, tools=tools, all_tools=tools)
        return self._config

    def _tool(self, name: str, description: str, parameters: Json | None) -> Tool:
        matching = (effect for glob, effect in self._effects.items() if fnmatchcase(name, glob))
        effect = self._effects.get(name) or next(matching, "write")
        entry = {"name": name, "description": description, "parameters": parameters}
        return served_tool(None, lambda **_: None, **entry, effect=effect)

    def _digest(self, *parts: object) -> str:
        written = dumps([self.name, *parts]).encode(errors="surrogatepass")
        return hashlib.blake2b(written, key=self._secret, digest_size=16).hexdigest()

    @cached_property
    def _secret(self) -> bytes:
        return self._store.vault.shared_secret


class Turn:
    """One message's work. Tell it each of the model's replies, and bring it each call."""

    def __init__(self, gate: Gate, opening: Opening) -> None:
        self._gate = gate
        self._turns = gate._turns
        self._opening = opening
        self._steps = 0

    def decide(
        self,
        calls: Iterable[tuple[str, Any]],
        *,
        text: str = "",
        model: str | None = None,
        tokens: tuple[int, int] | None = None,
    ) -> list[Proposal]:
        """Record a reply that has calls, each a tool's name and its arguments, as JSON text or not.

        `tokens` are those of its input and its output.
        """
        proposals = self._proposals(self._steps + 1, calls, text, model, tokens)
        _wait(self._deciding(proposals))
        return proposals

    async def adecide(
        self,
        calls: Iterable[tuple[str, Any]],
        *,
        text: str = "",
        model: str | None = None,
        tokens: tuple[int, int] | None = None,
    ) -> list[Proposal]:
        """`decide`, for an async loop."""
        proposals = self._proposals(self._steps + 1, calls, text, model, tokens)
        await self._deciding(proposals)
        return proposals

    def call(self, proposal: Proposal, function: Callable[..., Any]) -> Result:
        """Judge a call, and if it may run, call `function` with its arguments as keywords."""
        run, call, may_run = _wait(self._checking(proposal, start=True))
        if not may_run:
            return _result(run, call)
        began, reader = time.perf_counter(), ResultReader()
        try:
            value = function(**self._arguments(proposal, run, call))
            if inspect.iscoroutine(value):
                value.close()
                raise UsageError("That function is async. Use `await turn.acall(...)`.")
        except BaseException as error:
            return _raised(_wait(self._failing(proposal, call, error, began)), error)
        with suppress(Exception):
            reader.read(value)
        return _wait(self._finishing(proposal, reader, began))

    async def acall(self, proposal: Proposal, function: Callable[..., Any]) -> Result:
        """`call`, for an async loop. A sync function runs in a thread."""
        checking = asyncio.create_task(self._checking(proposal, start=True))
        try:
            run, call, may_run = await asyncio.shield(checking)
        except asyncio.CancelledError:
            if (await checking)[2]:
                await uninterrupted(
                    self._turns.finish(self._opening, proposal._key, NEVER_BEGAN, 0)
                )
            raise
        if not may_run:
            return _result(run, call)
        began, reader = time.perf_counter(), ResultReader()
        try:
            arguments = self._arguments(proposal, run, call)
            is_async = inspect.iscoroutinefunction(function)
            value = (
                function(**arguments)
                if is_async
                else await in_thread(lambda: function(**arguments))
            )
            value = await value if inspect.isawaitable(value) else value
        except BaseException as error:
            return _raised(await uninterrupted(self._failing(proposal, call, error, began)), error)
        with suppress(Exception):
            reader.read(value)
        return await uninterrupted(self._finishing(proposal, reader, began))

    def answer(
        self, text: str, *, model: str | None = None, tokens: tuple[int, int] | None = None
    ) -> Run:
        """Record the model's last reply, which ends the run."""
        return _wait(self._answering(text, model, tokens))

    async def aanswer(
        self, text: str, *, model: str | None = None, tokens: tuple[int, int] | None = None
    ) -> Run:
        """`answer`, for an async loop."""
        return await uninterrupted(self._answering(text, model, tokens))

    def _proposals(
        self,
        step: int,
        calls: Iterable[tuple[str, Any]],
        text: str = "",
        model: str | None = None,
        tokens: tuple[int, int] | None = None,
    ) -> list[Proposal]:
        """Name a step's calls. A provider's ids will not do: they repeat, and change on a retry."""
        self._steps, listed, seen, keys = step, [*calls], Counter[str](), []
        for name, arguments in listed:
            seen[what := canonical(name, arguments)] += 1
            keys.append(self._gate._digest(self._opening.key, step, what, seen[what]))
        reply = Reply(_plain(text), [ProposedCall(name, arguments) for name, arguments in listed])
        decided = Decided(reply, keys, _measures(model, tokens))
        config = self._gate._with_unlisted(self._opening.config, (name for name, _ in listed))
        if config is not self._opening.config:
            self._opening = dataclasses.replace(self._opening, config=config)
        return [Proposal(*one, key, decided) for one, key in zip(listed, keys, strict=True)]

    def _known(self, key: str, tool: str, arguments: Any) -> Proposal:
        """Name a call whose key was kept. Without `arguments`, it can only be looked up."""
        keys = [] if arguments is None else [key]
        decided = Decided(Reply(calls=[ProposedCall(tool, arguments)]), keys, {})
        return Proposal(tool, arguments, key, decided)

    async def _deciding(
        self, proposals: Sequence[Proposal], aliases: Mapping[str, str] | None = None
    ) -> None:
        if proposals:
            await self._turns.decide(self._opening, proposals[0]._decided, aliases or {})

    async def _checking(self, proposal: Proposal, *, start: bool) -> tuple[RunState, Call, bool]:
        return await self._turns.check(self._opening, proposal._decided, proposal._key, start=start)

    async def _peek(self, proposal: Proposal) -> tuple[Result | None, Json]:
        """Return what a call has come to unless it may run, and its arguments. Nothing starts."""
        run, call, may_run = await self._checking(proposal, start=False)
        return None if may_run else _result(run, call), self._arguments(proposal, run, call)

    def _arguments(self, proposal: Proposal, run: RunState, call: Call) -> Json:
        """Return the arguments as they were judged, or else as an approver left them."""
        is_judged = call.intent is not None and call.intent.started
        return dict(run.unmasked(call.arguments if is_judged else call.edited or call.arguments))

    async def _finishing(self, proposal: Proposal, reader: ResultReader, began: float) -> Result:
        took, outcome = milliseconds_since(began), Outcome("ok", None)
        try:
            outcome = Outcome("ok", await reader.finish(), files=reader.files)
        except NotData as error:
            outcome.value = f"It worked, but its result holds {error}."
        _, call = await self._turns.finish(self._opening, proposal._key, outcome, took)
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
            *await self._turns.finish(self._opening, proposal._key, outcome, took, again=again)
        )

    async def _answering(self, text: str, model: str | None, tokens: tuple[int, int] | None) -> Run:
        decided = Decided(Reply(text := _plain(text)), [], _measures(model, tokens))
        return Run(await self._turns.end(self._opening, decided, text), for_its_caller=True)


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


def _plain(text: object) -> str:
    """A reply with no text has None, and LangChain's text is a subclass of `str`."""
    return "" if text is None else str.__str__(as_text(text))


def _wait(work: Coroutine[Any, Any, T]) -> T:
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


def _schema_of(given: Callable[..., Any] | Mapping[str, Any]) -> Schema:
    if not isinstance(given, Mapping):
        made = given if isinstance(given, Tool) else tool(given)
        return made.name, made.description, made.parameters
    entry = given.get("function", given)
    if "name" not in entry:
        raise UsageError(f"A tool's schema has a name, and this has only {', '.join(entry)}.")
    parameters = entry.get("parameters") or entry.get("input_schema")
    return entry["name"], entry.get("description") or "", parameters
