"""A streamed field comes in pieces. They are joined once, at the end, so that none is copied."""

from typing import Any

from tellwhy.core.jsontext import Json


class Text:
    def __init__(self) -> None:
        self.pieces: list[str] = []
        self.last_sign = ""  # other than a space

    def __str__(self) -> str:
        """An emoji may arrive as two halves, each escaped in its own chunk."""
        halves = "".join(self.pieces).encode("utf-16-le", "surrogatepass")
        return halves.decode("utf-16-le", "surrogatepass")


def extend(target: Json, key: str, piece: Any) -> None:
    old = target.get(key)
    if isinstance(piece, str) and (piece or old is None):
        if not isinstance(old, Text):
            target[key] = Text()
            target[key].pieces += [old] if isinstance(old, str) else []
        target[key].pieces.append(piece)
        target[key].last_sign = piece.rstrip()[-1:] or target[key].last_sign
    elif isinstance(old, list) and isinstance(piece, list):
        old += piece
    elif piece or (old is None and piece is not None):
        target[key] = piece


def joined(target: Json) -> Json:
    return {key: str(one) if isinstance(one, Text) else one for key, one in target.items()}
