"""The tools with which a model keeps its own memory. They reach only their run's scope.

They read their arguments from the record, so that a masked value stays masked in memory.
"""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, cast

from tellwhy.errors import ToolError
from tellwhy.events.memories import LONGEST, Entry
from tellwhy.events.state import RunState
from tellwhy.events.steps import Call
from tellwhy.memory import facts
from tellwhy.memory.classifier import reader
from tellwhy.memory.entities import Value, key_of
from tellwhy.memory.index import matches_where
from tellwhy.memory.revision import revise
from tellwhy.memory.slots import USER
from tellwhy.memory.table import Fact
from tellwhy.provenance.normalize import normalize
from tellwhy.runtime.fact_sources import Origin, origin_of
from tellwhy.text.display import clip
from tellwhy.text.json_text import Json, encodable
from tellwhy.tools.context import Context
from tellwhy.tools.tool import tool

if TYPE_CHECKING:
    from tellwhy.memory.memory import Memory


@dataclass(frozen=True)
class Keeper:
    """What a model may do to the memories of one run's scope."""

    memory: "Memory"
    run: RunState
    where: Json

    def keep(self, said: Json, origin: Origin, old: Entry | None, quote: str | None = None) -> str:
        text = encodable(str(said["fact"])).strip()
        if not 0 < len(text) <= LONGEST:
            raise ToolError(f"A fact has from 1 to {LONGEST:,} characters.")
        table, statement = self.memory._table, facts.statement_of(text)
        known = [one for one in table.facts(self.run.scope) if self._may_see(one)]
        replaces, amends = revise(statement, known, reader(self.memory._embedder()))
        parts = [str(said.get(name) or "").strip() for name in ("entity", "attribute", "value")]
        is_the_users = key_of(parts[0]) in ("", USER, "the user", "用户", "me")
        values = [Value(USER if is_the_users else parts[0], *parts[1:])] if all(parts[1:]) else []  # type: ignore[arg-type]
        standing = origin.trust == "high" and (is_the_users or bool(old and old.standing))
        fact = Fact(standing, [*replaces, *([old.id] if old else [])], amends, quote)
        source = facts.Source(self.run.scope, self.run.id, self.where)
        return facts.keep(table, source, statement, origin.trust, origin.step, fact, values)

    def find(self, name: str) -> Entry:
        """Find a current memory by its id, or by words that only it has."""
        table, wanted = self.memory._table, normalize(name).strip(" .。\"'[]")
        if (entry := table.entry(wanted)) and self._may_see(entry):
            return entry
        shown = (table.entry(one["id"]) for event in self.run.recalls for one in event.memories)
        known = {one.id: one for one in (*table.facts(self.run.scope), *filter(None, shown))}
        found = [
            one for one in known.values() if self._may_see(one) and wanted in normalize(one.text)
        ]
        if len(found) == 1 and len(wanted) > 1:
            return found[0]
        which = "Several memories have" if found else "No memory has"
        raise ToolError(f"{which} the id or the words {clip(name, 80)!r}. Search, and give an id.")

    def _may_see(self, entry: Entry) -> bool:
        is_current = not (entry.forgotten_at or entry.superseded_by)
        is_ours = entry.scope == self.run.scope and matches_where(entry.metadata, self.where)
        return is_current and is_ours


@dataclass(frozen=True, kw_only=True)
class MemoryContext(Context):
    keeper: Keeper = field(repr=False)
    call: Call = field(repr=False)


def remember(
    context: Context, fact: str, entity: str = "", attribute: str = "", value: str = ""
) -> Json:
    """Keep a lasting fact or wish of the user's for later conversations. Not for small talk.

    Args:
        fact: One sentence that stands by itself, in the user's words.
        entity: What it is about, such as an order's id, if not the user.
        attribute: Such as "address", if it has one value at a time.
        value: That attribute's value.
    """
    return _kept(context, None)


def correct_memory(context: Context, memory: str, fact: str) -> Json:
    """Replace a memory that has changed or was wrong. The old one stays as history.

    Args:
        memory: Its id, or some of its words.
        fact: What is true now, as one sentence.
    """
    keeper, said = _opened(context)
    return _kept(context, keeper.find(said["memory"]))


def forget(context: Context, memory: str) -> Json:
    """Erase a memory for good, when the user asks for that.

    Args:
        memory: Its id, or some of its words.
    """
    keeper, said = _opened(context)
    return {"forgotten": facts.forget(keeper.memory._table, [keeper.find(said["memory"])])}


def search_memory(context: Context, query: str) -> Json:
    """Search what is remembered from earlier conversations.

    Args:
        query: A question, or some words.
    """
    # They come as the next step's recall, so that each keeps its source and its trust.
    return {"note": "The memories that match are shown next. If none follows, there is none."}


TOOLS = [
    *(tool(one, effect="idempotent") for one in (remember, correct_memory, forget)),
    tool(search_memory, effect="read"),
]


def _opened(context: Context) -> tuple[Keeper, Json]:
    own = cast(MemoryContext, context)
    return own.keeper, own.call.arguments


def _kept(context: Context, old: Entry | None) -> Json:
    keeper, said = _opened(context)
    origin = origin_of(keeper.run, f"{said['fact']} {said.get('value', '')}")
    id = keeper.keep(said, origin, old)
    result: Json = {"id": id, "trust": origin.trust, "from": origin.described}
    if old and not keeper.memory.get(old.id).superseded_by and id != old.id:
        result["note"] = "The old one has a more trusted source, so both are kept."
    return result
