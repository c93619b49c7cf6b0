"""Write docs/python.md from the public names, their signatures and their docstrings."""

import dataclasses
import importlib
import inspect
import re
import textwrap
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path

PAGE = Path(__file__).parent.parent / "docs/python.md"
MODULES = (
    *("tellwhy", "tellwhy.models", "tellwhy.testing"),
    *(f"tellwhy.integrations.{name}" for name in ("langchain", "openai_agents", "pydantic_ai")),
)
# What is only given back, and so is read but never made.
GIVEN_BACK = ("Run", "Approval", "Finding", "Event", "Context", "Request")
OPENING = """# Python reference

These names are public, as are the [commands](commands.md), the [routes](viewer.md) and the
[SQL views](journal.md): a program that uses them keeps working in later releases. Every other
module may change, and so may what a bundled model's `render` gives. `make docs` writes this page
from the source.
"""
_PROPERTY = property | cached_property
_MODULE_PATH = re.compile(r"\b(?:[a-z_]+\.)+(?=[A-Za-z_])")


def page() -> str:
    parts = [OPENING]
    for module in map(importlib.import_module, MODULES):
        parts.append(f"## Module `{module.__name__}`\n")
        parts += (part for name in module.__all__ for part in _named(name, getattr(module, name)))
    return "\n".join(parts)


def _named(name: str, thing: object) -> Iterator[str]:
    yield f"### {name}\n"
    is_class = inspect.isclass(thing)
    is_made = not is_class or "__init__" in vars(thing)
    if is_made and name not in GIVEN_BACK and not getattr(thing, "_is_protocol", False):
        yield _signature(name, thing)
    yield from _described(thing)
    if not is_class or "integrations" in thing.__module__:  # whose methods only a framework calls
        return
    fields = dataclasses.fields(thing) if dataclasses.is_dataclass(thing) else ()
    members = {key: one for key, one in vars(thing).items() if not key.startswith("_")}
    readable = [one.name for one in fields if not one.name.startswith("_") and name in GIVEN_BACK]
    if readable:
        yield f"Fields: {', '.join(f'`{one}`' for one in readable)}.\n"
    if properties := {key: one for key, one in members.items() if isinstance(one, _PROPERTY)}:
        about = {key: " ".join((one.__doc__ or "").split()) for key, one in properties.items()}
        yield "".join(f"- `{key}`{': ' * bool(said)}{said}\n" for key, said in about.items())
    for key in members:
        if key not in properties and inspect.isroutine(method := getattr(thing, key)):
            yield f"#### {name}.{key}\n"
            yield _signature(key, method)
            yield from _described(method)


def _signature(name: str, thing: object) -> str:
    signature = inspect.signature(thing)
    parameters = [one for one in signature.parameters.values() if one.name != "self"]
    returned = signature.empty if inspect.isclass(thing) else signature.return_annotation
    bare = str(signature.replace(parameters=[_bare(one) for one in parameters], return_annotation=signature.empty))
    text = f"{'async ' * inspect.iscoroutinefunction(thing)}{name}{bare}"
    if returned is not signature.empty:
        written = returned if isinstance(returned, str) else inspect.formatannotation(returned)
        text += f" -> {_MODULE_PATH.sub('', written).replace('dict[str, Any]', 'dict')}"
    return f"```text\n{textwrap.fill(text, 100, subsequent_indent='    ')}\n```\n"


def _bare(parameter: inspect.Parameter) -> inspect.Parameter:
    """Leave out its type, whose aliases would be written out at length. An editor shows it."""
    return parameter.replace(annotation=parameter.empty)


def _described(thing: object) -> Iterator[str]:
    prose, _, arguments = inspect.cleandoc(thing.__doc__ or "").partition("\n\nArgs:\n")
    if prose:
        yield f"{prose}\n"
    if described := re.findall(r"^    (\w+): (.*(?:\n        .*)*)", arguments, re.MULTILINE):
        yield "".join(f"- `{name}`: {' '.join(said.split())}\n" for name, said in described)


if __name__ == "__main__":
    PAGE.write_text(page(), "utf-8")
