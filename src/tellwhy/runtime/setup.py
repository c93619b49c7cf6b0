"""What an agent gives the loop, checked once and then fixed for the run."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Protocol

from pydantic import BaseModel

from tellwhy.core.events import present
from tellwhy.core.explanation import Detail
from tellwhy.core.jsontext import Json, fingerprint, rough_tokens
from tellwhy.core.model import Model, ToolSpec
from tellwhy.policy.rules import Policy
from tellwhy.runtime.limits import Limits
from tellwhy.runtime.team import Delegate, is_judged
from tellwhy.tools.signature import schema_of
from tellwhy.tools.tool import Tool, catalogue_entry, spec_of

if TYPE_CHECKING:
    from tellwhy.memory.memory import Memory
    from tellwhy.runtime.announcing import Webhook
    from tellwhy.runtime.recorder import Recorder
    from tellwhy.runtime.world import World


class Decider(Protocol):
    async def decide(self, number: int) -> tuple[Json, Json]:
        """A decision's facts and body: its calls, or the `answer`."""


@dataclass(frozen=True)
class Plan:
    """A workflow, which decides each step in a model's place."""

    written: Json
    decider: Callable[["Recorder", "World"], Decider]


@dataclass(frozen=True)
class Setup:
    name: str
    attributes: Json  # its name among them
    instructions: str
    models: Sequence[Model]
    limits: Limits
    explain: Detail
    output: type[BaseModel] | None
    min_confidence: float | None
    approval_expiry: float  # seconds
    guard: bool
    voters: Sequence[Model | None]  # besides the model itself; None is another sample of it
    context_budget: int | None
    summarisers: Sequence[Model]
    memory: "Memory | None"
    webhook: "Webhook | None"
    mask: Mapping[str, str] | None  # the user's own patterns, by kind
    tools: Mapping[str, Tool] = field(default_factory=dict)  # those that the model is offered
    all_tools: Mapping[str, Tool] = field(default_factory=dict)  # with their fallbacks
    policy: Policy | None = None
    plan: Plan | None = None

    @property
    def governed(self) -> bool:
        return self.policy is not None or self.min_confidence is not None

    @property
    def all_models(self) -> list[Model]:
        return [*self.models, *filter(None, self.voters)]

    @cached_property
    def all_specs(self) -> dict[str, ToolSpec]:
        return {name: spec_of(catalogue_entry(tool)) for name, tool in self.all_tools.items()}

    @cached_property
    def governed_specs(self) -> list[ToolSpec]:
        """Its policy also judges whatever its children call."""
        children = (one for one in self.all_tools.values() if isinstance(one, Delegate))
        own = (self.all_specs[name] for name, one in self.all_tools.items() if is_judged(one))
        return [*(spec for child in children for spec in child.below), *own]

    @cached_property
    def specs(self) -> list[ToolSpec]:
        return [self.all_specs[name] for name in self.tools]

    @cached_property
    def output_schema(self) -> Json | None:
        return schema_of(self.output) if self.output else None

    @cached_property
    def fixed_tokens(self) -> int:
        """About what every request holds besides its messages."""
        return rough_tokens([self.instructions, [dataclasses.astuple(one) for one in self.specs]])

    @cached_property
    def versions(self) -> Json:
        policy = self.policy and self.policy.version
        told = self.plan.written if self.plan else self.instructions
        return present(instructions=fingerprint(told), policy=policy)

    @cached_property
    def manifest(self) -> Json:
        entries = {name: present(**catalogue_entry(tool)) for name, tool in self.all_tools.items()}
        return present(
            models=[model.name for model in self.models],
            attributes={key: value for key, value in self.attributes.items() if key != "name"},
            instructions=self.instructions,
            tools=[entries[name] for name in self.tools],
            fallbacks=[entry for name, entry in entries.items() if name not in self.tools],
            **dataclasses.asdict(self.limits),
            explain=self.explain,
            output=self.output_schema,
            min_confidence=self.min_confidence,
            mask=None if self.mask is None else {"patterns": dict(self.mask)},
            guard=self.guard or None,
            voters=[model.name if model else "another sample" for model in self.voters],
            context_budget=self.context_budget,
            summarisers=[model.name for model in self.summarisers],
            memory=bool(self.memory) or None,
            policy=self.policy and self.policy.manifest,
            tools_below=sorted({one.name for one in self.governed_specs} - self.all_tools.keys()),
            workflow=self.plan and self.plan.written,
        )
