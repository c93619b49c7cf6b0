"""The commands and their help, and the one place where errors become a line and an exit code."""

import io
import os
import sys
from collections.abc import Callable
from importlib import import_module
from itertools import groupby
from keyword import iskeyword
from typing import Annotated, Any

import typer
from typer.core import TyperArgument, TyperCommand, TyperGroup

from tellwhy.cli.output import complain
from tellwhy.errors import RunHeld, TellwhyError, Undelivered


class Command(TyperCommand):
    def __init__(self, *arguments: Any, **settings: Any) -> None:
        super().__init__(*arguments, **settings)
        for one in self.params:
            if isinstance(one, TyperArgument):
                one.metavar = one.metavar or one.name.upper()

    def collect_usage_pieces(self, ctx: Any) -> list[str]:
        """All that must be typed, as in `approve ID --by NAME [OPTIONS]`."""
        needed = (one for one in self.params if one.required or isinstance(one, TyperArgument))
        return [*(_as_typed(one, ctx) for one in needed), "[OPTIONS]"]

    def format_options(self, ctx: Any, formatter: Any) -> None:
        for kind, some in groupby(self.get_params(ctx), lambda one: one.param_type_name):
            with formatter.section(f"{kind.capitalize()}s"):
                formatter.write_dl([(_name(one, ctx), _meaning(one)) for one in some])


class Sections(TyperGroup):
    """Commands under their headings, which typer itself shows only in rich's boxes."""

    def format_commands(self, ctx: Any, formatter: Any) -> None:
        width = max(map(len, self.commands))
        commands: list[Any] = [*self.commands.values()]
        for heading in dict.fromkeys(one.rich_help_panel for one in commands):
            under = (one for one in commands if one.rich_help_panel == heading)
            with formatter.section(heading):
                formatter.write_dl([(one.name.ljust(width), one.short_help) for one in under])


def _as_typed(parameter: Any, ctx: Any) -> str:
    name = _name(parameter, ctx).replace(" / ", "|") + "..." * (parameter.nargs != 1)
    return name if parameter.required else f"[{name}]"


def _name(parameter: Any, ctx: Any) -> str:
    is_argument = isinstance(parameter, TyperArgument)
    return str(parameter.metavar if is_argument else parameter.get_help_record(ctx)[0])


def _meaning(parameter: Any) -> str:
    has_default = parameter.default not in (None, "", False)
    return f"{parameter.help}{f' Default: {parameter.default}.' * has_default}"


# The sections of --help, with each module's commands. Only the module that is needed is imported.
_SECTIONS: dict[str, dict[str, tuple[str, ...]]] = {
    "Run an agent": {"run": ("run", "chat", "resume"), "approval": ("cancel",)},
    "Answer a run that waits": {"approval": ("approvals", "approve", "deny", "resolve")},
    "See what happened": {
        "query": ("runs", "why", "sql"),
        "stats": ("stats",),
        "server": ("serve",),
        "memory": ("memory",),
    },
    "Find what went wrong": {
        "check": ("check", "import"),
        "diagnose": ("cause", "reflect"),
        "replay": ("rerun",),
    },
    "Try a fix, and keep it": {"replay": ("replay", "fork", "to-test", "diff", "backtest")},
    "Judge runs": {"check": ("feedback", "calibrate"), "diagnose": ("correct",)},
    "Look before you run": {"inspect": ("tools", "graph", "policy")},
    "Look after the journal": {
        "journal": ("receipt", "verify", "erase", "prune"),
        "server": ("export",),
    },
    "Use several machines": {"server": ("submit", "worker", "migrate")},
}
_GROUPS = {
    "memory": (
        "Look into what agents remember.",
        ("list", "search", "show", "uses", "add", "forget", "working"),
    ),
    "policy": ("Check a policy file: policy check FILE [TARGET].", ("check",)),
}


def application(wanted: str = "") -> typer.Typer:
    app = typer.Typer(
        cls=Sections,
        add_completion=False,
        no_args_is_help=True,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
        context_settings={"help_option_names": ["-h", "--help"]},
    )
    app.callback()(_about)
    places = {
        name: (section, home)
        for section, homes in _SECTIONS.items()
        for home, names in homes.items()
        for name in names
    }
    for name in [wanted] if wanted in places else places:
        section, home = places[name]
        module = import_module(f"tellwhy.cli.{home}_commands")
        if name in _GROUPS:
            about, members = _GROUPS[name]
            group = typer.Typer(no_args_is_help=True, help=about, short_help=about)
            for member in members:
                _add(group, member, getattr(module, f"{name}_{member}"))
            app.add_typer(group, name=name, rich_help_panel=section)
        else:
            _add(
                app, name, getattr(module, name.replace("-", "_") + "_" * iskeyword(name)), section
            )
    return app


def _add(app: typer.Typer, name: str, function: Callable[..., None], section: str = "") -> None:
    first_sentence = " ".join(str(function.__doc__).split()).partition(". ")[0].rstrip(".")
    app.command(name, cls=Command, short_help=f"{first_sentence}.", rich_help_panel=section)(
        function
    )


def _show_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        print(f"tellwhy {version('tellwhy')}")
        raise typer.Exit


def _about(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Show the version.")
    ] = False,
) -> None:
    """Run agents, record every step, and tell why it was taken.

    \b
    Try:  tellwhy run refund "Please refund order A-100, it arrived broken."
          tellwhy why last
          tellwhy COMMAND --help
    """


def _listed_runs(arguments: list[str]) -> bool:
    """The commonest command needs no parser, and setting typer's up would double its time."""
    match [one for one in arguments if one != "--json"]:
        case ["runs"] if arguments[0] == "runs":
            db = None
        case ["runs", "--db", db] if arguments[0] == "runs" and not db.startswith("-"):
            pass
        case _:
            return False
    from tellwhy.cli.query_commands import runs

    runs(db=db, as_json="--json" in arguments)
    return True


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        if not _listed_runs(sys.argv[1:]):
            application("".join(sys.argv[1:2]))(prog_name="tellwhy")
    except TellwhyError as error:
        complain(str(error))
        sys.exit(1 if isinstance(error, RunHeld | Undelivered) else 2)
    except BrokenPipeError:  # the reader, `head` for instance, has seen enough
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
