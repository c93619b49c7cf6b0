"""Put what a run waits for to the person at the terminal."""

import sys
from contextlib import suppress

from tellwhy.cli.output import page_width, show
from tellwhy.core.approvals import Approval
from tellwhy.core.errors import UsageError
from tellwhy.explain.inbox import tell_approvals
from tellwhy.explain.page import styled
from tellwhy.oversight import Journal
from tellwhy.run import Run
from tellwhy.runtime.interventions import login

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
