"""The 64-bit word in which the cube's write-out unit takes a scale and an offset."""

import numpy as np
from numpy.typing import ArrayLike

from jaxcube.core.host import to_numpy

SCALE_MANTISSA = 10
OFFSET_RANGE = (-256, 255)

_TINY = np.finfo(np.float32).tiny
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
        scale, offset = (to_numpy(each).astype(np.float32, copy=False) for each in (scale, offset))
    bits, size = scale.view(np.uint32), abs(scale)
    # Two quick reductions clear nearly every input, zeros aside.
    if not _TINY <= size.min(initial=1) <= size.max(initial=1) < np.inf:
        wrong = scale[~((size == 0) | ((size >= _TINY) & (size < np.inf)))]
        if wrong.size:
            raise ValueError(f"scale must be zero or a normal float32, got {wrong[0]}")
    if np.isnan(offset).any():
        raise ValueError("offset must be a number, got nan")
    low, high = OFFSET_RANGE
    field = np.minimum(np.maximum(np.rint(offset), low), high).astype(np.int64) & 0x1FF
    return (bits & _SCALE_BITS) | ((field << _OFFSET_AT) | _SIGNED_RESULT).astype(np.uint64)


def unpack_scale(words: ArrayLike) -> tuple[np.ndarray, np.ndarray]:
    """The float32 scales and the int32 offsets that the chip reads from `words`."""
    words = to_numpy(words, "words")
    if words.dtype.kind not in "iu" or words.dtype.itemsize != 8:  # JAX may have cut them
        raise TypeError(f"words must be 64-bit integers, got {words.dtype}")
    bits = words.astype(np.int64, copy=False)
    if np.bitwise_or.reduce(bits, None) & _SHIFTS_FIRST:
        raise ValueError("words must have bit 36 clear: the shift that it asks for is not modelled")
    offset = (bits >> _OFFSET_AT).astype(np.int32) << 23 >> 23  # nine bits, with their sign
    return (bits.astype(np.uint32) & _SCALE_BITS).view(np.float32), offset
