"""Put a conversation in the order in which it happened, with each thing said once."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from typing import Literal, NamedTuple

from tellwhy.events.kinds import MessageAdded
from tellwhy.events.messages import AssistantMessage, ToolResult
from tellwhy.events.state import RunState
from tellwhy.events.steps import Step
from tellwhy.explain.terminal_summary import is_plain_read
from tellwhy.provenance import places
from tellwhy.text.json_text import Json
from tellwhy.web.source_links import history_of


class Entry(NamedTuple):
    """A `message` has a `role` and its text's `name`. Only folded `reads` have several steps.

    What a model `said` as it made calls stands before their step. An `answer` may have no step.
    """

    kind: Literal["message", "said", "step", "reads", "answer"]
    steps: Sequence[Json] = ()
    role: str = ""
    name: str = ""


@dataclass
class Part:
    """A turn, or the rest of one that went on after later turns had been taken."""

    run: RunState
    launches: list[int]  # by their seq
    is_first: bool
    steps: list[Step] = field(default_factory=list)
    rest: "Part | None" = None


def in_order(turns: Sequence[RunState]) -> list[Part]:
    firsts, rests = [], {}
    for run in turns:
        parts = [Part(run, [run.start.seq], is_first=True)]
        for launch in run.launches[1:]:
            if launch.after and launch.follows:
                parts[-1].rest = rests[launch.follows] = rest = Part(run, [], is_first=False)
                parts.append(rest)
            parts[-1].launches.append(launch.seq)
        for step in run.steps:
            seq = step.decision.seq if step.decision else run.last.seq
            next(one for one in reversed(parts) if one.launches[0] <= seq).steps.append(step)
        firsts.append(parts[0])
    ordered: list[Part] = []
    for first in firsts:
        part: Part | None = first
        while part:
            ordered.append(part)
            part = rests.pop(f"{part.run.id}-{part.launches[-1]}", None)
    return [*ordered, *rests.values()]  # those follow a turn that cannot be shown


def before(run: RunState, shown: dict[str, RunState]) -> Iterator[tuple[str, str]]:
    """Yield the speaker and the text's name of each message that a run was given to begin with."""
    for index, message in history_of(run, shown):
        if isinstance(message, ToolResult):
            yield message.tool, places.history(index)
        elif message.text:
            role = "assistant" if isinstance(message, AssistantMessage) else "user"
            yield role, places.history(index)
    for index, turn in enumerate(run.start.earlier):
        if turn["text"]:
            yield turn["role"], places.earlier(index)
        for number, call in enumerate(turn.get("calls", ())):
            yield call["tool"], places.earlier(index, number)


def entries(part: Part, report: Json, *, fold: bool) -> list[Entry]:
    """List what happened in a part, but for the request and for an ending that is no answer."""
    run, answering = part.run, answering_step(part.run)
    found = [*_messages(0, run.heard_first)] if part.is_first else []
    for step in part.steps:
        told, decision, heard = report["steps"][step.number - 1], step.decision, step.heard
        messages = [*_messages(step.number, heard)]
        early = sum(one.seq < decision.seq for one in heard) if decision else 0  # after a failure
        found += messages[:early]
        if step.calls and told["text"]:
            found.append(Entry("said", [told]))
        found.append(Entry("answer" if step is answering and not step.calls else "step", [told]))
        found += messages[early:]
    if not (answering or part.rest) and run.answer is not None:
        found.append(Entry("answer"))
    return [*_folded(found, report)] if fold else found


def answering_step(run: RunState) -> Step | None:
    """Return the step whose reply is the run's answer. In an import, more may have followed it."""
    if run.answer is None:
        return None
    replies = [(one, one.decision.text) for one in run.steps if one.decision and one.decision.text]
    if not replies:
        return None
    step, text = replies[-1]
    if isinstance(run.answer, str):
        return step if text.strip() == run.answer.strip() else None
    is_parsed = step is run.steps[-1] and not (step.calls or run.imported)  # structured output
    return step if is_parsed else None


def _messages(step: int, heard: Sequence[MessageAdded]) -> Iterator[Entry]:
    for index, message in enumerate(heard):
        yield Entry("message", role=message.role, name=places.message(step, index))


def _folded(found: list[Entry], report: Json) -> Iterator[Entry]:
    noted = {one["step"] for one in (*report["findings"], *report["feedback"])}
    noted.add(((report["reflection"] or {}).get("root_cause") or {}).get("step"))

    def folds(entry: Entry) -> bool:
        step = entry.steps[0] if entry.kind == "step" else None
        return step is not None and step["step"] not in noted and is_plain_read(step)

    for is_folded, group in groupby(found, folds):
        alike = [*group]
        yield from [Entry("reads", [one.steps[0] for one in alike])] if is_folded else alike
