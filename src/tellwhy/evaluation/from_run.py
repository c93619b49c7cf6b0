"""Write a recorded conversation as a scenario that expects the same writes."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from tellwhy.diagnosis.writes import Field, free_text_in, writes_of
from tellwhy.errors import UsageError
from tellwhy.evaluation.scenarios import parse_scenarios
from tellwhy.events.context import tools_in
from tellwhy.events.event import without_empty
from tellwhy.events.state import RunState
from tellwhy.events.steps import Call, message_of
from tellwhy.gate.given_results import calls_of_team
from tellwhy.text.display import clip
from tellwhy.text.json_text import Json, dumps
from tellwhy.text.placeholders import PLACEHOLDER, each_text

_NOT_IN_YAML = re.compile("[\x7f-\x9f\u2028\u2029\ufeff\ufffe\uffff]")


def scenario_of(turns: Sequence[RunState], name: str | None) -> Json:
    """Build the scenario. Placeholders lose their brackets, as a new run cannot restore them."""
    said = [text for turn in turns for text in _said_by_the_user(turn) if text.strip()]
    if not said:
        raise UsageError(f"Run {turns[-1].id} has no message of a user's to make a scenario of.")
    calls = [call for turn in turns for _, call in calls_of_team(turn)]
    answers = {one.answer for call in calls for one in call.answers}
    writes = writes_of(turns)
    free = free_text_in(writes)
    scenario = without_empty(
        name=name or clip(said[0], 60),
        turns=said,
        user=turns[0].start.user,
        approvals="approve" if "approved" in answers else "deny" if "denied" in answers else None,
        calls=[_expected(write.call, free) for write in writes if write.key(free) is not None],
        never=_unused_writes(turns, calls),
        results=_results(calls, free),
    )
    return dict(each_text(scenario, lambda text: PLACEHOLDER.sub(r"\1", text)))


def with_scenario(path: Path, text: str, scenario: Json) -> str:
    """Add a scenario at the end of a file's text, which may be empty. Its comments stay."""
    before = parse_scenarios(path, text) if text.strip() else []
    if scenario["name"] in (one.name for one in before):
        raise UsageError(f"{path} has a scenario named {scenario['name']}. Give another --name.")
    first = re.search(r"(?m)^( *)-\s", text)
    indent = first[1] if first else "  "
    lines = [f"{indent}{'  ' if at else '- '}{line}" for at, line in enumerate(_lines(scenario))]
    whole = "\n".join([text.removesuffix("\n") if before else "scenarios:", *lines, ""])
    try:
        parse_scenarios(path, whole)
    except UsageError as problem:
        raise UsageError(f"The scenario cannot be added, as this would follow. {problem}") from None
    return whole


def _said_by_the_user(run: RunState) -> Iterator[str]:
    if not run.start.prompt_comes_later:
        yield run.start.prompt
    for step in run.steps:
        for call in step.calls:
            for one in (call, *run.below([call])):
                yield from (a.note or "" for a in one.answers if a.answer == "replied")
        yield from (message.text for message in step.heard if message.role == "user")


def _expected(call: Call, free: set[Field]) -> Json:
    names = {name for tool, name in free if tool == call.tool}
    return without_empty(tool=call.tool, args=_without(call.arguments, names))


def _unused_writes(turns: Sequence[RunState], calls: Sequence[Call]) -> list[str]:
    """Name the tools that could have changed something, and that were never let through."""
    tools = (entry for turn in turns for run in turn.team() for entry in tools_in(run.manifest))
    writing = {entry["name"] for entry in tools if entry.get("effect", "read") != "read"}
    return sorted(writing - {call.tool for call in calls if call.ran or call.stubbed})


def _without(value: Any, names: set[str]) -> Any:
    if isinstance(value, dict):
        return {key: _without(item, names) for key, item in value.items() if key not in names}
    return [_without(item, names) for item in value] if isinstance(value, list) else value


def _results(calls: Sequence[Call], free: set[Field]) -> list[Json]:
    """List the tools' results, those with more arguments first, as the first match is used."""
    results = []
    for call in calls:
        if call.result and call.status in ("ok", "error") and not (call.child or call.is_question):
            value = call.result.value
            outcome = {"result": value} if call.status == "ok" else {"error": message_of(value)}
            results.append(_expected(call, free) | outcome)
    results.sort(key=lambda one: -len(one.get("args", ())))
    return results


def _lines(scenario: Json) -> Iterator[str]:
    for key, value in scenario.items():
        if not isinstance(value, list):
            yield f"{key}: {_written(value)}"
            continue
        yield f"{key}:"
        for item in value:
            if isinstance(item, dict):
                for at, (name, inner) in enumerate(item.items()):
                    yield f"  {' ' if at else '-'} {name}: {_written(inner)}"
            else:
                yield f"  - {_written(item)}"


def _written(value: Any) -> str:
    """Write a value as JSON, which YAML reads back without guessing at types."""
    return _NOT_IN_YAML.sub(lambda sign: f"\\u{ord(sign[0]):04x}", dumps(value, spaced=True))
