"""A program written against a release keeps working, so no line may leave cases/surface.txt.

After adding a public name on purpose, run: python tests/test_surface.py
The fields that a class lists as `_INTERNAL` are not promised.
"""

import inspect
from pathlib import Path

import typer

import tellwhy
from tellwhy import models, testing
from tellwhy.cli.app import application
from tellwhy.events.memories import Entry, Hit
from tellwhy.external.turn import Turn
from tellwhy.external.turn_core import Proposal, Result
from tellwhy.importers.importer import Imported
from tellwhy.run import Call, Stream
from tellwhy.storage.verification import Damage, Verification

PROMISED = Path(__file__).parent / "cases/surface.txt"
GIVEN_BACK = (tellwhy.Run, tellwhy.Approval, tellwhy.Event, tellwhy.Finding, models.Request)
GIVEN_BACK += (Call, Stream, Verification, Damage, Entry, Hit, Imported, Proposal, Result, Turn)
NOT_PUBLIC = ("render", "send", *dir(Exception))


def arguments(name, function, internal=()):
    """With their places, and whether they are needed."""
    taken = [p for p in inspect.signature(function).parameters.values() if p.name != "self"]
    for place, one in enumerate(one for one in taken if one.name not in internal):
        where = "" if one.kind in (one.KEYWORD_ONLY, one.VAR_KEYWORD) else f"{place}: "
        stars = str(one).partition(one.name)[0]
        yield f"{name}({where}{stars}{one.name}{'' if one.default is one.empty else '='})"


def members(kind):
    fields = getattr(kind, "__dataclass_fields__", ())
    for member in {*fields, *dir(kind)}.difference(NOT_PUBLIC, getattr(kind, "_INTERNAL", ())):
        if not member.startswith("_"):
            yield (name := f"{kind.__name__}.{member}")
            if callable(method := getattr(kind, member, None)):
                yield from arguments(name, method)


def in_python():
    from tellwhy.integrations import langchain, openai_agents, pydantic_ai  # slow to import

    for module in (tellwhy, models, testing):
        for name in module.__all__:
            yield f"{module.__name__}.{name}"
            one = getattr(module, name)
            if one in GIVEN_BACK:
                continue
            if inspect.isfunction(made := one.__init__ if inspect.isclass(one) else one):
                yield from arguments(name, made, getattr(one, "_INTERNAL", ()))
            yield from members(one) if inspect.isclass(one) else ()
    yield from arguments("GateMiddleware", langchain.GateMiddleware.__init__)
    yield from arguments("GateCapability", pydantic_ai.GateCapability.__init__)
    yield from arguments("govern", openai_agents.govern)
    for kind in GIVEN_BACK:
        yield from members(kind)


def on_the_command_line(name, command):
    yield name
    for place, parameter in enumerate(command.params):
        flags = [*parameter.opts, *parameter.secondary_opts]
        yield from (
            f"{name} {flag}" if flag[0] == "-" else f"{name} {place}: {flag}" for flag in flags
        )
    for word, below in getattr(command, "commands", {}).items():
        yield from on_the_command_line(f"{name} {word}", below)


def surface():
    commands = on_the_command_line("$ tellwhy", typer.main.get_command(application()))
    return {*in_python(), *commands}


def test_every_promised_name_is_there_and_no_other_is_public_by_accident():
    promised, offered = set(PROMISED.read_text().splitlines()), surface()

    assert not promised - offered
    assert not offered - promised


if __name__ == "__main__":
    PROMISED.write_text("".join(f"{line}\n" for line in sorted(surface())))
