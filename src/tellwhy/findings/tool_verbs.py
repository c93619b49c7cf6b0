"""Words for things that an agent does, in English and Chinese, grouped by what they mean."""

import re
from functools import lru_cache

from tellwhy.events.steps import Call
from tellwhy.findings.word_lists import TABLES, word_lists
from tellwhy.text.tokenize import phrases

_WORDS = word_lists("tool_verbs")
_ACTIONS = {name: phrases(words) for name, words in TABLES["actions"].items()}
_PATTERNS = {
    name: re.compile("|".join(f"(?<![a-z]){w}" if w.isascii() else w for w in words))
    for name, words in _ACTIONS.items()
}
_UNNAMED = _PATTERNS.pop("unnamed")

CHINESE = "|".join(word for words in _ACTIONS.values() for word in words if not word.isascii())


@lru_cache(maxsize=1024)
def named_in(folded: str) -> frozenset[str]:
    """Return the actions that a short text mentions, as verbs or as nouns."""
    return frozenset(name for name, words in _PATTERNS.items() if words.search(folded))


def is_action(verb: str) -> bool:
    return bool(named_in(verb) or _UNNAMED.match(verb))


@lru_cache(maxsize=1024)
def words_of(tool: str) -> tuple[str, ...]:
    return tuple(re.sub(r"(?<=[a-z])(?=[A-Z])|[\W_]", " ", tool).lower().split())


@lru_cache(maxsize=1024)
def of_tool(tool: str) -> frozenset[str]:
    """Return the actions that a tool's name mentions."""
    name = " ".join(words_of(tool))
    found = frozenset() if named_as_reading(tool) else named_in(name)
    if {"pay", "hand over"} <= found:  # a transfer is one or the other
        return found - {"pay" if _WORDS["people"].search(name) else "hand over"}
    if re.match("(?:make|create|send|process) (?:pay|money)", name):
        return found | {"pay"}
    return found


def objects_of(tool: str) -> list[str]:
    """Return what a tool acts on, by its name: for `send_invoice`, an invoice."""
    return [word.removesuffix("s") for word in words_of(tool)[1:] if len(word) > 2][-1:]


def mentions_reading(folded: str) -> bool:
    return bool(_WORDS["reading"].search(folded))


def only_reads(call: Call) -> bool:
    """Tell whether a call changes nothing: by its declared effect, and without one by its name."""
    check = call.intent
    if check and (check.declared_write or check.effect in ("read", "idempotent")):
        return check.effect == "read"
    return named_as_reading(call.tool)


@lru_cache(maxsize=1024)
def named_as_reading(tool: str) -> bool:
    name = " ".join(words_of(tool))
    if not mentions_reading(name) or re.search(r"\bcheck (?:in|out)\b(?! stock)", name):
        return False
    verb, _, rest = name.partition(" ")
    if _WORDS["reading"].fullmatch(verb) and not re.search(r"\b(?:and|or)\b", rest):
        return True  # whatever it reads: `get_update_history`
    if _WORDS["changing"].search(name) or _WORDS["only_a_verb"].fullmatch(verb):
        return False
    acts = is_action(verb) and verb not in ("run", "execute") and not verb.endswith(("ing", "ment"))
    return not acts or mentions_reading(_WORDS["reading_or_a_thing"].sub("", rest))
