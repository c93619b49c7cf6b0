"""Join the pieces of a streamed reply."""

from typing import Any

from tellwhy.errors import ModelError
from tellwhy.text.json_text import Json


def stream_cut_error() -> ModelError:
    return ModelError("The stream ended before the reply did.", retryable=True)


class StreamedText:
    def __init__(self) -> None:
        self.pieces: list[str] = []
        self.last_character = ""  # other than a space

    def __str__(self) -> str:
        """Join the pieces. An emoji may arrive as two halves, each escaped in its own chunk."""
        halves = "".join(self.pieces).encode("utf-16-le", "surrogatepass")
        return halves.decode("utf-16-le", "surrogatepass")


def append_delta(target: Json, key: str, piece: Any) -> None:
    """Add a streamed piece to `target[key]`. Text is joined once, by `join_deltas`."""
    old = target.get(key)
    if isinstance(piece, str) and (piece or old is None):
        if not isinstance(old, StreamedText):
            target[key] = StreamedText()
            if isinstance(old, str):
                target[key].pieces.append(old)
        target[key].pieces.append(piece)
        target[key].last_character = piece.rstrip()[-1:] or target[key].last_character
    elif isinstance(old, list) and isinstance(piece, list):
        old += piece
    elif piece or (old is None and piece is not None):
        target[key] = piece


def join_deltas(target: Json) -> Json:
    return {key: str(one) if isinstance(one, StreamedText) else one for key, one in target.items()}


def start_of(tag: str, text: str) -> int:
    """Return where a tag begins, or may yet turn out to."""
    if (found := text.find(tag)) >= 0:
        return found
    return len(text) - next((n for n in range(len(tag), 0, -1) if text.endswith(tag[:n])), 0)
