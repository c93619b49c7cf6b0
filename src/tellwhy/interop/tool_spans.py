"""The tools' spans add how each call went, or stand in where the model's messages are missing."""

from collections.abc import Hashable, Iterable, Iterator
from itertools import accumulate

from tellwhy.cel.values import hashable
from tellwhy.interop import vocabularies as says
from tellwhy.interop.fields import structured
from tellwhy.interop.otlp import Span
from tellwhy.interop.pairing import Waiting
from tellwhy.interop.transcript import Turn, Use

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

    def use_for(self, span: Span) -> Use:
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
        use = Use(tool, named, given)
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


def _keys(use: Use, turn: Turn) -> Iterator[Hashable]:
    yield from ((use.tool,), (use.tool, id(turn)), (use.tool, "id", use.id))
    spellings = [arguments := structured(use.arguments)]
    if isinstance(arguments, dict) and len(arguments) == 1:
        spellings += map(str, arguments.values())  # LangChain leaves out an only argument's name
    for alike in map(hashable, spellings):
        yield from ((use.tool, "given", alike), (use.tool, id(turn), "given", alike))
