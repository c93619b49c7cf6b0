"""Render for a terminal what waits for a person."""

from collections.abc import Sequence
from dataclasses import asdict

from rich.text import Text

from tellwhy.events.pending import Approval, commands
from tellwhy.explain.approvers import who_may_approve
from tellwhy.explain.grounds import grounds
from tellwhy.explain.phrases import local_time
from tellwhy.explain.terminal_diagnosis import tell_test
from tellwhy.explain.terminal_lines import Lines, by_rule
from tellwhy.explain.wording import rule_words
from tellwhy.text.display import shorten
from tellwhy.text.json_text import dumps
from tellwhy.text.language import L_, _, pgettext


def tell_approvals(approvals: Sequence[Approval], *, width: int, with_commands: bool) -> Text:
    lines = Lines(width, whole=True)
    for index, approval in enumerate(approvals):
        if index:
            lines.page.gap()
        _card(lines, approval)
        if with_commands:
            for at, command in enumerate(commands(asdict(approval))):
                lines.line("" if at else pgettext("approval", "Answer"), (command, "cyan"))
    return lines.text()


def _card(lines: Lines, approval: Approval) -> None:
    call = asdict(approval)
    times = _(" · asked {time}", time=local_time(approval.asked_at))
    if approval.expires_at:
        times += _(" · expires {time}", time=local_time(approval.expires_at))
    lines.page.add("", (approval.id, "bold cyan"), f" · {approval.agent}", (times, "dim"))
    if approval.kind == "question":
        lines.line(L_("Asks"), (approval.cause, "yellow"))
        lines.line(L_("Request"), shorten(approval.prompt, 600))
        return
    lines.page.add(" " * lines.indent, *lines.signature(call))
    label = {"approval": L_("Needs"), "confirmation": L_("To confirm")}.get(
        approval.kind, L_("Unknown")
    )
    lines.line(label, (rule_words(approval.cause), "yellow"), by_rule(approval.rule))
    lines.grounds(grounds(call, approval.rule))
    if approvers := who_may_approve(approval.matched):
        lines.line(L_("Approver"), approvers)
    if approval.started_at:
        lines.line(L_("Began"), local_time(approval.started_at))
    if approval.idempotency_key:
        lines.line(L_("Key"), approval.idempotency_key)
    lines.line(L_("Request"), shorten(approval.prompt, 600))
    if approval.user:
        lines.line(L_("For"), dumps(approval.user, spaced=True))
    lines.explanation(call, expected=False)
    if approval.tested:
        tell_test(lines, approval.tested)
    lines.sources(call)
