"""Load the lists of `words.toml`, and name the topics and the person that a text is about."""

import re
import tomllib
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

from tellwhy.memory import extract
from tellwhy.provenance.normalize import normalize
from tellwhy.text.tokenize import any_of, phrases

_TABLES = tomllib.loads(Path(__file__).with_name("words.toml").read_text("utf-8"))


def _patterns(table: str) -> dict[str, re.Pattern[str]]:
    return {name: any_of(listing) for name, listing in _TABLES[table].items()}


CLAUSES, FORGETTING = _patterns("clauses"), _patterns("forgetting")
PEOPLE, TOPICS = _patterns("people"), _patterns("topics")
VITAL = frozenset(phrases(_TABLES["sorts"]["vital"]))
ONE_AT_A_TIME = frozenset(phrases(_TABLES["sorts"]["one_at_a_time"]))

_LONGEST = 600  # characters that are read


class Gist(NamedTuple):
    topics: frozenset[str]
    people: frozenset[str]  # besides the user
    terms: frozenset[str]  # those that say what it is about


@lru_cache(maxsize=4096)
def gist(text: str) -> Gist:
    folded = normalize(text[:_LONGEST])
    topics = frozenset(name for name, words in TOPICS.items() if words.search(folded))
    people = frozenset(name for name, words in PEOPLE.items() if words.search(folded))
    return Gist(topics, people, frozenset(extract.terms(CLAUSES["empty"].sub(" ", folded))))


def same_person(one: Gist, other: Gist) -> bool:
    def widened(people: frozenset[str]) -> frozenset[str]:
        return people | {"son", "daughter"} if "child" in people else people

    return one.people == other.people or not widened(one.people).isdisjoint(widened(other.people))
