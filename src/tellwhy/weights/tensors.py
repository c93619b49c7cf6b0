"""The tensors in a safetensors file. Its own library cannot give bfloat16 to numpy."""

import json
import struct
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

_STORED_AS = {"BF16": np.uint16, "F16": np.float16, "F32": np.float32}


@dataclass(frozen=True)
class Tensor:
    name: str
    file: Path
    offset: int
    dtype: str
    shape: tuple[int, ...]

    def mapped(self) -> NDArray[Any]:
        """Map it as it is stored, so that only what is looked at is read from disk."""
        return np.asarray(
            np.memmap(self.file, _STORED_AS[self.dtype], "r", self.offset, self.shape)
        )

    def read(self) -> NDArray[np.float32]:
        return to_float32(self.mapped())


def to_float32(stored: NDArray[Any]) -> NDArray[np.float32]:
    if stored.dtype == np.uint16:  # bfloat16 is the upper half of a float32
        return (stored.astype(np.uint32) << 16).view(np.float32)
    return stored.astype(np.float32)


def tensors_in(file: Path) -> Iterator[Tensor]:
    with file.open("rb") as stream:
        (size,) = struct.unpack("<Q", stream.read(8))
        header = json.loads(stream.read(size))
    header.pop("__metadata__", None)
    for name, entry in header.items():
        start = 8 + size + entry["data_offsets"][0]
        yield Tensor(name, file, start, entry["dtype"], tuple(entry["shape"]))
