"""Write a run as a pytest file and the recording that it replays, and read that back."""

import json
import keyword
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from textwrap import wrap
from typing import Any

from tellwhy.errors import RunDamaged, UsageError
from tellwhy.events.event import BaseEvent
from tellwhy.events.state import RunState
from tellwhy.events.steps import Call
from tellwhy.explain.layout import safe
from tellwhy.storage.records import Records, entries_of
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


def fixture_of(events: Sequence[BaseEvent]) -> str:
    """Write a recording with one event a line, for review. Other runs' events name their run."""
    id = events[0].run_id
    lines = ",\n".join(dumps(entry, spaced=True) for entry in entries_of(events, id))
    return f'{{"format": "{_FORMAT}", "run": "{id}", "events": [\n{lines}\n]}}\n'


def events_to_replay(records: Records, run: RunState) -> list[BaseEvent]:
    """Return the events of a run, of its children, and of the turns that it goes on from."""
    own = [event for one in _with_children(run) for event in records.events(one.id)]
    parts = (part for launch in run.launches for part in records.parts(launch.after))
    earlier = dict.fromkeys(part.events[0].run_id for part in parts)
    return own + records.to_keep(id for id in reversed(earlier) if id != run.id)


def read_fixture(path: Path) -> tuple[RunState, Records]:
    return parse_fixture(read_text(path, "recording", most_megabytes=256), path)


def parse_fixture(text: str, path: Path) -> tuple[RunState, Records]:
    try:
        found, records = json.loads(text), Records(None)
        if found["format"] == _FORMAT:
            records.add_entries(found["events"], found["run"])
            return records.fold(records.events(found["run"])), records
    except json.JSONDecodeError as error:
        raise UsageError(f"{path}, line {error.lineno}: {error.msg}.") from None
    except (RunDamaged, LookupError, TypeError, ValueError, RecursionError):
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


def _with_children(run: RunState) -> list[RunState]:
    return [run, *(one for child in run.children.values() for one in _with_children(child))]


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
