"""What a local decision acted on: words of the request, and fields of results.

Only what is traced or shared word for word is named. That shows no cause.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from tellwhy.events.derived_reasons import all_of, part
from tellwhy.events.event import without_empty
from tellwhy.events.explanation import Source
from tellwhy.events.messages import Message, ToolResult, UserMessage
from tellwhy.events.model_protocol import ToolSpec
from tellwhy.findings.tool_verbs import named_in, of_tool, words_of
from tellwhy.models.local.draft_checks import Draft, this_turn
from tellwhy.models.local.quotes import Span, Words, is_number, quote
from tellwhy.provenance.normalize import normalize
from tellwhy.text.display import clip
from tellwhy.text.json_text import Json, as_text, flatten
from tellwhy.text.placeholders import PLACEHOLDER
from tellwhy.text.tokenize import WORD, keywords, sentences

_MOST_QUOTES = 2
_MOST_FIELDS = 3
_LONGEST_FIELD = 60  # characters


class _Lead(NamedTuple):
    """How a clause on some values begins."""

    code: str
    tool: str | None = None
    turn: int | None = None
    formula: str | None = None


def of_call(
    tool: ToolSpec, draft: Draft, messages: Sequence[Message], *, is_goal: bool
) -> list[Json]:
    """Return clauses on the words that speak of a tool, and on where a draft's values stand.

    With `is_goal` the tool was scored against the request, which is then quoted in any case.
    """
    request, values = this_turn(messages)[0].text, dict(flatten(draft.arguments))
    places = [*_about(tool, request)]
    said: list[Json] = []
    fields: dict[_Lead, list[str]] = defaultdict(list)
    others: dict[_Lead, list[str]] = defaultdict(list)
    for path, source in draft.sources.items():
        if source.kind in ("none", "composed"):  # the place is that of a near miss
            continue
        if source.formula:
            others[_Lead("formula", formula=source.formula)].append(path)
        elif source.origin == "tool":
            fields[_returned_by(source)].append(_field(source.field, source.quote or ""))
        elif source.origin == "instructions":
            others[_Lead("instructions")].append(path)
        elif source.origin == "memory":  # not quoted, so that forgetting it leaves no copy here
            others[_Lead("memory")].append(path)
        elif source.origin == "user":
            if not (source.run or source.step) and (place := _place(source, values[path], request)):
                places.append(place)
            elif (clause := _said_elsewhere(source, values[path], messages)) not in said:
                said.append(clause)
    quoted = _sentences_at(request, places) or ([quote(request)] if is_goal else [])
    leads = [*fields.items(), *others.items()][:3]
    return [
        *([part("request_says", quotes=quoted)] if quoted else []),
        *said[:_MOST_QUOTES],
        *(part(**without_empty(**lead._asdict()), named=_few(named)) for lead, named in leads),
    ]


def repeated_in(reply: str, messages: Sequence[Message]) -> Json | None:
    """Name the fields of results that a reply repeats, the latest result first."""
    words, seen = Words(reply), set[Span]()
    fields: dict[str, list[str | Json]] = defaultdict(list)
    for result in reversed(messages):
        if not isinstance(result, ToolResult) or result.failed:
            continue
        for path, value in flatten(result.value):
            if value is None or isinstance(value, bool):
                continue
            if not (shared := words.shared_with(text := as_text(value))):
                continue
            place, (start, end), is_whole = shared
            piece = text if is_whole else text[start:end]
            # One word of a longer text may be there by chance.
            if len(keywords(piece)) >= (1 if is_whole else 2) and place not in seen:
                seen.add(place)
                said: str | Json = _field(path if is_whole else None, piece)
                if path and not is_whole:
                    said = part("in_field", quote=said, field=clip(path, _LONGEST_FIELD))
                fields[result.tool].append(said)
    named = [part("from_tool", named=_few(found), tool=tool) for tool, found in fields.items()]
    return all_of(named[:2]) if named else None


def failure_in(messages: Sequence[Message]) -> Json | None:
    """Quote the error that the model was shown last, if the latest call did not succeed."""
    last = latest_result(messages)
    if not (last and last.failed):
        return None
    match last.value:
        case {"error": {"message": str(problem)}}:
            quoted = quote(problem, length=120)
            return part("error", tool=last.tool, quote=quoted, error=clip(problem, 240))
    return part("failed", tool=last.tool)


def latest_result(messages: Sequence[Message]) -> ToolResult | None:
    return next((one for one in reversed(this_turn(messages)) if isinstance(one, ToolResult)), None)


def _about(tool: ToolSpec, request: str) -> Iterator[Span]:
    """Yield a word of the sentence that shares most with a tool's name, or else its summary."""
    request = normalize(PLACEHOLDER.sub(lambda found: " " * len(found[0]), request))
    name = keywords(" ".join(words_of(tool.name)))
    summary = keywords(tool.description.partition("\n")[0])

    def overlap(span: Span) -> tuple[int, int]:
        text = request[slice(*span)]
        # 退款 shares no word with `refund`, and names the same action.
        in_name = len(name & keywords(text)) + len(of_tool(tool.name) & named_in(text))
        return in_name, len(summary & keywords(text))

    if (best := max(sentences(request), key=overlap, default=None)) and any(overlap(best)):
        yield max((word.span() for word in WORD.finditer(request, *best)), key=overlap)


def _place(source: Source, value: Any, text: str) -> Span | None:
    """Find a value in a message, among the words that the tracer quoted around it."""
    around = (source.quote or "").strip("…")
    if not around or (at := text.find(around)) < 0:
        return None
    shared = None if source.kind == "derived" else Words(around).shared_with(as_text(value))
    start, end = shared[0] if shared else (0, len(around))
    return at + start, at + end


def _sentences_at(text: str, places: Iterable[Span]) -> list[str]:
    """Quote the first few places by their sentences, in the order of the text."""
    spans, quotes = sentences(text), dict[Span, str]()
    for start, end in places:
        touched = [span for span in spans if span[0] < end and start < span[1]]
        if not touched or any(text[start:end] in one for one in quotes.values()):
            continue
        first, last = touched[0][0], touched[-1][1]
        quoted = quote(text[first:last], (max(start - first, 0), end - first))
        if quoted not in quotes.values() and len(quotes) < _MOST_QUOTES:
            quotes[start, end] = quoted
    return [quoted for _, quoted in sorted(quotes.items())]


def _said_elsewhere(source: Source, value: Any, messages: Sequence[Message]) -> Json:
    """Quote an earlier turn, or a person's note. If that was cut from the context, the source."""
    earlier = (one.text for one in reversed(messages) if isinstance(one, UserMessage))
    found = (
        quoted
        for text in earlier
        if not source.step and (place := _place(source, value, text))
        for quoted in _sentences_at(text, [place])
    )
    code = "person_added" if source.step else "earlier_message"
    return part(code, quote=next(found, None) or quote(source.quote or as_text(value)))


def _returned_by(source: Source) -> _Lead:
    code = "returned_in_turn" if source.turn else "returned_earlier" if source.run else "returned"
    return _Lead(code, source.tool, source.turn)


def _field(path: str | None, text: str) -> str:
    shown = text if is_number(text) else quote(text, length=_LONGEST_FIELD)
    return f"{clip(path, _LONGEST_FIELD)} {shown}" if path else shown


def _few(named: Sequence[str | Json]) -> list[str | Json]:
    distinct = [one for at, one in enumerate(named) if one not in named[:at]]
    more = len(distinct) - _MOST_FIELDS
    return [*distinct[:_MOST_FIELDS], part("more", count=more)] if more > 0 else distinct
