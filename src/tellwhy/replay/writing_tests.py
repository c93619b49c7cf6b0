"""The text of a pytest file that holds an agent to what it does today in a recorded run."""

import json
import keyword
import re
from collections.abc import Iterator
from textwrap import wrap
from typing import Any

from tellwhy.core.jsontext import Json, encodable
from tellwhy.core.state import RunState
from tellwhy.core.steps import Call
from tellwhy.core.wording import call_text, clip
from tellwhy.explain.page import safe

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


def outcomes_of(run: RunState) -> list[tuple[str, str | None, str]]:
    return [
        (call_text(call.tool, call.arguments, 40), call.intent.facts.get("verdict"), call.status)
        for own in run.calls.values()
        for call in (own, *run.below([own]))
        if call.intent
    ]


def pytest_file(
    record: RunState, played: RunState, wrong: list[int], *, target: str, folder: str
) -> str:
    """`wrong` are the steps that a live model must not take again."""
    live = [*_of_a_live_run(record, played, wrong)]
    used = [name for name in ("assert_called", "assert_not_tried") if name in "".join(live)]
    models = record.launch.get("models", [])
    return _FILE.format(
        run=record.id,
        imports=", ".join(["Recording", *used, "outcomes"]),
        request=safe(clip(record.start.body["prompt"], 80)),
        target=_literal(target),
        folder=_literal(folder),
        replayed=_indented(_of_a_replay(played)),
        model=f"model={_literal(models[0])}" if models else "",
        live=_indented(iter(live)),
    )


def _of_a_replay(played: RunState) -> Iterator[str]:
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
    elif not isinstance(played.answer, str):
        yield f"assert run.answer == {_literal(played.answer)}"
    elif len(played.answer) > 60:
        yield f"assert run.answer.startswith({_literal(played.answer[:56])})"
    else:
        yield f"assert run.answer == {_literal(played.answer)}"


def _of_a_live_run(record: RunState, played: RunState, wrong: list[int]) -> Iterator[str]:
    bad = [call for number in wrong for call in record.step(number).calls]
    good = [call for call in played.calls.values() if call.step < min(wrong, default=call.step + 1)]
    made = [c for c in (*good, *played.below(good)) if c.ran and c.status == "ok" and not c.child]
    writes = [call for call in made if call.intent and call.intent.facts["effect"] != "read"]
    for call in writes or ([] if wrong else made):
        yield f"assert_called(run, {_arguments(call)})"
    for call in bad:
        yield f"assert_not_tried(run, {_arguments(call)})"
    if wrong and not bad:
        said = (record.step(number).decision for number in wrong)
        texts = [decision.body["text"] for decision in said if decision and "text" in decision.body]
        yield "# Say here what a right answer holds."
        yield from (f"assert {_literal(text[:56])} not in str(run.answer)" for text in texts)
    yield 'assert run.status in ("done", "waiting")'
    yield 'assert not [f.message for f in run.findings if f.kind == "false_success"]'


def _arguments(call: Call) -> str:
    """Free text is left out, as a live model words it anew each time."""
    sources = call.intent.body.get("sources", {}) if call.intent else {}
    composed = {re.split(r"[.\[]", at)[0] for at, of in sources.items() if of["kind"] == "composed"}
    fixed = {name: value for name, value in call.arguments.items() if name not in composed}
    plain = {k: v for k, v in fixed.items() if k.isascii() and k.isidentifier()}
    plain = {k: v for k, v in plain.items() if not keyword.iskeyword(k)}
    others: Json = {k: v for k, v in fixed.items() if k not in plain}
    keywords = [f"{name}={_literal(value)}" for name, value in plain.items()]
    return ", ".join([_literal(call.tool), *keywords, *[f"**{_literal(others)}"] * bool(others)])


def _literal(value: Any) -> str:
    """Recorded text stays text in the file, whatever it holds."""
    if isinstance(value, str):
        readable = value.isprintable() and '"' not in value and encodable(value) == value
        return json.dumps(value, ensure_ascii=False) if readable else repr(value)
    if isinstance(value, list):
        return f"[{', '.join(map(_literal, value))}]"
    if isinstance(value, dict):
        return "{" + ", ".join(f"{_literal(k)}: {_literal(v)}" for k, v in value.items()) + "}"
    return repr(value)


def _indented(lines: Iterator[str]) -> str:
    return "\n".join(f"    {line}" for line in lines)
