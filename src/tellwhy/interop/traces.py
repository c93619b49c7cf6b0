"""From a trace's spans to a transcript.

The model's spans tell what was said and called. No root span is trusted to show a failure.
"""

from collections import Counter, defaultdict

from tellwhy.core.events import present
from tellwhy.core.jsontext import Json
from tellwhy.interop import vocabularies as says
from tellwhy.interop.messages import Conversation
from tellwhy.interop.otlp import Span
from tellwhy.interop.tool_spans import with_tool_spans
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
        self._open: dict[tuple[str | None, str], list[Use]] = defaultdict(list)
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
        turn.facts |= present(duration_ms=says.milliseconds(span))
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
