"""A path as a user gave it."""

import os
from pathlib import Path


def path_of(given: str | os.PathLike[str]) -> Path:
    """`~` is a home folder. Where it is nobody's, as in Word's `~$notes.docx`, it stays."""
    return Path(os.path.expanduser(given))  # noqa: PTH111
