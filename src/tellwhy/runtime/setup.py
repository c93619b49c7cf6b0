"""What an agent gives the loop, checked once and then fixed for the run."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

from pydantic import BaseModel

from tellwhy.core.events import present
from tellwhy.core.explanation import Detail
from tellwhy.core.jsontext import Json
from tellwhy.core.model import Model, ToolSpec
from tellwhy.tools.signature import schema_of
from tellwhy.tools.tool import Tool, catalogue_entry, spec


@dataclass(frozen=True)
class Setup:
    name: str
    instructions: str
    models: Sequence[Model]
    tools: Mapping[str, Tool]
    max_steps: int
    explain: Detail
    output: type[BaseModel] | None

    @cached_property
    def specs(self) -> list[ToolSpec]:
        return [spec(tool) for tool in self.tools.values()]

    @cached_property
    def output_schema(self) -> Json | None:
        return schema_of(self.output) if self.output else None

    @cached_property
    def manifest(self) -> Json:
        return present(
            models=[model.name for model in self.models],
            instructions=self.instructions,
            tools=[present(**catalogue_entry(tool)) for tool in self.tools.values()],
            max_steps=self.max_steps,
            explain=self.explain,
            output=self.output_schema,
        )
