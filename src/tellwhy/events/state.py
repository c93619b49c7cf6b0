"""The fold: everything known about a run is computed from its events, here and nowhere else."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from datetime import datetime
from typing import Any

from tellwhy.errors import UsageError
from tellwhy.events.event import ANNOTATION_KINDS, OPEN, TOMBSTONES, Event, Status
from tellwhy.events.memories import DEFAULT_SCOPE
from tellwhy.events.messages import (
    AssistantMessage,
    Message,
    Notice,
    Recollection,
    ToolCall,
    UserMessage,
    restored,
)
from tellwhy.events.steps import Call, Step, notes_in
from tellwhy.text.display import count
from tellwhy.text.json_text import Json
from tellwhy.text.placeholders import unmasked


@dataclass(slots=True)
class RunState:
    start: Event
    last: Event
    turn: Event  # the latest to set the status: run_started, queued, waiting and so on
    manifest: Json
    versions: Json  # of its instructions and policy
    launch: Json  # how to load its agent again
    steps: list[Step] = field(default_factory=list)
    calls: dict[str, Call] = field(default_factory=dict)
    messages: list[Message] = field(default_factory=list)
    opening: int = 0  # where its request is among them, after those of earlier runs
    window: Event | None = None  # the latest cut of history
    clipped: dict[str, str] = field(default_factory=dict)  # each such result's name, and its call
    recalls: list[Event] = field(default_factory=list)
    context_window: int | None = None  # in tokens, as the model last told
    announcement: Event | None = None  # of the present wait
    annotations: list[Event] = field(default_factory=list)
    side_requests: int = 0  # for summaries, tested causes and reviews
    active_until: str = ""  # the time of the last event that is no afterthought
    tokens: int | None = 0  # None once a model has left any uncounted
    cost: float | None = 0
    seconds: float = 0  # at work until `turn`; waiting does not count
    children: dict[str, "RunState"] = field(default_factory=dict)  # each is a fold of its own
    originals: dict[str, str] = field(default_factory=dict)  # of its placeholders; in no event
    withheld: bool = False  # it was folded without its bodies, for a reader who may not see them

    @classmethod
    def fold(cls, events: Iterable[Event]) -> "RunState":
        start, *rest = events
        state = cls(
            start, start, start, start.body["manifest"], start.facts, start.body.get("launch", {})
        )
        state.active_until = start.time
        state.messages += map(restored, state.history.get("messages", ()))
        state.opening = len(state.messages)
        state.context_window = state.history.get("context_window")
        if "prompt_comes_later" not in start.body:
            state.messages.append(UserMessage(start.body["prompt"]))
        for event in rest:
            state.apply(event)
        return state

    @property
    def id(self) -> str:
        return self.start.run_id

    @property
    def status(self) -> Status:
        status: Status = self.turn.facts.get("status", "running")
        return status

    @property
    def imported(self) -> str | None:
        """The format that it came from."""
        return self.start.facts.get("imported")

    @property
    def works_for(self) -> str | None:
        """The run whose child it is. A fork has a parent too, but works for nobody."""
        return self.start.facts["parent_id"] if "parent_step" in self.start.facts else None

    @property
    def lost(self) -> Event | None:
        """The latest word that some of its content was erased or pruned."""
        return next((e for e in reversed(self.annotations) if e.kind in TOMBSTONES), None)

    @property
    def is_workflow(self) -> bool:
        return "workflow" in self.manifest

    @property
    def history(self) -> Json:
        """What it took over from the conversation's earlier runs."""
        history: Json = self.start.body.get("history", {})
        return history

    @property
    def scope(self) -> str:
        """Whose memories it reads and writes."""
        return str(self.unmasked(self.start.body.get("scope", DEFAULT_SCOPE)))

    @property
    def fork(self) -> Json:
        """How it was forked from its parent. Empty unless it was."""
        fork: Json = self.start.body.get("fork", {})
        return fork

    @property
    def resumable(self) -> bool:
        return self.status in (*OPEN, "failed") and not (self.imported or self.lost)

    @property
    def decisions(self) -> list[Event]:
        return [step.decision for step in self.steps if step.decision]

    @property
    def answered_in(self) -> int:
        return max((e.step for e in self.decisions if "text" in e.body), default=len(self.steps))

    @property
    def confidences(self) -> dict[int, float]:
        """Of the steps that have one, the weakest first."""
        rated = {e.step: e.facts["confidence"] for e in self.decisions if "confidence" in e.facts}
        return dict(sorted(rated.items(), key=lambda item: item[1]))

    @property
    def confidence(self) -> float | None:
        """That of the weakest step."""
        return min(self.confidences.values(), default=None)

    @property
    def judgements(self) -> dict[int, bool]:
        """Whether people last found each step good. Step 0 is the whole run."""
        return {event.step: event.facts["good"] for event in self.noted("feedback")}

    @property
    def answer(self) -> Any:
        return self.turn.body.get("answer")

    @property
    def cause(self) -> str | None:
        """Why the run waits, or ended without an answer."""
        return self.turn.body.get("cause")

    @property
    def awaited(self) -> Call | None:
        return self.calls[self.turn.facts["call"]] if self.turn.kind == "waiting" else None

    @property
    def next_step(self) -> int:
        """A step whose request got no reply is taken again."""
        return len(self.steps) + (not self.steps or self.steps[-1].decision is not None)

    @property
    def seconds_worked(self) -> float:
        """Up to the last event, which is all that is known of a process that died."""
        if self.status != "running":
            return self.seconds
        since = datetime.fromisoformat(self.active_until) - datetime.fromisoformat(self.turn.time)
        return self.seconds + max(since.total_seconds(), 0)

    def step(self, number: int) -> Step:
        """One that a user has named."""
        if type(number) is not int or not 1 <= number <= len(self.steps):
            had = count(len(self.steps), "step")
            raise UsageError(f"Run {self.id} has {had}, and no step {number!r}.")
        return self.steps[number - 1]

    def unmasked(self, value: Any) -> Any:
        """For a policy, a tool, an approver or the caller. Never for a model or the journal."""
        return unmasked(value, self.originals)

    def team(self) -> Iterator["RunState"]:
        """This run and all that worked for it. A fork's inherited children worked for another."""
        yield self
        for child in self.children.values():
            if child.works_for == self.id:
                yield from child.team()

    def below(self, calls: Iterable[Call]) -> Iterator[Call]:
        """What children did for these calls, at any depth."""
        for call in calls if self.children else ():
            if child := self.children.get(call.child or ""):
                yield from (one for one in child.calls.values() if one.intent)
                yield from child.below(child.calls.values())

    def noted(self, kind: str) -> list[Event]:
        return [event for event in self.annotations if event.kind == kind]

    def explanation_of(self, call: Call) -> Json:
        """Its own if it has one, or else its step's if that speaks for it alone."""
        decision = self.steps[call.step - 1].decision
        assert decision
        if len(decision.body["calls"]) > 1 and decision.facts.get("confidence_method") in (
            None,
            "self_report",
        ):
            return dict(self.calls[call.id.rstrip("f")].decided.get("explanation", {}))
        return {**decision.facts, **decision.body.get("explanation", {})}

    def apply(self, event: Event) -> None:
        self.last = event
        if event.kind == "request" and "purpose" in event.facts:
            self.side_requests += 1
        if is_annotation(event):
            self.annotations.append(event)
            return
        before, self.active_until = self.active_until, event.time
        while event.step > len(self.steps):
            self.steps.append(Step(len(self.steps) + 1, len(self.messages), self.manifest))
        match event.kind:
            case "request":
                pass
            case "decision":
                self._decided(event)
            case "call":
                self._checked(self.calls[event.facts["call"]], event)
            case "result":
                self._finished(self.calls[event.facts["call"]], event)
            case "request_failed" if "purpose" not in event.facts:
                self.steps[-1].failures += (event,)
            case "vote":
                self.steps[-1].votes += (event,)
                self._spent(event.facts)
            case "message":
                self._heard(event)
            case "retry":
                self.calls[event.facts["call"]].retries += (event,)
            case "answer":
                self.calls[event.facts["call"]].answers += (event,)
            case "notice":
                self.steps[-1].notice = event
                self.messages.append(Notice(event.body["text"], step=event.step))
            case "recall":
                self._recalled(event)
            case "cut":
                self._cut(event)
            case "announced":
                self.announcement = event
            case "queued" | "waiting" | "resumed" | "run_ended":
                self._turned(event, before)

    def _turned(self, event: Event, before: str) -> None:
        from_outside = event.kind == "resumed" or "by" in event.body
        self.active_until = before if from_outside else event.time
        self.seconds = self.seconds_worked
        self.active_until, self.turn, self.announcement = event.time, event, None
        self.manifest = event.body.get("manifest", self.manifest)
        self.versions = event.facts if event.kind == "resumed" else self.versions
        self.launch = event.body.get("launch", self.launch)

    def _spent(self, facts: Json) -> None:
        self.tokens = total([self.tokens, facts.get("input_tokens"), facts.get("output_tokens")])
        self.cost = total([self.cost, facts.get("cost")])

    def _heard(self, event: Event) -> None:
        if self.steps:
            self.steps[-1].heard += (event,)
        kind = UserMessage if event.facts["role"] == "user" else Notice
        self.messages.append(kind(event.body["text"], step=event.step))

    def _recalled(self, event: Event) -> None:
        self.recalls.append(event)
        self.steps[-1].recalls += (event,)
        if memories := event.body["memories"]:
            self.messages.append(Recollection(tuple(memories), step=event.step - 1))

    def _cut(self, event: Event) -> None:
        self.steps[-1].cuts += (event,)
        if "model" in event.facts:
            self._spent(event.facts)
        if "call" not in event.facts:
            self.window = event
            return
        whole = self.calls[event.facts["call"]].shown
        at = next(at for at in range(len(self.messages) - 1, -1, -1) if self.messages[at] == whole)
        self.messages[at] = replace(
            whole, value=whole.text[: event.facts["kept"]] + event.body["text"]
        )
        self.clipped[event.facts["result"]] = whole.call_id

    def _decided(self, event: Event) -> None:
        step = self.steps[-1]
        step.decision, step.shown, step.manifest = event, len(self.messages), self.manifest
        step.window = self.window
        self.context_window = event.facts.get("context_window", self.context_window)
        self._spent(event.facts)
        calls = []
        for decided in event.body.get("calls", ()):
            step.calls.append(call := Call(event.step, decided))
            self.calls[call.id] = call
            arguments = decided.get("arguments", {})
            calls.append(
                ToolCall(call.id, call.tool, arguments, decided.get("why"), decided.get("opaque"))
            )
        text = event.body.get("text", "")
        if text or calls:  # providers reject an empty message
            model, opaque = event.facts["model"], event.body.get("opaque")
            self.messages.append(
                AssistantMessage(text, tuple(calls), model, opaque, step=event.step)
            )

    def _checked(self, call: Call, event: Event) -> None:
        call.intent, call.result = event, None
        if "started" in event.facts:
            call.ran = True
        elif call.is_question or (
            event.facts.get("verdict") == "ask" and "stubbed" not in event.facts
        ):
            call.asked = event

    def _finished(self, call: Call, event: Event) -> None:
        call.result, step = event, self.steps[-1]
        if tool := event.facts.get("fallback"):
            decided = {
                "tool": tool,
                "arguments": call.arguments,
                "instead_of": call.decided.get("instead_of", call.tool),
            }
            call.fallback = Call(call.step, {"id": f"{call.id}f", **decided})
            self.calls[call.fallback.id] = call.fallback
            step.calls.insert(step.calls.index(call) + 1, call.fallback)
        # Reads finish in any order, but the model sees results in the order that it asked.
        if step.settled:
            self.messages += step.results
            for note in notes_in(step):
                self.messages.append(Notice(note, step=step.number))


def is_annotation(event: Event) -> bool:
    """Whether it is about a run and no part of it, as the requests behind a review are too."""
    return event.kind in ANNOTATION_KINDS or event.facts.get("purpose") in ANNOTATION_KINDS


def total(amounts: list[Any]) -> Any:
    """Unknown if any of them is."""
    return None if None in amounts else sum(amounts)
