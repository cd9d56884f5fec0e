"""Inputs from Philox: element `i` depends on the seed, the input's number and `i`, and no more.

The words become values in NumPy, by integer arithmetic or correctly rounded float64 operations,
so that no compiler or device has a say in the bytes.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import ml_dtypes
import numpy as np

from jaxcube.core.dtypes import bit_width
from jaxcube.golden.files._storage import Layout, is_float, limits, quick_divmod
from jaxcube.golden.writing._job import Source
lazy from jaxcube.devices import Xla
lazy from jaxcube.ops import philox

_WORDS = 1 << 18  # one size for every call, so one compilation; and it fits in the cache
_PIECE = 1 << 16  # lanes converted at once, which also fit as float64


@dataclasses.dataclass(frozen=True)
class Distribution:
    """`convert` makes the value of one stored unit from each `lane` of random bits."""

    lane: type[np.unsignedinteger[Any]]
    convert: Callable[[np.ndarray], np.ndarray]


@functools.lru_cache(maxsize=32, typed=True)
def uniform(
    dtype: np.dtype, low: float, high: float, name: str = "range", subnormal: bool = True
) -> Distribution:
    """Floats between the bounds, or integers from `low` to `high` inclusive.

    Unless `subnormal`, a value that would be subnormal becomes the nearest normal one.
    """
    least, most = limits(dtype)
    if not least <= low <= high <= most or not (is_float(dtype) or low % 1 == high % 1 == 0):
        raise ValueError(f"{name} must be values of {dtype}, {least} to {most}; got {low}, {high}")
    if is_float(dtype):
        lane = np.uint16 if dtype.itemsize <= 2 else np.uint32
        count = np.iinfo(lane).max + 1
        width = high / count - low / count
        spread: Callable[[np.ndarray], np.ndarray] = functools.partial(_spread, low, width)
        # The steps of a wider float32 range pass over the subnormals, which saves looking.
        if not subnormal and (lane is np.uint16 or width < 2**-60):
            spread = functools.partial(_normal, spread, dtype)
        if lane is np.uint16:
            return choice(spread(np.arange(1 << 16)).astype(dtype))
        return Distribution(lane, spread)
    first, count = int(low), int(high) - int(low) + 1
    if count <= 256:
        return choice(np.array(range(first, first + count)).astype(dtype))
    start, span = np.uint64(first % 2**64), np.uint64(min(count, 2**64 - 1))
    return Distribution(np.uint64, lambda bits: (quick_divmod(bits, span)[1] + start).astype(dtype))


def _spread(low: float, width: float, bits: np.ndarray) -> np.ndarray:
    values = bits + 0.5
    values *= width
    values += low
    return values


def _normal(
    spread: Callable[[np.ndarray], np.ndarray], dtype: np.dtype, bits: np.ndarray
) -> np.ndarray:
    values, least = spread(bits), float(ml_dtypes.finfo(dtype).smallest_normal)
    return np.where(np.abs(values) < least, np.sign(values) * least, values)


def away_from_zero(largest: float, sign: int = 0) -> Distribution:
    """Magnitudes from half of `largest` up to it, with that `sign`, or with either if it is 0."""

    def convert(bits: np.ndarray) -> np.ndarray:
        return _spread(largest / 2, largest / 2**33, bits) * (sign or np.where(bits & 1, -1, 1))

    return Distribution(np.uint32, convert)


def choice(values: np.ndarray) -> Distribution:
    """Any of `values`, about equally often. Four-bit values come packed, two to a lane."""
    if bit_width(values.dtype) == 4:
        nibbles = np.resize(values.view(np.uint8) & 15, 256)
        values = (nibbles[None, :] | nibbles[:, None] << 4).reshape(-1)
    table = np.resize(values, 1 << 16)
    plain = table.view(f"u{table.itemsize}")
    return Distribution(np.uint16, lambda bits: plain.take(bits, mode="wrap").view(table.dtype))


def drawn(layout: Layout, distribution: Distribution, seed: int, number: int) -> Source:
    """Input `number` takes the stream of key `seed` from counter `number * 2**96` on."""
    per_call = _WORDS * 4 // np.dtype(distribution.lane).itemsize

    def source(start: int, stop: int) -> np.ndarray:
        units = np.empty(stop - start, layout.unit)
        for first in range(start - start % per_call, stop, per_call):
            counter = (number << 96) + first // per_call * (_WORDS // 4)
            lanes = np.asarray(philox(seed, counter, _WORDS, device=Xla())).view(distribution.lane)
            wanted = lanes[max(start - first, 0) : stop - first]
            target = units[max(first - start, 0) :][: wanted.size]
            for at in range(0, wanted.size, _PIECE):
                target[at : at + _PIECE] = distribution.convert(wanted[at : at + _PIECE])
        if layout.packed and layout.shape[-1] % 2:
            pitch = layout.stored_shape[-1]
            units[(-1 - start) % pitch :: pitch] &= 15  # the padding of each row is zero
        return units

    return source
