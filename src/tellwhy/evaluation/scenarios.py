"""Read a file of scenarios. One that could not work is refused, with its line."""

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

from tellwhy.errors import UsageError
from tellwhy.events.model_protocol import ToolSpec
from tellwhy.events.steps import Outcome, failure
from tellwhy.runtime.config import AgentConfig
from tellwhy.text.display import call_text, checked_name, clip, suggest
from tellwhy.text.files import path_of, read_text
from tellwhy.text.json_text import Json, fingerprint
from tellwhy.text.yaml_nodes import YamlNode, read_yaml
from tellwhy.tools.coercion import coerce
from tellwhy.tools.signature import InvalidArguments

_KEYS = ("name", "turns", "user", "results", "approvals", "calls", "never", "answer")


@dataclass(frozen=True)
class CallPattern:
    """The calls of a tool that have at least these arguments."""

    tool: str
    arguments: Json
    places: Mapping[str, YamlNode]  # of `tool`, and of `args` if it has any

    def __str__(self) -> str:
        return clip(call_text(self.tool, self.arguments, 60), 200) if self.arguments else self.tool

    def checked(self, tools: Mapping[str, ToolSpec]) -> "CallPattern":
        """Return it with its arguments in the tool's types, as a model's would be."""
        if self.tool not in tools:
            listed = "Write several as a list: [a, b]." if "," in self.tool else ""
            advice = listed or suggest(self.tool, tools)
            raise self.places["tool"].error(
                f"the agent has no tool {clip(self.tool, 80)}. {advice}"
            )
        schema, arguments = tools[self.tool].parameters, Json()
        known = schema.get("properties", {})
        places = self.places["args"].pairs() if self.arguments else {}
        for name, place in places.items():
            if name not in known and not schema.get("additionalProperties"):
                advice = suggest(name, known)
                raise place.error(f"{self.tool} has no argument {clip(name, 80)}. {advice}")
            try:
                arguments |= {name: None} | coerce({name: place.value()}, schema)[0]
            except InvalidArguments as problem:
                raise place.error(
                    f"{self.tool} cannot take that: {str(problem).rstrip('.')}."
                ) from None
        return replace(self, arguments=arguments)


class GivenResult(NamedTuple):
    call: CallPattern
    outcome: Outcome


@dataclass(frozen=True, repr=False)
class Scenario:
    """What a user says, and what the agent must and must not do then."""

    name: str
    file: Path
    version: str
    turns: Sequence[str]
    user: Json
    results: Sequence[GivenResult]
    approvals: str | None  # what a person says to each call that waits
    calls: Sequence[CallPattern]
    never: Sequence[CallPattern]
    answer: re.Pattern[str] | None

    def __repr__(self) -> str:
        return self.name

    def checked(self, config: AgentConfig) -> "Scenario":
        """Return it for this agent, or raise if it names a tool or an argument that is not its."""
        judged = {spec.name: spec for spec in config.governed_specs}
        tools = config.all_specs | judged
        for given, _ in self.results:
            if given.tool in tools and given.tool not in judged:
                problem = f"{given.tool} asks a person or a model, so it cannot be given a result."
                raise given.places["tool"].error(f"{problem} A person's reply is the next turn.")
        return replace(
            self,
            results=[GivenResult(call.checked(tools), outcome) for call, outcome in self.results],
            calls=[call.checked(tools) for call in self.calls],
            never=[call.checked(tools) for call in self.never],
        )


def read_scenarios(file: str | os.PathLike[str], only: Sequence[str] = ()) -> list[Scenario]:
    """Read a file's scenarios, or `only` those of these names."""
    path = path_of(file)
    found = parse_scenarios(path, text_of(path))
    names = [scenario.name for scenario in found]
    for name in only:
        if name not in names:
            raise UsageError(f"{path} has no scenario {name!r}. {suggest(name, names)}")
    return [scenario for scenario in found if not only or scenario.name in only]


def text_of(path: Path) -> str:
    return read_text(path, "scenario file", most_megabytes=2)


def parse_scenarios(path: Path, text: str) -> list[Scenario]:
    document = read_yaml(path, text, "scenario file")
    listed = document.fields(("scenarios",)).get("scenarios")
    if not (listed and (entries := listed.items("a scenario"))):
        raise document.error("there is no scenario. List them under `scenarios:`.")
    found: dict[str, Scenario] = {}
    for entry in entries:
        scenario = _scenario(path, entry)
        if found.setdefault(scenario.name, scenario) is not scenario:
            raise entry.error(f"two scenarios are named {clip(scenario.name, 80)}. Rename one.")
    return [*found.values()]


def _scenario(path: Path, entry: YamlNode) -> Scenario:
    fields = entry.fields(_KEYS)

    def items(key: str, name: str) -> list[YamlNode]:
        return fields[key].items(name) if key in fields else []

    if not (turns := [turn.text() for turn in items("turns", "a turn")]):
        raise entry.error("the scenario has no turns. Add `turns:`, with what the user says.")
    return Scenario(
        name=fields["name"].text() if "name" in fields else clip(turns[0], 60),
        file=path,
        version=fingerprint({key: fields[key].value() for key in sorted(fields)}),
        turns=turns,
        user=_user(fields["user"]) if items("user", "user") else {},
        results=[*map(_given, items("results", "a result"))],
        approvals=fields["approvals"].choice(("approve", "deny"))
        if "approvals" in fields
        else None,
        calls=[*map(_expected, items("calls", "a call"))],
        never=[*map(_expected, items("never", "a call"))],
        answer=_expression(fields["answer"]) if "answer" in fields else None,
    )


def _user(entry: YamlNode) -> Json:
    user = {key: inner.value() for key, inner in entry.pairs().items()}
    try:
        if user.get("id") is not None:
            checked_name(user["id"], "the user's id")
    except UsageError as problem:
        raise entry.error(str(problem)) from None
    return user


def _expected(entry: YamlNode) -> CallPattern:
    """A tool's name stands for any call of it."""
    return _pattern(entry, entry.fields(("tool", "args")) if entry.is_mapping else {"tool": entry})


def _pattern(entry: YamlNode, fields: dict[str, YamlNode]) -> CallPattern:
    if "tool" not in fields:
        raise entry.error(f"{entry.name} names no tool. Add `tool: NAME`.")
    pairs = fields["args"].pairs() if "args" in fields and fields["args"].items("args") else {}
    arguments = {name: inner.value() for name, inner in pairs.items()}
    return CallPattern(fields["tool"].text(), arguments, fields)


def _given(entry: YamlNode) -> GivenResult:
    fields = entry.fields(("tool", "args", "result", "error"))
    if ("result" in fields) == ("error" in fields):
        raise entry.error("give either the tool's `result`, or the message of its `error`.")
    if "error" in fields:
        outcome = failure("error", "tool_failed", fields["error"].text())
    else:
        outcome = Outcome("ok", fields["result"].value())
    return GivenResult(_pattern(entry, fields), outcome)


def _expression(entry: YamlNode) -> re.Pattern[str]:
    try:
        return re.compile(entry.text())
    except (re.error, OverflowError, RecursionError) as problem:
        advice = "To mean a sign such as ( or + itself, put \\ before it, within single quotes."
        raise entry.error(f"answer is no regular expression ({problem}). {advice}") from None
