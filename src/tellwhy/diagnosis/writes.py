"""What a conversation changed in the world, in a form that can be compared with another try's."""

import re
from collections import Counter
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from tellwhy.errors import UsageError
from tellwhy.events.context import schema_in
from tellwhy.events.state import RunState
from tellwhy.events.steps import Call
from tellwhy.findings.error_results import failure_of
from tellwhy.findings.tool_verbs import only_reads
from tellwhy.storage.store import Store
from tellwhy.text.json_schema import branches, defaults_in
from tellwhy.text.json_text import Json, flatten
from tellwhy.text.recorded import english

Field = tuple[str, str]  # a tool, and the name of an argument at any depth

_NAMES_TEXT = re.compile(
    r"(?:.*_)?(?:body|comment|description|memo|message|note|reason|remark|subject|summary|text)s?"
)
_PLAIN_WORD = re.compile(r"(?<!\S)[a-z]{2,}[,.;:!?]?(?!\S)")
_PLAIN_WORDS_IN_PROSE = 5  # more than an address or a name has
_SENTENCE = re.compile(r"\s[a-z]{2,}[.!?](?:\s|$)|[\u4e00-\u9fff][。，！？；]")
_FIXES_THE_FORM = {"enum", "const", "format", "pattern"}


@dataclass(frozen=True)
class Write:
    """A call that changed something, or that was stubbed in place of doing so."""

    run_id: str
    step: int  # for a sub-agent's call, the step that delegated
    call: Call
    arguments: Json  # with their defaults, and nothing masked
    schema: Json

    def key(self, free: set[Field]) -> Hashable | None:
        """Return what is equal for the same change, or None if this may be no change at all."""
        compared = _comparable(self.arguments, {n for tool, n in free if tool == self.call.tool})
        is_declared = self.call.intent and self.call.intent.effect
        if self.arguments and not compared and not is_declared:
            return None  # an imported call that is all text, such as a thought
        return self.call.tool, compared


def turns_up_to(store: Store, run: RunState) -> list[RunState]:
    """Return a run's conversation from its first turn to this one. Raises if one was erased."""
    key = run.start.conversation_key
    ids = store.conversation(key)[::-1] if key else [run.id]
    turns = [*map(store.load, ids[: ids.index(run.id)]), run]
    for turn in turns:
        if turn.lost:
            raise UsageError(
                english(
                    "error",
                    "Run {id} was {kind:status}, so what it did is not known.",
                    id=turn.id,
                    kind=turn.lost.kind,
                )
            )
    return turns


def writes_of(turns: Sequence[RunState]) -> list[Write]:
    return [
        write
        for turn in turns
        for step in turn.steps
        for write in _writes(turn, step.calls, turn.id, step.number)
    ]


def free_text_in(writes: Iterable[Write]) -> set[Field]:
    """Find the arguments that a model words as it likes: by their name, or by prose in any call."""
    return {
        (write.call.tool, name)
        for write in writes
        for path, value in flatten(write.arguments)
        if isinstance(value, str)
        and (_NAMES_TEXT.fullmatch((name := _last_name(path)).lower()) or _is_prose(value))
        and not _has_a_fixed_form(write.schema, path)
    }


def _writes(run: RunState, calls: Iterable[Call], run_id: str, step: int) -> Iterator[Write]:
    for call in calls:
        if child := run.children.get(call.child or ""):
            yield from _writes(child, child.calls.values(), run_id, step)
        elif call.result and not (only_reads(call) or failure_of(call)):
            schema = schema_in(run.manifest, call.tool)
            arguments = defaults_in(schema) | run.unmasked(call.arguments)
            yield Write(run_id, step, call, arguments, schema)


def _comparable(value: Any, free: set[str]) -> Hashable:
    """Leave out free text, nulls, letter case and the order of lists."""
    if isinstance(value, dict):
        return frozenset(
            (name, _comparable(item, free))
            for name, item in value.items()
            if item is not None and name not in free
        )
    if isinstance(value, list):
        return frozenset(Counter(_comparable(item, free) for item in value).items())
    return " ".join(value.casefold().split()) if isinstance(value, str) else value


def _last_name(path: str) -> str:
    return path.rpartition(".")[2].partition("[")[0]


def _is_prose(text: str) -> bool:
    return bool(_SENTENCE.search(text)) or len(_PLAIN_WORD.findall(text)) >= _PLAIN_WORDS_IN_PROSE


def _has_a_fixed_form(schema: Json, path: str) -> bool:
    """Tell whether the schema limits the value at this path, as a list of choices does."""
    options = branches(schema, schema)
    for name in re.findall(r"\[\d+\]|[^.\[]+", path):
        if name.startswith("["):
            inner = [one.get("items") for one in options]
        else:
            inner = [one.get("properties", {}).get(name) for one in options]
        options = [branch for one in inner for branch in branches(one, schema)]
    return any(_FIXES_THE_FORM & one.keys() for one in options)
