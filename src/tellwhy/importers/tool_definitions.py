"""Read the tools that a model was offered, as any provider defines them."""

from typing import Any

from tellwhy.events.event import without_empty
from tellwhy.importers.transcript import as_list, first, has, structured, text_or_none
from tellwhy.text.json_text import Json


def read_tools(definitions: Any) -> list[Json]:
    if not isinstance(definitions, list):
        return []
    tools = []
    for given in filter(has, map(structured, definitions)):
        inner = first(
            given, "function", "toolSpec", "functionDeclarations", "function_declarations"
        )
        for entry in filter(has, as_list(inner or given)):
            if isinstance(entry.get("name"), str):
                description = text_or_none(entry.get("description"))
                details = without_empty(description=description, parameters=_schema(entry))
                tools.append({"name": entry["name"], **details})
    return tools


def _schema(entry: Json) -> Any:
    names = ("parameters", "input_schema", "parametersJsonSchema", "parameters_json_schema")
    schema = next(filter(None, map(entry.get, names)), None)
    if has(bedrock := entry.get("inputSchema"), "json"):
        schema = bedrock["json"]
    return _without_nulls(schema) if isinstance(schema, dict) else None


def _without_nulls(schema: Any) -> Any:
    """Drop the unset keywords that Google's SDK dumps as null. A default or a const may be null."""
    if isinstance(schema, list):
        return [*map(_without_nulls, schema)]
    if not isinstance(schema, dict):
        return schema
    return {
        key: _without_nulls(value)
        for key, value in schema.items()
        if value is not None or key in ("default", "const")
    }
