"""Read a trace's spans into a transcript.

The model's spans tell what was said and called, and the tools' how each call went. No root span
is trusted to show a failure.
"""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Iterator
from itertools import accumulate

from tellwhy.cel.values import hashable
from tellwhy.events.event import without_empty
from tellwhy.importers import semconv as says
from tellwhy.importers.chat_logs import Conversation
from tellwhy.importers.otlp import Span
from tellwhy.importers.transcript import ImportedCall, Transcript, Turn, Waiting, structured
from tellwhy.text.json_text import Json


def read_trace(spans: list[Span]) -> Transcript | None:
    """None if no model or tool took part. An agent that a tool ran becomes a child."""
    spans = sorted(spans, key=lambda span: (span.start, span.end))
    by_id = {span.id: span for span in spans}
    inside: dict[str, list[Span]] = defaultdict(list)
    for span in spans:
        above = _ancestors(span, by_id)
        tool = next((one for one in above if says.role_of(one) == "tool"), None)
        # Two instrumentations may both describe one request.
        twice = says.role_of(span) == "model" and any(
            says.role_of(one) == "model" and says.outputs(one) for one in above[:1]
        )
        if not twice:
            inside[tool.id if tool else ""].append(span)
    return _run(inside, "", spans[0].trace)


def _run(inside: dict[str, list[Span]], owner: str, name: str) -> Transcript | None:
    spans = inside.pop(owner, [])
    roles = {says.role_of(span) for span in spans}
    acted = roles >= {"tool", "agent"} if owner else roles & {"tool", "agent"}
    if "model" not in roles and not acted:
        return None
    story = _Story()
    for span in spans:
        if says.role_of(span) == "model":
            story.asked(span)
    acting = next((span for span in spans if says.role_of(span) in ("model", "tool")), spans[0])
    around = [span for span in spans if span.start <= acting.start and span.end >= acting.end]
    named = next(filter(None, map(says.agent_name, reversed(around))), None)
    children = (_run(inside, span.id, f"{name}/{span.id}") for span in spans if span.id in inside)
    return Transcript(
        "otlp",
        with_tool_spans(story.turns, (span for span in spans if says.role_of(span) == "tool")),
        external_id=name,
        agent=named or acting.service,
        tools=list(story.tools.values()),
        earlier=story.earlier,
        error=says.error_of(spans[0]) if says.role_of(spans[0]) in ("agent", None) else None,
        started=says.began(spans[0]),
        ended=says.time_of(max(span.end for span in spans)),
        children=list(filter(None, children)),
    )


class _Story:
    def __init__(self) -> None:
        self.turns: list[Turn] = []
        self.earlier: list[Turn] = []
        self.tools: dict[str, Json] = {}
        self._heard: Counter[tuple[str, str]] = Counter()
        self._known: set[str | None] = set()  # the ids of calls
        # The calls without a result so far, by id and tool, and those tools by id.
        self._open: dict[tuple[str | None, str], list[ImportedCall]] = defaultdict(list)
        self._awaited: dict[str | None, str] = {}

    def asked(self, span: Span) -> None:
        self.tools |= {tool["name"]: tool for tool in says.tools(span)}
        # A request that goes on from a stored response holds results without their calls.
        request, reply = Conversation(self._awaited), Conversation()
        request.add_all(says.inputs(span))
        reply.add_all(says.outputs(span))
        self._take_news(request)
        said = [turn for turn in reply.turns if turn.role == "assistant"]
        turn = Turn(
            "assistant",
            "\n".join(one.text for one in said if one.text),
            [use for one in said for use in one.uses],
            error=None if said else says.error_of(span),
            time=says.time_of(span.end),
            facts=(said[0].facts if said else {}) | says.measures(span),
        )
        turn.facts |= without_empty(duration_ms=says.milliseconds(span))
        told = any(one.text or one.uses for one in request.turns) or bool(request.uses)
        turn.withheld = not (told and (turn.text or turn.uses)) or any(one.withheld for one in said)
        self._add(turn)

    def _add(self, turn: Turn) -> None:
        self.turns.append(turn)
        for use in turn.uses:
            self._known.add(use.id)
            if not use.answered:
                self._open[use.id, use.tool].append(use)
                self._awaited[use.id] = use.tool

    def _take_news(self, request: Conversation) -> None:
        """Each request repeats the ones before it, and so makes up for a span that is missing."""
        turns, first = request.turns, not self.turns
        if first:
            asked = max((at for at, turn in enumerate(turns) if turn.role == "user"), default=0)
            spoke = max((at + 1 for at in range(asked) if turns[at].role == "assistant"), default=0)
            self.earlier = [turn for turn in turns[:spoke] if turn.role != "system"]
            self._heard.update((turn.role, turn.text) for turn in self.earlier)
            self._known.update(use.id for turn in self.earlier for use in turn.uses)
        self._take_results(request)
        seen, earlier = Counter[tuple[str, str]](), set(map(id, self.earlier if first else ()))
        blind = any(turn.withheld and turn.facts for turn in self.turns[-1:])
        for turn in turns:
            seen[key := (turn.role, turn.text)] += 1
            unheard = turn.role != "assistant" and seen[key] > self._heard[key]
            unseen = first or any(use.id and use.id not in self._known for use in turn.uses)
            self._heard[key] += unheard
            if unheard or (
                turn.role == "assistant" and unseen and not blind and id(turn) not in earlier
            ):
                self._add(turn)

    def _take_results(self, request: Conversation) -> None:
        """From the end, since a request also repeats the results that were taken before."""
        for answer in reversed(request.uses):
            if answer.answered and (waiting := self._open.get((answer.id, answer.tool))):
                use = waiting.pop()
                use.result, use.failed = answer.result, answer.failed
                use.answered = use.ended = True
                if not waiting:
                    self._awaited.pop(use.id, None)


def _ancestors(span: Span, by_id: dict[str, Span]) -> list[Span]:
    """Nearest first."""
    found: list[Span] = []
    while span.parent and span.parent in by_id and len(found) < 200:
        found.append(span := by_id[span.parent])
    return found


_NEVER = "9"  # after any time


def with_tool_spans(turns: list[Turn], spans: Iterable[Span]) -> list[Turn]:
    timeline = _Timeline(turns)
    for span in sorted(spans, key=lambda span: says.began(span) or _NEVER):
        use = timeline.use_for(span)
        error, result = says.error_of(span), says.tool_result(span)
        use.ended, use.failed = True, use.failed or error is not None
        use.time, use.duration_ms = says.began(span), says.milliseconds(span)
        if not use.answered and (result is not None or error):
            use.result = error if result is None else result
    return timeline.whole()


class _Timeline:
    """Spans come in the order of their start, so it only ever moves on."""

    def __init__(self, turns: list[Turn]) -> None:
        self._passed: list[Turn] = []
        self._last: Turn | None = None  # the latest that is known to precede the span
        # Last first, each with the earliest time from there on: clocks differ.
        soonest = accumulate((turn.time or _NEVER for turn in reversed(turns)), min)
        self._ahead = list(zip(reversed(turns), soonest, strict=True))
        taken = self._taken = set[int]()
        self._waiting = Waiting(lambda use: id(use) in taken)
        for turn in turns:
            for use in turn.uses:
                self._waiting.add(use, _keys(use, turn))

    def whole(self) -> list[Turn]:
        while self._ahead:
            self._passed.append(self._ahead.pop()[0])
        return self._passed

    def use_for(self, span: Span) -> ImportedCall:
        """The time only decides between calls that are otherwise alike."""
        tool, named, given = says.tool_name(span), says.call_id(span), says.tool_arguments(span)
        began = says.began(span)
        while self._ahead and _NEVER != self._ahead[-1][1] <= (began or _NEVER):
            self._passed.append(last := self._ahead.pop()[0])
            self._last = last
        near, alike = id(self._last), hashable(given)
        keys = [(tool, near, "given", alike), (tool, "given", alike), (tool, near)]
        keys = [(tool, "id", named), *keys, (tool, "id", None)] if named else [*keys, (tool,)]
        if use := self._waiting.earliest(*keys):
            self._taken.add(id(use))
            return use
        use = ImportedCall(tool, named, given)
        self._turn_for_a_stray(began).uses.append(use)
        return use

    def _turn_for_a_stray(self, began: str | None) -> Turn:
        """A request whose reply is not on record may have made the call. Else it is a step."""
        last = self._last
        if last and last.facts and last.withheld and not last.text and last.error is None:
            return last
        turn = Turn("assistant", withheld=True, time=began)
        (self._passed if last else self.whole()).append(turn)
        self._last = turn
        return turn


def _keys(use: ImportedCall, turn: Turn) -> Iterator[Hashable]:
    yield from ((use.tool,), (use.tool, id(turn)), (use.tool, "id", use.id))
    spellings = [arguments := structured(use.arguments)]
    if isinstance(arguments, dict) and len(arguments) == 1:
        spellings += map(str, arguments.values())  # LangChain leaves out an only argument's name
    for alike in map(hashable, spellings):
        yield from ((use.tool, "given", alike), (use.tool, id(turn), "given", alike))
