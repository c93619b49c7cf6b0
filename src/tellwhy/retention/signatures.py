"""Clean a tombstone's `by` and `note`, which stay when all else that was said is gone."""

import os
import re
from collections.abc import Iterable, Iterator, Sequence

from tellwhy.events.messages import ToolResult
from tellwhy.events.state import RunState
from tellwhy.masking.masker import Masker
from tellwhy.text.json_text import Json, flatten
from tellwhy.text.tokenize import FILLER, WORD, is_chinese, words

_ERASED = "[erased]"
_BLANK = re.compile(r"\[(?:erased|[A-Z]+_[0-9a-f]{8})\]")


def clean(signed: Json, runs: Sequence[RunState], conversation: str | None = None) -> Json:
    """Mask `by` and `note` as the runs were, and blank the runs' names and words in them."""
    masker = _masker(runs)
    names = {name for run in runs for name in _names(run)} | {conversation or ""}
    cleaned = {field: _without_names(masker.mask(text), names) for field, text in signed.items()}
    if "note" in cleaned:
        wanted = set(words(cleaned["note"])) - FILLER
        said = {word for run in runs for text in _said(run) for word in wanted & {*words(text)}}
        cleaned["note"] = _without_words(cleaned["note"], said)
    return cleaned


def repeats(note: str, earlier: str) -> bool:
    """Tell whether `earlier` is what cleaning could have made of this note."""
    first, *others = _BLANK.split(earlier)
    if not others:
        return note == earlier
    rest = note.removeprefix(first)
    for piece in others[:-1]:
        if piece not in rest:
            return False
        rest = rest[rest.index(piece) + len(piece) :]
    return note.startswith(first) and rest.endswith(others[-1])


def _masker(runs: Sequence[RunState]) -> Masker:
    """Make a masker whose secret is thrown away, so that no guess can be tested against it."""
    masker = Masker({})
    manifests = [one for run in runs for one in (run.start.manifest, run.manifest)]
    masks = [one["mask"]["patterns"] for one in manifests if "mask" in one]
    if masks or not all(manifests):  # an erased run no longer says whether it was masked
        masker.enable({kind: one for mask in masks for kind, one in mask.items()}, os.urandom(32))
    return masker


def _names(run: RunState) -> Iterator[str]:
    """Yield what identifies a run's user or its conversation."""
    start = run.start
    names = (start.user.get("id"), start.conversation, start.scope, start.external_id)
    yield from (str(run.unmasked(name)) for name in names if name is not None)
    yield from run.originals.values()


def _said(run: RunState) -> Iterator[str]:
    """Yield a run's texts: every message in its fold, and its calls' values."""
    yield from (message.text for message in run.messages if not isinstance(message, ToolResult))
    values = [run.start.user, run.answer]
    for call in run.calls.values():
        values.append(call.arguments)
        if call.intent:
            values.append(call.intent.made_up_tool)
        if call.result:
            values.append(call.result.value)
    yield from (str(value) for _, value in flatten(values) if value is not None)


def _without_names(text: str, names: Iterable[str]) -> str:
    for name in sorted(filter(None, names), key=len, reverse=True):
        if name.lower() in text.lower():
            pattern = re.escape(name)
            if len(name) < 6:  # such as "c", which is also part of other words
                pattern = f"(?<![a-z0-9]){pattern}(?![a-z0-9])"
            text = re.sub(pattern, _ERASED, text, flags=re.IGNORECASE)
    return text


def _without_words(text: str, said: set[str]) -> str:
    def blanked(found: re.Match[str]) -> str:
        word = found[0]
        if word.startswith("["):
            return word
        if not is_chinese(word):
            return _ERASED if said.intersection(words(word)) else word
        pairs = [at for at in range(len(word)) if word[at : at + 2] in said]
        gone = {*pairs, *(at + 1 for at in pairs)}
        return re.sub(" +", _ERASED, "".join(" " if at in gone else c for at, c in enumerate(word)))

    return re.sub(f"{_BLANK.pattern}|{WORD.pattern}", blanked, text)
