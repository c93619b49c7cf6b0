"""A path or an address, as a user gave it."""

import os
from contextlib import suppress
from pathlib import Path
from urllib.parse import urlsplit


def path_of(given: str | os.PathLike[str]) -> Path:
    """`~` is a home folder. Where it is nobody's, as in Word's `~$notes.docx`, it stays."""
    return Path(os.path.expanduser(given))  # noqa: PTH111


def host_of(url: str) -> str | None:
    """None unless it is an http(s) address that can be posted to."""
    with suppress(ValueError):
        parts = urlsplit(url)
        if parts.scheme in ("http", "https") and parts.port != 0:
            return parts.hostname
    return None
