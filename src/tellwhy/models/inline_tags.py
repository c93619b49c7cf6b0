"""Reasoning and calls that a server left in the text, because it lacks the model's parser."""

import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import islice

from tellwhy.events.model_protocol import ProposedCall, ToolSpec
from tellwhy.models import prompt
from tellwhy.models.streams import start_of
from tellwhy.text.json_repair import read_json

_THINK, _THINK_END, _CALL, _CALL_END = "<think>", "</think>", "<tool_call>", "</tool_call>"
_CLOSING = re.compile(_CALL_END)
_THINK_BLOCKS = re.compile(rf"\A(?:\s*{_THINK}.*?{_THINK_END})++", re.DOTALL)
_MOST_TRIES = 8  # of the tags that may end, or hold, one call
_NAME = re.compile(r"""["']name["']\s*:\s*["']([^"']+)""")
_QUOTED = re.compile(r"```.*?```|`[^`\n]*`", re.DOTALL)
_FUNCTION = "<function="  # Qwen's XML, in a <tool_call> or not
_CALL_OR_QUOTED = re.compile(
    rf"{_CALL}(?=\s*(?:[{{\[]|```|$))|(?:{_CALL}\s*)?{_FUNCTION}([^<>\n]{{1,200}})>|{_QUOTED.pattern}",
    re.DOTALL,
)
_XML_END = re.compile(rf"</function>(?:\s*{_CALL_END})?")
_XML_PARAMETER = re.compile(
    r"<parameter=([^<>\n]{1,200})>\n?(.*?)\n?(?:</parameter>|(?=<parameter=)|\Z)", re.DOTALL
)


def read(
    text: str, calls: list[ProposedCall], tools: Sequence[ToolSpec]
) -> tuple[str, list[ProposedCall], list[str]]:
    """Return a reply's text without reasoning, its calls, and a note if they were in the text."""
    text = without_thinking(text)
    if calls or not tools:
        return text, calls, []
    text, tagged = take_calls(text)
    calls = [replace(call, tool=prompt.original_name(call.tool, tools)) for call in tagged]
    return text, calls, ["took the calls out of the reply's text"] if calls else []


def without_thinking(text: str) -> str:
    """Remove leading reasoning. Some templates open the block, so only its end is in the reply."""
    if text.lstrip().startswith(_THINK):
        rest = _THINK_BLOCKS.sub("", text).lstrip()
        return "" if rest.startswith(_THINK) else rest  # a block may be left open
    before, closed, after = text.partition(_THINK_END)
    opened = islice(re.finditer(_CALL, before if closed else ""), _MOST_TRIES)
    in_a_call = any(_read_tagged(text, tag.end())[1] > len(before) for tag in opened)
    mentioned = _THINK in before or in_a_call or before.count("`") % 2
    return after.lstrip() if closed and not mentioned else text


def take_calls(text: str) -> tuple[str, list[ProposedCall]]:
    """Return the text without its tagged calls, and those calls. Quoted code is only text."""
    kept, calls, at = [], [], 0
    while match := _CALL_OR_QUOTED.search(text, at):
        if match[0] != _CALL and not match[1]:
            kept.append(text[at : match.end()])
            at = match.end()
            continue
        kept.append(text[at : match.start()])
        found, at = _read_xml(text, match) if match[1] else _read_tagged(text, match.end())
        calls += found
    return (("".join(kept) + text[at:]).strip(), calls) if calls else (text, [])


class TextGate:
    """Passes streamed text on, holding back whatever may turn out to be thinking or a call."""

    def __init__(self, emit: Callable[[str], None]) -> None:
        self._emit = emit
        self._held = ""
        self._calls: list[str] = []  # all that follows a call's tag
        self._begun = False
        self._said: list[str] = []
        self._tags = [_CALL, _FUNCTION, _THINK_END]  # the last counts only once

    def feed(self, text: str) -> None:
        if self._held.startswith((_CALL, _FUNCTION)):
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
        if start := min(start_of(tag, self._held) for tag in self._tags):
            self._emit(self._held[:start])
            self._said.append(self._held[:start])
            self._held = self._held[start:]
        if _THINK_END in self._tags and self._held.startswith(_THINK_END):
            # What came before was reasoning, which could not be known. Its end is not shown.
            if not without_thinking("".join([*self._said, _THINK_END])):
                self._held = self._held.removeprefix(_THINK_END)
            self._tags.remove(_THINK_END)
            self.feed("")

    def close(self) -> None:
        held = self._held + "".join(self._calls)
        held = held if self._begun else without_thinking(held)
        was_a_call = take_calls("".join([*self._said, held]))[1]  # and not one that is quoted
        if rest := take_calls(held)[0] if was_a_call else held:
            self._emit(rest)


def _read_xml(text: str, opening: re.Match[str]) -> tuple[list[ProposedCall], int]:
    """Read a call whose values are all text. Its tool's schema gives them their types."""
    name, end = opening[1].strip(" \"'"), _XML_END.search(text, opening.end())
    inner = text[opening.end() : end.start() if end else None]
    if not end:
        return [ProposedCall(name, text[opening.start() :], cut=True)], len(text)
    arguments = {key.strip(" \"'"): value for key, value in _XML_PARAMETER.findall(inner)}
    # Llama writes JSON between the same tags.
    return [ProposedCall(name, arguments or inner)], end.end()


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
