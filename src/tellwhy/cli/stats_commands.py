"""The command that sums runs up."""

from typing import Annotated

import typer

from tellwhy.cli.options import AsJson, Db, OfAgent, Since, checked_agent, parse_since
from tellwhy.cli.output import say, show_json, show_table
from tellwhy.explain.layout import Piece
from tellwhy.explain.phrases import cache_words, local_time
from tellwhy.explain.wording import counted, duration_words, kind_word, result_words, status_word
from tellwhy.journal import Journal
from tellwhy.storage.stats import Period
from tellwhy.text.display import dollars, listing, percent
from tellwhy.text.json_text import Json
from tellwhy.text.language import L_, _, pgettext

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
    statuses = [_tally(number, status_word(status)) for status, number in figures["runs"].items()]
    say((counted(sum(figures["runs"].values()), "run"), "bold"), _listed(statuses))
    say((counted(figures["calls"], "call"), "bold"), _verdicts(figures))
    _section(
        [
            pgettext("period", figures["period"]).upper(),
            L_("CALLS"),
            L_("ASKED"),
            L_("BLOCKED"),
            "",
        ],
        [[row["period"], *_counts(row), _bar(row)] for row in figures["over_time"]],
    )
    _section(
        [
            L_("AGENT"),
            L_("INSTRUCTIONS"),
            L_("POLICY"),
            L_("SINCE"),
            L_("CALLS"),
            L_("ASKED"),
            L_("BLOCKED"),
            "",
        ],
        [_version(row) for row in figures["by_version"]],
    )
    for row in figures["by_version"]:
        if row["rose_from"] is not None:
            before, after = percent(row["rose_from"]), percent(row["blocked_ratio"])
            what = listing([pgettext("version", name) for name in row["changed"]])
            say(
                (
                    _(
                        "▲ Blocked calls of {agent} rose from {before} to {after} when its {what} "
                        "changed, {time}.",
                        agent=row["agent"],
                        before=before,
                        after=after,
                        what=what,
                        time=local_time(row["first_call"]),
                    ),
                    "bold red",
                )
            )
    _section(
        [L_("AGENT"), L_("RULE"), L_("VERDICT"), L_("CALLS")],
        [_rule(row) for row in figures["rules"]],
    )
    _patterns(figures)


def _patterns(figures: Json) -> None:
    if len(figures["agents"]) > 1:
        agents = [*map(_agent, figures["agents"])]
        _section(
            [L_("AGENT"), L_("RUNS"), L_("FAILED"), L_("TOKENS"), L_("COST"), L_("OUTPUT USED")],
            agents,
        )
    _section([L_("FINDING"), L_("TIMES"), L_("RUNS")], [*map(_finding, figures["findings"])])
    _section(
        [L_("TOOL"), L_("CALLS"), L_("FAILED"), L_("INVALID"), L_("MEDIAN"), "P95"],
        [*map(_tool, figures["tools"])],
    )
    failures = [*map(_failure, figures["recurring_failures"])]
    _section(
        [L_("FAILED IN"), L_("CALLS"), L_("RUNS"), L_("LATEST"), L_("RECURRING ERROR")], failures
    )
    actions = [*map(_action, figures["weakest_actions"])]
    _section([L_("WEAKEST ACTION"), L_("STEPS"), L_("MEAN"), L_("LEAST"), L_("METHOD")], actions)
    models = [_model(row) for row in figures["models"] if row["input_tokens"]]
    _section(
        [L_("MODEL"), L_("REQUESTS"), L_("TOKENS IN"), L_("OUT"), L_("COST"), L_("FOR EXPLAINING")],
        models,
    )
    for row in figures["models"]:
        if row["cached_tokens"]:
            say((_("{model}: {cached}.", model=row["model"], cached=cache_words(row)), "dim"))


def _finding(row: Json) -> list[Piece]:
    return [kind_word(row["kind"]), f"{row['findings']:,}", f"{row['runs']:,}"]


def _failure(row: Json) -> list[Piece]:
    latest = (row["run_id"], "cyan")
    return [
        row["tool"],
        f"{row['calls']:,}",
        f"{row['runs']:,}",
        latest,
        result_words(row["error"]),
    ]


def _action(row: Json) -> list[Piece]:
    mean, least = percent(row["mean"]), percent(row["least"])
    action, method = pgettext("action", row["action"]), pgettext("method", row["confidence_method"])
    return [action, f"{row['steps']:,}", mean, least, method]


def _agent(row: Json) -> list[Piece]:
    return [
        row["agent"],
        f"{row['runs']:,}",
        (f"{row['failures']:,}", "red" if row["failures"] else ""),
        f"{row['tokens']:,}" if row["tokens"] else "",
        dollars(row["cost"]) if row["cost"] else "",
        _("{used:,} of {total:,}", used=row["used"], total=row["as_child"])
        if row["as_child"]
        else "",
    ]


def _tool(row: Json) -> list[Piece]:
    failed = f"{row['failures']:,} ({percent(row['failure_rate'])})" if row["failures"] else "0"
    times = [
        "" if row[name] is None else duration_words(row[name]) for name in ("median_ms", "p95_ms")
    ]
    counts = f"{row['calls']:,}", (failed, "red" if row["failures"] else ""), f"{row['invalid']:,}"
    return [row["tool"], *counts, *times]


def _model(row: Json) -> list[Piece]:
    given, written = row["input_tokens"], row["output_tokens"] or 0
    cost, share = _("unknown"), ""
    if row["cost"] is not None:
        cost = (
            _("at least {cost}", cost=dollars(row["cost"]))
            if row["unpriced"]
            else dollars(row["cost"])
        )
    if explaining := row["explain_tokens"]:
        share = _(
            "about {tokens:,} ({share})",
            tokens=explaining,
            share=percent(min(explaining / (given + written), 1)),
        )
    model = row["model"] or _("unknown")
    return [model, f"{row['requests']:,}", f"{given:,}", f"{written:,}", cost, share]


def _verdicts(totals: Json) -> str:
    if not totals["calls"]:
        return ""
    denied = _(" ({count:,} denied)", count=totals["denied"]) if totals["denied"] else ""
    parts = [
        _("{count:,} allowed", count=totals["allow"]),
        _("{count:,} asked{denied}", count=totals["ask"], denied=denied),
    ]
    if totals["confirm"]:
        parts.insert(1, _("{count:,} put to the user", count=totals["confirm"]))
    parts.append(_("{count} blocked", count=_blocked(totals)))
    if totals["not_judged"]:
        parts.append(_("{count:,} never judged", count=totals["not_judged"]))
    if totals["unknown"]:
        parts.append(_("{count:,} of unknown outcome", count=totals["unknown"]))
    if totals["would_block"]:
        parts.append(_("{count:,} more blocked in log only", count=totals["would_block"]))
    return _listed(parts)


def _tally(number: int, status: str) -> str:
    return _("{count:,} {status}", count=number, status=status)


def _listed(parts: list[str]) -> str:
    return _(": {text}", text=_(", ").join(parts)) if parts else ""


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
        (row[name] or pgettext("tools", "none"), "bold" if name in row["changed"] else "dim")
        for name in ("instructions", "policy")
    ]
    return [row["agent"], *versions, local_time(row["first_call"]), *_counts(row), _bar(row)]


def _rule(row: Json) -> list[Piece]:
    verdict = (
        _("{verdict} (log only)", verdict=status_word(row["verdict"]))
        if row["log_only"]
        else status_word(row["verdict"])
    )
    return [row["agent"], row["rule"] or (_("no rule"), "dim"), verdict, f"{row['calls']:,}"]


def _section(columns: list[str], rows: list[list[Piece]]) -> None:
    if rows:
        say()
        show_table(columns, rows)
