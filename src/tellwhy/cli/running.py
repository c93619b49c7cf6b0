"""The commands that set an agent to work."""

import json
import os
import sys
from collections.abc import Callable, Coroutine, Iterator
from contextlib import contextmanager
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from tellwhy.cli.deciding import ask_on_the_spot
from tellwhy.cli.live import LiveView
from tellwhy.cli.output import (
    AsJson,
    Db,
    RunName,
    Target,
    complain,
    page_width,
    show,
    show_json,
    stdout_reserved,
)
from tellwhy.cli.targets import absolute, load
from tellwhy.core.approvals import commands
from tellwhy.core.errors import UsageError
from tellwhy.core.jsontext import as_text
from tellwhy.explain.page import styled
from tellwhy.oversight import Journal
from tellwhy.run import Run, Stream
from tellwhy.runtime.background import Job
from tellwhy.runtime.recorder import Listener, intact

if TYPE_CHECKING:
    from tellwhy.agent import Agent

Work = Callable[[Listener | None], Coroutine[Any, Any, Run]]
Model = Annotated[
    list[str] | None,
    typer.Option(metavar="M", help="Use this model instead. Repeat it to add fallbacks."),
]


def run(
    target: Target,
    prompt: Annotated[str, typer.Argument(help="What the agent should do.")],
    model: Model = None,
    user: Annotated[
        list[str] | None,
        typer.Option(metavar="KEY=VALUE", help="For whom it runs, as a policy's `user` sees it."),
    ] = None,
    db: Db = None,
    as_json: AsJson = False,
) -> None:
    """Run an agent and print its answer. Exits with 3 if it waits, and 1 if it has no answer."""
    with stdout_reserved():
        agent = load(target, model, db)
    opening = agent._opening(prompt, dict(map(_attribute, user or ())))
    _carry_out(agent, lambda listener: agent._run(opening, listener), as_json)


def resume(
    run: RunName,
    target: Annotated[
        str | None,
        typer.Option("--target", metavar="TARGET", help="Its agent, if that has moved."),
    ] = None,
    model: Model = None,
    accept_changes: Annotated[
        bool, typer.Option("--accept-changes", help="Go on although a pending tool has changed.")
    ] = False,
    db: Db = None,
    as_json: AsJson = False,
) -> None:
    """Carry on a run that waits, has failed, or lost its process. Nothing is done twice.

    It loads the code that the run names, in the folder where the run began.
    """
    journal = Journal(db)
    found = journal.run(run)
    intact(journal._store, found.id)
    if found._state.imported:
        raise UsageError(f"Run {found.id} was imported, so tellwhy has no agent to resume it with.")
    if not found._state.resumable:
        _report(found, as_json, answer_shown=False)
        return
    launch = found._state.launch
    if not (target := absolute(target) if target else launch.get("target")):
        raise UsageError(
            f"The agent of run {found.id} has no variable of its own in any module. "
            "Give --target file.py:name, or call agent.resume(...) from Python."
        )
    if Path(launch["folder"]).is_dir():
        os.chdir(launch["folder"])
    with stdout_reserved():
        agent = load(target, model or launch.get("models"), journal._store.path)
    _carry_out(agent, lambda listener: agent._resume(found.id, accept_changes, listener), as_json)


def _carry_out(agent: "Agent", work: Work, as_json: bool) -> None:
    live = sys.stdout.isatty() and not as_json
    done = _watch(work) if live else _await(work)
    while live and sys.stdin.isatty() and ask_on_the_spot(Journal(agent._store.path), done):
        done = _watch(partial(agent._resume, done.id, False))
    _report(done, as_json, answer_shown=live)


def _await(work: Work) -> Run:
    with _interruptible(), stdout_reserved():
        return Job(work(None)).result()


def _watch(work: Work) -> Run:
    stream, view = Stream(work), LiveView(page_width())
    with _interruptible():
        for event in stream:
            view.show(event)
    return stream.run


@contextmanager
def _interruptible() -> Iterator[None]:
    try:
        yield
    except KeyboardInterrupt:
        complain("Interrupted. `tellwhy why last` tells how far the run came.")
        raise typer.Exit(1) from None


def _report(run: Run, as_json: bool, *, answer_shown: bool) -> None:
    state = run._state
    if as_json:
        show_json({"id": state.id, "status": state.status, "answer": state.answer})
    elif state.status == "done" and not answer_shown:
        show(styled(as_text(state.answer)))
    if state.status == "waiting":
        approval = run.approval
        next_steps = [*(commands(asdict(approval)) if approval else ()), f"tellwhy resume {run.id}"]
        show(styled((f"Run {state.id} is waiting. ", "yellow"), str(state.cause)), to_stderr=True)
        show(styled(("\n".join(f"  {line}" for line in next_steps), "cyan")), to_stderr=True)
        raise typer.Exit(3)
    if state.status != "done":
        complain(f"Run {state.id} {state.status}. {state.cause}")
        raise typer.Exit(1)
    if not as_json:
        hint = f"Run {state.id} is done. See why: tellwhy why {state.id}"
        show(styled((hint, "dim")), to_stderr=True)


def _attribute(given: str) -> tuple[str, Any]:
    """A value that reads as JSON, such as 3 or true, is that. Any other is a text."""
    key, sign, value = given.partition("=")
    if not sign or not key.strip():
        raise UsageError(f"--user is KEY=VALUE, as in role=support, not {given!r}.")
    try:
        return key.strip(), json.loads(
            value.lower() if value.lower() in ("true", "false") else value
        )
    except ValueError:
        return key.strip(), value
