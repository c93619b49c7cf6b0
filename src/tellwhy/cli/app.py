"""The commands and their help, and the one place where errors become a line and an exit code."""

import io
import os
import sys
from collections.abc import Callable
from importlib import metadata
from typing import Annotated

import typer

from tellwhy.cli.approval_commands import approvals, approve, cancel, deny, resolve
from tellwhy.cli.check_commands import check, import_
from tellwhy.cli.demo_command import demo
from tellwhy.cli.diagnose_commands import cause, correct, reflect
from tellwhy.cli.eval_commands import eval_, outliers, to_scenario
from tellwhy.cli.export_commands import export, migrate
from tellwhy.cli.feedback_commands import calibrate, feedback
from tellwhy.cli.gateway_command import gateway
from tellwhy.cli.inspect_commands import graph, policy, tools
from tellwhy.cli.journal_commands import erase, prune, receipt, verify
from tellwhy.cli.memory_commands import memory
from tellwhy.cli.options import EnvFile
from tellwhy.cli.output import complain
from tellwhy.cli.query_commands import runs, sql, why
from tellwhy.cli.replay_commands import backtest, diff, fork, replay, rerun, to_test
from tellwhy.cli.run_commands import chat, resume, run
from tellwhy.cli.server_commands import serve, submit, worker
from tellwhy.cli.stats_commands import stats
from tellwhy.errors import RunHeld, TellwhyError, Undelivered, UsageError
from tellwhy.text.language import preferred, speaking

_SECTIONS: dict[str, list[Callable[..., None] | typer.Typer]] = {
    "Start here": [demo],
    "Run an agent": [run, chat, resume, cancel, gateway],
    "Answer a run that waits": [approvals, approve, deny, resolve],
    "See what happened": [runs, why, sql, stats, serve, memory],
    "Find what went wrong": [check, import_, cause, reflect, outliers, rerun],
    "Try a fix, and keep it": [replay, fork, to_test, diff, backtest],
    "Know before shipping": [eval_, to_scenario],
    "Judge runs": [feedback, calibrate, correct],
    "Look before you run": [tools, graph, policy],
    "Look after the journal": [receipt, verify, erase, prune, export],
    "Use several machines": [submit, worker, migrate],
}
# For the usage line, where typer would hide them among the [OPTIONS].
_REQUIRED_OPTIONS = {
    "approve": "--by NAME",
    "deny": "--by NAME",
    "resolve": "--by NAME --happened|--not-happened",
    "gateway": "--policy FILE",
    "cause": "--step N",
    "rerun": "--step N",
    "fork": "--step N",
    "to-test": "--out FILE",
    "correct": "--step N --because TEXT",
    "prune": "--older-than AGE",
}


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        with speaking(preferred()):
            _run()
    except UsageError as error:  # of TELLWHY_LANG itself
        complain(str(error))
        sys.exit(2)


def _run() -> None:
    try:
        application()(prog_name="tellwhy")
    except TellwhyError as error:
        complain(str(error))
        sys.exit(1 if isinstance(error, RunHeld | Undelivered) else 2)
    except BrokenPipeError:  # the reader, `head` for instance, has seen enough
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def application() -> typer.Typer:
    """Build the command line.

    Typer groups commands only in rich's boxes, which would also wrap its errors. So the commands
    are hidden from its list, and the epilog lists them under their headings.
    """
    app = typer.Typer(
        add_completion=False,
        no_args_is_help=True,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
        context_settings={"help_option_names": ["-h", "--help"]},
    )
    epilog = []
    for heading, commands in _SECTIONS.items():
        epilog.append(f"\n\b\n{heading}:")  # \b keeps the lines of a paragraph as they are
        for command in commands:
            if isinstance(command, typer.Typer):
                name, about = str(command.info.name), command.info.help
                app.add_typer(command, hidden=True)
            else:
                name, about = command.__name__.strip("_").replace("_", "-"), command.__doc__
                usage = f"{_REQUIRED_OPTIONS.get(name, '')} [OPTIONS]".strip()
                app.command(name, hidden=True, options_metavar=usage)(command)
            first_sentence = " ".join(str(about).split()).partition(". ")[0].rstrip(".")
            epilog.append(f"  {name:<11}  {first_sentence}.")
    app.callback(epilog="\n".join(epilog))(_about)
    return app


def _show_version(wanted: bool) -> None:
    if wanted:
        print(f"tellwhy {metadata.version('tellwhy')}")
        raise typer.Exit


def _about(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Show the version.")
    ] = False,
    env_file: EnvFile = None,
) -> None:
    """Run agents, record every step, and tell why it was taken.

    \b
    Try:  tellwhy demo
          tellwhy run refund "Please refund order A-100, it arrived broken."
          tellwhy why last
          tellwhy COMMAND --help
    """
