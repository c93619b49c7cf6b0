"""The API keys that this process is known to hold."""

import os
import re
from functools import lru_cache

_VARIABLE = re.compile(
    r"API_?KEY|SECRET_?(ACCESS_)?KEY|^(HF|TELLWHY(_READ)?)_TOKEN$|_VAULT_KEY$|^PGPASSWORD$"
)
_is_key_variable = lru_cache(4096)(_VARIABLE.search)
_given: set[str] = set()


def note(key: str | None) -> None:
    """Remember a key that was given in code."""
    _given.add((key or "").strip())


def known() -> list[str]:
    """List the known keys. A short stand-in such as "ollama" is left out."""
    keys = _given | {os.environ[name].strip() for name in os.environ if _is_key_variable(name)}
    return [key for key in keys if len(key) >= (8 if re.search(r"\d", key) else 16)]
