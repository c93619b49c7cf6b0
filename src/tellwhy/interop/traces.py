"""From a trace's spans to a transcript.

The model's spans tell what was said and called. The tools' spans add how each call went, or stand
in where the messages are missing. No root span is trusted to show a failure.
"""

from collections import Counter, defaultdict
from datetime import UTC, datetime, timedelta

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
    if "model" not in roles and (owner or not roles & {"tool", "agent"}):
        return None
    story = _Story()
    for span in spans:
        if says.role_of(span) == "model":
            story.asked(span)
        elif says.role_of(span) == "tool":
            story.ran(span)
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
        self._uses: list[Use] = []
        self._timed: set[int] = set()  # the uses that a span has described

    def asked(self, span: Span) -> None:
        self.tools |= {tool["name"]: tool for tool in says.tools(span)}
        request, reply = Conversation(), Conversation()
        # A request that goes on from a stored response holds results without their calls.
        request.expect([Use(use.tool, use.id) for use in self._uses if not use.answered])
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
        self.turns.append(turn)
        self._uses += turn.uses

    def ran(self, span: Span) -> None:
        use = self._use_for(span)
        self._timed.add(id(use))
        error, result = says.error_of(span), says.tool_result(span)
        use.ended, use.failed = True, use.failed or error is not None
        use.time, use.duration_ms = _time(span.start), _milliseconds(span)
        if not use.answered and (result is not None or error):
            use.result = error if result is None else result

    def _use_for(self, span: Span) -> Use:
        tool, named, given = says.tool_name(span), says.call_id(span), says.tool_arguments(span)
        last = next((turn for turn in reversed(self.turns) if turn.role == "assistant"), None)
        free = [use for use in (last.uses if last else ()) if id(use) not in self._timed]
        same = [use for use in free if use.tool == tool]
        fitting = (
            [use for use in free if named and use.id == named]
            or [use for use in same if _same_arguments(structured(use.arguments), given)]
            or same
        )
        if fitting:
            return fitting[0]
        if not last or last.text or last.error is not None or not last.facts:
            self.turns.append(last := Turn("assistant", withheld=True, time=_time(span.start)))
        last.uses.append(Use(tool, named, given))
        self._uses.append(last.uses[-1])
        return last.uses[-1]

    def _take_news(self, request: Conversation) -> None:
        """Each request repeats the ones before it."""
        turns = request.turns
        if not self.turns:
            spoke = max((at + 1 for at, t in enumerate(turns) if t.role == "assistant"), default=0)
            self.earlier = [turn for turn in turns[:spoke] if turn.role != "system"]
            turns = [turn for at, turn in enumerate(turns) if at >= spoke or turn.role == "system"]
            self._heard.update((turn.role, turn.text) for turn in self.earlier)
        seen = Counter[tuple[str, str]]()
        for turn in request.turns:
            seen[key := (turn.role, turn.text)] += 1
            if turn.role != "assistant" and seen[key] > self._heard[key] and turn in turns:
                self._heard[key] += 1
                self.turns.append(turn)
        shown = [use for use in request.uses if use.answered]
        for use in reversed([use for use in self._uses if not use.answered]):
            for at in reversed(range(len(shown))):
                if shown[at].id == use.id and shown[at].tool == use.tool:
                    use.result, use.failed = shown[at].result, use.failed or shown[at].failed
                    use.answered = use.ended = True
                    del shown[at]
                    break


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
