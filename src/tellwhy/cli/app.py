"""The commands, and the one place where errors become a line and an exit code."""

import io
import os
import sys
from importlib import import_module
from keyword import iskeyword
from typing import Annotated

import typer

from tellwhy.cli.output import complain
from tellwhy.core.errors import RunHeld, TellwhyError, Undelivered

# Each module's commands, in the order of --help. Only the module that is needed is imported.
_COMMANDS = {
    "running": ("run", "chat", "resume"),
    "reading": ("why", "runs", "sql"),
    "checking": ("check", "import"),
    "judging": ("feedback", "calibrate"),
    "diagnosing": ("cause", "reflect", "correct"),
    "replaying": ("replay", "fork", "rerun", "to-test"),
    "comparing": ("diff", "backtest"),
    "deciding": ("approvals", "approve", "deny", "resolve", "cancel"),
    "auditing": ("stats", "receipt", "verify"),
    "inspecting": ("tools", "graph", "policy"),
    "remembering": ("memory",),
    "operating": ("serve", "export", "erase", "prune"),
    "scaling": ("submit", "worker", "migrate"),
}
_GROUPS = ("policy", "memory")


def application(wanted: str = "") -> typer.Typer:
    app = typer.Typer(
        add_completion=False,
        no_args_is_help=True,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
        context_settings={"help_option_names": ["-h", "--help"]},
    )
    app.callback()(_about)
    homes = {name: home for home, names in _COMMANDS.items() for name in names}
    for name in [wanted] if wanted in homes else homes:
        module = import_module(f"tellwhy.cli.{homes[name]}")
        if name in _GROUPS:
            app.add_typer(module.commands, name=name)
        else:
            command = getattr(module, name.replace("-", "_") + "_" * iskeyword(name))
            first_sentence = " ".join(command.__doc__.split()).partition(". ")[0]
            app.command(name, short_help=f"{first_sentence.rstrip('.')}.")(command)
    return app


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
