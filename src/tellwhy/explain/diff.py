"""Find where two runs differ: in what the model was asked, a message, a step, or their ending."""

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from difflib import SequenceMatcher
from itertools import groupby, zip_longest
from typing import Any, TypeVar

from tellwhy.events.context import is_governed, schema_in
from tellwhy.events.kinds import CallChecked
from tellwhy.events.state import RunState
from tellwhy.events.steps import Call, Step, message_of
from tellwhy.explain.changes import changed_fields
from tellwhy.explain.dialogue import Entry, entries_of, forked_from
from tellwhy.text.display import call_text
from tellwhy.text.json_schema import defaults_in
from tellwhy.text.json_text import Json, as_text, dumps
from tellwhy.text.placeholders import alike

T = TypeVar("T")


def compare(ours: Sequence[RunState], theirs: Sequence[RunState]) -> Json:
    """Compare two runs, each given after the turns before it.

    Steps are paired by what they do, so one more does not shift the rest.
    """
    first, second = ours[-1], theirs[-1]
    pairs = [_pair(*pair) for pair in _aligned(first.steps, second.steps, [_decision_key, _tools])]
    conversation = [
        row
        for one, other in _aligned(_by_turn(ours), _by_turn(theirs), [lambda turn: turn[0].text])
        for pair in _aligned(one or [], other or [], [_entry_key, _entry_kind])
        for row in _rows(*pair)
    ]
    then, now = _setup(first), _setup(second)
    config = [one for what in then for one in _changed(what, then[what], now[what])]
    config += in_prompt(first.manifest, second.manifest)
    ending = [*in_ending(first, second)]
    parting = next((pair["steps"] for pair in pairs if pair["differences"]), None)
    return {
        "runs": [first.id, second.id],
        "same": not (config or parting or ending or any(r["differences"] for r in conversation)),
        "parts_at": parting,
        "setup": _with_fields(config),
        "steps": pairs,
        "ending": _with_fields(ending),
        "conversation": conversation,
        "forks": [*map(_fork, (first, second))],
    }


def around_conversation(compared: Json) -> tuple[list[Json], list[Json]]:
    """Return the differences in set-up and in ending that the conversation does not show."""
    rows = compared["conversation"]
    texts = [text for row in rows for text in row["texts"]]
    replies = ([f"“{one[side]}”" for side in ("before", "after")] for one in compared["ending"])
    is_shown = all(reply in texts for pair in replies for reply in pair)
    setup = [one for one in compared["setup"] if one["what"] != "request"]
    return setup, [] if is_shown else compared["ending"]


def in_prompt(before: Json, after: Json) -> Iterator[Json]:
    """Yield the differences in what two manifests ask of a model, besides the conversation."""
    for key, what in (("instructions", ""), ("explain", ""), ("output", "answer's schema")):
        yield from _changed(what or key, before.get(key), after.get(key))
    old, new = ({tool["name"]: tool for tool in of.get("tools", ())} for of in (before, after))
    if old.keys() != new.keys():
        yield from _changed("tools", ", ".join(old), ", ".join(new))
    for name in filter(new.__contains__, old):
        for key in {**old[name], **new[name]}:
            if key not in ("retries", "fallback"):  # which the model is not told of
                yield from _changed(f"{key} of {name}", old[name].get(key), new[name].get(key))


def in_step(before: Step, after: Step, originals: Mapping[str, str] = {}) -> Iterator[Json]:
    """Yield the differences between two steps. With `originals`, masking makes none."""
    yield from _changed("recalled memory", _recalled(before), _recalled(after))
    yield from _changed("cut of the context", _cuts(before), _cuts(after))
    yield from _changed("state", _state(before), _state(after))
    if _decision_key(before) != _decision_key(after) and not alike(
        _said(before), _said(after), originals
    ):
        yield from _changed("decision", decided(before), decided(after))
        return
    calls = {call.id[6:]: call for call in after.calls}  # an id begins with its step
    for call in before.calls:
        if other := calls.get(call.id[6:]):
            yield from _in_call(call, before.manifest, other, after.manifest, originals)
    if before.settled and after.settled:
        yield from _changed("notice to the model", _told(before), _told(after))


def in_ending(
    before: RunState, after: RunState, originals: Mapping[str, str] = {}
) -> Iterator[Json]:
    if before.status != after.status:
        yield from _changed("ending", _ending(before), _ending(after))
    elif before.status == "done" and not alike(before.answer, after.answer, originals):
        yield from _changed("answer", before.answer, after.answer)


def decided(step: Step, order: Callable[[Json], Json] = dict) -> str:
    """Describe a step's calls as the model gave them, or its reply."""
    if not (decision := step.decision):
        return "no reply"
    calls = (call_text(c["tool"], order(c.get("arguments", {}))) for c in decision.calls)
    return ", ".join(calls) or (f"“{decision.text}”" if decision.text else "no reply")


def _state(step: Step) -> str | None:
    return step.decision.state if step.decision else None


def _said(step: Step) -> list[Any]:
    if not (decision := step.decision):
        return [""]
    return [decision.text, *([c["tool"], c.get("arguments")] for c in decision.calls)]


def _decision_key(step: Step) -> Hashable:
    return decided(step, _by_name)


def _aligned(
    ours: list[T], theirs: list[T], keys: Sequence[Callable[[T], Hashable]]
) -> Iterator[tuple[T | None, T | None]]:
    """Pair items by the first key, and what that leaves unpaired by the next."""
    if not keys:
        yield from zip_longest(ours, theirs)
        return
    old, new = ([*map(keys[0], items)] for items in (ours, theirs))
    for change, a, b, c, d in SequenceMatcher(None, old, new, autojunk=False).get_opcodes():
        yield from _aligned(ours[a:b], theirs[c:d], () if change == "equal" else keys[1:])


def _tools(step: Step) -> Hashable:
    return tuple(call.tool for call in step.calls)


def _pair(first: Step | None, second: Step | None) -> Json:
    steps = (first, second)
    actions = [decided(step) if step else None for step in steps]
    differences = in_step(first, second) if first and second else _changed("decision", *actions)
    return {
        "steps": [step.number if step else None for step in steps],
        "actions": actions,
        "differences": _with_fields([*differences]),
    }


def _by_turn(runs: Sequence[RunState]) -> list[list[Entry]]:
    return [[*turn] for _, turn in groupby(entries_of(runs), lambda entry: entry.turn)]


def _entry_key(entry: Entry) -> Hashable:
    return entry.role, _decision_key(entry.step) if entry.step else entry.text


def _entry_kind(entry: Entry) -> Hashable:
    return entry.role, entry.step and _tools(entry.step)


def _rows(first: Entry | None, second: Entry | None) -> Iterator[Json]:
    """Yield a row for two entries, or one for each if they are not of the same kind."""
    if first and second and (first.role, not first.step) != (second.role, not second.step):
        yield from (*_rows(first, None), *_rows(None, second))
        return
    entries, either = (first, second), first or second
    assert either
    row: Json = {"role": either.role, "runs": [one and one.run.id for one in entries]}
    row |= {"turns": [one and one.turn for one in entries]}
    if either.step:
        pair = _pair(*(one.step if one else None for one in entries))
        yield row | {"texts": pair.pop("actions"), **pair}
    else:
        texts = [one.text if one else None for one in entries]
        differences = [*_changed("message", *texts)]
        yield row | {"texts": texts, "steps": [None, None], "differences": differences}


def _fork(run: RunState) -> Json | None:
    parent = forked_from(run)
    return {"of": parent, "step": run.fork.get("step")} if parent else None


def _with_fields(differences: list[Json]) -> list[Json]:
    return [one | {"fields": changed_fields(one["before"], one["after"])} for one in differences]


def _setup(run: RunState) -> Json:
    return {
        "request": run.start.prompt,
        "user": run.start.user or None,
        "model": ", ".join(run.manifest.get("models", ())) or None,
        "policy": run.versions.policy_version,
    }


def _in_call(
    before: Call, old: Json, after: Call, new: Json, originals: Mapping[str, str]
) -> Iterator[Json]:
    if not (before.intent and after.intent):
        return
    then, now, tool = before.intent, after.intent, before.tool
    if then.verdict and now.verdict:
        if then.verdict != now.verdict:
            yield from _changed(f"verdict on {tool}", _verdict(then), _verdict(now))
            return
        yield from _changed(f"effect of {tool}", then.effect, now.effect)
        judged = is_governed(old) and is_governed(new)
        taken = _taken(before, old, judged), _taken(after, new, judged)
        if not alike(*taken, originals):
            yield from _changed(f"arguments of {tool}", *taken)
    ended = all(call.result and call.status != "cancelled" for call in (before, after))
    if ended and not alike(_result(before), _result(after), originals):
        yield from _changed(f"result of {tool}", _result(before), _result(after))


def _taken(call: Call, manifest: Json, judged: bool) -> Json:
    defaults = defaults_in(schema_in(manifest, call.tool))
    return _by_name(defaults | (call.received if judged else call.arguments))


def _by_name(arguments: Json) -> Json:
    """Sort arguments by name, with 80.0 as 80."""
    return {
        name: int(value) if isinstance(value, float) and value.is_integer() else value
        for name, value in sorted(arguments.items())
    }


def _verdict(check: CallChecked) -> str:
    rule = f" (rule {check.rule})" if check.rule else ""
    reason = f": {check.reason}" if check.reason else ""
    return f"{check.verdict}{rule}{reason}"


def _result(call: Call) -> Any:
    assert call.result
    value = call.result.value
    if call.status == "ok":
        return value
    instead = f" Then {call.fallback.tool} stood in." if call.fallback else ""
    return f"{call.status}: {message_of(value)}{instead}"


def _recalled(step: Step) -> str | None:
    return "\n".join(one["text"] for e in step.recalls for one in e.memories) or None


def _cuts(step: Step) -> str | None:
    return "\n".join(cut.text.strip() for cut in step.cuts) or None


def _told(step: Step) -> str | None:
    return step.notice.text if step.notice else None


def _ending(run: RunState) -> str:
    said = as_text(run.answer) if run.status == "done" else run.cause
    return f"{run.status}: {said}" if said else run.status


def _changed(what: str, before: Any, after: Any) -> Iterator[Json]:
    if before != after:
        shown = [value if value is None else as_text(value) for value in (before, after)]
        if shown[0] == shown[1]:  # 5 and "5"
            shown = [dumps(before), dumps(after)]
        yield {"what": what, "before": shown[0], "after": shown[1]}
