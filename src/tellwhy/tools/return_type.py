"""Check a tool's result against the type that its function declares."""

from collections.abc import Callable
from functools import cached_property
from typing import Any

from pydantic import TypeAdapter, ValidationError

from tellwhy.text.display import clip
from tellwhy.text.json_text import dumps
from tellwhy.tools.signature import types_of


class ReturnType:
    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function

    def mismatch(self, original: Any, value: Any) -> str | None:
        """Say how a result breaks the type. `value` is its JSON, which may fit where it does not.

        So a dict with a model's fields will do for that model, and a tuple for a list.
        """
        if not (adapter := self._adapter):
            return None
        try:
            try:
                adapter.validate_python(original, strict=True)
            except ValidationError:
                adapter.validate_json(dumps(value), strict=True)
        except ValidationError as error:
            first = error.errors(include_url=False, include_input=False)[0]
            place = ".".join(map(str, first["loc"]))
            return clip(f"{place}: {first['msg']}" if place else first["msg"], 200)
        except Exception:  # of the application's own validators; the call has worked all the same
            return None
        return None

    @cached_property
    def _adapter(self) -> TypeAdapter[Any] | None:
        try:
            declared = types_of(self._function)["return"]
            return None if declared in (Any, type(None)) else TypeAdapter(declared)
        except Exception:  # a type that cannot be checked, such as a data frame
            return None
