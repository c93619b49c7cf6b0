"""The commands that set an agent to work."""

import json
import os
import secrets
import sys
from collections.abc import Callable, Coroutine, Iterator
from contextlib import contextmanager, suppress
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
from tellwhy.core.approvals import next_commands
from tellwhy.core.errors import UsageError
from tellwhy.core.jsontext import Json, as_text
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
Model = Annotated[
    list[str] | None,
    typer.Option(metavar="M", help="Use this model instead. Repeat it to add fallbacks."),
]
Moved = Annotated[
    str | None, typer.Option("--target", metavar="TARGET", help="Its agent, if that has moved.")
]
User = Annotated[
    list[str] | None,
    typer.Option(metavar="KEY=VALUE", help="For whom it runs, as a policy's `user` sees it."),
]
Conversation = Annotated[
    str | None, typer.Option(metavar="ID", help="Go on from the earlier runs with this id.")
]
Scope = Annotated[
    str | None, typer.Option(metavar="S", help="Whose memories it has. Default: the user's id.")
]

_HOW_FAR = "`tellwhy why last` tells how far the run came."


def run(
    target: Target,
    prompt: Annotated[str, typer.Argument(help="What the agent should do.")],
    model: Model = None,
    user: User = None,
    conversation: Conversation = None,
    scope: Scope = None,
    db: Db = None,
    as_json: AsJson = False,
) -> None:
    """Run an agent and print its answer. Exits with 3 if it waits, and 1 if it has no answer."""
    with stdout_reserved():
        agent = load(target, model, db)
    opening = agent._runner.opening(prompt, attributes_of(user), conversation, scope)
    carry_out(agent, lambda listener: agent._runner.run(opening, listener), as_json)


def chat(
    target: Target,
    conversation: Conversation = None,
    model: Model = None,
    user: User = None,
    scope: Scope = None,
    db: Db = None,
    as_json: AsJson = False,
) -> None:
    """Talk with an agent, a line at a time. Each line is a run. End with Ctrl-D or /exit."""
    with stdout_reserved():
        agent = load(target, model, db)
    name = conversation or f"chat-{secrets.token_hex(4)}"
    attributes, live = attributes_of(user), sys.stdout.isatty() and not as_json
    show(styled((f"To go on with this later: --conversation {name}", "dim")), to_stderr=True)
    runs: list[Run] = []
    try:
        for line in _lines():
            opening = agent._runner.opening(line, attributes, name, scope)
            runs.append(_see_through(agent, partial(agent._runner.run, opening), live=live))
            if runs[-1].status == "waiting":
                break
            if runs[-1].status != "done":
                complain(f"Run {runs[-1].id} {runs[-1].status}. {runs[-1]._state.cause}")
            elif not (live or as_json):
                show(styled(as_text(runs[-1]._answer)))
    finally:
        if as_json:
            show_json([*map(_in_short, runs)])
    if runs and runs[-1].status == "waiting":
        ended = "The chat ends here, and reads no further line, until that run has ended."
        show(styled((ended, "dim")), to_stderr=True)
        report(runs[-1], False, answer_shown=True)
    if any(one.status != "done" for one in runs):
        raise typer.Exit(1)


def resume(
    run: RunName,
    reply: Annotated[
        str | None, typer.Option(metavar="TEXT", help="The answer to a workflow's question.")
    ] = None,
    by: Annotated[str, typer.Option(metavar="NAME", help="Who replies. Default: your login.")] = "",
    target: Moved = None,
    model: Model = None,
    accept_changes: Annotated[
        bool, typer.Option("--accept-changes", help="Go on although a tool or workflow changed.")
    ] = False,
    db: Db = None,
    as_json: AsJson = False,
) -> None:
    """Carry on a run that waits, has failed, or lost its process. Nothing is done twice.

    It loads the code that the run names, in the folder where the run began.
    """
    journal = Journal(db)
    record = journal._store.record(journal._store.root(run))
    check_not_imported(record)
    if not record.resumable and reply is None:
        report(Run(record), as_json, answer_shown=False)
        return
    agent = agent_of(journal, record, target, model or record.launch.get("models"))
    agent._runner.reply(record.id, reply, by)
    carry_out(
        agent, lambda listener: agent._runner.resume(record.id, accept_changes, listener), as_json
    )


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
    report(_see_through(agent, work, live=live), as_json, answer_shown=live)


def _see_through(agent: "Agent", work: Work, *, live: bool) -> Run:
    done = _watch(work) if live else _await(work)
    while (
        live and sys.stdin.isatty() and ask_on_the_spot(Journal(agent._runner.store.location), done)
    ):
        done = _watch(partial(agent._runner.resume, done.id, False))
    return done


def _lines() -> Iterator[str]:
    if sys.stdin.isatty():
        with suppress(ImportError):
            import readline  # noqa: F401  (it gives `input` editing, also of wide characters)
    with suppress(EOFError, KeyboardInterrupt):
        while (line := input("> " * (sys.stdin.isatty() and sys.stdout.isatty()))) != "/exit":
            if line := line.removeprefix("\ufeff").strip():
                yield line


def _in_short(run: Run) -> Json:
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


@contextmanager
def interruptible(consequence: str) -> Iterator[None]:
    try:
        yield
    except KeyboardInterrupt:
        complain(f"Interrupted. {consequence}")
        raise typer.Exit(1) from None


def report(run: Run, as_json: bool, *, answer_shown: bool) -> None:
    state = run._state
    if as_json:
        show_json(_in_short(run))
    elif state.status == "done" and not answer_shown:
        show(styled(as_text(run._answer)))
    if state.status == "waiting":
        approval = run.approval
        next_steps = next_commands(run.id, asdict(approval) if approval else None)
        show(styled((f"Run {state.id} is waiting. ", "yellow"), str(state.cause)), to_stderr=True)
        show(styled(("\n".join(f"  {line}" for line in next_steps), "cyan")), to_stderr=True)
        raise typer.Exit(3)
    if state.status != "done":
        complain(f"Run {state.id} {state.status}. {state.cause}")
        raise typer.Exit(1)
    if not as_json:
        hint = f"Run {state.id} is done. See why: tellwhy why {state.id}"
        show(styled((hint, "dim")), to_stderr=True)


def attributes_of(given: list[str] | None) -> Json:
    return dict(map(_attribute, given or ()))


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
