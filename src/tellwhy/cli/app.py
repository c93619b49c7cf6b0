"""The commands, and the one place where errors become a line and an exit code."""

import io
import os
import sys
from collections.abc import Callable
from importlib import import_module
from keyword import iskeyword
from typing import Annotated

import typer

from tellwhy.cli.helping import Command, Sections
from tellwhy.cli.output import complain
from tellwhy.core.errors import RunHeld, TellwhyError, Undelivered

# The sections of --help, with each module's commands. Only the module that is needed is imported.
_SECTIONS: dict[str, dict[str, tuple[str, ...]]] = {
    "Run an agent": {"running": ("run", "chat", "resume"), "deciding": ("cancel",)},
    "Answer a run that waits": {"deciding": ("approvals", "approve", "deny", "resolve")},
    "See what happened": {
        "reading": ("runs", "why", "sql"),
        "totals": ("stats",),
        "operating": ("serve",),
        "remembering": ("memory",),
    },
    "Find what went wrong": {
        "checking": ("check", "import"),
        "diagnosing": ("cause", "reflect"),
        "replaying": ("rerun",),
    },
    "Try a fix, and keep it": {
        "replaying": ("replay", "fork", "to-test"),
        "comparing": ("diff", "backtest"),
    },
    "Judge runs": {"judging": ("feedback", "calibrate"), "diagnosing": ("correct",)},
    "Look before you run": {"inspecting": ("tools", "graph", "policy")},
    "Look after the journal": {
        "auditing": ("receipt", "verify"),
        "operating": ("export",),
        "retaining": ("erase", "prune"),
    },
    "Use several machines": {"scaling": ("submit", "worker", "migrate")},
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
        module = import_module(f"tellwhy.cli.{home}")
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
    from tellwhy.cli.reading import runs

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
