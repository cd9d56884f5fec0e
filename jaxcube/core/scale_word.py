"""The 64-bit word in which the cube's write-out unit takes a scale and an offset."""

import numpy as np
from numpy.typing import ArrayLike

SCALE_MANTISSA = 10
OFFSET_RANGE = (-256, 255)

_SCALE_BITS = 0xFFFFE000
_SHIFTS_FIRST = 1 << 36
_OFFSET_AT = 37
_SIGNED_RESULT = 1 << 46


def pack_scale(scale: ArrayLike, offset: ArrayLike = 0) -> np.ndarray:
    """NumPy uint64 words: the scale cut to 10 mantissa bits, and the offset rounded to 9 bits.

    >>> hex(pack_scale(0.1, offset=-3))
    '0x7fa03dccc000'
    """
    with np.errstate(over="ignore"):
        scale, offset = np.asarray(scale, np.float32), np.asarray(offset, np.float32)
    normal = np.isfinite(scale) & ((scale == 0) | (abs(scale) >= np.finfo(np.float32).tiny))
    if not normal.all():
        raise ValueError(f"scale must be zero or a normal float32, got {scale[~normal][0]}")
    if np.isnan(offset).any():
        raise ValueError("offset must be a number, got nan")
    field = np.clip(np.rint(offset), *OFFSET_RANGE).astype(np.int64) & 0x1FF
    bits = scale.view(np.uint32).astype(np.int64) & _SCALE_BITS
    return (bits | (field << _OFFSET_AT) | _SIGNED_RESULT).astype(np.uint64)


def unpack_scale(words: ArrayLike) -> tuple[np.ndarray, np.ndarray]:
    """The float32 scales and the int32 offsets that the chip reads from `words`."""
    words = np.asarray(words)
    if words.dtype.kind not in "iu":
        raise TypeError(f"words must be 64-bit integers, got {words.dtype}")
    bits = words.astype(np.int64)
    if (bits & _SHIFTS_FIRST).any():
        raise ValueError("words must have bit 36 clear: the shift that it asks for is not modelled")
    field = (bits >> _OFFSET_AT) & 0x1FF
    offset = (field ^ 0x100) - 0x100
    return (bits & _SCALE_BITS).astype(np.uint32).view(np.float32), offset.astype(np.int32)
