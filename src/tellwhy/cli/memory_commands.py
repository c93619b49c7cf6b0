"""The commands that look into long-term and working memory."""

from dataclasses import asdict
from typing import Annotated, Any

import typer

import tellwhy
from tellwhy.cli.options import AsJson, Db, Limit, RunName
from tellwhy.cli.output import page_width, say, show, show_json, show_table
from tellwhy.events.memories import DEFAULT_SCOPE, Entry, Kind, Trust
from tellwhy.explain.layout import Piece, spliced
from tellwhy.explain.phrases import local_time, writer_of
from tellwhy.explain.terminal_lines import Lines, aside, step_label
from tellwhy.explain.wording import counted, status_word
from tellwhy.journal import Journal
from tellwhy.text.display import call_text, clip
from tellwhy.text.json_text import Json, dumps
from tellwhy.text.language import L_, _, in_a_row, pgettext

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
        columns = [L_("MEMORY"), L_("SCOPE"), L_("KIND"), L_("TRUST"), L_("USED"), L_("TEXT")]
        show_table(columns, [*map(_row, entries)])
    else:
        say(_("No memories."))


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
        lines.line(L_("Score"), f"{hit.score:.2f}", (f" = {hit.why}", "dim"))
        lines.line(L_("From"), writer_of(asdict(hit)))
    if hits:
        show(lines.text())
    elif memories.entries(scope, kind=kind, limit=1):
        say(
            _(
                "Nothing in the scope {scope} is relevant. --no-threshold shows the nearest.",
                scope=scope,
            )
        )
    else:
        say(_("The scope {scope} has nothing to search. See: tellwhy memory list", scope=scope))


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
    standing: Annotated[
        bool | None,
        typer.Option(help="Show it in every run. Default: if it is a fact about the user."),
    ] = None,
    db: Db = None,
    as_json: AsJson = False,
) -> None:
    """Store a memory, and print its id."""
    memories = tellwhy.Memory(db, embedder=None)
    id = memories.add(text, scope, about=about, trust=trust, standing=standing)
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
    about = [pgettext("memory", entry.kind), _("scope {scope}", scope=entry.scope)]
    lines.page.add("", (_("Memory {id}", id=entry.id), "bold"), f" · {' · '.join(about)}")
    fields: dict[str, Any] = {
        L_("Text"): entry.text,
        L_("Quoting"): entry.quote,
        L_("Forgotten"): entry.forgotten_at and local_time(entry.forgotten_at),
        L_("From"): writer_of(asdict(entry)),
        L_("Written"): entry.times_written > 1 and counted(entry.times_written, "time"),
        L_("Entities"): ", ".join(entry.entities),
        L_("Metadata"): entry.metadata and dumps(entry.metadata, spaced=True),
        pgettext("memory", "Replaced"): entry.superseded_by
        and _("by {id}", id=entry.superseded_by),
        L_("Amended"): entry.amended_by and _("by {id}", id=", ".join(entry.amended_by)),
        L_("Replaces"): "\n".join(f"{one.id} {one.summary}" for one in older),
        L_("Accessed"): counted(entry.access_count, "time"),
        L_("Hash"): entry.content_hash,
    }
    for label, text in fields.items():
        if text:
            lines.line(label, text)
    lines.page.gap()
    _add_uses(lines, used)
    show(lines.text())


@memory.command("entity")
def memory_entity(
    name: Annotated[str, typer.Argument(metavar="NAME", help="Such as an order's id, or user.")],
    scope: Scope = DEFAULT_SCOPE,
    db: Db = None,
    as_json: AsJson = False,
) -> None:
    """Show an entity's attributes and relations, each value with its source and history."""
    found = _memory(db).entity(name, scope)
    if as_json:
        show_json(found)
        return
    relations = {
        _("{attribute} of {entity}", attribute=one["attribute"], entity=one["entity"]): [one]
        for one in found["named_by"]
    }
    rows: list[list[Piece]] = [
        [
            "" if at else attribute,
            (clip(one["value"], 80), "" if one["current"] else "dim strike"),
            _("current") if one["current"] else _("earlier"),
            (one["memory"], "cyan"),
            writer_of(one),
        ]
        for attribute, history in (found["attributes"] | relations).items()
        for at, one in enumerate(history)
    ]
    if rows:
        show_table([L_("ATTRIBUTE"), L_("VALUE"), "", L_("MEMORY"), L_("FROM")], rows)
    else:
        say(_("The scope {scope} knows nothing of {name}.", scope=scope, name=name))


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
    kept = _(
        "{runs} had recalled it: tellwhy memory uses {id}", runs=counted(len(runs), "run"), id=id
    )
    say(in_a_row([_("Forgot {id}.", id=id), kept if runs else None]))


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
            lines.page.add("", (_("Run {id}", id=(latest := change["run_id"])), "bold"))
        label = f"{change['step'] or '':<6}{change['what'].capitalize():<11}"
        text = (lines.short(change["text"], 400), "red" if change["what"] == "drift" else "")
        lines.page.add((label, "dim"), text)
    lines.page.gap()
    lines.banner(L_("Shown"), found["shown"] or (_("Nothing, as no history has been cut."), "dim"))
    show(lines.text())


def _memory(db: str | None, *, by_keywords: bool = True, scope: str = "") -> "tellwhy.Memory":
    """Open the memory with the embedder that the scope has, so that looking changes nothing."""
    from tellwhy.memory.embedder import OWN  # these load numpy
    from tellwhy.memory.model_cache import EMBEDDER

    plain = tellwhy.Memory(db, embedder=None)
    plain._table.size()  # a mistyped path is an error, not an empty memory
    if by_keywords:
        return plain
    embedder = plain._table.embedder(scope) or EMBEDDER
    if embedder.startswith(OWN):
        note = _("This scope has the application's own embedder, so this search is by keywords.")
        say((note, "dim"), to_stderr=True)
        return plain
    return tellwhy.Memory(db, embedder=embedder)


def _row(entry: Entry) -> list[Piece]:
    text: Piece = clip(entry.text, 100)
    if entry.forgotten_at:
        text = (_("(forgotten) {text}", text=text), "dim")
    elif entry.superseded_by:
        text = (_("(superseded) {text}", text=text), "dim")
    elif entry.amended_by:
        text = (_("(may have changed) {text}", text=text), "dim")
    kind, trust = pgettext("memory", entry.kind), pgettext("trust", entry.trust)
    return [(entry.id, "cyan"), entry.scope, kind, trust, str(entry.access_count), text]


def _add_uses(lines: Lines, used: list[Json]) -> None:
    if not used:
        lines.page.add("", _("No run has recalled it."))
    for use in used:
        said = spliced(
            _("Run {id} recalled it in step {step}"),
            id=(use["run_id"], "cyan"),
            step=str(use["step"]),
        )
        lines.page.add("", *said, (aside(local_time(use["recalled_at"])), "dim"))
        for call in use["calls"]:
            made = clip(call_text(call["tool"], call["arguments"], 60), 200)
            took = _(
                "{call} took its {argument} from it: {status}",
                call=made,
                argument=call["argument"],
                status=status_word(call["status"]),
            )
            lines.line(step_label(call["step"]), (took, "yellow"))
