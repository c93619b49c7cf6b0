"""Load an agent for a command, see its run through, and report how that ended."""

import os
import sys
from collections.abc import Callable, Coroutine
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import typer

from tellwhy.cli.asking import ask_on_the_spot
from tellwhy.cli.live import LiveView
from tellwhy.cli.output import (
    complain,
    hint,
    interruptible,
    page_width,
    show,
    show_answer,
    show_json,
    stdout_reserved,
)
from tellwhy.core.approvals import next_commands
from tellwhy.core.errors import UsageError
from tellwhy.core.jsontext import Json
from tellwhy.core.state import RunState
from tellwhy.explain.page import styled
from tellwhy.oversight import Journal
from tellwhy.run import Run, Stream
from tellwhy.runtime.background import Job
from tellwhy.runtime.recorder import Listener
from tellwhy.runtime.resuming import check_not_a_child, check_not_imported
from tellwhy.targets import absolute, load

if TYPE_CHECKING:
    from tellwhy.agent import Agent

Work = Callable[[Listener | None], Coroutine[Any, Any, Run]]

_HOW_FAR = "`tellwhy why last` tells how far the run came."


def agent_of(
    journal: Journal, run: RunState, target: str | None, model: list[str] | None = None
) -> "Agent":
    """Today's code under the name that the run gives, loaded in the folder where the run began."""
    check_not_imported(run)
    check_not_a_child(run)
    if not (known_as := absolute(target) if target else run.launch.get("target")):
        raise UsageError(
            f"The agent of run {run.id} has no variable of its own in any module. "
            "Give --target file.py:name, or use the agent's own methods from Python."
        )
    if Path(run.launch["folder"]).is_dir():
        os.chdir(run.launch["folder"])
    try:
        with stdout_reserved():
            return load(known_as, model, journal._store.location)
    except UsageError as error:
        moved = "" if target else " If the agent has moved, give --target."
        raise UsageError(f"{str(error).rstrip('.')}.{moved}") from None


def carry_out(agent: "Agent", work: Work, as_json: bool) -> None:
    live = sys.stdout.isatty() and not as_json
    report(see_through(agent, work, live=live), as_json, answer_shown=live)


def see_through(agent: "Agent", work: Work, *, live: bool) -> Run:
    done = _watch(work) if live else _await(work)
    while (
        live and sys.stdin.isatty() and ask_on_the_spot(Journal(agent._runner.store.location), done)
    ):
        done = _watch(partial(agent._runner.resume, done.id, False))
    return done


def in_short(run: Run) -> Json:
    return {"id": run.id, "status": run.status, "answer": run._answer}


def _await(work: Work) -> Run:
    with interruptible(_HOW_FAR), stdout_reserved():
        return Job(work(None)).result()


def _watch(work: Work) -> Run:
    stream, view = Stream(work), LiveView(page_width())
    with interruptible(_HOW_FAR):
        for event in stream:
            view.show(event)
    return stream.run


def report(run: Run, as_json: bool, *, answer_shown: bool) -> None:
    state = run._state
    if as_json:
        show_json(in_short(run))
    elif state.status == "done" and not answer_shown:
        show_answer(run._answer)
    if state.status == "waiting":
        approval = run.approval
        next_steps = next_commands(run.id, asdict(approval) if approval else None)
        show(styled((f"Run {state.id} is waiting. ", "yellow"), str(state.cause)), to_stderr=True)
        show(styled(("\n".join(f"  {line}" for line in next_steps), "cyan")), to_stderr=True)
        raise typer.Exit(3)
    if state.status != "done":
        complain(f"Run {state.id} {state.status}. {state.cause} See why: tellwhy why {state.id}")
        raise typer.Exit(1)
    if not as_json:
        hint(f"Run {state.id} is done. See why: tellwhy why {state.id}")
