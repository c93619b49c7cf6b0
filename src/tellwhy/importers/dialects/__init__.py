"""Messages in other forms than the common one. They turn up in logs and in spans alike."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

from tellwhy.importers.dialects import bedrock, gemini, langchain, vercel
from tellwhy.text.json_text import Json


class Dialect(NamedTuple):
    """`translate` gives messages in the common form, which `matches` must not match again."""

    name: str
    title: str
    matches: Callable[[Json], bool]
    translate: Callable[[Json], Iterable[Json]]


DIALECTS = (
    Dialect("langchain", "LangChain", langchain.matches, langchain.translate),
    Dialect("gemini", "Gemini", gemini.matches, gemini.translate),
    Dialect("bedrock", "Bedrock", bedrock.matches, bedrock.translate),
    Dialect("vercel", "Vercel AI SDK", vercel.matches, vercel.translate),
)


def dialect_of(message: Json) -> Dialect | None:
    return next((dialect for dialect in DIALECTS if dialect.matches(message)), None)
