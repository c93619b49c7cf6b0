"""The commands that set an agent to work."""

import secrets
import sys
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from typing import Annotated

import typer

from tellwhy.cli.interactive import (
    ending_of,
    load_agent,
    report,
    run_and_report,
    run_interactively,
    run_summary,
)
from tellwhy.cli.options import (
    AsJson,
    By,
    Conversation,
    Db,
    EnvFile,
    Files,
    Model,
    Moved,
    Prompt,
    RunName,
    Scope,
    Target,
    User,
    attributes_of,
)
from tellwhy.cli.output import complain, hint, show_answer, show_json, stdout_reserved
from tellwhy.diagnosis.write_causes import BUDGET
from tellwhy.errors import UsageError
from tellwhy.journal import Journal
from tellwhy.run import Run
from tellwhy.runtime.resume import check_not_imported
from tellwhy.targets import load
from tellwhy.text.language import _
from tellwhy.text.recorded import english


def run(
    target: Target,
    prompt: Prompt,
    model: Model = None,
    user: User = None,
    conversation: Conversation = None,
    scope: Scope = None,
    db: Db = None,
    as_json: AsJson = False,
    files: Files = None,
    env_file: EnvFile = None,
    test_causes: Annotated[
        bool,
        typer.Option(
            "--test-causes",
            help=f"Test what caused each write, in up to {BUDGET} more requests to the model.",
        ),
    ] = False,
) -> None:
    """Run an agent or a workflow, and print its answer.

    Exits with 3 if the run waits for a person, and with 1 if it ends without an answer.

    \b
      tellwhy run shop.py "Refund order A-100" --model openai:gpt-6.1-terra
    """
    with stdout_reserved():
        agent = load(target, model, db)
    if test_causes:
        agent._runner = agent._runner.testing_causes()
    opening = agent._runner.opening(
        prompt, attributes_of(user), conversation, scope, None, files or ()
    )
    run_and_report(agent, lambda listener: agent._runner.run(opening, listener), as_json)


def chat(
    target: Target,
    conversation: Conversation = None,
    model: Model = None,
    user: User = None,
    scope: Scope = None,
    db: Db = None,
    as_json: AsJson = False,
    env_file: EnvFile = None,
) -> None:
    """Talk with an agent, a line at a time. Each line is a run. End with Ctrl-D or /exit."""
    with stdout_reserved():
        agent = load(target, model, db)
    name = conversation or f"chat-{secrets.token_hex(4)}"
    attributes, live = attributes_of(user), sys.stdout.isatty() and not as_json
    hint(_("To go on with this later: --conversation {name}", name=name))
    runs: list[Run] = []
    try:
        for line in _lines():
            opening = agent._runner.opening(line, attributes, name, scope)
            runs.append(run_interactively(agent, partial(agent._runner.run, opening), live=live))
            if runs[-1].status == "waiting":
                if not agent._runner.config.talk_while_waiting:
                    break
                hint(ending_of(runs[-1]))
            elif runs[-1].status != "done":
                complain(ending_of(runs[-1]))
            elif not (live or as_json):
                show_answer(runs[-1]._answer)
    finally:
        if as_json:
            show_json([*map(run_summary, runs)])
    if runs and runs[-1].status == "waiting":
        hint(_("The chat ends here, and reads no further line, until that run has ended."))
        report(runs[-1], False, answer_shown=True)
    if any(one.status != "done" for one in runs):
        raise typer.Exit(1)


def resume(
    run: RunName,
    reply: Annotated[
        str | None, typer.Option(metavar="TEXT", help="The answer to its question.")
    ] = None,
    by: By = "",
    target: Moved = None,
    model: Model = None,
    accept_changes: Annotated[
        bool, typer.Option("--accept-changes", help="Go on although a tool or workflow changed.")
    ] = False,
    db: Db = None,
    as_json: AsJson = False,
    env_file: EnvFile = None,
) -> None:
    """Carry on a run that waits, has failed, or lost its process. Nothing is done twice.

    It loads the code that the run names, in the folder where the run began.
    """
    journal = Journal(db)
    record = journal._store.load_complete(journal._store.root(run))
    check_not_imported(record)
    if not record.resumable and reply is None:
        report(Run(record), as_json, answer_shown=False)
        return
    agent = load_agent(journal, record, target, model or record.launch.get("models"))
    agent._runner.reply(record.id, reply, by)
    run_and_report(
        agent, lambda listener: agent._runner.resume(record.id, accept_changes, listener), as_json
    )


def _lines() -> Iterator[str]:
    if sys.stdin.isatty():
        with suppress(ImportError):
            import readline  # noqa: F401  (it gives `input` editing, also of wide characters)
    prompt = "> " if sys.stdin.isatty() and sys.stdout.isatty() else ""
    try:
        with suppress(EOFError, KeyboardInterrupt):
            while (line := input(prompt).removeprefix("\ufeff").strip()) != "/exit":
                if line:
                    yield line
    except UnicodeDecodeError as error:
        raise UsageError(
            english(
                "error",
                "The input is not {encoding} text. Convert it first.",
                encoding=error.encoding,
            )
        ) from None
