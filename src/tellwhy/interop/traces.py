"""From a trace's spans to a transcript.

The model's spans tell what was said and called. The tools' spans add how each call went, or stand
in where the messages are missing. No root span is trusted to show a failure.
"""

from collections import Counter, defaultdict
from datetime import UTC, datetime, timedelta
from itertools import islice

from tellwhy.core.events import present, stamp
from tellwhy.core.jsontext import Json
from tellwhy.interop import vocabularies as says
from tellwhy.interop.messages import Conversation, structured
from tellwhy.interop.otlp import Span
from tellwhy.interop.transcript import Transcript, Turn, Use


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
    for role, take in (("model", story.asked), ("tool", story.ran)):
        for span in spans:
            if says.role_of(span) == role:
                take(span)
    acting = next((span for span in spans if says.role_of(span) in ("model", "tool")), spans[0])
    around = [span for span in spans if span.start <= acting.start and span.end >= acting.end]
    named = next(filter(None, map(says.agent_name, reversed(around))), None)
    children = (_run(inside, span.id, f"{name}/{span.id}") for span in spans if span.id in inside)
    return Transcript(
        "otlp",
        story.turns,
        external_id=name,
        agent=named or acting.service,
        tools=list(story.tools.values()),
        earlier=story.earlier,
        error=says.error_of(spans[0]) if says.role_of(spans[0]) in ("agent", None) else None,
        started=_time(spans[0].start),
        ended=_time(max(span.end for span in spans)),
        children=list(filter(None, children)),
    )


class _Story:
    def __init__(self) -> None:
        self.turns: list[Turn] = []
        self.earlier: list[Turn] = []
        self.tools: dict[str, Json] = {}
        self._heard: Counter[tuple[str, str]] = Counter()
        self._uses: dict[str, list[Use]] = defaultdict(list)  # by tool
        self._open: list[Use] = []  # without a result so far
        self._known: set[str | None] = set()  # the ids of calls
        self._timed: set[int] = set()  # the uses that a span has described

    def asked(self, span: Span) -> None:
        self.tools |= {tool["name"]: tool for tool in says.tools(span)}
        request, reply = Conversation(), Conversation()
        # A request that goes on from a stored response holds results without their calls.
        request.expect([Use(use.tool, use.id) for use in self._open])
        request.add_all(says.inputs(span))
        reply.add_all(says.outputs(span))
        self._take_news(request)
        said = [turn for turn in reply.turns if turn.role == "assistant"]
        turn = Turn(
            "assistant",
            "\n".join(one.text for one in said if one.text),
            [use for one in said for use in one.uses],
            error=None if said else says.error_of(span),
            time=_time(span.end),
            facts=(said[0].facts if said else {}) | says.measures(span),
        )
        turn.facts |= present(duration_ms=_milliseconds(span))
        told = any(one.text or one.uses for one in request.turns) or bool(request.uses)
        turn.withheld = not (told and (turn.text or turn.uses)) or any(one.withheld for one in said)
        self._add(turn)

    def ran(self, span: Span) -> None:
        use = self._use_for(span)
        self._timed.add(id(use))
        error, result = says.error_of(span), says.tool_result(span)
        use.ended, use.failed = True, use.failed or error is not None
        use.time, use.duration_ms = _time(span.start), _milliseconds(span)
        if not use.answered and (result is not None or error):
            use.result = error if result is None else result

    def _use_for(self, span: Span) -> Use:
        """Clocks differ, so the time only decides between calls that are otherwise alike."""
        tool, named, given = says.tool_name(span), says.call_id(span), says.tool_arguments(span)
        began = _time(span.start) or "9"
        times = ((at, self.turns[at].time) for at in reversed(range(len(self.turns))))
        at = next((at for at, time in times if time and time <= began), -1)
        last = self.turns[at] if at >= 0 else None
        free = [use for use in self._uses[tool] if id(use) not in self._timed]
        latest = {id(use) for use in last.uses} if last and free else ()
        near = [use for use in free if id(use) in latest]
        alike = (u for u in (*near, *free) if _same_arguments(structured(u.arguments), given))
        fitting = (
            [use for use in free if named and use.id == named]
            or [*islice(alike, 1)]
            or near
            or [use for use in free if not (named and use.id)]
        )
        if fitting:
            return fitting[0]
        if not last or not last.facts or last.text or last.error is not None or not last.withheld:
            last = Turn("assistant", withheld=True, time=_time(span.start))
            self.turns.insert(at + 1 if at >= 0 else len(self.turns), last)
        last.uses.append(Use(tool, named, given))
        return last.uses[-1]

    def _add(self, turn: Turn) -> None:
        self.turns.append(turn)
        for use in turn.uses:
            self._uses[use.tool].append(use)
            self._known.add(use.id)
        self._open += (use for use in turn.uses if not use.answered)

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
        seen, earlier = Counter[tuple[str, str]](), {id(turn) for turn in self.earlier}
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
        shown: dict[tuple[str | None, str], list[Use]] = defaultdict(list)
        for use in request.uses:
            shown[use.id, use.tool] += [use] * use.answered
        for use in reversed(self._open):
            if same := shown[use.id, use.tool]:
                answer = same.pop()
                use.result, use.failed = answer.result, answer.failed
                use.answered = use.ended = True
        self._open = [use for use in self._open if not use.answered]


def _same_arguments(called: object, given: object) -> bool:
    """LangChain leaves out the name of a tool's only argument."""
    only = list(called.values()) if isinstance(called, dict) else []
    return called == given or [str(value) for value in only] == [given]


def _ancestors(span: Span, by_id: dict[str, Span]) -> list[Span]:
    """Nearest first."""
    found: list[Span] = []
    while span.parent and span.parent in by_id and len(found) < 200:
        found.append(span := by_id[span.parent])
    return found


def _time(nanoseconds: int) -> str | None:
    moment = datetime(1970, 1, 1, tzinfo=UTC) + timedelta(microseconds=nanoseconds // 1000)
    return stamp(moment) if nanoseconds else None


def _milliseconds(span: Span) -> float | None:
    return round((span.end - span.start) / 1e6, 2) if 0 < span.start <= span.end else None
