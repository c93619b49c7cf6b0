"""The commands, and the one place where errors become a line and an exit code."""

import io
import os
import sys
from typing import Annotated

import typer

from tellwhy.cli import (
    auditing,
    checking,
    comparing,
    deciding,
    diagnosing,
    inspecting,
    judging,
    operating,
    reading,
    remembering,
    replaying,
    running,
    scaling,
)
from tellwhy.cli.output import complain
from tellwhy.core.errors import RunHeld, TellwhyError, Undelivered

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for command in (
    *(running.run, running.chat, running.resume, reading.why, reading.runs),
    *(checking.check, checking.import_, judging.feedback, judging.calibrate),
    *(diagnosing.cause, diagnosing.reflect, diagnosing.correct),
    *(replaying.replay, replaying.fork, replaying.rerun, replaying.to_test),
    *(comparing.diff, comparing.backtest),
    *(deciding.approvals, deciding.approve, deciding.deny, deciding.resolve, deciding.cancel),
    *(reading.sql, auditing.stats, auditing.receipt, auditing.verify),
    *(inspecting.tools, inspecting.graph),
    *(operating.serve, operating.export, operating.erase, operating.prune),
    *(scaling.submit, scaling.worker, scaling.migrate),
):
    app.command(command.__name__.rstrip("_").replace("_", "-"))(command)

policy = typer.Typer(no_args_is_help=True, rich_markup_mode=None, help="Check a policy file.")
policy.command("check")(inspecting.check_policy)
app.add_typer(policy, name="policy")
app.add_typer(remembering.app, name="memory")


def _show_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        print(f"tellwhy {version('tellwhy')}")
        raise typer.Exit


@app.callback()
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


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        app(prog_name="tellwhy")
    except TellwhyError as error:
        complain(str(error))
        sys.exit(1 if isinstance(error, RunHeld | Undelivered) else 2)
    except BrokenPipeError:  # the reader, `head` for instance, has seen enough
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
