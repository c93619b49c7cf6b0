"""Choose what a run is shown: the hits, the standing facts, and what is known of named entities."""

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence

from tellwhy.events.memories import Entry, Hit
from tellwhy.memory.vocabulary import VITAL, gist
from tellwhy.text.json_text import Json, rough_tokens

_SHOWN = ("id", "text", "kind", "trust", "created_at", "source_run", "source_step", "score", "why")
_LINE = 10  # tokens of a memory's date and trust
_MOST_VALUES = 12  # of one entity


def within_budget(facts: Sequence[Entry], tokens: int) -> list[Entry]:
    """Choose standing facts: those on health first, then the newest, and last the amended ones."""
    chosen = []
    for one in sorted(
        facts, key=lambda one: (not gist(one.text).topics & VITAL, bool(one.amended_by))
    ):
        if (size := rough_tokens(one.text) + _LINE) <= tokens:
            chosen.append(one)
            tokens -= size
    return chosen


def newer_first(hits: Sequence[Hit], amendments: Callable[[Entry], list[Entry]]) -> list[Hit]:
    """Put before each hit the later statements that may have changed it, the best of them first."""
    known = {hit.id: hit for hit in hits}
    ordered: list[Hit] = []
    met: set[str] = set()

    def add(hit: Hit) -> None:
        if hit.id in met:
            return
        met.add(hit.id)
        lifted: Json = {"score": hit.score, "parts": {"amends": hit.score}}
        lifted["why"] = f"it may have changed {hit.id}"
        newer = [known.get(one.id) or Hit(**vars(one), **lifted) for one in amendments(hit)]
        for one in sorted(newer, key=lambda one: -one.score):
            add(one)
        ordered.append(hit)

    for hit in hits:
        add(hit)
    return ordered


def as_shown(hit: Hit) -> Json:
    shown = {name: getattr(hit, name) for name in _SHOWN}
    flags = {"standing": hit.standing, "older": bool(hit.amended_by)}
    return shown | {name: True for name, is_set in flags.items() if is_set}


def with_entities(shown: list[Json], entities: Iterable[Json], seen: Collection[str]) -> list[Json]:
    """Add the current values of entities, under the memories that hold them."""
    by_id = {one["id"]: one for one in shown}
    for entity in entities:
        for memory, values in _by_memory(entity).items():
            if memory in seen:
                continue
            old, source = by_id.get(memory), values[0][1]
            lines = (f"{name}: {one['value']}" for name, one in values)
            if not (
                new := [
                    line for line in lines if not old or line.partition(": ")[2] not in old["text"]
                ]
            ):
                continue
            text = f"{entity['name']}, {'; '.join(new)}"
            place = {
                key: source[key] for key in ("trust", "created_at", "source_run", "source_step")
            }
            own = {"id": memory, "kind": "entity", **place, "score": 0.0, "why": "it is named"}
            by_id[memory] = (old or own) | {"text": f"{old['text']} ({text})" if old else text}
    return [*by_id.values()]


def _by_memory(entity: Json) -> dict[str, list[tuple[str, Json]]]:
    found: dict[str, list[tuple[str, Json]]] = {}
    for name, value in [*_current(entity)][:_MOST_VALUES]:
        found.setdefault(value["memory"], []).append((name, value))
    return found


def _current(entity: Json) -> Iterator[tuple[str, Json]]:
    for name, history in entity["attributes"].items():
        yield from ((name, one) for one in history[:3] if one["current"])
    for one in entity["named_by"]:
        if one["current"]:
            yield f"{one['attribute']} of", one | {"value": one["entity"]}
