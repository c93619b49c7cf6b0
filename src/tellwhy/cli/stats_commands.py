"""The command that sums runs up."""

from collections.abc import Callable
from typing import Annotated

import typer

from tellwhy.cli.options import AsJson, Db, OfAgent, Since, checked_agent, moment
from tellwhy.cli.output import show, show_json, show_table
from tellwhy.explain.layout import Piece, styled
from tellwhy.explain.terminal_lines import local_time
from tellwhy.journal import Journal
from tellwhy.storage.stats import Period
from tellwhy.text.display import count, dollars, duration, percent
from tellwhy.text.json_text import Json

_BAR = 20  # characters for 100%


def stats(
    since: Since = None,
    agent: OfAgent = None,
    by: Annotated[
        Period | None,
        typer.Option(
            case_sensitive=False,
            metavar="PERIOD",
            help="A row for each minute, hour, day or month. Default: what fits the page.",
        ),
    ] = None,
    db: Db = None,
    as_json: AsJson = False,
) -> None:
    """Sum up runs: verdicts, findings, failures and cost.

    Verdicts are also given over time, and for each version of the instructions and the policy.
    """
    journal = Journal(db)
    figures = journal.stats(since=moment(since), agent=checked_agent(journal._store, agent), by=by)
    if as_json:
        show_json(figures)
        return
    statuses = ", ".join(f"{number:,} {status}" for status, number in figures["runs"].items())
    show(
        styled((count(sum(figures["runs"].values()), "run"), "bold"), statuses and f": {statuses}")
    )
    show(styled((count(figures["calls"], "call"), "bold"), _verdicts(figures)))
    _section(
        [figures["period"].upper(), "CALLS", "ASKED", "BLOCKED", ""],
        [[row["period"], *_counts(row), _bar(row)] for row in figures["over_time"]],
    )
    _section(
        ["AGENT", "INSTRUCTIONS", "POLICY", "SINCE", "CALLS", "ASKED", "BLOCKED", ""],
        [_version(row) for row in figures["by_version"]],
    )
    for row in figures["by_version"]:
        if row["rose_from"] is not None:
            rise = f"from {percent(row['rose_from'])} to {percent(row['blocked_ratio'])}"
            when = (
                f"when its {' and '.join(row['changed'])} changed, {local_time(row['first_call'])}"
            )
            show(styled((f"▲ Blocked calls of {row['agent']} rose {rise} {when}.", "bold red")))
    _section(["AGENT", "RULE", "VERDICT", "CALLS"], [_rule(row) for row in figures["rules"]])
    _patterns(figures)


def _patterns(figures: Json) -> None:
    def rows(name: str, row: Callable[[Json], list[Piece]]) -> list[list[Piece]]:
        return [row(one) for one in figures[name]]

    if len(figures["agents"]) > 1:
        _section(
            ["AGENT", "RUNS", "FAILED", "TOKENS", "COST", "OUTPUT USED"], rows("agents", _agent)
        )
    _section(
        ["FINDING", "TIMES", "RUNS"],
        rows("findings", lambda r: [r["kind"], f"{r['findings']:,}", f"{r['runs']:,}"]),
    )
    _section(["TOOL", "CALLS", "FAILED", "MEDIAN", "P95"], rows("tools", _tool))
    _section(
        ["FAILED IN", "CALLS", "RUNS", "LATEST", "RECURRING ERROR"],
        rows(
            "recurring_failures",
            lambda r: [
                r["tool"],
                f"{r['calls']:,}",
                f"{r['runs']:,}",
                (r["run_id"], "cyan"),
                r["error"],
            ],
        ),
    )
    _section(
        ["WEAKEST ACTION", "STEPS", "MEAN", "LEAST", "METHOD"],
        rows(
            "weakest_actions",
            lambda r: [
                r["action"],
                f"{r['steps']:,}",
                percent(r["mean"]),
                percent(r["least"]),
                r["confidence_method"],
            ],
        ),
    )
    counted = [_model(row) for row in figures["models"] if row["input_tokens"]]
    _section(["MODEL", "REQUESTS", "TOKENS IN", "OUT", "COST", "FOR EXPLAINING"], counted)


def _agent(row: Json) -> list[Piece]:
    return [
        row["agent"],
        f"{row['runs']:,}",
        (f"{row['failures']:,}", "red" * bool(row["failures"])),
        f"{row['tokens']:,}" if row["tokens"] else "",
        dollars(row["cost"]) if row["cost"] else "",
        f"{row['used']:,} of {row['as_child']:,}" if row["as_child"] else "",
    ]


def _tool(row: Json) -> list[Piece]:
    failed = f"{row['failures']:,} ({percent(row['failure_rate'])})" if row["failures"] else "0"
    times = ["" if row[name] is None else duration(row[name]) for name in ("median_ms", "p95_ms")]
    return [row["tool"], f"{row['calls']:,}", (failed, "red" * bool(row["failures"])), *times]


def _model(row: Json) -> list[Piece]:
    given, written, explaining = (
        row["input_tokens"],
        row["output_tokens"] or 0,
        row["explain_tokens"],
    )
    cost = (
        "unknown"
        if row["cost"] is None
        else "at least " * bool(row["unpriced"]) + dollars(row["cost"])
    )
    share = (
        f"about {explaining:,} ({percent(min(explaining / (given + written), 1))})"
        if explaining
        else ""
    )
    return [
        row["model"] or "unknown",
        f"{row['requests']:,}",
        f"{given:,}",
        f"{written:,}",
        cost,
        share,
    ]


def _verdicts(totals: Json) -> str:
    if not totals["calls"]:
        return ""
    denied = f" ({totals['denied']:,} denied)" if totals["denied"] else ""
    parts = [f"{totals['allow']:,} allowed", f"{totals['ask']:,} asked{denied}"]
    parts.append(f"{_blocked(totals)} blocked")
    if totals["not_judged"]:
        parts.append(f"{totals['not_judged']:,} never judged")
    if totals["unknown"]:
        parts.append(f"{totals['unknown']:,} of unknown outcome")
    if totals["would_block"]:
        parts.append(f"{totals['would_block']:,} more blocked in log only")
    return f": {', '.join(parts)}"


def _blocked(row: Json) -> str:
    ratio = row["blocked_ratio"]
    return f"{row['block']:,} ({percent(ratio)})" if ratio else "0"


def _counts(row: Json) -> list[Piece]:
    return [f"{row['calls']:,}", f"{row['ask']:,}", _blocked(row)]


def _bar(row: Json) -> Piece:
    return "█" * max(round((row["blocked_ratio"] or 0) * _BAR), bool(row["block"])), "red"


def _version(row: Json) -> list[Piece]:
    versions = [
        (row[name] or "none", "bold" if name in row["changed"] else "dim")
        for name in ("instructions", "policy")
    ]
    return [row["agent"], *versions, local_time(row["first_call"]), *_counts(row), _bar(row)]


def _rule(row: Json) -> list[Piece]:
    verdict = row["verdict"] + " (log only)" * row["log_only"]
    return [row["agent"], row["rule"] or ("no rule", "dim"), verdict, f"{row['calls']:,}"]


def _section(columns: list[str], rows: list[list[Piece]]) -> None:
    if rows:
        show(styled())
        show_table(columns, rows)
