"""Gemini's contents, in the API's camel case or the Python SDK's snake case."""

from collections.abc import Iterator
from typing import Any

from tellwhy.importers.transcript import as_list, call_part, has, result_part
from tellwhy.text.json_text import Json

_OWN = {
    *("functioncall", "functionresponse", "executablecode", "codeexecutionresult"),
    *("inlinedata", "filedata", "thought", "thoughtsignature"),
}
_CODE = "code_execution"


def matches(message: Json) -> bool:
    if not isinstance(parts := message.get("parts"), list):
        return False
    if message.get("role") is None:
        return message.keys() <= {"parts", "role"}
    return any(_OWN & _fields(part).keys() for part in parts)


def translate(message: Json) -> Iterator[Json]:
    rest = {key: value for key, value in message.items() if key != "parts"}
    parts = [*map(_part, as_list(message["parts"]))]
    yield rest | {"role": message.get("role") or "user", "content": parts}


def _fields(part: Any) -> Json:
    """Return a part's fields in one spelling. The SDK's dumps have all of them, mostly null."""
    if not has(part) or "type" in part:
        return {}
    return {key.replace("_", "").lower(): item for key, item in part.items() if item is not None}


def _part(part: Any) -> Any:
    fields = _fields(part)
    if call := fields.get("functioncall"):
        return call_part(call.get("id"), call.get("name"), call.get("args"))
    if result := fields.get("functionresponse"):
        value = result.get("response")
        failed = has(value, "error") and len(value) == 1 and bool(value["error"])
        return result_part(result.get("id"), result.get("name"), value, failed=failed)
    if code := fields.get("executablecode"):
        return call_part(_CODE, _CODE, code)
    if ran := fields.get("codeexecutionresult"):
        return result_part(_CODE, _CODE, ran.get("output"), failed=ran["outcome"] != "OUTCOME_OK")
    if fields.keys() & {"inlinedata", "filedata"}:
        return {"type": "file"}
    if fields.get("thought") or fields.keys() == {"thoughtsignature"}:
        return {"type": "thinking"}
    return part
