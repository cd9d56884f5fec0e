"""How large the values of a random case will be, estimated before any is drawn."""

import math
from typing import NamedTuple, Self

import numpy as np

from jaxcube.golden.files._storage import is_float

Range = tuple[float, float]
DEVIATIONS = 8  # how far from their mean the results must still fit their dtype


class Moments(NamedTuple):
    mean: float
    deviation: float

    @classmethod
    def of_uniform(cls, dtype: np.dtype, low: float, high: float) -> Self:
        span = high - low if is_float(dtype) else math.sqrt((high - low + 1) ** 2 - 1)
        return cls((low + high) / 2, span / math.sqrt(12))

    @property
    def typical(self) -> float:
        """The root mean square."""
        return math.hypot(self.mean, self.deviation)

    @property
    def extreme(self) -> float:
        return abs(self.mean) + DEVIATIONS * self.deviation

    def dot(self, other: Moments, length: int) -> Moments:
        """The moments of a sum of `length` products of independent values."""
        deviation = math.hypot(self.deviation * other.typical, self.mean * other.deviation)
        return Moments(length * self.mean * other.mean, math.sqrt(length) * deviation)


def least_typical(dtype: np.dtype) -> float:
    """Values of at least this size are so far above the subnormals that flushing does not show.

    Float16 has too few exponents for a wide margin. Its margin makes flushing about as large an
    error as rounding.
    """
    return 2.0**-8 if dtype == np.float16 else 2.0**-100


def require_clear_of_subnormals(what: str, typical: float, least: float, remedy: str) -> None:
    if 0 < typical < least:
        raise ValueError(
            f"{what} would be about {typical:.2g} in size, and below {least:.2g} the golden "
            f"depends on whether the chip flushes subnormals, which is unknown: {remedy}, "
            "or pass --allow-subnormal"
        )
