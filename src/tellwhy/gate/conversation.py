"""A conversation's earlier turns, folded: what the next one shows its model and judges calls by.

A turn stores no copy of them. It names the run before it, and this is worked out from that chain.
The fold is kept in memory between turns, so a turn reads only what has been added since.
"""

from collections import OrderedDict
from collections.abc import Hashable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace

from tellwhy.cel.values import hashable
from tellwhy.events.context import stays
from tellwhy.events.event import BaseEvent, without_empty
from tellwhy.events.kinds import CallResult, RunStarted, Verdict
from tellwhy.events.messages import (
    AssistantMessage,
    Message,
    Notice,
    Recollection,
    ToolCall,
    ToolResult,
    restored,
    wire_id,
)
from tellwhy.events.pending import has_expired
from tellwhy.events.state import Earlier, RunState
from tellwhy.events.steps import Call, Step
from tellwhy.masking.masker import Masker
from tellwhy.memory.working_memory import WorkingMemory
from tellwhy.policy.call_history import CallHistory
from tellwhy.provenance.tracer import SourceTracer
from tellwhy.storage.records import After, Records
from tellwhy.storage.request_diffs import LastRequests
from tellwhy.storage.store import Store
from tellwhy.text.json_text import Json, fingerprint
from tellwhy.text.placeholders import unmasked

_MOST_KEPT = 256  # conversations in a process's memory
_WAITS = {"status": "waiting", "note": "It has not run, and waits for a person. Do not repeat it."}
_GOES_ON = "An earlier call that waited for a person has been answered. This is what came of it."


@dataclass
class _Overtaken:
    """A turn that was still waiting when the next began, and how much of it has been taken in."""

    earlier: Earlier  # what it began with
    seq: int = 0
    steps: int = 0
    messages: int = 0
    calls: set[tuple[str, str]] = field(default_factory=set)  # each by its run and its id
    waiting: list[Call] = field(default_factory=list)
    requests: LastRequests = field(default_factory=LastRequests)


class Conversation:
    """Only one run may use it at a time. `mask` is as in the manifest of the run that will."""

    def __init__(self, mask: Json | None, secret: bytes) -> None:
        self.after: After = {}
        self.masker = Masker({})
        if mask:
            self.masker.enable(mask["patterns"], secret)
        self.shown = SourceTracer("")
        self.clear = SourceTracer("", self.unmasked) if mask else self.shown
        self.calls = CallHistory(lambda *_: False, self.unmasked, as_data=True)
        self.denied: dict[Hashable, Verdict] = {}
        self._requests = LastRequests()
        self.mask = mask
        self._originals: dict[str, str] = {}  # sub-agents' too, which no model of its own may open
        self._messages: list[Message] = []
        self._earlier = Earlier()
        self._overtaken: dict[str, _Overtaken] = {}
        self._is_empty = True
        self._version: Hashable = None

    @classmethod
    def load(cls, records: Records, after: After, mask: Json | None) -> "Conversation":
        """Fold a conversation up to `after`."""
        store = records.store
        return cls(mask, store.vault.secret if store and mask else b"").caught_up(records, after)

    @classmethod
    def take(cls, store: Store, key: str, after: After, mask: Json | None) -> "Conversation":
        """As `load`, but go on from what this process has in memory. `put_back` keeps it there."""
        version = store.drops(), store.vault.keys[0], fingerprint(mask)
        known = _in_memory.pop((store.location, key), None)
        if known and known._version == version:
            conversation = known.caught_up(Records(store), after)
        else:
            conversation = cls.load(Records(store), after, mask)
        conversation._version = version
        return conversation

    def put_back(self, store: Store, key: str) -> None:
        if self._version is None:  # it was not taken
            return
        _in_memory[store.location, key] = self
        if len(_in_memory) > _MOST_KEPT:
            with suppress(KeyError):
                _in_memory.popitem(last=False)

    def caught_up(self, records: Records, after: After) -> "Conversation":
        """Add the turns up to `after`. If those do not follow from this, return a new fold."""
        if after == self.after:
            return self
        parts, reached = [], False
        for part in records.parts(after):
            parts.append(part.events)
            if reached := part.after == self.after:
                break
        conversation = self
        if not (reached or self._is_empty):
            conversation = Conversation(self.mask, self.masker.secret)
        for events in reversed(parts):
            conversation._add(records, events)
        conversation.after = after
        return conversation

    def add_cancelled(self, records: Records) -> None:
        """Add each overtaken turn that has ended without being resumed."""
        for id in [*self._overtaken]:
            events = [] if id in self.after else records.events(id)
            if events and records.fold(events).status == "cancelled":
                self._add(records, events)
                self.after = self.after | {id: events[-1].seq}

    def earlier_for(self, run_id: str) -> Earlier:
        """Return what a turn has before its own request."""
        if known := self._overtaken.get(run_id):
            return known.earlier
        return self._earlier._replace(messages=self._messages[:])

    def requests_for(self, run_id: str) -> tuple[LastRequests, int]:
        """Return what a turn's next requests differ from, and up to which of its events."""
        requests = LastRequests(self._requests)
        if known := self._overtaken.get(run_id):
            requests.update(known.requests)
        return requests, known.seq if known else 0

    def has(self, run: RunState, call: Call) -> bool:
        """Tell whether a call of a turn that goes on after later ones is among `calls` already."""
        known = self._overtaken.get(run.id)
        return known is not None and _name(call) in known.calls

    def is_waiting(self, key: Hashable, *, but_for: str) -> bool:
        """Tell whether this very call waits for a person in another turn."""
        others = (one for id, one in self._overtaken.items() if id != but_for)
        waiting = (call for one in others for call in one.waiting if not has_expired(call))
        return any(call_key(c.tool, self.unmasked(c.arguments)) == key for c in waiting)

    def unmasked(self, value: object) -> object:
        return unmasked(unmasked(value, self.masker.originals), self._originals)

    def _add(self, records: Records, events: Sequence[BaseEvent]) -> None:
        run = records.fold(events)
        self.masker.originals.update(_without_keys(run.originals))
        if self.mask and run.start.manifest.get("mask") != self.mask:
            run = records.fold([one.replace(body=self.masker.mask_content(one)) for one in events])
        for child in [*run.team()][1:]:
            self._originals.update(_without_keys(child.originals))
        known = self._overtaken.pop(run.id, None)
        if not known:
            known = _Overtaken(self.earlier_for(run.id) if run.status == "waiting" else Earlier())
            self._add_opening(run)
        self._requests.update(known.requests)
        for event in events:
            if event.seq > known.seq:
                self._requests.add(event)
        known.requests = self._requests.of_run(run.id)
        self._add_messages(run, known)
        self._add_steps(run, known)
        known.seq, self._is_empty = run.last.seq, False
        if run.status == "waiting":
            self._overtaken[run.id] = known

    def _add_opening(self, run: RunState) -> None:
        if run.history:
            self._messages, self._earlier = [], Earlier(history=run.history)
        if self._is_empty:  # else the turns that it has a copy of are here themselves
            self.calls.add(calls := [*copied_calls(run.start)], {})
            self.clear.add_child_results(calls)
        for tracer in {self.shown, self.clear}:
            if self._is_empty:
                tracer.add_history(run.history, run.messages[: run.opening])
            tracer.add_request(run.start, **_place(run))

    def _add_messages(self, run: RunState, known: _Overtaken) -> None:
        """Memories are recalled anew in each turn, so that a forgotten one is gone."""
        if not run.calls and run.decisions and run.decisions[-1].finish == "refused":
            return  # with its request in the history, every later turn would be refused too
        before, own = len(self._messages), run.messages[known.messages :]
        open_step = run.steps[-1] if run.steps and not run.steps[-1].settled else None
        if known.seq:
            self._messages.append(Notice(_GOES_ON, run=run.id))
            if known.waiting and isinstance(own[0], AssistantMessage):
                own[0] = replace(own[0], text="")  # only its calls are needed again
        results = _results_so_far(open_step) if open_step else []
        self._messages += (_carried(one, run.id, known.seq) for one in _lasting([*own, *results]))
        known.messages = len(run.messages) - 1 if open_step else len(run.messages)
        if run.window and not known.seq:
            cut = run.window.kept_from - run.start.earlier_messages  # among its own, or before them
            request = run.messages[run.opening : max(min(cut, run.opening + 1), 0)]
            lead = [*filter(stays, request), Notice(run.window.text, step=run.window.step - 1)]
            self._earlier = self._earlier._replace(
                kept_from=max(before + (len(_lasting(own[:cut])) if cut > 0 else cut), 0),
                lead=[_carried(one, run.id, 0) for one in lead],
            )

    def _add_steps(self, run: RunState, known: _Overtaken) -> None:
        place, waits = _place(run), run.status == "waiting"
        before = self._earlier.history
        run.history = before
        working = WorkingMemory(run)
        for step in run.steps[known.steps :]:
            made = [*step.calls, *run.below(step.calls)]
            over = [one for one in made if one.settled or not waits]
            self.calls.add([one for one in over if _name(one) not in known.calls], place)
            known.calls.update(map(_name, over))
            known.waiting = [one for one in made if waits and not one.settled]
            for call in over:
                if call.status == "denied":
                    key = call_key(call.tool, self.unmasked(call.arguments))
                    self.denied[key] = refused_by(call)
            if step.settled or not waits:
                known.steps = step.number
                working.add_step(step)
                for tracer in {self.shown, self.clear}:
                    tracer.add_step(step, **place)
                self.clear.add_child_results(run.below(step.calls))
        history = without_empty(
            working=working.carried(),
            summary=run.window.summary if run.window else before.get("summary"),
            context_window=run.context_window or before.get("context_window"),
            room=[run.manifest.get("models"), run.room] if run.room else None,
        )
        self._earlier = self._earlier._replace(history=history)


_in_memory: OrderedDict[Hashable, Conversation] = OrderedDict()


def with_earlier_turns(store: Store, run: RunState) -> RunState:
    """Put before a loaded run's messages those that its model had from earlier turns."""
    if run.start.after:
        records = Records(store)
        records.add_kept_by(run.annotations)
        conversation = Conversation.load(records, run.start.after, run.start.manifest.get("mask"))
        run.continue_from(conversation.earlier_for(run.id))
    return run


def call_key(tool: str, arguments: object) -> Hashable:
    return tool, hashable(arguments)


def refused_by(call: Call) -> Verdict:
    """Say whose no a denial was: the user's, or an operator's."""
    return "confirm" if call.asked and call.asked.verdict == "confirm" else "ask"


def _place(run: RunState) -> Json:
    return without_empty(run=run.id, turn=run.start.turn)


def _name(call: Call) -> tuple[str, str]:
    return call.intent.run_id if call.intent else "", call.id


def _without_keys(originals: dict[str, str]) -> dict[str, str]:
    return {name: one for name, one in originals.items() if not name.startswith("KEY_")}


def _lasting(messages: Sequence[Message]) -> list[Message]:
    return [one for one in messages if not isinstance(one, Notice | Recollection)]


def _results_so_far(step: Step) -> list[Message]:
    """Give each call of an unfinished step a result, as providers want."""
    return [
        call.shown
        if call.last.result and not call.last.result.again
        else ToolResult(
            call.id, call.tool, _WAITS, False, call.decided.get("provider_id"), step=step.number
        )
        for call in step.calls
        if "instead_of" not in call.decided
    ]


def _carried(message: Message, run: str, part: int) -> Message:
    """Mark a message with its run, and make its call ids unique, as providers want."""
    if message.run:
        return message

    def renamed(part_of_call: ToolCall | ToolResult, id: str) -> Json:
        # A call that is shown a second time cannot have its provider's id again.
        name = "id" if isinstance(part_of_call, ToolCall) else "call_id"
        return {name: wire_id(run, id, part), **({"provider_id": None} if part else {})}

    if isinstance(message, AssistantMessage):
        calls = tuple(replace(call, **renamed(call, call.id)) for call in message.calls)
        return replace(message, calls=calls, run=run, opaque=None if part else message.opaque)
    if isinstance(message, ToolResult):
        return replace(message, **renamed(message, message.call_id), run=run)
    return replace(message, run=run)


def copied_calls(start: RunStarted) -> Iterator[Call]:
    """Yield the calls among the messages that a run's first event holds."""
    made: list[Json] = [call for turn in start.earlier for call in turn.get("calls", ())]
    arguments: dict[str, Json] = {}
    for one in map(restored, start.history.get("messages", ())):
        if isinstance(one, AssistantMessage):
            arguments = {call.id: call.arguments for call in one.calls}
        elif isinstance(one, ToolResult):
            given = arguments.get(one.call_id, {})
            made.append(
                {"tool": one.tool, "arguments": given, "result": one.value, "failed": one.failed}
            )
    for call in made:
        result = CallResult(
            call="", status="error" if call["failed"] else "ok", value=call["result"]
        )
        yield Call(
            0, {"id": "", "tool": call["tool"], "arguments": call["arguments"]}, result=result
        )
