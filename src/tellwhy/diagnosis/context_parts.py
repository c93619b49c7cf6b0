"""A step's context as parts that can be taken out: sentences, and the fields of results."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any

from tellwhy.events.event import without_empty
from tellwhy.events.messages import AssistantMessage, Message, Recollection, ToolResult, UserMessage
from tellwhy.events.model_protocol import Request
from tellwhy.text.json_text import Json, dumps
from tellwhy.text.tokenize import sentences

# Providers reject an empty message, and a call without its result.
_NOTHING = "…"
_INSTRUCTIONS = -1  # their place, before the first message
_GONE = object()

Span = tuple[int, int]
Path = tuple[int | str | Span, ...]  # a message, then keys and indexes, then maybe a sentence


@dataclass(frozen=True, slots=True)
class Part:
    path: Path
    text: str


@dataclass(frozen=True, slots=True)
class _Whole:
    """A memory, which is taken out whole or not at all."""

    text: str


class Context:
    def __init__(self, request: Request) -> None:
        self._request = request
        self.messages = request.messages
        self._contents: dict[int, Any] = {_INSTRUCTIONS: request.instructions}
        self._places: dict[int, Json] = {_INSTRUCTIONS: {"kind": "instructions"}}
        for at, message in enumerate(request.messages):
            place = without_empty(step=message.step or None, run=message.run)
            if isinstance(message, ToolResult):
                self._contents[at] = message.value
                self._places[at] = place | {"kind": "tool", "tool": message.tool}
            elif isinstance(message, Recollection):
                self._contents[at] = {one["id"]: _Whole(one["text"]) for one in message.memories}
                self._places[at] = {"kind": "memory"}
            elif not isinstance(message, AssistantMessage):
                self._contents[at] = message.text
                kind = "user" if isinstance(message, UserMessage) else "notice"
                self._places[at] = place | {"kind": kind}
        self.parts = [part for at, value in self._contents.items() for part in _parts(value, (at,))]

    def without(self, parts: Collection[Part]) -> Request:
        gone = {part.path for part in parts}
        touched = {path[0] for path in gone}
        left = {
            at: _remainder(self._contents[at], (at,), gone)
            for at in self._contents
            if at in touched
        }
        instructions = left.get(_INSTRUCTIONS, self._request.instructions)
        return replace(
            self._request,
            instructions="" if instructions is _GONE else instructions,
            messages=[
                _with_content(message, left[at]) if at in left else message
                for at, message in enumerate(self._request.messages)
            ],
        )

    def place(self, parts: Sequence[Part]) -> Json:
        """Return where these parts stand, if that is one place."""
        first, *others = (part.path for part in parts)
        if any(path[0] != first[0] for path in others):
            return {"kind": "several"}
        keys = (key for key in first[1:] if not isinstance(key, tuple))
        field = "".join(f"[{key}]" if isinstance(key, int) else f".{key}" for key in keys)
        assert isinstance(first[0], int)
        place = self._places[first[0]]
        return place if others else place | without_empty(field=field.lstrip("."))


def halves(parts: Sequence[Part]) -> tuple[Sequence[Part], Sequence[Part]]:
    """Split parts between messages if there are several, else between fields, else sentences."""
    first, last = parts[0].path, parts[-1].path
    depth = next(at for at, (a, b) in enumerate(zip(first, last, strict=False)) if a != b)
    edges = [
        at for at in range(1, len(parts)) if parts[at].path[depth] != parts[at - 1].path[depth]
    ]
    middle = edges[(len(edges) - 1) // 2]
    return parts[:middle], parts[middle:]


def _parts(value: Any, path: Path) -> Iterator[Part]:
    if isinstance(value, dict | list) and value:
        for key, item in _items(value):
            yield from _parts(item, (*path, key))
    elif isinstance(value, str) and (len(spans := sentences(value)) > 1 or len(path) == 1):
        yield from (Part((*path, span), value[span[0] : span[1]]) for span in spans)
    elif isinstance(value, _Whole):
        yield Part(path, value.text)
    else:
        name = f"{dumps(path[-1])}: " if isinstance(path[-1], str) else ""
        yield Part(path, name + dumps(value))


def _remainder(value: Any, path: Path, gone: set[Path]) -> Any:
    if path in gone:
        return _GONE
    if isinstance(value, dict | list) and value:
        left = ((key, _remainder(item, (*path, key), gone)) for key, item in _items(value))
        kept = {key: item for key, item in left if item is not _GONE}
        return (kept if isinstance(value, dict) else list(kept.values())) or _GONE
    if isinstance(value, str) and (cuts := [s for s in sentences(value) if (*path, s) in gone]):
        between = pairwise([(0, 0), *cuts, (len(value), 0)])
        pieces = (value[end:start].lstrip(" ") for (_, end), (start, _) in between)
        return "".join(pieces).strip() or _GONE
    return value


def _items(value: dict[str, Any] | list[Any]) -> Iterator[tuple[str | int, Any]]:
    yield from value.items() if isinstance(value, dict) else enumerate(value)


def _with_content(message: Message, content: Any) -> Message:
    if isinstance(message, Recollection):
        left = (one for one in message.memories if content is not _GONE and one["id"] in content)
        return replace(message, memories=tuple(left))
    content = _NOTHING if content is _GONE else content
    if isinstance(message, ToolResult):
        return replace(message, value=content)
    return replace(message, text=content)
