"""An agent's configuration and a run's limits, checked once and then fixed for the run."""

import dataclasses
import inspect
import math
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any, Protocol, Self

from pydantic import BaseModel

from tellwhy.errors import ModelError, UsageError
from tellwhy.events.causes import Cause
from tellwhy.events.event import without_empty
from tellwhy.events.explanation import Detail
from tellwhy.events.kinds import Decision
from tellwhy.events.model_protocol import Model, Reply, Request, ToolSpec
from tellwhy.events.state import RunState, total
from tellwhy.events.steps import Step
from tellwhy.findings.custom_checks import CustomChecks
from tellwhy.findings.repetition import MAX_REPEATS
from tellwhy.gate.recorder import Recorder
from tellwhy.gate.settings import GateConfig
from tellwhy.gate.webhook import Webhook
from tellwhy.policy.policy import matches_tool
from tellwhy.runtime.model_calls import SideLog
from tellwhy.text.display import describe_error
from tellwhy.text.json_text import Json, fingerprint, plain_mapping, rough_tokens
from tellwhy.threads import in_thread
from tellwhy.tools.context import Context
from tellwhy.tools.signature import schema_of
from tellwhy.tools.tool import Tool, catalogue_entry

if TYPE_CHECKING:
    from tellwhy.memory.memory import Memory

RECALL_COUNT = 5
STANDING_TOKENS = 300


@dataclass(frozen=True)
class Limits:
    max_steps: int
    max_tokens: int | None
    max_cost: float | None
    max_seconds: float | None

    def __post_init__(self) -> None:
        for name, limit in vars(self).items():
            whole = name in ("max_steps", "max_tokens")
            valid = type(limit) in ((int,) if whole else (int, float)) and 0 < limit < math.inf
            if not valid and (limit is not None or name == "max_steps"):
                wanted = "a whole number from 1 up" if whole else "a positive number"
                raise UsageError(f"{name} is {wanted}, not {limit!r}.")

    def reached(self, state: RunState, seconds: float) -> Cause | None:
        """Return the cause to stop with. A limit that cannot be checked counts as reached."""
        if state.next_step > self.max_steps:
            return Cause("max_steps", limit=self.max_steps)
        if self.max_seconds is not None and seconds >= self.max_seconds:
            return Cause("max_seconds", limit=self.max_seconds)
        return self.spent(state)

    def has_room(self, state: RunState, requests: int) -> bool:
        """Tell whether anything is left after so many more requests like the team's dearest."""
        if self.max_tokens is None and self.max_cost is None:
            return True
        team = [*state.team()]
        made = [one for run in team for one in run.decisions]
        longest = max(
            ((one.input_tokens or 0) + (one.output_tokens or 0) for one in made), default=0
        )
        dearest = max((one.cost or 0 for one in made), default=0)
        tokens = sum(run.tokens or 0 for run in team) + requests * longest
        cost = sum(run.cost or 0 for run in team) + requests * dearest
        return tokens < (self.max_tokens or math.inf) and cost < (self.max_cost or math.inf)

    def spent(self, state: RunState, unrecorded: Json | None = None) -> Cause | None:
        """Check the tokens and cost of the run and all its children, with any not yet on record."""
        more = unrecorded or {}
        if self.max_tokens is not None:
            own = [more.get("input_tokens", 0), more.get("output_tokens", 0)]
            if (tokens := total([*own, *(run.tokens for run in state.team())])) is None:
                return Cause("tokens_unknown")
            if tokens >= self.max_tokens:
                return Cause("max_tokens", limit=self.max_tokens, used=tokens)
        if self.max_cost is not None:
            if (cost := total([more.get("cost", 0), *(run.cost for run in state.team())])) is None:
                return Cause("cost_unknown")
            if cost >= self.max_cost:
                return Cause("max_cost", limit=self.max_cost, used=cost)
        return None


@dataclass(frozen=True)
class RecallSettings:
    count: int = RECALL_COUNT
    standing_tokens: int = STANDING_TOKENS
    where: Mapping[str, Any] | Callable[[Context], Mapping[str, Any]] | None = None

    def __post_init__(self) -> None:
        for name, given in (
            ("recall_count", self.count),
            ("standing_budget", self.standing_tokens),
        ):
            if type(given) is not int or given < 0:
                raise UsageError(f"{name} is a whole number from 0 up, not {given!r}.")
        if not callable(self.where):
            plain_mapping(self.where, "recall_where")

    async def where_for(self, context: Context) -> Json:
        """Return the metadata that a run's memories must have, and that it gives its own."""
        try:
            given = await _called(self.where, context) if callable(self.where) else self.where
            return plain_mapping(given, "recall_where")
        except Exception as error:
            raise ModelError(f"The recall_where failed: {describe_error(error)}") from error


class Router(Protocol):
    """What a workflow gets from outside itself."""

    async def route(self, step: int, request: Request, models: Sequence[str]) -> tuple[Reply, Json]:
        """Return a model's choice of the next state, and the facts of what it cost."""

    async def cached(self, step: int, situation: str, seconds: float) -> Decision | None:
        """Return such a choice in the same situation, if one is recent enough."""

    async def pause(self, seconds: float) -> None: ...


class Servers(Protocol):
    """An agent's MCP servers."""

    def may_have_changed(self, config: "AgentConfig") -> bool: ...

    def served_now(self) -> list[Tool]:
        """Ask them for their tools, which takes time."""


class CauseTester(Protocol):
    """Tests the cause of a step in a run that is at work."""

    @property
    def budget(self) -> int: ...

    async def test(
        self,
        recorder: Recorder,
        step: Step,
        models: Sequence[Model],
        log: SideLog,
        affordable: Callable[[Json], bool],
    ) -> None:
        """Record a result, even of a test that fails. `affordable` is told what it has spent."""


class Decider(Protocol):
    async def decide(self, number: int) -> Decision: ...


@dataclass(frozen=True)
class WorkflowSpec:
    """A workflow, which decides each step in a model's place."""

    written: Json
    decider: Callable[[Recorder, Router], Decider]
    models: Mapping[str, Model]  # that its states and routes name


@dataclass(frozen=True, kw_only=True)
class AgentConfig(GateConfig):
    models: Sequence[Model]
    limits: Limits
    explain: Detail
    output: type[BaseModel] | None = None
    guard: bool = False
    max_repeats: int = MAX_REPEATS
    checks: CustomChecks | None = None
    voters: Sequence[Model | None] = ()  # besides the model itself; None is another sample of it
    cause_tester: CauseTester | None = None
    context_budget: int | None = None
    summarisers: Sequence[Model] = ()
    memory: "Memory | None" = None
    recall: RecallSettings = dataclasses.field(default_factory=RecallSettings)
    memory_tools: bool = False
    extractors: Sequence[Model] = ()
    webhook: Webhook | None
    mask: Mapping[str, str] | None  # the user's own patterns, by kind
    plan: WorkflowSpec | None = None
    instructions_function: Callable[[Context], str | Awaitable[str]] | None = None
    talk_while_waiting: bool = False
    tool_filter: Callable[[Context], Iterable[str] | Awaitable[Iterable[str]]] | None = None
    servers: Servers | None = None
    server_notes: Sequence[str] = ()  # their instructions

    async def instructed_for(self, context: Context) -> Self:
        """Return it with the instructions for a new run, if they are a function of its context."""
        if not (function := self.instructions_function):
            return self
        try:
            text = await _called(function, context)
        except Exception as error:
            raise UsageError(
                f"The instructions function failed: {describe_error(error)}"
            ) from error
        if not isinstance(text, str):
            raise UsageError(f"The instructions function gave a {type(text).__name__}, not a text.")
        return dataclasses.replace(self, instructions=text)

    async def offered_for(self, context: Context) -> list[str] | None:
        """Name the tools that the model is offered now, or return None if it has all."""
        if not self.tool_filter:
            return None
        try:
            given = await _called(self.tool_filter, context)
            patterns = [given] if isinstance(given, str) else [*given]
            names = [one for one in self.tools if any(matches_tool(p, one) for p in patterns)]
        except Exception as error:
            raise ModelError(f"The tool_filter failed: {describe_error(error)}") from error
        return None if len(names) == len(self.tools) else names

    def instructed_as(self, run: RunState) -> Self:
        """Return it with a run's own instructions, if those were a fork's or a function's."""
        if "instructions" in run.fork:
            return dataclasses.replace(self, instructions=run.fork["instructions"])
        if self.instructions_function:
            return dataclasses.replace(self, instructions=run.manifest.get("instructions", ""))
        return self

    def with_models(self, names: Sequence[str]) -> Self:
        """Return it with the models that a workflow's state or route names, if it names any."""
        known = self.plan.models if self.plan else {}
        models = [known[name] for name in names if name in known]
        return dataclasses.replace(self, models=models) if models else self

    @property
    def all_models(self) -> list[Model]:
        return [*self.models, *filter(None, self.voters)]

    @property
    def mask_settings(self) -> Json | None:
        return None if self.mask is None else {"patterns": dict(self.mask)}

    @cached_property
    def specs(self) -> list[ToolSpec]:
        return [self.all_specs[name] for name in self.tools]

    @cached_property
    def output_schema(self) -> Json | None:
        return schema_of(self.output) if self.output else None

    @cached_property
    def fixed_tokens(self) -> int:
        """About how many tokens every request holds besides its messages."""
        return rough_tokens(
            [
                self.instructions,
                *self.server_notes,
                [dataclasses.astuple(one) for one in self.specs],
            ]
        )

    @cached_property
    def served_entries(self) -> list[Json]:
        return [entry for entry in self.manifest.get("tools", ()) if "server" in entry]

    @cached_property
    def versions(self) -> Json:
        policy = self.policy and self.policy.version
        told = self.plan.written if self.plan else self.instructions
        vary = True if self.instructions_function else None
        return without_empty(instructions=fingerprint(told), instructions_vary=vary, policy=policy)

    @cached_property
    def manifest(self) -> Json:
        entries = {
            name: without_empty(**catalogue_entry(tool)) for name, tool in self.all_tools.items()
        }
        return without_empty(
            models=[model.name for model in self.models],
            attributes={key: value for key, value in self.attributes.items() if key != "name"},
            instructions=self.instructions,
            server_notes=[*self.server_notes],
            tools=[entries[name] for name in self.tools],
            fallbacks=[entry for name, entry in entries.items() if name not in self.tools],
            **dataclasses.asdict(self.limits),
            max_repeats=None if self.max_repeats == MAX_REPEATS else self.max_repeats,
            explain=self.explain,
            output=self.output_schema,
            min_confidence=self.min_confidence,
            when_unsure=None if self.when_unsure == "ask" else self.when_unsure,
            mask=self.mask_settings,
            guard=self.guard or None,
            voters=[model.name if model else "another sample" for model in self.voters],
            test_causes=self.cause_tester and self.cause_tester.budget,
            context_budget=self.context_budget,
            summarisers=[model.name for model in self.summarisers],
            memory=bool(self.memory) or None,
            memory_tools=self.memory_tools or None,
            extractors=[model.name for model in self.extractors],
            policy=self.policy and self.policy.manifest,
            tools_below=sorted({one.name for one in self.governed_specs} - self.all_tools.keys()),
            workflow=self.plan and self.plan.written,
        )


async def _called(function: Callable[[Context], Any], context: Context) -> Any:
    """Call one of the application's functions, sync or async."""
    value = await in_thread(lambda: function(context))
    return await value if inspect.isawaitable(value) else value
