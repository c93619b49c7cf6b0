"""llama.cpp's Q4_K format, its fastest on a CPU. The `gguf` package reads it but cannot write it.

A block is 256 weights in 8 groups. Each weight is `scale * level - offset` with a 4-bit level;
a group's scale and offset take 6 bits each, in units that the block keeps as two half floats.
"""

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float32]
Bytes = NDArray[np.uint8]

_BLOCKS_AT_ONCE = 512  # small enough to stay in the processor's cache


def q4_k(weights: Floats) -> Bytes:
    blocks = weights.reshape(-1, 8, 32)
    starts = range(0, len(blocks), _BLOCKS_AT_ONCE)
    packed = np.concatenate([_pack(blocks[at : at + _BLOCKS_AT_ONCE]) for at in starts])
    return packed.reshape(len(weights), -1)


def _pack(blocks: Floats) -> Bytes:
    scale, offset = _fit(blocks)
    scale_unit, scales = _six_bits(scale)
    offset_unit, offsets = _six_bits(offset)
    scale, offset = scale_unit.astype("f4") * scales, offset_unit.astype("f4") * offsets
    levels = _levels(blocks, scale, offset).astype(np.uint8).reshape(-1, 4, 2, 32)
    parts = [
        scale_unit.view(np.uint8),
        offset_unit.view(np.uint8),
        scales[:, :4] | (scales[:, 4:] >> 4 << 6),
        offsets[:, :4] | (offsets[:, 4:] >> 4 << 6),
        (scales[:, 4:] & 15) | (offsets[:, 4:] << 4),
        (levels[:, :, 0] | (levels[:, :, 1] << 4)).reshape(-1, 128),
    ]
    return np.concatenate(parts, axis=1)


def _fit(groups: Floats) -> tuple[Floats, Floats]:
    """Span each group's range, then refit scale and offset to those levels by least squares."""
    offset = np.maximum(-groups.min(axis=2), 0)
    scale = (groups.max(axis=2) + offset) / 15
    levels = _levels(groups, scale, offset)
    mean_level, mean = (np.einsum("bgw->bg", values) / 32 for values in (levels, groups))
    spread = np.einsum("bgw,bgw->bg", levels, levels) / 32 - mean_level**2
    together = np.einsum("bgw,bgw->bg", levels, groups) / 32 - mean_level * mean
    new_scale = together * _inverse(spread)
    new_offset = new_scale * mean_level - mean
    usable = (new_scale > 0) & (new_offset >= 0)  # the format stores no signs
    return np.where(usable, new_scale, scale), np.where(usable, new_offset, offset)


def _levels(groups: Floats, scale: Floats, offset: Floats) -> Floats:
    levels: Floats = (groups + offset[..., None]) * _inverse(scale)[..., None]
    return np.rint(levels, out=levels).clip(0, 15, out=levels)


def _six_bits(values: Floats) -> tuple[NDArray[np.float16], Bytes]:
    unit = (values.max(axis=1, keepdims=True) / 63).astype(np.float16)
    return unit, np.rint(values * _inverse(unit.astype("f4"))).clip(0, 63).astype(np.uint8)


def _inverse(values: Floats) -> Floats:
    inverse: Floats = np.divide(1, values, out=np.zeros_like(values), where=values > 0)
    return inverse
