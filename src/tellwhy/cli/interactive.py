"""Follow a run on the terminal: show it live, ask for approvals, and report its end."""

import os
import sys
from collections import defaultdict
from collections.abc import Callable, Coroutine
from contextlib import suppress
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

import typer

from tellwhy.agent import Agent
from tellwhy.cli.output import (
    complain,
    hint,
    interruptible,
    page_width,
    say,
    show,
    show_answer,
    show_json,
    stdout_reserved,
)
from tellwhy.errors import UsageError
from tellwhy.events.kinds import (
    CallChecked,
    CallResult,
    CallRetried,
    Decision,
    MemoriesRecalled,
    NoticeSent,
    RequestFailed,
    RequestSent,
    RunStarted,
    decode,
)
from tellwhy.events.pending import Approval, all_pending, next_commands
from tellwhy.events.state import RunState
from tellwhy.events.steps import FALLBACK_MARK
from tellwhy.explain.layout import Page, Piece, styled
from tellwhy.explain.terminal import outcome
from tellwhy.explain.terminal_approvals import tell_approvals
from tellwhy.explain.wording import cause_words, duration_words, error_words, status_word
from tellwhy.gate.approvals import NotAllowed, login
from tellwhy.gate.recorder import Listener
from tellwhy.journal import Journal
from tellwhy.run import Event, Run, Stream
from tellwhy.runtime.resume import check_not_a_child, check_not_imported
from tellwhy.targets import absolute, load
from tellwhy.text.display import call_text, clip
from tellwhy.text.json_text import Json
from tellwhy.text.language import N_, _
from tellwhy.text.recorded import english, translated
from tellwhy.threads import BackgroundTask

Work = Callable[[Listener | None], Coroutine[Any, Any, Run]]

_HOW_FAR = N_("`tellwhy why last` tells how far the run came.")
_QUESTIONS = {
    "approval": N_("Approve it?"),
    "confirmation": N_("Go ahead?"),
    "unknown_outcome": N_("Did it take effect?"),
}
_WORDS = {"y": True, "yes": True, "是": True, "n": False, "no": False, "否": False, "": None}


def ask_user(journal: Journal, run: Run) -> bool:
    """Put what the run waits for to the human in the loop. Return whether it is answered now."""
    if not (approval := run.approval):
        return False
    say()
    show(tell_approvals([approval], width=page_width(), with_commands=False))
    ask = _ask_for_reply if approval.kind == "question" else _ask_yes_or_no
    try:
        _drop_typed_ahead()
        return ask(journal, approval)
    except (EOFError, KeyboardInterrupt):
        say()
        return False
    except NotAllowed as refusal:
        say((str(refusal), "yellow"))
        return False
    except UsageError as too_late:  # someone else has answered meanwhile
        say((error_words(too_late), "yellow"))
        return True


def _ask_yes_or_no(journal: Journal, approval: Approval) -> bool:
    question = _(_QUESTIONS[approval.kind])
    prompt = "\n" + _("{question} [y]es, [n]o, or Enter for later: ", question=question)
    while (word := input(prompt).strip().lower()) not in _WORDS:
        continue
    if (yes := _WORDS[word]) is None:
        return False
    note = input(_("A note for the record and the model (optional): ")).strip()
    if approval.kind != "unknown_outcome":
        (journal.approve if yes else journal.deny)(approval.id, by=login(), note=note)
    else:
        journal.resolve(approval.id, happened=yes, by=login(), note=note)
    return True


def _ask_for_reply(journal: Journal, approval: Approval) -> bool:
    if text := input("\n" + _("Your reply, or Enter for later: ")).strip():
        journal.reply(approval.id, text, by=login())
    return bool(text)


def _drop_typed_ahead() -> None:
    """Discard keys that were pressed before the call was shown: they are no answer to it."""
    with suppress(ImportError):
        import termios

        termios.tcflush(sys.stdin, termios.TCIFLUSH)


class LiveView:
    """Prints a run's events as they happen, with each sub-agent's indented."""

    def __init__(self, width: int) -> None:
        self._width = width
        self._writing = False
        self._tools: dict[str, dict[str, str]] = defaultdict(dict)  # each run's open calls
        self._depths: dict[str, int] = {}
        self._depth = 0
        self._states: dict[tuple[str, str], str] = {}  # by run and call
        self._testing = False

    def show(self, event: Event) -> None:
        if event.text:
            show(styled("" if self._writing else "\n", event.text), end="")
            self._writing = True
            return
        if self._writing:
            say("\n")
            self._writing = False
        typed = decode(event.kind, event.facts, event.body)
        tools = self._tools[event.run_id]
        # A child that is resumed names no parent, and follows that parent's call.
        parent = typed.parent_id if isinstance(typed, RunStarted) else None
        above = self._depths.get(parent or "", self._depth)
        deeper = above + 1 if self._depths else 0
        self._depth = self._depths.setdefault(event.run_id, deeper)
        match typed:
            case RunStarted() if not self._depth:
                self._line("", (f"{typed.agent} · {typed.manifest['models'][0]}", "dim"))
            case Decision():
                if typed.state:
                    for call in typed.calls:
                        name = ".".join(filter(None, [typed.state, call.get("branch")]))
                        self._states[event.run_id, call["id"]] = _("{place}: ", place=name)
                self._testing = False
            case RequestSent(purpose="cause") if not self._testing:
                self._testing = True
                self._line("   ", (_("Testing what caused step {step}…", step=event.step), "dim"))
            case CallChecked():
                tools[typed.call] = tool = str(typed.tool_as_said)
                first_call = typed.call.rstrip(FALLBACK_MARK)
                state = self._states.get((event.run_id, first_call), "")
                title: list[Piece] = [(state, "magenta"), (tool, "bold")]
                signature = call_text("", typed.arguments, 80)
                self._line((f"{event.step:<3}", "bold cyan"), *title, signature)
            case CallResult():
                tool = tools.pop(typed.call, "")
                text, style = outcome(typed.status, typed.value)[1:]
                # Reads finish in any order, so name the tool while other calls are open.
                whose = _("{place}: ", place=tool) if tool and tools else ""
                stubbed = _("(stubbed) ") if typed.stubbed else ""
                self._line("   → ", (whose + stubbed + clip(text, 160), style or "dim"))
            case RequestFailed() | CallRetried() if typed.retry_in is not None:
                wait = duration_words(typed.retry_in * 1000)
                said = _("{error} Trying again in {wait}.", error=clip(typed.error, 160), wait=wait)
                self._line("   ", (said, "yellow"))
            case MemoriesRecalled():
                for memory in typed.memories:
                    self._line("   ", (f"Recalled: {clip(memory['text'], 160)}", "dim"))
            case NoticeSent():
                said = _("Told the model: {text}", text=translated("notice", typed.text))
                self._line("   ", (said, "yellow"))

    def _line(self, label: Piece, *pieces: Piece) -> None:
        margin = "   │ " * self._depth
        page, line = Page(self._width), Page(self._width - len(margin))
        line.add(label, *pieces)
        page.nest(margin, line)
        show(page.text())


def load_agent(
    journal: Journal, run: RunState, target: str | None, model: list[str] | None = None
) -> Agent:
    """Load today's code for a run's agent, in the folder where the run began."""
    check_not_imported(run)
    check_not_a_child(run)
    if not (known_as := absolute(target) if target else run.launch.get("target")):
        raise UsageError(
            english(
                "error",
                "The agent of run {id} has no variable of its own in any module. Give "
                "--target file.py:name, or use the agent's own methods from Python.",
                id=run.id,
            )
        )
    if Path(run.launch["folder"]).is_dir():
        os.chdir(run.launch["folder"])
    try:
        with stdout_reserved():
            return load(known_as, model, journal._store.location)
    except UsageError as error:
        said = f"{str(error).rstrip('.')}."
        if not target:
            said = english(
                "error", "{error:error} If the agent has moved, give --target.", error=said
            )
        raise UsageError(said) from None


def run_and_report(agent: Agent, work: Work, as_json: bool) -> None:
    live = sys.stdout.isatty() and not as_json
    report(run_interactively(agent, work, live=live), as_json, answer_shown=live)


def run_interactively(agent: Agent, work: Work, *, live: bool) -> Run:
    done = _watch(work) if live else _await(work)
    while live and sys.stdin.isatty() and ask_user(Journal(agent._runner.store.location), done):
        done = _watch(partial(agent._runner.resume, done.id, False))
    return done


def ending_of(run: Run) -> str:
    """Say how a run stands that has no answer, and why."""
    state = run._state
    cause = cause_words(state.cause_code, state.cause_params, state.cause)
    if state.status == "waiting":
        return _("Run {id} is waiting. {cause}", id=run.id, cause=cause)
    return _("Run {id} {status}. {cause}", id=run.id, status=status_word(run.status), cause=cause)


def run_summary(run: Run) -> Json:
    return {"id": run.id, "status": run.status, "answer": run._answer}


def _await(work: Work) -> Run:
    with interruptible(_(_HOW_FAR)), stdout_reserved():
        return BackgroundTask(work(None)).result()


def _watch(work: Work) -> Run:
    stream, view = Stream(work), LiveView(page_width())
    with interruptible(_(_HOW_FAR)):
        for event in stream:
            view.show(event)
    return stream.run


def report(run: Run, as_json: bool, *, answer_shown: bool) -> None:
    state = run._state
    if as_json:
        show_json(run_summary(run))
    elif state.status == "done" and not answer_shown:
        show_answer(run._answer)
    if state.status == "waiting":
        asked = [*map(asdict, all_pending(state))]
        next_steps = next_commands(run.id, asked[0] if asked else None, asked[1:])
        say((ending_of(run), "yellow"), to_stderr=True)
        if len(asked) > 1:
            waiting = _("In all, {n} calls wait. `tellwhy approvals` shows them.", n=len(asked))
            say(waiting, to_stderr=True)
        say(("\n".join(f"  {line}" for line in next_steps), "cyan"), to_stderr=True)
        raise typer.Exit(3)
    if state.status != "done":
        complain(_("{ending} See why: tellwhy why {id}", ending=ending_of(run), id=state.id))
        raise typer.Exit(1)
    if not as_json:
        hint(_("Run {id} is done. See why: tellwhy why {id}", id=state.id))
