"""Reasoning and calls that a server left in the text, for want of the right parser."""

import re
from collections.abc import Callable
from itertools import islice

from tellwhy.events.model_protocol import ProposedCall
from tellwhy.text.json_repair import read_json

_THINK, _THINK_END, _CALL, _CALL_END = "<think>", "</think>", "<tool_call>", "</tool_call>"
_CLOSING = re.compile(_CALL_END)
_THINK_BLOCKS = re.compile(rf"\A(?:\s*{_THINK}.*?{_THINK_END})++", re.DOTALL)
_MOST_TRIES = 8  # of the tags that may end, or hold, one call
_NAME = re.compile(r"""["']name["']\s*:\s*["']([^"']+)""")
_QUOTED = re.compile(r"```.*?```|`[^`\n]*`", re.DOTALL)
_CALL_OR_QUOTED = re.compile(rf"{_CALL}(?=\s*(?:[{{\[]|```|$))|{_QUOTED.pattern}", re.DOTALL)


def without_thinking(text: str) -> str:
    """Remove leading reasoning. Some templates open the block, so only its end is in the reply."""
    before, closed, after = text.partition(_THINK_END)
    if text.lstrip().startswith(_THINK):
        return after.lstrip()
    opened = islice(re.finditer(_CALL, before if closed else ""), _MOST_TRIES)
    in_a_call = any(_read_tagged(text, tag.end())[1] > len(before) for tag in opened)
    mentioned = _THINK in before or in_a_call or before.count("`") % 2
    return after.lstrip() if closed and not mentioned else text


def take_calls(text: str) -> tuple[str, list[ProposedCall]]:
    """Return the text without its tagged calls, and those calls. Quoted code is only text."""
    kept, calls, at = [], [], 0
    while match := _CALL_OR_QUOTED.search(text, at):
        if match[0] != _CALL:
            kept.append(text[at : match.end()])
            at = match.end()
            continue
        kept.append(text[at : match.start()])
        found, at = _read_tagged(text, match.end())
        calls += found
    return (("".join(kept) + text[at:]).strip(), calls) if calls else (text, [])


class TextGate:
    """Passes streamed text on, holding back whatever may turn out to be thinking or a call."""

    def __init__(self, emit: Callable[[str], None]) -> None:
        self._emit = emit
        self._held = ""
        self._calls: list[str] = []  # all that follows a call's tag
        self._begun = False

    def feed(self, text: str) -> None:
        if self._held.startswith(_CALL):
            self._calls.append(text)
            return
        self._held += text
        if not self._begun:
            held = _THINK_BLOCKS.sub("", self._held).lstrip()
            if held.startswith(_THINK):  # only its last letters can be part of the closing tag
                held = _THINK + held.removeprefix(_THINK)[-len(_THINK_END) :]
            self._held = held
            if _THINK.startswith(held[: len(_THINK)]):
                return
            self._begun = True
        tag = self._held.find(_CALL)
        if tag < 0:
            partial = (n for n in range(len(_CALL), 0, -1) if self._held.endswith(_CALL[:n]))
            tag = len(self._held) - next(partial, 0)
        if tag:
            self._emit(self._held[:tag])
            self._held = self._held[tag:]

    def close(self) -> None:
        held = self._held + "".join(self._calls)
        if rest := take_calls(held if self._begun else without_thinking(held))[0]:
            self._emit(rest)


def _read_tagged(text: str, start: int) -> tuple[list[ProposedCall], int]:
    # The closing tag may also stand inside a value, or be missing after a whole call.
    ends = [match.start() for match in islice(_CLOSING.finditer(text, start), _MOST_TRIES)]
    for end in [*ends, len(text)][:_MOST_TRIES]:
        try:
            value = read_json(text[start:end])[0]
        except ValueError:
            continue
        items = value if isinstance(value, list) else [value]
        if items and all(isinstance(item, dict) and "name" in item for item in items):
            return [
                ProposedCall(str(item["name"]), item.get("arguments", item.get("parameters")))
                for item in items
            ], end + len(_CALL_END)
    end = ends[0] if ends else len(text)
    name = _NAME.search(text, start, end)
    # The loop will fail to read this too, and tell the model.
    broken = ProposedCall(name[1] if name else "", _CALL + text[start:end], cut=not ends)
    return [broken], end + len(_CALL_END)
