"""Load the lists of `words.toml`."""

import re
import tomllib
from pathlib import Path

from tellwhy.text.tokenize import any_of

TABLES: dict[str, dict[str, str]] = tomllib.loads(
    Path(__file__).with_name("words.toml").read_text("utf-8")
)


def word_lists(table: str) -> dict[str, re.Pattern[str]]:
    """Return a table's lists by name, each as a pattern that matches any of its entries."""
    return {name: any_of(listing) for name, listing in TABLES[table].items()}
