"""An image or a PDF, for a model to read."""

import hashlib
import os
import re

from tellwhy.errors import UsageError
from tellwhy.events.messages import Attachment
from tellwhy.text.files import path_of

LARGEST = 20 * 2**20  # bytes; as base64 that still fits into a request of 32 MB
_SIGNATURES = {
    "image/png": rb"\x89PNG\r\n\x1a\n",
    "image/jpeg": rb"\xff\xd8\xff",
    "image/gif": rb"GIF8[79]a",
    "image/webp": rb"(?s)RIFF....WEBP",
    "application/pdf": rb"(?:\xef\xbb\xbf)?\s{0,1024}%PDF-",
}


class File:
    """A PNG, JPEG, GIF, WebP or PDF of up to 20 MB: in `run(files=[...])`, or in a tool's result.

    Give a `path`, which is read at once, or `data`. Its type is that of its content, whatever its
    name or `media_type` says. Masking does not read it.
    """

    def __init__(
        self,
        path: str | os.PathLike[str] | None = None,
        *,
        data: bytes | None = None,
        media_type: str | None = None,
        name: str = "",
    ) -> None:
        if isinstance(path, str | os.PathLike) and data is None:
            data, name = _read(path), name or path_of(path).name
        elif path is not None or not isinstance(data, bytes | bytearray | memoryview):
            raise UsageError("Give File a path, or data= with bytes.")
        self.data, self.name, about = bytes(data), str(name), name or "The file"
        if len(self.data) > LARGEST:
            raise UsageError(f"{about} is too large: a file has at most {LARGEST // 2**20} MB.")
        if not (found := media_type_of(self.data)):
            what = "empty" if not self.data else "of an unknown type"
            said = f", though it is called {media_type}" if media_type else ""
            raise UsageError(f"{about} is {what}{said}. Give a PNG, JPEG, GIF, WebP or PDF.")
        self.media_type: str = found

    def __repr__(self) -> str:
        return f"File({self.name!r}, {self.media_type}, {len(self.data):,} bytes)"


def media_type_of(data: bytes) -> str | None:
    return next((kind for kind, start in _SIGNATURES.items() if re.match(start, data)), None)


def attachment_of(file: File) -> Attachment:
    digest = hashlib.sha256(file.data).hexdigest()
    return Attachment(digest, file.media_type, file.name, len(file.data), file.data)


def _read(path: str | os.PathLike[str]) -> bytes:
    try:
        with path_of(path).open("rb") as file:
            return file.read(LARGEST + 1)
    except FileNotFoundError:
        raise UsageError(f"There is no file {path}.") from None
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror}.") from None
