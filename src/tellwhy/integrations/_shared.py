"""What every adapter needs: its framework's version, the user, and asking for reasons."""

import dataclasses
from collections.abc import Callable, Iterable, Mapping
from importlib import metadata
from typing import Any

from tellwhy.errors import UsageError
from tellwhy.events.explanation import WHY
from tellwhy.events.pending import Approval
from tellwhy.external.gate_core import GateCore
from tellwhy.models.prompt import why_schema
from tellwhy.text.json_text import Json, dumps

User = Mapping[str, Any] | Callable[[Any], Mapping[str, Any] | None] | None


def check_version(package: str, extra: str, least: tuple[int, int], below: tuple[int, int]) -> None:
    wanted = f"{package} {least[0]}.{least[1]} up to, but not, {below[0]}.{below[1]}"
    try:
        found = metadata.version(package)
    except metadata.PackageNotFoundError:
        raise UsageError(
            f"This needs {wanted}. Install tellwhy with the extra [{extra}]."
        ) from None
    if not least <= tuple(int(part) for part in found.split(".")[:2]) < below:
        raise UsageError(f"tellwhy supports {wanted}, and {found} is installed.")


def user_of(user: User, context: Any, *others: Any) -> Mapping[str, Any] | None:
    """Ask `user` about the application's context, or else look there for a `user` or `user_id`."""
    if user is not None:
        return user(context) if callable(user) else user
    for place in (context, *others):
        if isinstance(found := field_of(place, "user"), Mapping):
            return found
        if (id := field_of(place, "user_id")) is not None:
            return {"id": id if isinstance(id, int) else str(id)}
    return None


def field_of(place: Any, name: str) -> Any:
    return place.get(name) if isinstance(place, Mapping) else getattr(place, name, None)


def warn_of_ungated(gate: GateCore, names: Iterable[str]) -> None:
    """Say once that a tool, such as one that the provider runs, never comes to the gate."""
    for name in names:
        gate.warn_once(f"{name} is no function tool, so its calls are not judged or recorded.")


def with_why(gate: GateCore, schema: Json) -> Json:
    """Add the argument in which a model gives its reasons, if the gate asks for them."""
    if not (why := why_schema(gate.explain)):
        return schema
    properties = {WHY: why | {"additionalProperties": False}, **schema.get("properties", {})}
    return schema | {"properties": properties, "required": [WHY, *schema.get("required", ())]}


def without_why(schema: Json) -> Json:
    if WHY not in schema.get("properties", ()):
        return schema
    properties = {name: one for name, one in schema["properties"].items() if name != WHY}
    return schema | {"properties": properties, "required": schema["required"][1:]}


def described(approval: Approval) -> Json:
    """Say what a paused framework is waiting for."""
    return {"tellwhy": dataclasses.asdict(approval)}


def called(id: str, name: str, arguments: Any) -> Json:
    """Write a call as Chat Completions does, in which a gate is told of earlier turns."""
    written = arguments if isinstance(arguments, str) else dumps(arguments)
    return {"id": id, "type": "function", "function": {"name": name, "arguments": written}}
