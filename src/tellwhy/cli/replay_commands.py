"""The commands that replay, fork, compare and backtest recorded runs."""

import os
import sys
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import typer

from tellwhy.cli.interactive import load_agent, report, run_and_report
from tellwhy.cli.options import (
    AsJson,
    Db,
    Model,
    Moved,
    OfAgent,
    RunName,
    RunWrites,
    Since,
    Step,
    checked_agent,
    json_option,
    parse_since,
    parse_time,
)
from tellwhy.cli.output import (
    VERDICT_STYLES,
    exit_if_damaged,
    page_width,
    progress_bar,
    say,
    show,
    show_json,
    show_json_list,
    show_table,
    stdout_reserved,
    warn,
    write_file,
)
from tellwhy.errors import UsageError
from tellwhy.events.steps import Call
from tellwhy.explain.layout import Piece
from tellwhy.explain.terminal_diagnosis import tell_difference
from tellwhy.explain.terminal_diff import tell_comparison
from tellwhy.explain.terminal_lines import Lines
from tellwhy.explain.wording import counted, difference_words, result_words, status_word
from tellwhy.findings.error_results import failure_of
from tellwhy.journal import Journal
from tellwhy.replay import forks
from tellwhy.replay.offline_replay import Replay, described
from tellwhy.replay.to_test import events_to_replay, fixture_of, parse_fixture, pytest_file
from tellwhy.storage.records import Records
from tellwhy.targets import load, relative
from tellwhy.text.display import call_text, clip
from tellwhy.text.files import path_of
from tellwhy.text.json_text import Json, as_text
from tellwhy.text.language import L_, N_, _
from tellwhy.text.recorded import english, translated
from tellwhy.threads import BackgroundTask

_LISTED = 30  # calls

Which = Annotated[
    str | None,
    typer.Option(metavar="K", help="Which call, if there are several: its tool, branch or number."),
]


def replay(
    run: RunName = "last",
    target: Moved = None,
    ignore_prompt: Annotated[
        bool,
        typer.Option(
            "--ignore-prompt",
            help="Pass over changes to the instructions and the tools' descriptions.",
        ),
    ] = False,
    db: Db = None,
    as_json: AsJson = False,
) -> None:
    """See whether today's code and policy would do as a run did.

    It uses the recorded replies and results, so no model is asked and no tool runs. Exits with 1
    at the first difference.
    """
    journal = Journal(db)
    record = journal._store.load_complete(journal._store.root(run))
    agent = load_agent(journal, record, target)
    with stdout_reserved():
        found = agent.replay(record.id, ignore_prompt=ignore_prompt)
    if as_json:
        show_json({"id": record.id, "same": not found, "difference": found})
    elif found:
        lines = Lines(page_width(), whole=False)
        heading = _("Run {id} differs in step {step}", id=record.id, step=found["step"])
        lines.page.add(
            "",
            (heading, "bold red"),
            _(": the {what}.", what=translated("difference", found["what"])),
        )
        tell_difference(lines, difference_words(found), (L_("Recorded"), L_("Today")))
        show(lines.text())
    else:
        went = _(
            "Today's agent and policy go through {steps} alike.",
            steps=counted(len(record.steps), "step"),
        )
        limit = _(" No tool ran, so a change inside one is for `rerun` to show.")
        say((_("No difference. "), "bold green"), went, (limit, "dim"))
    if found:
        raise typer.Exit(1)


def fork(
    run: RunName,
    step: Step,
    result: Annotated[
        str | None,
        typer.Option(metavar="JSON", help="Keep the step's call, and give it this result."),
    ] = None,
    call: Which = None,
    instructions: Annotated[
        str | None,
        typer.Option(
            metavar="TEXT", help="Other instructions. Default: the agent's, as they are today."
        ),
    ] = None,
    model: Model = None,
    run_writes: RunWrites = False,
    target: Moved = None,
    db: Db = None,
    as_json: AsJson = False,
) -> None:
    """Begin a new run at a step of an old one, with something changed.

    Reading tools run for real, writing ones are stubbed, and no approval carries over.
    `tellwhy diff RUN last` then shows where the two part.
    """
    journal = Journal(db)
    record = journal._store.load_complete(run)
    record.step(step)
    value = forks.UNCHANGED if result is None else json_option(result, "--result")
    agent = load_agent(journal, record, target, model or record.launch.get("models"))
    plan = agent._runner.plan_fork(record.id, step, value, call, instructions, run_writes)
    run_and_report(agent, lambda listener: agent._runner.fork(plan, listener), as_json)


def rerun(
    run: RunName,
    step: Step,
    call: Which = None,
    run_writes: RunWrites = False,
    target: Moved = None,
    db: Db = None,
    as_json: AsJson = False,
) -> None:
    """Make one recorded call again, to see whether its tool is broken.

    It passes today's policy, and is recorded as a run of its own. No model is asked.
    """
    journal = Journal(db)
    record = journal._store.load_complete(run)
    record.step(step)
    agent = load_agent(journal, record, target)
    with stdout_reserved():
        done = agent.rerun(record.id, step, call=call, run_writes=run_writes)
    chosen = done._state.fork["alone"]
    if not as_json and done._state.calls[chosen].settled:
        _compare(record.calls[chosen], done._state.calls[chosen])
    report(done, as_json, answer_shown=True)


def to_test(
    run: RunName,
    out: Annotated[
        Path,
        typer.Option(
            metavar="FILE", help="Such as tests/test_refund.py. A .json fixture goes beside it."
        ),
    ],
    step: Annotated[
        list[int] | None,
        typer.Option(
            metavar="N",
            help="A step that a live model must not take again. Default: those marked bad.",
        ),
    ] = None,
    force: Annotated[
        bool, typer.Option("--force", help="Replace the files if they exist.")
    ] = False,
    target: Moved = None,
    db: Db = None,
    as_json: AsJson = False,
) -> None:
    """Turn a run into a pytest file.

    The test holds the agent to what it does today with the recorded replies, and needs no journal,
    key or network. With TELLWHY_LIVE=1 it also asks a real model.
    """
    journal, file = Journal(db), path_of(out).absolute()
    if file.suffix != ".py":
        raise UsageError(f"--out is a Python file, such as tests/test_refund.py, not {out}.")
    fixture = file.with_suffix(".json")
    for path in (file, fixture):
        if path.exists() and not force:
            raise UsageError(
                english("error", "{path} exists. Choose another name, or add --force.", path=path)
            )
    record = journal._store.load_complete(run)
    for one in record.team():
        journal._store.complete_rows(one.id)  # which raises if it was erased
    recording = fixture_of(events_to_replay(Records(journal._store), record))
    wrong = step or [at for at, good in record.judgements.items() if at and not good]
    agent = load_agent(journal, record, target)
    as_tested, records = parse_fixture(recording, fixture)  # with no originals
    replayer = Replay(as_tested, agent._runner.config_for(record), records, ignore_prompt=True)
    with stdout_reserved():
        found = BackgroundTask(replayer.play()).result()
    # Relative, so that the test works in any checkout.
    known_as = relative(str(agent._runner.target))
    folder = Path(os.path.relpath(Path.cwd(), file.parent.resolve())).as_posix()
    write_file(file, pytest_file(record, replayer.state, wrong, target=known_as, folder=folder))
    write_file(fixture, recording)
    if as_json:
        show_json({"test": str(file), "fixture": str(fixture), "difference": found})
        return
    say(
        _("Wrote {out} and {name}. ", out=out, name=fixture.name),
        (_("Run: pytest {file}", file=out), "cyan"),
    )
    if found:
        left = f"Today's agent leaves the record in step {found['step']}. The test expects that."
        say((f"{left} {described(found)}", "yellow"))
    say((_("The fixture holds the run's texts. Read it before you commit it."), "dim"))


def _compare(before: Call, after: Call) -> None:
    lines = Lines(page_width(), whole=False)
    lines.page.add("", (clip(call_text(after.tool, after.arguments, 80), 400), "bold"))
    values = [call.result.value if call.result else None for call in (before, after)]
    for label, call, value in zip((L_("Then"), L_("Now")), (before, after), values, strict=True):
        failure = failure_of(call)
        text = result_words(failure or "") or (
            as_text(value)
            if call.result
            else _("none: it was {status}", status=status_word(call.status))
        )
        lines.line(label, (clip(text, 600), "red" if failure else ""))
    lines.page.gap()
    lines.page.add("", _meaning(before, after, values[0] == values[1]))
    show(lines.text())


def _meaning(before: Call, after: Call, same: bool) -> str:
    if not after.ran:
        return _("The call did not get as far as its tool.")
    if failure_of(after):
        if failure_of(before):
            return _(
                "It fails again with no model in play. If the arguments are right, the tool "
                "is at fault."
            )
        return _(
            "It now fails with no model in play. If the arguments are right, the tool is at fault."
        )
    if failure_of(before) or not before.ran:
        return _(
            "It works now, so the arguments are fine: the fault was passing, or has been mended."
        )
    if same:
        return _(
            "The tool answers as it did. If that is right, look at the decision: tellwhy cause."
        )
    return _("The tool answers otherwise now: its code or its data have changed.")


def diff(first: RunName, second: RunName, db: Db = None, as_json: AsJson = False) -> None:
    """Set two runs side by side, and show where they part."""
    found = Journal(db).diff(first, second)
    if as_json:
        show_json(found)
        return
    lines = Lines(page_width(), whole=False)
    lines.page.add("", ("A ", "dim"), found["runs"][0], ("  B ", "dim"), found["runs"][1])
    tell_comparison(lines, found)
    show(lines.text())


def backtest(
    policy: Annotated[str, typer.Argument(help="The policy's YAML file.")],
    since: Since = None,
    agent: OfAgent = None,
    db: Db = None,
    as_json: AsJson = False,
    now: Annotated[
        str | None,
        typer.Option(
            metavar="TIME", help="What conditions read as `now`. Default: each call's own time."
        ),
    ] = None,
    target: Annotated[
        str | None,
        typer.Option(
            "--target", metavar="TARGET", help="The agent whose functions the policy calls."
        ),
    ] = None,
) -> None:
    """Show which past calls a policy would judge otherwise. Imported calls count too."""
    journal, damaged = Journal(db), list[str]()
    with stdout_reserved():
        runner = load(target)._runner if target else None
    test = journal._backtest(
        path_of(policy),
        parse_since(since),
        checked_agent(journal._store, agent),
        parse_time(now, "--now"),
        runner.policy_functions if runner else (),
        runner and runner.config.deps,
    )

    def changes() -> Iterator[Json]:
        wanted = not as_json or not sys.stdout.isatty()
        with progress_bar(_("Judging"), test.runs, wanted=wanted) as tick:
            found = test.changes(damaged, tick)
            while True:
                with stdout_reserved():  # for the policy's functions, and not while a change prints
                    change = next(found, None)
                if change is None:
                    return
                yield change

    if as_json:
        show_json_list(changes())
    else:
        _show_changes(changes(), test.tally, test.runs)
    notes = {
        "undecided": N_(
            "A rule's condition failed on {calls}, which blocks. Check its names and types."
        ),
        "log_only": N_("Rules in log-only mode would have said otherwise on {calls}."),
        "unrecorded": N_("{calls} could not be judged, as the record lacks the arguments."),
        "untimed": N_(
            "The record has no time for {calls}, so `now` was that of the import. Give --now."
        ),
        "asked_today": N_(
            "The record lacks the answers to {calls} of functions, so they are today's."
        ),
    }
    warnings = [
        _(text, calls=counted(n, "call")) for k, text in notes.items() if (n := test.tally[k])
    ]
    if test.one_turn_warning:
        warnings.append(test.one_turn_warning)
    if test.idle_rules:
        warnings.append(
            _("No call was covered by: {rules}. Check `tool`.", rules=", ".join(test.idle_rules))
        )
    for warning in warnings:
        warn(warning)
    exit_if_damaged(damaged)


def _show_changes(changes: Iterator[Json], counts: Counter[str], runs: int) -> None:
    kinds: Counter[tuple[str | None, str, str | None, str]] = Counter()
    listed: list[list[Piece]] = []
    for one in changes:
        kinds[one["before"], one["after"], one["rule"], one["tool"]] += 1
        if len(listed) < _LISTED:
            call = clip(call_text(one["tool"], one["arguments"], 40), 120)
            change = _verdict_change(one["before"], one["after"])
            listed.append([(one["run_id"], "cyan"), str(one["step"]), change, call])
    judged = _(
        "{calls} in {runs}", calls=counted(counts["judged"], "call"), runs=counted(runs, "run")
    )
    say(
        (_("{verdicts} would change", verdicts=counted(kinds.total(), "verdict")), "bold"),
        _(", of {judged}.", judged=judged),
    )
    if not kinds:
        return
    say()
    rows: list[list[Piece]] = [
        [f"{number:,}", _verdict_change(before, after), tool, rule or (_("the default"), "dim")]
        for (before, after, rule, tool), number in kinds.most_common()
    ]
    show_table([L_("CALLS"), L_("CHANGE"), L_("TOOL"), L_("RULE")], rows)
    say()
    show_table([L_("RUN"), L_("STEP"), L_("CHANGE"), L_("CALL")], listed)
    if kinds.total() > len(listed):
        say((_("These are the first {count}. --json lists them all.", count=len(listed)), "dim"))


def _verdict_change(before: str | None, after: str) -> Piece:
    return f"{status_word(before or 'unjudged')} → {status_word(after)}", VERDICT_STYLES[after]
