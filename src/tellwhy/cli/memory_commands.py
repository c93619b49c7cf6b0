"""The commands that look into long-term and working memory."""

from dataclasses import asdict
from typing import Annotated, Any

import typer

import tellwhy
from tellwhy.cli.options import AsJson, Db, Limit, RunName
from tellwhy.cli.output import page_width, say, show, show_json, show_table
from tellwhy.events.memories import DEFAULT_SCOPE, Entry, Kind, Trust
from tellwhy.explain.layout import Piece
from tellwhy.explain.terminal_lines import Lines, local_time, writer_of
from tellwhy.journal import Journal
from tellwhy.text.display import call_text, clip, count
from tellwhy.text.json_text import Json, dumps

Id = Annotated[str, typer.Argument(metavar="ID", help="As `tellwhy memory list` shows it.")]
Scope = Annotated[str, typer.Option(metavar="S", help="Whose memories, such as a user's id.")]
OfKind = Annotated[
    Kind | None,
    typer.Option(case_sensitive=False, metavar="K", help="Only conversation, entity or skill."),
]

memory = typer.Typer(name="memory", no_args_is_help=True, help="Look into what agents remember.")


@memory.command("list")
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
        say("No memories.")


@memory.command("search")
def memory_search(
    query: Annotated[str, typer.Argument(metavar="QUERY", help="A question, or some words.")],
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
    memories = _memory(db, by_keywords=keywords, scope=scope)
    hits = memories._search(
        query, scope, limit, kind, None, rerank=True, threshold=not no_threshold
    )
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
    elif memories.entries(scope, kind=kind, limit=1):
        say(f"Nothing in the scope {scope} is relevant. --no-threshold shows the nearest.")
    else:
        say(f"The scope {scope} has nothing to search. See: tellwhy memory list")


@memory.command("add")
def memory_add(
    text: Annotated[str, typer.Argument(metavar="TEXT", help="What to remember.")],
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
    id = tellwhy.Memory(db, embedder=None).add(text, scope, about=about, trust=trust)
    if as_json:
        show_json({"id": id})
    else:
        say(id)


@memory.command("show")
def memory_show(id: Id, db: Db = None, as_json: AsJson = False) -> None:
    """Show a memory, where it came from and which runs used it."""
    memories = _memory(db)
    entry = memories.get(id)
    older, used = memories._table.superseded_by(entry), memories.uses(id)
    if as_json:
        show_json(asdict(entry) | {"supersedes": [*map(asdict, older)], "uses": used})
        return
    lines = Lines(page_width(), whole=True)
    lines.page.add("", (f"Memory {entry.id}", "bold"), f" · {entry.kind} · scope {entry.scope}")
    fields: dict[str, Any] = {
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
    for label, text in fields.items():
        if text:
            lines.line(label, text)
    lines.page.gap()
    _add_uses(lines, used)
    show(lines.text())


@memory.command("uses")
def memory_uses(id: Id, db: Db = None, as_json: AsJson = False) -> None:
    """List the runs and calls that drew on a memory."""
    used, lines = _memory(db).uses(id), Lines(page_width(), whole=True)
    _add_uses(lines, used)
    if as_json:
        show_json(used)
    else:
        show(lines.text())


@memory.command("forget")
def memory_forget(id: Id, db: Db = None, as_json: AsJson = False) -> None:
    """Forget a memory for good. Runs that were shown it keep what they were shown."""
    memories = _memory(db)
    memories.forget(id)
    runs = list(dict.fromkeys(use["run_id"] for use in memories.uses(id)))
    if as_json:
        show_json({"id": id, "recalled_by": runs})
        return
    kept = f" {count(len(runs), 'run')} had recalled it: tellwhy memory uses {id}" if runs else ""
    say(f"Forgot {id}.{kept}")


@memory.command("working")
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
        text = (lines.short(change["text"], 400), "red" if change["what"] == "drift" else "")
        lines.page.add((label, "dim"), text)
    lines.page.gap()
    lines.banner("Shown", found["shown"] or ("Nothing, as no history has been cut.", "dim"))
    show(lines.text())


def _memory(db: str | None, *, by_keywords: bool = True, scope: str = "") -> "tellwhy.Memory":
    """Open the memory with the embedder that the scope has, so that looking changes nothing."""
    from tellwhy.memory.model_cache import EMBEDDER  # it loads numpy

    plain = tellwhy.Memory(db, embedder=None)
    plain._table.size()  # a mistyped path is an error, not an empty memory
    return (
        plain
        if by_keywords
        else tellwhy.Memory(db, embedder=plain._table.embedder(scope) or EMBEDDER)
    )


def _row(entry: Entry) -> list[Piece]:
    text: Piece = clip(entry.text, 100)
    if entry.forgotten_at:
        text = (f"(forgotten) {text}", "dim")
    elif entry.superseded_by:
        text = (f"(superseded) {text}", "dim")
    return [(entry.id, "cyan"), entry.scope, entry.kind, entry.trust, str(entry.access_count), text]


def _add_uses(lines: Lines, used: list[Json]) -> None:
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
