"""The words of a run as a search looks through them, and those of a query in the same form.

Each word is kept once, without case or width. Its letters and its digits are parted by one space,
and words by two. So `#W-123`, `w123` and `Ｗ１２３` are all `w 123`, and spaces mark an id's ends.
"""

import re
import unicodedata
from collections.abc import Iterator
from typing import Any

from tellwhy.events.kinds import Feedback
from tellwhy.events.messages import UserMessage
from tellwhy.events.state import RunState

_UNSPACED = "\u3040-\u30ff\u3400-\u9fff"  # Chinese and Japanese, which are kept by the clause
_PART = rf"[^\W_{_UNSPACED}]+"
_WORD = re.compile(rf"[{_UNSPACED}]+|{_PART}(?:[-\u2010-\u2013\u2212_./:@]{_PART})*")
_PIECE = re.compile(r"\d+|[^\W\d_]+|\n")
_INVISIBLE = re.compile("[\u00ad\u200b-\u200f\u2060\ufeff]")
_ESCAPE = re.compile(r"\\+(?:u([0-9a-fA-F]{4})|[nrt])")
_ENCODED = re.compile(r"[A-Za-z0-9+/]{200,}")  # such as a picture in base64


def words_of(run: RunState) -> str:
    """Return what was said and done in this run alone, as it is recorded, and so masked."""
    texts: list[str] = []
    _gather([*_said(run)], texts)
    return f" {_folded(' '.join(texts))} "


def words_in(query: str) -> list[str]:
    return [word for word in _folded(query).split("  ") if word]


def whole(word: str) -> str:
    """Return what finds an id, which is a word with a digit, and not a longer one."""
    return f" {word} " if any(map(str.isdigit, word)) else word


def _said(run: RunState) -> Iterator[Any]:
    """Leave out the instructions and recalled memories, which many runs share."""
    start = run.start
    yield [start.agent, start.conversation, start.external_id, [*start.user.values()]]
    yield [start.prompt, start.input, [file.get("name") for file in start.files]]
    yield [[one.get("text"), one.get("calls")] for one in start.earlier]
    if (start.turn or 1) == 1:  # in format 1, a later turn has a copy of the earlier ones
        for one in start.history.get("messages", ()):
            yield [one.get("text"), one.get("value")]
            yield [call.get("arguments") for call in one.get("calls", ())]
    yield [one.text for one in run.messages[run.opening :] if isinstance(one, UserMessage)]
    yield [decision.text for decision in run.decisions]
    for call in run.calls.values():
        yield [call.tool, call.arguments, call.result and call.result.value]
        if call.answers:
            yield [call.decided.get("arguments"), [[one.by, one.note] for one in call.answers]]
    yield [run.answer, run.cause, [one.note for one in run.noted(Feedback)]]


def _gather(value: Any, texts: list[str]) -> None:
    if isinstance(value, str):
        # A result may be JSON in a string, where Chinese is often escaped.
        texts.append(_ESCAPE.sub(_unescaped, value) if "\\" in value and '"' in value else value)
    elif isinstance(value, dict):
        texts += map(str, value)
        for item in value.values():
            _gather(item, texts)
    elif isinstance(value, list | tuple):
        for item in value:
            _gather(item, texts)
    elif type(value) in (int, float):
        texts.append(str(value))


def _unescaped(escape: re.Match[str]) -> str:
    return chr(int(escape[1], 16)) if escape[1] else " "


def _folded(text: str) -> str:
    distinct = dict.fromkeys(text.split())  # first, since most of a long text is repeats
    text = " ".join(_ENCODED.sub(" ", one) if len(one) >= 200 else one for one in distinct)
    if not text.isascii():
        text = unicodedata.normalize("NFKC", _INVISIBLE.sub("", text))
    words = "\n".join(dict.fromkeys(_WORD.findall(text.casefold())))
    return " ".join(_PIECE.findall(words)).replace("\n", "")
