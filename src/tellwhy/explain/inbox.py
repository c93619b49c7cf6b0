"""Calls that wait for a person. No argument is shortened: what they see is what they approve."""

from collections.abc import Sequence
from dataclasses import asdict

from rich.text import Text

from tellwhy.core.approvals import Approval, commands
from tellwhy.core.jsontext import dumps
from tellwhy.core.wording import shorten
from tellwhy.explain.lines import Lines, by_rule, local_time


def tell_approvals(approvals: Sequence[Approval], *, width: int, with_commands: bool) -> Text:
    lines = Lines(width, whole=True)
    for index, approval in enumerate(approvals):
        if index:
            lines.page.gap()
        _card(lines, approval)
        for at, command in enumerate(commands(asdict(approval)) if with_commands else ()):
            lines.line("" if at else "Answer", (command, "cyan"))
    return lines.text()


def _card(lines: Lines, approval: Approval) -> None:
    call = asdict(approval)
    times = f" · asked {local_time(approval.asked_at)}"
    if approval.expires_at:
        times += f" · expires {local_time(approval.expires_at)}"
    lines.page.add("", (approval.id, "bold cyan"), f" · {approval.agent}", (times, "dim"))
    if approval.kind == "question":
        lines.line("Asks", (approval.cause, "yellow"))
        lines.line("Request", shorten(approval.prompt, 600))
        return
    lines.page.add(" " * lines.indent, *lines.signature(call))
    label = "Needs" if approval.kind == "approval" else "Unknown"
    lines.line(label, (approval.cause, "yellow"), by_rule(approval.rule))
    lines.line("Request", shorten(approval.prompt, 600))
    if approval.user:
        lines.line("For", dumps(approval.user, spaced=True))
    lines.explanation(call, expected=True)
    lines.sources(call)
