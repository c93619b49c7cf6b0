"""Write docs/python.md from the public names, their signatures and their docstrings."""

import ast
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
module and field may change, and so may what a bundled model's `render` gives. `Json` is
`dict[str, Any]`. `make docs` writes this page from the source.
"""
_PROPERTY = property | cached_property


def page() -> str:
    parts = [OPENING]
    for module in map(importlib.import_module, MODULES):
        parts.append(f"## Module `{module.__name__}`\n")
        parts += (part for name in module.__all__ for part in _named(name, getattr(module, name)))
    return "\n".join(parts)


def _named(name: str, thing: object) -> Iterator[str]:
    yield f"### {name}\n"
    is_class = inspect.isclass(thing)
    is_made = not is_class or getattr(thing.__init__, "__module__", "").startswith("tellwhy")
    if is_made and name not in GIVEN_BACK and not getattr(thing, "_is_protocol", False):
        yield _signature(name, thing)
    yield from _described(thing)
    if not is_class or "integrations" in thing.__module__:  # whose methods only a framework calls
        return
    fields = _public_fields(thing) if dataclasses.is_dataclass(thing) else ()
    members = {key: one for key, one in vars(thing).items() if not key.startswith("_")}
    readable = fields if name in GIVEN_BACK else ()
    if readable:
        yield f"Fields: {', '.join(f'`{one}`' for one in readable)}.\n"
    if properties := {key: one for key, one in members.items() if isinstance(one, _PROPERTY)}:
        about = {key: " ".join((one.__doc__ or "").split()) for key, one in properties.items()}
        yield "Attributes:\n"
        yield "".join(f"- `{key}`{': ' * bool(said)}{said}\n" for key, said in about.items())
    for key in members:
        if key not in properties and inspect.isroutine(method := getattr(thing, key)):
            yield f"#### {name}.{key}\n"
            yield _signature(key, method)
            yield from _described(method)


def _public_fields(kind: type) -> list[str]:
    names = (one.name for one in dataclasses.fields(kind) if not one.name.startswith("_"))
    return [name for name in names if name not in getattr(kind, "_INTERNAL", ())]


def _signature(name: str, thing: object) -> str:
    """Read it from the source, where types have their aliases and defaults their names."""
    node = ast.parse(textwrap.dedent(inspect.getsource(thing))).body[0]
    if "__dataclass_fields__" in vars(thing):
        declared = {one.target.id: one for one in node.body if isinstance(one, ast.AnnAssign)}
        parameters = [ast.unparse(declared[key]) for key in _public_fields(thing)]
        return _laid_out(name, parameters, "")
    if inspect.isclass(thing):
        node = ast.parse(textwrap.dedent(inspect.getsource(thing.__init__))).body[0]
    parameters = [*_parameters(node.args, inspect.signature(thing))]
    returned = "" if inspect.isclass(thing) else f" -> {ast.unparse(node.returns)}"
    return _laid_out(f"{'async ' * inspect.iscoroutinefunction(thing)}{name}", parameters, returned)


def _parameters(written: ast.arguments, signature: inspect.Signature) -> Iterator[str]:
    types = {one.arg: one.annotation for one in ast.walk(written) if isinstance(one, ast.arg)}
    is_starred = False
    for name, one in signature.parameters.items():
        if one.kind == one.KEYWORD_ONLY and not is_starred:
            yield "*"
        is_starred |= one.kind in (one.KEYWORD_ONLY, one.VAR_POSITIONAL)
        stars = {one.VAR_POSITIONAL: "*", one.VAR_KEYWORD: "**"}.get(one.kind, "")
        default = "" if one.default is one.empty else f" = {one.default!r}"
        if annotation := types[name]:
            yield f"{stars}{name}: {ast.unparse(annotation).strip(chr(39))}{default}"


def _laid_out(name: str, parameters: list[str], returned: str) -> str:
    text = f"{name}({', '.join(parameters)}){returned}"
    if len(text) > 100:
        text = "\n".join([f"{name}(", *(f"    {one}," for one in parameters), f"){returned}"])
    return f"```text\n{text}\n```\n"


def _described(thing: object) -> Iterator[str]:
    docstring = inspect.cleandoc(thing.__doc__ or "").replace("\nAttributes:\n", "\nArgs:\n")
    prose, _, arguments = docstring.partition("\n\nArgs:\n")
    if prose:
        yield f"{prose}\n"
    if described := re.findall(r"^    (\w+): (.*(?:\n        .*)*)", arguments, re.MULTILINE):
        yield "".join(f"- `{name}`: {' '.join(said.split())}\n" for name, said in described)


if __name__ == "__main__":
    PAGE.write_text(page(), "utf-8")
