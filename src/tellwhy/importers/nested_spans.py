"""Keep one span for each request to a model, though several layers may each have traced it."""

from collections import defaultdict

from tellwhy.importers import semconv
from tellwhy.importers.chat_logs import Conversation
from tellwhy.importers.otlp import Span

_USAGE = ("gen_ai.usage.", "llm.token_count.", "llm.cost.", "operation.cost")

_Placed = dict[int, Span]  # by their positions in the trace


def ancestors(span: Span, by_id: dict[str, Span]) -> list[Span]:
    """List a span's ancestors, nearest first."""
    found: list[Span] = []
    while span.parent and span.parent in by_id and len(found) < 200:
        found.append(span := by_id[span.parent])
    return found


def without_repeats(spans: list[Span]) -> list[Span]:
    by_id = {span.id: span for span in spans}
    models = {at: ancestors(s, by_id) for at, s in enumerate(spans) if _is_model(s)}
    inside: dict[str | None, _Placed] = defaultdict(dict)  # by the model span around them
    for at in sorted(models, key=lambda at: len(models[at]), reverse=True):
        # What a tool or another agent asks in the meantime is a request of its own.
        above = next(filter(semconv.role_of, models[at]), None)
        requests = _requests(at, spans[at], inside.pop(spans[at].id, {}))
        inside[above.id if above and _is_model(above) else None] |= requests
    kept = {at: span for at, span in enumerate(spans) if at not in models}
    for requests in inside.values():
        kept |= requests
    return [kept[at] for at in sorted(kept)]


def _requests(at: int, outer: Span, inner: _Placed) -> _Placed:
    """Return the distinct requests among a model span and those inside it."""
    if not inner:
        return {at: outer}
    replies = {place: _reply(span) for place, span in inner.items()}
    direct = [place for place, span in inner.items() if span.parent == outer.id and replies[place]]
    if not (reply := _reply(outer)) or len(direct) > 1:  # it only wraps them
        shared = outer.attributes if len(inner) == 1 else {}
        return {
            place: span._replace(parent=outer.parent, attributes=shared | span.attributes)
            for place, span in inner.items()
        }
    repeats = [place for place in inner if place in direct or replies[place] in (None, reply)]
    if repeats and "input_tokens" not in semconv.usage(outer):
        counted = {k: v for k, v in inner[max(repeats)].attributes.items() if k.startswith(_USAGE)}
        outer = outer._replace(attributes=counted | outer.attributes)
    return {at: outer} | {place: span for place, span in inner.items() if place not in repeats}


def _is_model(span: Span) -> bool:
    return semconv.role_of(span) == "model"


def _reply(span: Span) -> tuple[str, list[str]] | None:
    """Return a span's reply in a form that is the same in every vocabulary."""
    if not (outputs := semconv.outputs(span)):
        return None
    reply = Conversation()
    reply.add_all(outputs, skipping=True)
    return "".join(turn.text for turn in reply.turns).strip(), [call.tool for call in reply.calls]
