"""Every format that can be imported. The first that matches a record reads it."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from tellwhy.importers import otlp
from tellwhy.importers.chat_logs import is_message
from tellwhy.importers.formats import (
    atif,
    claude_code,
    codex,
    gemini_cli,
    inspect_ai,
    jaeger,
    langfuse,
    messages,
    mini_swe_agent,
    openhands,
    phoenix,
    pydantic_ai,
    sharegpt,
    swe_agent,
)
from tellwhy.importers.transcript import Transcript, head

Test = Callable[[Any], bool]  # it is given any JSON value, and never raises


@dataclass(frozen=True)
class RunFormat:
    """A format of whole runs.

    Args:
        matches: Tells a record of this format.
        is_line: Tells the first of the lines, or items of an array, that together are a record.
        split: Lists the runs of a record that may hold several. `read` is given each.
    """

    title: str
    read: Callable[[Any], Transcript]
    matches: Test = lambda _: False
    is_line: Test = lambda _: False
    split: Callable[[Any], list[Any]] = lambda record: [record]


@dataclass(frozen=True)
class SpanFormat:
    """A format of spans, which are joined into traces once all files have been read."""

    title: str
    name: str
    read: Callable[[Any], Iterable[otlp.Span]]
    matches: Test


FORMATS = (
    SpanFormat("OTLP and Tempo", "otlp", otlp.from_json, otlp.is_otlp),
    RunFormat(
        "Claude Code", claude_code.read, is_line=claude_code.is_line, split=claude_code.sessions
    ),
    RunFormat("Codex", codex.read, is_line=codex.is_line, split=codex.sessions),
    RunFormat(
        "Gemini CLI", gemini_cli.read, gemini_cli.matches, gemini_cli.is_line, gemini_cli.sessions
    ),
    RunFormat("mini-swe-agent", mini_swe_agent.read, mini_swe_agent.matches),
    RunFormat("Pydantic AI", pydantic_ai.read, pydantic_ai.matches, pydantic_ai.is_message),
    RunFormat("tau-bench", messages.read, messages.has_simulations, split=messages.simulations),
    RunFormat(messages.TITLE, messages.read, messages.matches, is_message),
    RunFormat("SWE-agent", swe_agent.read, swe_agent.matches),
    RunFormat("OpenHands", openhands.read, openhands.matches, openhands.is_event),
    RunFormat("ATIF", atif.read, atif.matches),
    RunFormat("Inspect", inspect_ai.read, inspect_ai.matches, split=inspect_ai.samples),
    RunFormat("ShareGPT", sharegpt.read, sharegpt.matches),
    SpanFormat("Jaeger", "jaeger", jaeger.read, jaeger.matches),
    SpanFormat("Langfuse", "langfuse", langfuse.read, langfuse.matches),
    SpanFormat("Phoenix", "phoenix", phoenix.read, phoenix.matches),
)
KNOWN = "; ".join(format.title for format in FORMATS)


def format_of(record: Any) -> RunFormat | SpanFormat | None:
    for format in FORMATS:
        if format.matches(record) or _begins(format, head(record)):
            return format
    return None


def is_line(value: Any) -> bool:
    """Tell whether a value is only a piece of a run."""
    return is_message(value) or (any(_begins(f, value) for f in FORMATS) and not format_of(value))


def _begins(format: RunFormat | SpanFormat, line: Any) -> bool:
    return isinstance(format, RunFormat) and format.is_line(line)
