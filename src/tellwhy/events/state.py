"""The fold: everything known about a run is computed from its events, here and nowhere else."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import datetime
from types import MappingProxyType
from typing import Any, NamedTuple, TypeVar

from tellwhy.errors import UsageError
from tellwhy.events.causes import code_in_format_1
from tellwhy.events.event import BaseEvent
from tellwhy.events.kinds import (
    OPEN,
    AnswerGiven,
    CallChecked,
    CallResult,
    CallRetried,
    CatalogueChanged,
    CauseTested,
    ContextCut,
    ContextOverflowed,
    Decision,
    Feedback,
    Halt,
    Launch,
    MemoriesRecalled,
    MessageAdded,
    NoticeSent,
    RequestFailed,
    RequestSent,
    RunEnded,
    RunResumed,
    RunStarted,
    RunWaiting,
    Spending,
    Status,
    StatusChange,
    Tombstone,
    Vote,
    WebhookSent,
)
from tellwhy.events.memories import DEFAULT_SCOPE
from tellwhy.events.messages import (
    AssistantMessage,
    Message,
    Notice,
    Recollection,
    ToolCall,
    UserMessage,
    attachments,
    restored,
)
from tellwhy.events.steps import FALLBACK_MARK, Call, Step, notes_in
from tellwhy.text.display import count
from tellwhy.text.json_text import Json
from tellwhy.text.placeholders import unmasked
from tellwhy.text.recorded import english

E = TypeVar("E", bound=BaseEvent)

_OF_A_CALL = ("why", "opaque", "provider_id")


class Earlier(NamedTuple):
    """What a turn's model has from the turns before it."""

    messages: Sequence[Message] = ()
    kept_from: int = 0  # those before it were cut
    lead: Sequence[Message] = ()  # which stand in for those
    history: Mapping[str, Any] = MappingProxyType({})  # working memory, a summary, the window


@dataclass(slots=True)
class RunState:
    start: RunStarted
    last: BaseEvent
    turn: StatusChange  # the latest event to set the status
    manifest: Json
    versions: Launch  # the latest event with the versions of its instructions and policy
    launch: Json  # how to load its agent again
    steps: list[Step] = field(default_factory=list)
    calls: dict[str, Call] = field(default_factory=dict)
    messages: list[Message] = field(default_factory=list)
    heard_first: tuple[MessageAdded, ...] = ()  # an import's messages before its first step
    opening: int = 0  # where its request is among them, after those of earlier runs
    earlier: Earlier = field(default_factory=Earlier)  # empty until `continue_from`
    history: Mapping[str, Any] = field(default_factory=dict)  # taken over from earlier runs
    launches: list[Launch] = field(default_factory=list)  # its start, and each resumption
    window: ContextCut | None = None  # the latest cut of history
    clipped: dict[str, str] = field(default_factory=dict)  # each such result's name, and its call
    recalls: list[MemoriesRecalled] = field(default_factory=list)
    context_window: int | None = None  # in tokens, as the model last told
    offered: list[str] | None = None  # the tools that the model has, unless it has all
    overflow: ContextOverflowed | None = None  # the latest
    announcement: WebhookSent | None = None  # of the present wait
    announced: set[str] = field(default_factory=set)  # approvals, of waits for several at once
    annotations: list[BaseEvent] = field(default_factory=list)
    side_requests: int = 0  # for summaries, tested causes and reviews
    active_until: str = ""  # the time of the last event that is no annotation
    tokens: int | None = 0  # None once a model has left any uncounted
    cost: float | None = 0
    seconds: float = 0  # at work until `turn`; waiting does not count
    children: dict[str, "RunState"] = field(default_factory=dict)  # each is a fold of its own
    originals: dict[str, str] = field(default_factory=dict)  # of its placeholders; in no event
    withheld: bool = False  # it was folded without its bodies, for a reader who may not see them

    @classmethod
    def fold(cls, events: Iterable[BaseEvent]) -> "RunState":
        start, *rest = events
        if not isinstance(start, RunStarted):
            raise ValueError("A run begins with run_started.")
        state = cls(start, start, start, start.manifest, start, start.launch)
        state.active_until, state.history, state.launches = start.time, start.history, [start]
        state.messages += map(restored, state.history.get("messages", ()))
        state.opening = len(state.messages)
        state.context_window = state.history.get("context_window")
        if not start.prompt_comes_later:
            state.messages.append(UserMessage(start.prompt, files=attachments(start.files)))
        for event in rest:
            state.apply(event)
        return state

    @property
    def id(self) -> str:
        return self.start.run_id

    @property
    def status(self) -> Status:
        return self.turn.status

    @property
    def imported(self) -> str | None:
        """The format that it came from."""
        return self.start.imported

    @property
    def works_for(self) -> str | None:
        """The run whose child it is. A fork has a parent too, but works for nobody."""
        return None if self.start.parent_step is None else self.start.parent_id

    @property
    def lost(self) -> Tombstone | None:
        """The latest word that some of its content was erased or pruned."""
        return next(reversed(self.noted(Tombstone)), None)

    @property
    def is_workflow(self) -> bool:
        return "workflow" in self.manifest

    @property
    def may_have_originals(self) -> bool:
        masks = "mask" in self.manifest or "mask" in self.start.manifest
        return masks or bool(self.start.history or self.start.after) or self.resumable

    @property
    def room(self) -> int | None:
        """The most tokens of messages that its models are known to take, after an overflow."""
        if self.overflow:
            return self.overflow.budget
        models, room = self.history.get("room", (None, None))
        return room if models == self.manifest.get("models") else None

    @property
    def scope(self) -> str:
        """Whose memories it reads and writes."""
        return str(self.unmasked(self.start.scope or DEFAULT_SCOPE))

    @property
    def fork(self) -> Json:
        """How it was forked from its parent, or what stands in for a trial's tools. Else empty."""
        return self.start.fork

    @property
    def is_trial(self) -> bool:
        """Whether it tries a scenario, and so has no real user."""
        return "trial" in self.fork

    @property
    def resumable(self) -> bool:
        return self.status in (*OPEN, "failed") and not (self.imported or self.lost)

    @property
    def decisions(self) -> list[Decision]:
        return [step.decision for step in self.steps if step.decision]

    @property
    def last_calls(self) -> list[Call]:
        """The latest step's calls, which are the only ones that can be open."""
        return self.steps[-1].calls if self.steps else []

    @property
    def answered_in(self) -> int:
        return max((one.step for one in self.decisions if one.text), default=len(self.steps))

    @property
    def confidences(self) -> dict[int, float]:
        """Each step's confidence where it has one, the weakest first."""
        rated = {one.step: one.confidence for one in self.decisions if one.confidence is not None}
        return dict(sorted(rated.items(), key=lambda item: item[1]))

    @property
    def confidence(self) -> float | None:
        """The confidence of the weakest step."""
        return min(self.confidences.values(), default=None)

    @property
    def judgements(self) -> dict[int, bool]:
        """Whether people last found each step good. Step 0 is the whole run."""
        return {event.step: event.good for event in self.noted(Feedback)}

    @property
    def answer(self) -> Any:
        return self.turn.answer if isinstance(self.turn, RunEnded) else None

    @property
    def cause(self) -> str | None:
        """Why the run waits, or ended without an answer, as a sentence."""
        return self.turn.cause if isinstance(self.turn, Halt) else None

    @property
    def cause_params(self) -> Json:
        return self.turn.cause_params if isinstance(self.turn, Halt) else {}

    @property
    def cause_code(self) -> str | None:
        """The same as a code, which is what to branch on."""
        if not isinstance(self.turn, Halt):
            return None
        return self.turn.cause_code or code_in_format_1(self.turn.cause or "")

    @property
    def finding_kinds(self) -> list[str]:
        """The kinds of what was found when it last ended or began to wait."""
        return self.turn.finding_kinds if isinstance(self.turn, Halt) else []

    @property
    def awaited(self) -> Call | None:
        return self.calls[self.turn.call] if isinstance(self.turn, RunWaiting) else None

    @property
    def all_awaited(self) -> list[Call]:
        """The call that it waits for, and in a parallel step each other one that is open."""
        if not (first := self.awaited):
            return []
        if not self.steps[-1].is_parallel:
            return [first]
        return [one for one in self.last_calls if one is first or (one.intent and not one.settled)]

    @property
    def next_step(self) -> int:
        """The number of the step to decide. One whose request got no reply is taken again."""
        unanswered = self.steps and self.steps[-1].decision is None
        return len(self.steps) if unanswered else len(self.steps) + 1

    @property
    def seconds_worked(self) -> float:
        """Its time at work up to the last event, which is all that is known of a dead process."""
        if self.status != "running":
            return self.seconds
        since = datetime.fromisoformat(self.active_until) - datetime.fromisoformat(self.turn.time)
        return self.seconds + max(since.total_seconds(), 0)

    def continue_from(self, earlier: Earlier) -> None:
        """Put the messages of its conversation's earlier turns before its own."""
        self.earlier, self.history = earlier, earlier.history
        self.messages[:0] = earlier.messages
        self.opening += len(earlier.messages)
        self.context_window = self.context_window or earlier.history.get("context_window")
        for step in self.steps:
            step.shown += len(earlier.messages)

    def step(self, number: int) -> Step:
        """Return the step that a user has named, or raise."""
        if type(number) is not int or not 1 <= number <= len(self.steps):
            had = count(len(self.steps), "step")
            raise UsageError(
                english(
                    "error",
                    "Run {id} has {steps:count}, and no step {number}.",
                    id=self.id,
                    steps=had,
                    number=repr(number),
                )
            )
        return self.steps[number - 1]

    def unmasked(self, value: Any) -> Any:
        """Restore masked values for a policy, a tool, an approver or the caller: never a model."""
        return unmasked(value, self.originals)

    def team(self) -> Iterator["RunState"]:
        """Yield this run and all that worked for it, which a fork's inherited children did not."""
        yield self
        for child in self.children.values():
            if child.works_for == self.id:
                yield from child.team()

    def below(self, calls: Iterable[Call]) -> Iterator[Call]:
        """Yield the calls that children made for these, at any depth."""
        for call in calls:
            if child := self.children.get(call.child or ""):
                yield from (one for one in child.calls.values() if one.intent)
                yield from child.below(child.calls.values())

    def positions(self) -> dict[str, int]:
        """Return the last seq of this run, and of each that is at work for it, at any depth."""
        found = {self.id: self.last.seq}
        for call in self.last_calls:
            if call.child and call.in_flight:
                child = self.children.get(call.child)
                found |= child.positions() if child else {call.child: 0}
        return found

    def as_of(self, calls: Iterable[Call], positions: Mapping[str, int]) -> Iterator[Call]:
        """Yield these calls and those below them, as they stood at the team's `positions`."""
        seq = positions.get(self.id, math.inf)  # one that was not at work had ended
        then = [one for call in calls if (one := call.as_of(seq))]
        yield from then
        for call in then:
            if child := self.children.get(call.child or ""):
                yield from child.as_of(child.calls.values(), positions)

    def noted(self, kind: type[E]) -> list[E]:
        """Return its annotations of one kind."""
        return [event for event in self.annotations if isinstance(event, kind)]

    def tested_causes(self) -> dict[int, Json]:
        """Report each step's latest test, unless its content is gone."""
        tests = (one for one in self.noted(CauseTested) if one.causes is not None)
        return {test.step: test.report for test in tests}

    def explanation_of(self, call: Call) -> Json:
        """Return a call's own explanation, or its step's if that speaks for it alone."""
        decision = self.steps[call.step - 1].decision
        assert decision
        several = len(decision.calls) > 1 and not decision.state  # a route explains all branches
        if several and decision.confidence_method in (None, "self_report"):
            chosen = self.calls[call.id.rstrip(FALLBACK_MARK)]
            return dict(chosen.decided.get("explanation", {}))
        return decision.facts | decision.explanation

    def apply(self, event: BaseEvent) -> None:
        self.last = event
        if isinstance(event, RequestSent) and event.purpose:
            self.side_requests += 1
        if event.is_annotation:
            self.annotations.append(event)
            if isinstance(event, CauseTested) and event.in_run:
                self.steps[-1].test = event
                self._add_spending(event)
            return
        before, self.active_until = self.active_until, event.time
        while event.step > len(self.steps):
            self.steps.append(Step(len(self.steps) + 1, len(self.messages), self.manifest))
        match event:
            case RequestSent():
                pass
            case Decision():
                self._add_decision(event)
            case CallChecked():
                self._add_check(self.calls[event.call], event)
            case CallResult():
                self._add_result(self.calls[event.call], event)
            case RequestFailed() if not event.purpose:
                self.steps[-1].failures += (event,)
                if event.input_tokens is not None:  # a refusal is paid for
                    self._add_spending(event)
            case Vote():
                self.steps[-1].votes += (event,)
                self._add_spending(event)
            case MessageAdded():
                self._add_message(event)
            case CallRetried():
                self.calls[event.call].retries += (event,)
            case AnswerGiven():
                self.calls[event.call].answers += (event,)
            case NoticeSent():
                self.steps[-1].notice = event
                self.messages.append(Notice(event.text, step=event.step))
            case MemoriesRecalled():
                self._add_recall(event)
            case ContextCut():
                self._add_cut(event)
            case ContextOverflowed():
                self.overflow = event
                self.steps[-1].overflows += (event,)
            case CatalogueChanged():
                self._change_catalogue(event)
            case WebhookSent():
                self.announcement = event
                self.announced.update(event.approvals)
            case StatusChange():
                self._change_status(event, before)

    def _change_status(self, event: StatusChange, before: str) -> None:
        cancelled = isinstance(event, RunEnded) and event.by is not None
        was_killed = isinstance(event, RunWaiting) and self.calls[event.call].is_writing
        stood_still = cancelled or was_killed or isinstance(event, RunResumed)
        self.active_until = before if stood_still else event.time
        self.seconds = self.seconds_worked
        self.active_until, self.turn, self.announcement = event.time, event, None
        if isinstance(event, RunResumed):
            self.versions, self.manifest = event, event.manifest or self.manifest
            self.launch = event.launch or self.launch
            self.launches.append(event)

    def _change_catalogue(self, event: CatalogueChanged) -> None:
        self.offered, self.steps[-1].catalogue = event.offered, event
        if event.served is not None:
            own = [entry for entry in self.manifest.get("tools", ()) if "server" not in entry]
            self.manifest = self.manifest | {"tools": own + event.served}

    def _add_spending(self, event: Spending) -> None:
        self.tokens = total([self.tokens, event.input_tokens, event.output_tokens])
        self.cost = total([self.cost, event.cost])

    def _add_message(self, event: MessageAdded) -> None:
        if self.steps:
            self.steps[-1].heard += (event,)
        else:
            self.heard_first += (event,)
        kind = UserMessage if event.role == "user" else Notice
        self.messages.append(kind(event.text, step=event.step))

    def _add_recall(self, event: MemoriesRecalled) -> None:
        self.recalls.append(event)
        self.steps[-1].recalls += (event,)
        if event.memories:
            self.messages.append(Recollection(tuple(event.memories), step=event.step - 1))

    def _add_cut(self, event: ContextCut) -> None:
        self.steps[-1].cuts += (event,)
        if event.model:
            self._add_spending(event)
        if not (event.call and event.result):
            self.window = event
            return
        whole = self.calls[event.call].shown
        at = len(self.messages) - 1
        while getattr(self.messages[at], "call_id", None) != whole.call_id:
            at -= 1
        self.messages[at] = replace(whole, value=whole.text[: event.kept] + event.text)
        self.clipped[event.result] = whole.call_id

    def _add_decision(self, event: Decision) -> None:
        step = self.steps[-1]
        step.decision, step.shown, step.manifest = event, len(self.messages), self.manifest
        step.window, step.offered = self.window, self.offered
        self.context_window = event.context_window or self.context_window
        self._add_spending(event)
        calls = []
        for decided in event.calls:
            step.calls.append(call := Call(event.step, decided, bool(self.imported)))
            self.calls[call.id] = call
            arguments, more = decided.get("arguments", {}), map(decided.get, _OF_A_CALL)
            calls.append(ToolCall(call.id, call.tool, arguments, *more))
        # Providers reject an empty message, and go on refusing after their own refusal.
        if (event.text or calls) and event.finish != "refused":
            said = event.text, tuple(calls), event.model or "", event.opaque, event.why
            self.messages.append(AssistantMessage(*said, step=event.step))

    def _add_check(self, call: Call, event: CallChecked) -> None:
        call.intent, call.result, call.checks = event, None, (*call.checks, event)
        if event.started:
            call.ran = True
        elif event.question or (event.verdict in ("ask", "confirm") and not event.stubbed):
            call.asked = event

    def _add_result(self, call: Call, event: CallResult) -> None:
        call.result, call.results, step = event, (*call.results, event), self.steps[-1]
        if event.fallback:
            decided = {
                "tool": event.fallback,
                "arguments": call.arguments,
                "instead_of": call.decided.get("instead_of", call.tool),
            }
            call.fallback = Call(call.step, {"id": call.id + FALLBACK_MARK, **decided})
            self.calls[call.fallback.id] = call.fallback
            step.calls.insert(step.calls.index(call) + 1, call.fallback)
        # Reads finish in any order, but the model sees results in the order that it asked.
        if step.settled:
            self.messages += step.results
            for note in notes_in(step):
                self.messages.append(Notice(note, step=step.number))


def total(amounts: list[Any]) -> Any:
    """Sum amounts. The sum is unknown if any of them is."""
    return None if None in amounts else sum(amounts)
