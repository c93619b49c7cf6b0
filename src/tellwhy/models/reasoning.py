"""Find the reasoning text in a provider's reply, as the journal has it. Most give none."""

from collections.abc import Iterator, Sequence
from typing import Any

from tellwhy.models.inline_tags import without_thinking

# Where DeepSeek, vLLM and OpenRouter put reasoning in a message.
REASONING_KEYS = ("reasoning_content", "reasoning", "reasoning_details")
_BLOCKS = ("thinking", "reasoning")
_TEXTS = ("thinking", "text", "content", "summary")  # never a signature, or what is encrypted


def reasoning_in(reply: Any) -> str:
    """Read a reply of Chat Completions, of the Responses API or of Anthropic's Messages."""
    if not isinstance(reply, dict):
        return ""
    choices = _objects(reply.get("choices"))
    message = choices[0].get("message") if choices else reply
    # A response's own `reasoning` is the request's setting.
    return reasoning_of(message, REASONING_KEYS if choices else ()) if type(message) is dict else ""


def reasoning_of(message: dict[str, Any], keys: Sequence[str] = REASONING_KEYS) -> str:
    parts = [part for key in ("content", "output", "parts") for part in _objects(message.get(key))]
    blocks = [part for part in parts if part.get("type") in _BLOCKS]
    fields = map(message.get, keys)  # the first that has any, as OpenRouter sends it twice
    texts = ("\n\n".join(_texts(one)).strip() for one in (blocks, *fields))
    return next(filter(None, texts), "") or _inline(message.get("content"))


def _objects(value: Any) -> list[dict[str, Any]]:
    return [one for one in value if isinstance(one, dict)] if isinstance(value, list) else []


def _texts(value: Any) -> Iterator[str]:
    if isinstance(value, str) and value:
        yield value
    elif isinstance(value, list):
        for item in value:
            yield from _texts(item)
    elif isinstance(value, dict):
        yield from _texts([value.get(key) for key in _TEXTS])


def _inline(content: Any) -> str:
    """Return what a server left between think tags."""
    if not isinstance(content, str) or without_thinking(content) == content:
        return ""
    return content.partition("</think>")[0].strip().removeprefix("<think>").strip()
