"""Read a manifest: what a run recorded of its agent."""

from tellwhy.core.jsontext import Json


def tools_in(manifest: Json) -> list[Json]:
    """Every tool that a call may name, fallbacks included."""
    return [*manifest.get("tools", ()), *manifest.get("fallbacks", ())]


def tool_names(manifest: Json) -> set[str]:
    return {entry["name"] for entry in tools_in(manifest)}


def schema_in(manifest: Json, tool: str) -> Json:
    """Empty if none was recorded."""
    schemas = (entry.get("parameters") for entry in tools_in(manifest) if entry["name"] == tool)
    return next(schemas, None) or {}


def is_governed(manifest: Json) -> bool:
    """Only then are a call's arguments also recorded as its function takes them."""
    return "policy" in manifest or "min_confidence" in manifest
