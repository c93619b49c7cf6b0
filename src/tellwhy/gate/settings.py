"""What the gate has to know of an agent: its tools and its policy, and nothing of its model."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal

from pydantic import BaseModel

from tellwhy.events.model_protocol import ToolSpec
from tellwhy.policy.policy import Policy
from tellwhy.text.json_text import Json
from tellwhy.tools.signature import TypedParameters
from tellwhy.tools.tool import Tool, catalogue_entry, spec_of


@dataclass(frozen=True, kw_only=True)
class GateConfig:
    name: str
    attributes: Json  # its name among them
    instructions: str = ""
    tools: Mapping[str, Tool] = field(default_factory=dict)  # those that the model is offered
    all_tools: Mapping[str, Tool] = field(default_factory=dict)  # with their fallbacks
    policy: Policy | None = None
    min_confidence: float | None = None
    when_unsure: Literal["ask", "confirm"] = "ask"
    approval_expiry: float = 0  # seconds
    deps: Any = None  # unless a run is given its own

    @property
    def governed(self) -> bool:
        return self.policy is not None or self.min_confidence is not None

    @cached_property
    def all_specs(self) -> dict[str, ToolSpec]:
        return {name: spec_of(catalogue_entry(tool)) for name, tool in self.all_tools.items()}

    @cached_property
    def governed_specs(self) -> list[ToolSpec]:
        """Every tool that its policy judges: its sub-agents' too."""
        runs = (one for one in self.all_tools.values() if isinstance(one, RuntimeTool))
        own = (self.all_specs[name] for name, one in self.all_tools.items() if is_judged(one))
        return [*(spec for child in runs for spec in child.below), *own]


class RuntimeTool(Tool):
    """A tool with no function, which the runtime carries out itself."""

    def __init__(
        self,
        role: Literal["agent", "prompt", "question"],
        name: str,
        description: str,
        takes: type[BaseModel],
        below: Sequence[ToolSpec] = (),
    ) -> None:
        self.role = role
        self.below = below  # every tool that it or its own children may call
        super().__init__(
            name=name,
            description=description,
            parameters=TypedParameters(takes),
            function=_not_directly,
            effect="read" if all(tool.effect == "read" for tool in below) else None,
        )


def has_own_run(tool: Tool) -> bool:
    return isinstance(tool, RuntimeTool) and tool.role != "question"


def is_judged(tool: Tool) -> bool:
    """Tell whether a policy judges it. Asking a person or a model does nothing to the world."""
    return not isinstance(tool, RuntimeTool) or tool.role == "agent"


def _not_directly(**_: Any) -> None:
    raise TypeError("Only a run can call this tool.")
