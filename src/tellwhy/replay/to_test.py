"""Write a run as a pytest file and the recording that it replays, and read that back."""

import json
import keyword
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path
from textwrap import wrap
from typing import Any

from tellwhy.errors import UsageError
from tellwhy.events.event import BaseEvent
from tellwhy.events.kinds import Attempt, decode
from tellwhy.events.state import RunState
from tellwhy.events.steps import Call
from tellwhy.explain.layout import safe
from tellwhy.text.display import call_text, clip
from tellwhy.text.files import read_text
from tellwhy.text.json_text import Json, dumps, encodable

_FORMAT = "tellwhy recording 1"

_FILE = '''"""Made from run {run}. No tool runs, and no journal is needed."""

import os
from pathlib import Path

import pytest

from tellwhy.testing import {imports}

# The request: {request}
recording = Recording(
    Path(__file__).with_suffix(".json"),
    agent={target},
    folder={folder},
)


def test_with_the_recorded_replies():
    run = recording.replay()

{replayed}


@pytest.mark.skipif(not os.getenv("TELLWHY_LIVE"), reason="TELLWHY_LIVE=1 asks a real model")
def test_with_a_live_model():
    run = recording.live({model})

{live}
'''


def fixture_of(events: Iterable[BaseEvent]) -> str:
    """Write a recording with one event a line, for review. A child's events name their run."""
    kept = [one for one in events if one.is_replayed and not _is_side_request(one)]
    lines = ",\n".join(dumps(_entry(event, kept[0].run_id), spaced=True) for event in kept)
    return f'{{"format": "{_FORMAT}", "run": "{kept[0].run_id}", "events": [\n{lines}\n]}}\n'


def read_fixture(path: Path) -> RunState:
    text = read_text(path, "recording", most_megabytes=256)
    try:
        found = json.loads(text)
        if found["format"] == _FORMAT:
            events = defaultdict(list)
            for entry in found["events"]:
                event = decode(entry["kind"], entry["facts"], entry["body"])
                id = entry.get("run_id", found["run"])
                event.placed(id, entry["seq"], entry["time"], entry["step"])
                events[event.run_id].append(event)
            return _folded(found["run"], events)
    except json.JSONDecodeError as error:
        raise UsageError(f"{path}, line {error.lineno}: {error.msg}.") from None
    except (LookupError, TypeError, ValueError, RecursionError):
        pass
    raise UsageError(f"{path} is not a recording that this tellwhy can read. `to-test` writes one.")


def outcomes_of(run: RunState) -> list[tuple[str, str | None, str]]:
    return [
        (call_text(call.tool, call.arguments, 40), call.intent.verdict, call.status)
        for own in run.calls.values()
        for call in (own, *run.below([own]))
        if call.intent
    ]


def pytest_file(
    record: RunState, played: RunState, wrong: list[int], *, target: str, folder: str
) -> str:
    """Write the test's source. `wrong` are the steps that a live model must not take again."""
    live = [*_live_assertions(record, played, wrong)]
    used = [name for name in ("assert_called", "assert_not_tried") if name in "".join(live)]
    models = record.launch.get("models", [])
    return _FILE.format(
        run=record.id,
        imports=", ".join(["Recording", *used, "outcomes"]),
        request=safe(clip(record.start.prompt, 80)),
        target=_literal(target),
        folder=_literal(folder),
        replayed=_indented(_replay_assertions(played)),
        model=f"model={_literal(models[0])}" if models else "",
        live=_indented(live),
    )


def _is_side_request(event: BaseEvent) -> bool:
    return isinstance(event, Attempt) and event.purpose is not None


def _folded(id: str, events: dict[str, list[BaseEvent]]) -> RunState:
    run = RunState.fold(events[id])
    named = (call.child for call in run.calls.values() if call.child in events)
    run.children.update((child, _folded(child, events)) for child in filter(None, named))
    return run


def _entry(event: BaseEvent, root: str) -> Json:
    unneeded = {field.key for field in event.fields.values() if not field.replayed}
    facts, body = (
        {key: value for key, value in part.items() if key not in unneeded}
        for part in (event.facts, event.body)
    )
    place = {"seq": event.seq, "time": event.time}
    place |= {} if event.run_id == root else {"run_id": event.run_id}
    return {"step": event.step, "kind": event.kind, "facts": facts, "body": body, **place}


def _replay_assertions(played: RunState) -> Iterator[str]:
    if outcomes := outcomes_of(played):
        yield "assert outcomes(run) == ["
        yield from (f"    ({', '.join(map(_literal, outcome))})," for outcome in outcomes)
        yield "]"
    else:
        yield "assert outcomes(run) == []"
    if played.status == "stopped":
        yield from (f"# {line}" for line in wrap(safe(clip(played.cause or "", 400)), 92))
    if played.status != "done":
        yield f"assert run.status == {_literal(played.status)}"
    elif "output" in played.manifest:
        yield "assert run.answer is not None"
    elif isinstance(played.answer, str) and len(played.answer) > 60:
        yield f"assert run.answer.startswith({_literal(played.answer[:56])})"
    else:
        yield f"assert run.answer == {_literal(played.answer)}"


def _live_assertions(record: RunState, played: RunState, wrong: list[int]) -> Iterator[str]:
    bad = [call for number in wrong for call in record.step(number).calls]
    good = [call for call in played.calls.values() if call.step < min(wrong, default=call.step + 1)]
    made = [c for c in (*good, *played.below(good)) if c.ran and c.status == "ok" and not c.child]
    writes = [call for call in made if call.intent and call.intent.effect != "read"]
    for call in writes or ([] if wrong else made):
        yield f"assert_called(run, {_arguments(call)})"
    for call in bad:
        yield f"assert_not_tried(run, {_arguments(call)})"
    if wrong and not bad:
        said = (record.step(number).decision for number in wrong)
        texts = [decision.text for decision in said if decision and decision.text]
        yield "# Say here what a right answer holds."
        yield from (f"assert {_literal(text[:56])} not in str(run.answer)" for text in texts)
    yield 'assert run.status in ("done", "waiting")'
    yield 'assert not [f.message for f in run.findings if f.kind == "false_success"]'


def _arguments(call: Call) -> str:
    """Write an assertion's arguments, without free text, which a live model words anew."""
    sources = call.intent.sources if call.intent else {}
    composed = {re.split(r"[.\[]", at)[0] for at, of in sources.items() if of["kind"] == "composed"}
    fixed = {name: value for name, value in call.arguments.items() if name not in composed}
    plain = {k: v for k, v in fixed.items() if k.isascii() and k.isidentifier()}
    plain = {k: v for k, v in plain.items() if not keyword.iskeyword(k)}
    others: Json = {k: v for k, v in fixed.items() if k not in plain}
    keywords = [f"{name}={_literal(value)}" for name, value in plain.items()]
    if others:
        keywords.append(f"**{_literal(others)}")
    return ", ".join([_literal(call.tool), *keywords])


def _literal(value: Any) -> str:
    """Write a value as Python source. Recorded text stays text, whatever it holds."""
    if isinstance(value, str):
        readable = value.isprintable() and '"' not in value and encodable(value) == value
        return json.dumps(value, ensure_ascii=False) if readable else repr(value)
    if isinstance(value, list):
        return f"[{', '.join(map(_literal, value))}]"
    if isinstance(value, dict):
        return "{" + ", ".join(f"{_literal(k)}: {_literal(v)}" for k, v in value.items()) + "}"
    return repr(value)


def _indented(lines: Iterable[str]) -> str:
    return "\n".join(f"    {line}" for line in lines)
