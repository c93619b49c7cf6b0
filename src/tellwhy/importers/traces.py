"""Read a trace's spans into a transcript.

The model's spans tell what was said and called, and the tools' how each call went. No root span
is trusted to show a failure.
"""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Iterator
from itertools import accumulate

from tellwhy.cel.values import hashable
from tellwhy.events.event import without_empty
from tellwhy.importers import adk_spans, semconv, smolagents_spans
from tellwhy.importers.chat_logs import Conversation
from tellwhy.importers.nested_spans import ancestors, without_repeats
from tellwhy.importers.otlp import Span
from tellwhy.importers.transcript import ImportedCall, OpenCalls, Transcript, Turn, structured
from tellwhy.text.json_text import Json

_NEVER = "9"  # after any time


def read_trace(spans: list[Span], format: str = "otlp") -> Transcript | None:
    """Read one trace, unless no model or tool took part. A sub-agent becomes a child."""
    spans = [*map(smolagents_spans.translated, adk_spans.translated(spans))]
    spans.sort(key=lambda span: (span.start, span.end))
    by_id = {span.id: span for span in spans}
    inside: dict[str, list[Span]] = defaultdict(list)
    for span in without_repeats(spans):
        tool = next((one for one in ancestors(span, by_id) if semconv.role_of(one) == "tool"), None)
        inside[tool.id if tool else ""].append(span)
    return _run(inside, "", spans[0].trace, format)


def _run(inside: dict[str, list[Span]], owner: str, name: str, format: str) -> Transcript | None:
    spans = inside.pop(owner, [])
    roles = {semconv.role_of(span) for span in spans}
    acted = roles >= {"tool", "agent"} if owner else roles & {"tool", "agent"}
    if "model" not in roles and not acted:
        return None
    builder = _TurnBuilder()
    for span in spans:
        if semconv.role_of(span) == "model":
            builder.add_model_span(span)
    acting = next((span for span in spans if semconv.role_of(span) in ("model", "tool")), spans[0])
    around = [span for span in spans if span.start <= acting.start and span.end >= acting.end]
    named = next(filter(None, map(semconv.agent_name, reversed(around))), None)
    tools = [span for span in spans if semconv.role_of(span) == "tool"]
    children = (_run(inside, s.id, f"{name}/{s.id}", format) for s in spans if s.id in inside)
    return Transcript(
        format,
        _with_tool_spans(builder.turns, tools),
        external_id=name,
        agent=named or acting.service,
        tools=list(builder.tools.values()),
        earlier=builder.earlier,
        error=semconv.error_of(spans[0]) if semconv.role_of(spans[0]) in ("agent", None) else None,
        started=semconv.time_of(spans[0].start),
        ended=semconv.time_of(max(span.end for span in spans)),
        children=list(filter(None, children)),
        answer=smolagents_spans.final_answer(tools),
        unread=sorted(builder.unread),
    )


class _TurnBuilder:
    def __init__(self) -> None:
        self.turns: list[Turn] = []
        self.earlier: list[Turn] = []
        self.tools: dict[str, Json] = {}
        self.unread: set[str] = set()
        self._added: Counter[tuple[str, str]] = Counter()
        self._known: set[str | None] = set()  # the ids of calls
        # The calls without a result so far, by id and tool, and those tools by id.
        self._open: dict[tuple[str | None, str], list[ImportedCall]] = defaultdict(list)
        self._awaited: dict[str | None, str] = {}

    def add_model_span(self, span: Span) -> None:
        # A request that goes on from a stored response holds results without their calls.
        request, reply = Conversation(self._awaited), Conversation()
        request.add_all(semconv.inputs(span), skipping=True)
        reply.add_all(semconv.outputs(span), skipping=True)
        self.tools |= {tool["name"]: tool for tool in semconv.tools(span) + request.tools}
        self.unread |= request.unread | reply.unread
        self._add_new_turns(request)
        said = [turn for turn in reply.turns if turn.role == "assistant"]
        turn = Turn(
            "assistant",
            "\n".join(one.text for one in said if one.text),
            [call for one in said for call in one.calls],
            error=None if said else semconv.error_of(span),
            time=semconv.time_of(span.end),
            usage=(said[0].usage if said else {}) | semconv.usage(span),
        )
        turn.usage |= without_empty(duration_ms=semconv.milliseconds(span))
        has_input = any(one.text or one.calls for one in request.turns) or bool(request.calls)
        is_whole = has_input and (turn.text or turn.calls) and not request.unread
        turn.withheld = not is_whole or any(one.withheld for one in said)
        self._add(turn)

    def _add(self, turn: Turn) -> None:
        self.turns.append(turn)
        for call in turn.calls:
            self._known.add(call.id)
            if not call.answered:
                self._open[call.id, call.tool].append(call)
                self._awaited[call.id] = call.tool

    def _add_new_turns(self, request: Conversation) -> None:
        """Add the new turns. A request repeats earlier ones, even if their span is lost."""
        turns, first = request.turns, not self.turns
        if first:
            asked = max((at for at, turn in enumerate(turns) if turn.role == "user"), default=0)
            spoke = max((at + 1 for at in range(asked) if turns[at].role == "assistant"), default=0)
            self.earlier = [turn for turn in turns[:spoke] if turn.role != "system"]
            self._added.update((turn.role, turn.text) for turn in self.earlier)
            self._known.update(call.id for turn in self.earlier for call in turn.calls)
        self._add_results(request)
        seen, earlier = Counter[tuple[str, str]](), set(map(id, self.earlier if first else ()))
        has_gap = any(turn.withheld and turn.usage for turn in self.turns[-1:])
        for turn in turns:
            seen[key := (turn.role, turn.text)] += 1
            is_new = turn.role != "assistant" and seen[key] > self._added[key]
            unseen = first or any(call.id and call.id not in self._known for call in turn.calls)
            if is_new:
                self._added[key] += 1
            is_untraced_reply = turn.role == "assistant" and unseen and id(turn) not in earlier
            if is_new or (is_untraced_reply and not has_gap):
                self._add(turn)

    def _add_results(self, request: Conversation) -> None:
        """Give open calls their results, from the end, since a request repeats earlier ones."""
        for answer in reversed(request.calls):
            if answer.answered and (waiting := self._open.get((answer.id, answer.tool))):
                call = waiting.pop()
                call.result, call.failed = answer.result, answer.failed
                call.stated, call.withheld = answer.stated, answer.withheld
                call.answered = call.ended = True
                if not waiting:
                    self._awaited.pop(call.id, None)


def _with_tool_spans(turns: list[Turn], spans: Iterable[Span]) -> list[Turn]:
    timeline = _Timeline(turns)
    for span in sorted(spans, key=lambda span: semconv.time_of(span.start) or _NEVER):
        call = timeline.call_for(span)
        error, result = semconv.error_of(span), semconv.tool_result(span)
        call.ended, call.failed = True, call.failed or error is not None
        call.time, call.duration_ms = semconv.time_of(span.start), semconv.milliseconds(span)
        call.stated |= smolagents_spans.is_final_answer(span)  # which may well tell of a failure
        if not call.answered and (result is not None or error):
            call.result = error if result is None else result
    return timeline.all_turns()


class _Timeline:
    """Matches tool spans, in the order of their start, to the calls of the turns."""

    def __init__(self, turns: list[Turn]) -> None:
        self._passed: list[Turn] = []
        self._last: Turn | None = None  # the latest that is known to precede the span
        # Last first, each with the earliest time from there on: clocks differ.
        soonest = accumulate((turn.time or _NEVER for turn in reversed(turns)), min)
        self._ahead = list(zip(reversed(turns), soonest, strict=True))
        taken = self._taken = set[int]()
        self._waiting = OpenCalls(lambda call: id(call) in taken)
        for turn in turns:
            for call in turn.calls:
                self._waiting.add(call, _keys(call, turn))

    def all_turns(self) -> list[Turn]:
        while self._ahead:
            self._passed.append(self._ahead.pop()[0])
        return self._passed

    def call_for(self, span: Span) -> ImportedCall:
        """Find or add a span's call. The time only decides between calls that are alike."""
        tool, named = semconv.tool_name(span), semconv.call_id(span)
        given, began = semconv.tool_arguments(span), semconv.time_of(span.start)
        while self._ahead and _NEVER != self._ahead[-1][1] <= (began or _NEVER):
            self._last = self._ahead.pop()[0]
            self._passed.append(self._last)
        near, alike = id(self._last), hashable(given)
        keys = [(tool, near, "given", alike), (tool, "given", alike), (tool, near)]
        keys = [(tool, "id", named), *keys, (tool, "id", None)] if named else [*keys, (tool,)]
        if call := self._waiting.earliest(*keys):
            self._taken.add(id(call))
            return call
        call = ImportedCall(tool, named, given)
        if self._last and smolagents_spans.CALLED_BY_CODE in span.attributes:
            self._last.calls.append(call)
        else:
            self._turn_for_unmatched(began).calls.append(call)
        return call

    def _turn_for_unmatched(self, began: str | None) -> Turn:
        """Return the last request if its reply is not on record, or else a new turn."""
        last = self._last
        if last and last.usage and last.withheld and not last.text and last.error is None:
            return last
        turn = Turn("assistant", withheld=True, time=began)
        (self._passed if last else self.all_turns()).append(turn)
        self._last = turn
        return turn


def _keys(call: ImportedCall, turn: Turn) -> Iterator[Hashable]:
    yield from ((call.tool,), (call.tool, id(turn)), (call.tool, "id", call.id))
    spellings = [arguments := structured(call.arguments)]
    if isinstance(arguments, dict) and len(arguments) == 1:
        spellings += map(str, arguments.values())  # LangChain leaves out an only argument's name
    for alike in map(hashable, spellings):
        yield from ((call.tool, "given", alike), (call.tool, id(turn), "given", alike))
