"""The commands that look into long-term and working memory."""

from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated, Any

import typer

from tellwhy.cli.options import AsJson, Db, Limit, RunName
from tellwhy.cli.output import page_width, show, show_json, show_table
from tellwhy.events.memories import DEFAULT_SCOPE, Entry, Kind, Trust
from tellwhy.explain.layout import Piece, styled
from tellwhy.explain.terminal_lines import Lines, local_time, writer_of
from tellwhy.journal import Journal
from tellwhy.text.display import call_text, clip, count
from tellwhy.text.json_text import Json, dumps

if TYPE_CHECKING:
    from tellwhy.memory.memory import Memory

Id = Annotated[str, typer.Argument(metavar="ID", help="As `tellwhy memory list` shows it.")]
Scope = Annotated[str, typer.Option(metavar="S", help="Whose memories, such as a user's id.")]
OfKind = Annotated[
    Kind | None,
    typer.Option(case_sensitive=False, metavar="K", help="Only conversation, entity or skill."),
]


def memory_list(
    scope: Annotated[
        str | None, typer.Option(metavar="S", help="Whose memories. Default: everyone's.")
    ] = None,
    kind: OfKind = None,
    past: Annotated[
        bool, typer.Option("--past", help="The superseded and forgotten ones too.")
    ] = False,
    limit: Limit = 50,
    db: Db = None,
    as_json: AsJson = False,
) -> None:
    """List memories, newest first."""
    entries = _memory(db).entries(scope, kind=kind, limit=limit, past=past)
    if as_json:
        show_json([*map(asdict, entries)])
    elif entries:
        show_table(["MEMORY", "SCOPE", "KIND", "TRUST", "USED", "TEXT"], [*map(_row, entries)])
    else:
        show(styled("No memories."))


def memory_search(
    query: Annotated[str, typer.Argument(help="A question, or some words.")],
    scope: Scope = DEFAULT_SCOPE,
    limit: Limit = 5,
    kind: OfKind = None,
    no_threshold: Annotated[
        bool, typer.Option("--no-threshold", help="List the nearest, however unrelated.")
    ] = False,
    keywords: Annotated[
        bool, typer.Option("--keywords", help="Search by keywords alone, and load no model.")
    ] = False,
    db: Db = None,
    as_json: AsJson = False,
) -> None:
    """Search as an agent would, and explain each score. It does not count as an access."""
    memory = _memory(db, by_keywords=keywords, scope=scope)
    hits = memory._search(query, scope, limit, kind, None, rerank=True, threshold=not no_threshold)
    if as_json:
        show_json([*map(asdict, hits)])
        return
    lines = Lines(page_width(), whole=False)
    for hit in hits:
        lines.page.add("", (hit.id, "cyan"), " ", lines.short(hit.text, 400))
        lines.line("Score", f"{hit.score:.2f}", (f" = {hit.why}", "dim"))
        lines.line("From", writer_of(asdict(hit)))
    if hits:
        show(lines.text())
    elif memory.entries(scope, kind=kind, limit=1):
        show(styled(f"Nothing in the scope {scope} is relevant. --no-threshold shows the nearest."))
    else:
        show(styled(f"The scope {scope} has nothing to search. See: tellwhy memory list"))


def memory_add(
    text: Annotated[str, typer.Argument(help="What to remember.")],
    scope: Scope = DEFAULT_SCOPE,
    about: Annotated[
        str | None,
        typer.Option(
            metavar="NAME",
            help="Its subject, such as address. It supersedes older memories about that.",
        ),
    ] = None,
    trust: Annotated[
        Trust,
        typer.Option(
            case_sensitive=False,
            metavar="T",
            help="How far its source is trusted: low, medium or high.",
        ),
    ] = "high",
    db: Db = None,
    as_json: AsJson = False,
) -> None:
    """Store a memory, and print its id."""
    from tellwhy.memory.memory import Memory

    id = Memory(db, embedder=None).add(text, scope, about=about, trust=trust)
    show_json({"id": id}) if as_json else show(styled(id))


def memory_show(id: Id, db: Db = None, as_json: AsJson = False) -> None:
    """Show a memory, where it came from and which runs used it."""
    memory = _memory(db)
    entry = memory.get(id)
    older, used = memory._table.superseded_by(entry), memory.uses(id)
    if as_json:
        show_json(asdict(entry) | {"supersedes": [*map(asdict, older)], "uses": used})
        return
    lines = Lines(page_width(), whole=True)
    lines.page.add("", (f"Memory {entry.id}", "bold"), f" · {entry.kind} · scope {entry.scope}")
    told: dict[str, Any] = {
        "Text": entry.text,
        "Forgotten": entry.forgotten_at and local_time(entry.forgotten_at),
        "From": writer_of(asdict(entry)),
        "Written": entry.times_written > 1 and count(entry.times_written, "time"),
        "Entities": ", ".join(entry.entities),
        "Metadata": entry.metadata and dumps(entry.metadata, spaced=True),
        "Replaced": entry.superseded_by and f"by {entry.superseded_by}",
        "Replaces": "\n".join(f"{one.id} {one.summary}" for one in older),
        "Accessed": count(entry.access_count, "time"),
        "Hash": entry.content_hash,
    }
    for label, text in told.items():
        if text:
            lines.line(label, text)
    lines.page.gap()
    _tell_uses(lines, used)
    show(lines.text())


def memory_uses(id: Id, db: Db = None, as_json: AsJson = False) -> None:
    """List the runs and calls that drew on a memory."""
    used, lines = _memory(db).uses(id), Lines(page_width(), whole=True)
    _tell_uses(lines, used)
    show_json(used) if as_json else show(lines.text())


def memory_forget(id: Id, db: Db = None, as_json: AsJson = False) -> None:
    """Forget a memory for good. Runs that were shown it keep what they were shown."""
    memory = _memory(db)
    memory.forget(id)
    runs = list(dict.fromkeys(use["run_id"] for use in memory.uses(id)))
    kept = f" {count(len(runs), 'run')} had recalled it: tellwhy memory uses {id}" * bool(runs)
    show_json({"id": id, "recalled_by": runs}) if as_json else show(styled(f"Forgot {id}.{kept}"))


def memory_working(run: RunName = "last", db: Db = None, as_json: AsJson = False) -> None:
    """Show a run's working memory, its changes and where it drifted."""
    found = Journal(db).working_memory(run)
    if as_json:
        show_json(found)
        return
    lines, latest = Lines(page_width(), whole=False, indent=6), None
    for change in found["history"]:
        if change["run_id"] != latest:
            lines.page.add("", (f"Run {(latest := change['run_id'])}", "bold"))
        label = f"{change['step'] or '':<6}{change['what'].capitalize():<11}"
        text = (lines.short(change["text"], 400), "red" * (change["what"] == "drift"))
        lines.page.add((label, "dim"), text)
    lines.page.gap()
    lines.banner("Shown", found["shown"] or ("Nothing, as no history has been cut.", "dim"))
    show(lines.text())


def _memory(db: str | None, *, by_keywords: bool = True, scope: str = "") -> "Memory":
    """With the embedder that the scope already has, so that looking changes nothing."""
    from tellwhy.memory.memory import Memory
    from tellwhy.memory.model_cache import EMBEDDER

    plain = Memory(db, embedder=None)
    plain._table.size()  # a mistyped path is an error, not an empty memory
    return plain if by_keywords else Memory(db, embedder=plain._table.embedder(scope) or EMBEDDER)


def _row(entry: Entry) -> list[Piece]:
    state = "(forgotten) " if entry.forgotten_at else "(superseded) " * bool(entry.superseded_by)
    text = (state + clip(entry.text, 100), "dim" * bool(state))
    return [(entry.id, "cyan"), entry.scope, entry.kind, entry.trust, str(entry.access_count), text]


def _tell_uses(lines: Lines, used: list[Json]) -> None:
    if not used:
        lines.page.add("", "No run has recalled it.")
    for use in used:
        when = (f" ({local_time(use['recalled_at'])})", "dim")
        lines.page.add(
            "", "Run ", (use["run_id"], "cyan"), f" recalled it in step {use['step']}", when
        )
        for call in use["calls"]:
            made = clip(call_text(call["tool"], call["arguments"], 60), 200)
            took = f"{made} took its {call['argument']} from it: {call['status']}"
            lines.line(f"Step {call['step']}", (took, "yellow"))
