"""Read the paths, addresses and text files that a user gives."""

import json
import os
from contextlib import suppress
from pathlib import Path
from urllib.parse import urlsplit

from tellwhy.errors import UsageError
from tellwhy.text.recorded import english


def path_of(given: str | os.PathLike[str]) -> Path:
    """Expand `~` to a home folder. Where it is nobody's, as in Word's `~$notes.docx`, it stays."""
    return Path(os.path.expanduser(given))  # noqa: PTH111


def host_of(url: str) -> str | None:
    """Return the host of an http(s) address that can be posted to, else None."""
    with suppress(ValueError):
        parts = urlsplit(url)
        if parts.scheme in ("http", "https") and parts.port != 0:
            return parts.hostname
    return None


def read_text(path: Path, what: str, *, most_megabytes: int) -> str:
    """Read a JSON or YAML file. `what` names it in messages, as in "policy"."""
    most = most_megabytes * 2**20
    try:
        with path.open("rb") as file:
            data = file.read(min(most, os.fstat(file.fileno()).st_size or most) + 1)
    except (OSError, ValueError) as error:
        problem = getattr(error, "strerror", None) or error
        raise UsageError(
            english(
                "error",
                "Cannot read the {what} {path}: {problem}. Check its path.",
                what=what,
                path=path,
                problem=problem,
            )
        ) from None
    if len(data) > most:
        raise UsageError(f"{path} is over {most_megabytes:,} MB, too large for a {what}.")
    encoding = encoding_of(data)
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        # GBK, Big5 and Latin-1 cannot be told apart for sure, and a wrong guess changes a rule.
        line = data[: error.start].decode(encoding, "replace").count("\n") + 1
        raise UsageError(
            f"{path}, line {line}: the text is neither UTF-8 nor UTF-16. Save the file as UTF-8."
        ) from None
    return text.lstrip("\ufeff").replace("\r\n", "\n").replace("\r", "\n")


def encoding_of(data: bytes) -> str:
    """Name the Unicode form of JSON or YAML from its first bytes, as `json.loads` does.

    A UTF-8 byte order mark is left in the text, so that an error's position is that in `data`.
    """
    return json.detect_encoding(data).removesuffix("-sig")
