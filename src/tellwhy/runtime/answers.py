"""Decide whether a reply without calls is an answer."""

import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from pydantic import BaseModel, ValidationError

from tellwhy.core.jsontext import dumps
from tellwhy.core.lenient import read_json
from tellwhy.core.model import Reply
from tellwhy.core.placeholders import unmasked, unmasked_text
from tellwhy.core.wording import describe_error
from tellwhy.tools.parameters import InvalidArguments

_FENCED = re.compile(r"```[\w-]*\n(.*?)```", re.DOTALL)
_IN_JSON = "Reply with only JSON that fits the schema."


class NoAnswer(Exception):
    def __init__(self, problem: str, advice: str) -> None:
        super().__init__(problem)
        self.advice = advice


def read_answer(reply: Reply, output: type[BaseModel] | None, originals: Mapping[str, str]) -> Any:
    """Return the answer, unmasked: the text, or JSON that fits `output`."""
    if reply.finish == "length":
        raise NoAnswer("The reply was cut off at the token limit.", "Answer again, more briefly.")
    if not reply.text.strip():
        raise NoAnswer("The reply was empty.", "Call a tool, or give your answer.")
    text = unmasked_text(reply.text, originals)
    if output is None:
        return text
    if text != reply.text:
        # A masked number is a number again, unless the schema wants a text there.
        with suppress(NoAnswer, ValueError):
            return _fitting(unmasked(json_in(reply.text), originals), output)
    try:
        value = json_in(text)
    except ValueError as error:
        raise NoAnswer(f"The answer is not valid JSON: {error}.", _IN_JSON) from None
    return _fitting(value, output)


def _fitting(value: Any, output: type[BaseModel]) -> Any:
    try:
        output.model_validate_json(dumps(value))
    except ValidationError as error:
        problems = InvalidArguments.at((e["loc"], e["msg"]) for e in error.errors())
        raise NoAnswer(f"The answer does not fit its schema: {problems}.", _IN_JSON) from None
    except Exception as error:  # from a validator of the user's
        raise NoAnswer(f"The answer was rejected: {describe_error(error)}.", _IN_JSON) from None
    return value


def json_in(text: str) -> Any:
    try:
        return read_json(text)[0]
    except ValueError:
        if len(blocks := _FENCED.findall(text)) != 1:
            raise
        return read_json(blocks[0])[0]
