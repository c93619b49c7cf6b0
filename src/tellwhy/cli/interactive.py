"""See a run through on the terminal: show it live, ask for approvals, and report its end."""

import os
import sys
from collections import defaultdict
from collections.abc import Callable, Coroutine
from contextlib import suppress
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import typer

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
from tellwhy.errors import UsageError
from tellwhy.events.pending import Approval, next_commands
from tellwhy.events.state import RunState
from tellwhy.explain.layout import Page, Piece, styled
from tellwhy.explain.terminal import outcome
from tellwhy.explain.terminal_lines import tell_approvals
from tellwhy.gate.approvals import login
from tellwhy.gate.recorder import Listener
from tellwhy.journal import Journal
from tellwhy.run import Event, Run, Stream
from tellwhy.runtime.resume import check_not_a_child, check_not_imported
from tellwhy.targets import absolute, load
from tellwhy.text.display import call_text, clip, duration
from tellwhy.text.json_text import Json
from tellwhy.threads import BackgroundTask

if TYPE_CHECKING:
    from tellwhy.agent import Agent

_WORDS = {"y": True, "yes": True, "是": True, "n": False, "no": False, "否": False, "": None}


def ask_on_the_spot(journal: Journal, run: Run) -> bool:
    """Whether there is an answer now."""
    if not (approval := run.approval):
        return False
    show(styled())
    show(tell_approvals([approval], width=page_width(), with_commands=False))
    try:
        _drop_typed_ahead()
        return (_replied if approval.kind == "question" else _decided)(journal, approval)
    except (EOFError, KeyboardInterrupt):
        show(styled())
        return False
    except UsageError as too_late:  # someone else has answered meanwhile, and their word stands
        show(styled((str(too_late), "yellow")))
        return True


def _decided(journal: Journal, approval: Approval) -> bool:
    question = "Approve it?" if approval.kind == "approval" else "Did it take effect?"
    prompt = f"\n{question} [y]es, [n]o, or Enter for later: "
    while (word := input(prompt).strip().lower()) not in _WORDS:
        continue
    if (yes := _WORDS[word]) is None:
        return False
    note = input("A note for the record and the model (optional): ").strip()
    if approval.kind == "approval":
        (journal.approve if yes else journal.deny)(approval.id, by=login(), note=note)
    else:
        journal.resolve(approval.id, happened=yes, by=login(), note=note)
    return True


def _replied(journal: Journal, approval: Approval) -> bool:
    if text := input("\nYour reply, or Enter for later: ").strip():
        journal.reply(approval.id, text, by=login())
    return bool(text)


def _drop_typed_ahead() -> None:
    """A key that was pressed before the call was shown is no answer to it."""
    with suppress(ImportError):
        import termios

        termios.tcflush(sys.stdin, termios.TCIFLUSH)


class LiveView:
    def __init__(self, width: int) -> None:
        self._width = width
        self._writing = False
        self._tools: dict[str, dict[str, str]] = defaultdict(dict)  # each run's open calls
        self._depths: dict[str, int] = {}
        self._depth = 0
        self._state = ""

    def show(self, event: Event) -> None:
        if event.text:
            show(styled("" if self._writing else "\n", event.text), end="")
            self._writing = True
            return
        if self._writing:
            show(styled("\n"))
            self._writing = False
        facts, body = event.facts, event.body
        tools = self._tools[event.run_id]
        # A child that is resumed names no parent, and follows that parent's call.
        above = self._depths.get(facts.get("parent_id", ""), self._depth)
        deeper = above + 1 if self._depths else 0
        self._depth = self._depths.setdefault(event.run_id, deeper)
        match event.kind:
            case "run_started" if not self._depth:
                self._line("", (f"{facts['agent']} · {body['manifest']['models'][0]}", "dim"))
            case "decision":
                self._state = f"{facts['state']}: " if "state" in facts else ""
            case "call":
                tools[facts["call"]] = tool = str(body.get("tool", facts["tool"]))
                title: list[Piece] = [(self._state, "magenta"), (tool, "bold")]
                signature = call_text("", body["arguments"], 80)
                self._line((f"{event.step:<3}", "bold cyan"), *title, signature)
            case "result":
                tool = tools.pop(facts["call"], "")
                _, text, style = outcome(facts["status"], body["value"])
                whose = f"{tool}: " if tool and tools else ""  # reads finish in any order
                whose += "(stubbed) " * ("stubbed" in facts)
                self._line("   → ", (whose + clip(text, 160), style or "dim"))
            case "request_failed" | "retry" if "retry_in" in facts:
                wait = duration(facts["retry_in"] * 1000)
                self._line("   ", (f"{clip(body['error'], 160)} Trying again in {wait}.", "yellow"))
            case "recall":
                for memory in body["memories"]:
                    self._line("   ", (f"Recalled: {clip(memory['text'], 160)}", "dim"))
            case "notice":
                self._line("   ", (f"Told the model: {body['text']}", "yellow"))

    def _line(self, label: Piece, *pieces: Piece) -> None:
        margin = "   │ " * self._depth
        page, line = Page(self._width), Page(self._width - len(margin))
        line.add(label, *pieces)
        page.nest(margin, line)
        show(page.text())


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
        return BackgroundTask(work(None)).result()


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
