"""The command that sums runs up."""

from typing import Annotated

import typer

from tellwhy.cli.options import AsJson, Db, OfAgent, Since, checked_agent, parse_since
from tellwhy.cli.output import say, show_json, show_table
from tellwhy.explain.layout import Piece
from tellwhy.explain.terminal import cache_words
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
    figures = journal.stats(
        since=parse_since(since), agent=checked_agent(journal._store, agent), by=by
    )
    if as_json:
        show_json(figures)
        return
    statuses = ", ".join(f"{number:,} {status}" for status, number in figures["runs"].items())
    say((count(sum(figures["runs"].values()), "run"), "bold"), f": {statuses}" if statuses else "")
    say((count(figures["calls"], "call"), "bold"), _verdicts(figures))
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
            say((f"▲ Blocked calls of {row['agent']} rose {rise} {when}.", "bold red"))
    _section(["AGENT", "RULE", "VERDICT", "CALLS"], [_rule(row) for row in figures["rules"]])
    _patterns(figures)


def _patterns(figures: Json) -> None:
    if len(figures["agents"]) > 1:
        agents = [*map(_agent, figures["agents"])]
        _section(["AGENT", "RUNS", "FAILED", "TOKENS", "COST", "OUTPUT USED"], agents)
    _section(["FINDING", "TIMES", "RUNS"], [*map(_finding, figures["findings"])])
    _section(
        ["TOOL", "CALLS", "FAILED", "INVALID", "MEDIAN", "P95"], [*map(_tool, figures["tools"])]
    )
    failures = [*map(_failure, figures["recurring_failures"])]
    _section(["FAILED IN", "CALLS", "RUNS", "LATEST", "RECURRING ERROR"], failures)
    actions = [*map(_action, figures["weakest_actions"])]
    _section(["WEAKEST ACTION", "STEPS", "MEAN", "LEAST", "METHOD"], actions)
    models = [_model(row) for row in figures["models"] if row["input_tokens"]]
    _section(["MODEL", "REQUESTS", "TOKENS IN", "OUT", "COST", "FOR EXPLAINING"], models)
    for row in figures["models"]:
        if row["cached_tokens"]:
            say((f"{row['model']}: {cache_words(row)}.", "dim"))


def _finding(row: Json) -> list[Piece]:
    return [row["kind"], f"{row['findings']:,}", f"{row['runs']:,}"]


def _failure(row: Json) -> list[Piece]:
    latest = (row["run_id"], "cyan")
    return [row["tool"], f"{row['calls']:,}", f"{row['runs']:,}", latest, row["error"]]


def _action(row: Json) -> list[Piece]:
    mean, least = percent(row["mean"]), percent(row["least"])
    return [row["action"], f"{row['steps']:,}", mean, least, row["confidence_method"]]


def _agent(row: Json) -> list[Piece]:
    return [
        row["agent"],
        f"{row['runs']:,}",
        (f"{row['failures']:,}", "red" if row["failures"] else ""),
        f"{row['tokens']:,}" if row["tokens"] else "",
        dollars(row["cost"]) if row["cost"] else "",
        f"{row['used']:,} of {row['as_child']:,}" if row["as_child"] else "",
    ]


def _tool(row: Json) -> list[Piece]:
    failed = f"{row['failures']:,} ({percent(row['failure_rate'])})" if row["failures"] else "0"
    times = ["" if row[name] is None else duration(row[name]) for name in ("median_ms", "p95_ms")]
    counts = f"{row['calls']:,}", (failed, "red" if row["failures"] else ""), f"{row['invalid']:,}"
    return [row["tool"], *counts, *times]


def _model(row: Json) -> list[Piece]:
    given, written = row["input_tokens"], row["output_tokens"] or 0
    cost, share = "unknown", ""
    if row["cost"] is not None:
        cost = f"at least {dollars(row['cost'])}" if row["unpriced"] else dollars(row["cost"])
    if explaining := row["explain_tokens"]:
        share = f"about {explaining:,} ({percent(min(explaining / (given + written), 1))})"
    model = row["model"] or "unknown"
    return [model, f"{row['requests']:,}", f"{given:,}", f"{written:,}", cost, share]


def _verdicts(totals: Json) -> str:
    if not totals["calls"]:
        return ""
    denied = f" ({totals['denied']:,} denied)" if totals["denied"] else ""
    parts = [f"{totals['allow']:,} allowed", f"{totals['ask']:,} asked{denied}"]
    if totals["confirm"]:
        parts.insert(1, f"{totals['confirm']:,} put to the user")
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
    return [f"{row['calls']:,}", f"{row['ask'] + row['confirm']:,}", _blocked(row)]


def _bar(row: Json) -> Piece:
    length = round((row["blocked_ratio"] or 0) * _BAR)
    return "█" * max(length, 1 if row["block"] else 0), "red"


def _version(row: Json) -> list[Piece]:
    versions = [
        (row[name] or "none", "bold" if name in row["changed"] else "dim")
        for name in ("instructions", "policy")
    ]
    return [row["agent"], *versions, local_time(row["first_call"]), *_counts(row), _bar(row)]


def _rule(row: Json) -> list[Piece]:
    verdict = f"{row['verdict']} (log only)" if row["log_only"] else row["verdict"]
    return [row["agent"], row["rule"] or ("no rule", "dim"), verdict, f"{row['calls']:,}"]


def _section(columns: list[str], rows: list[list[Piece]]) -> None:
    if rows:
        say()
        show_table(columns, rows)
