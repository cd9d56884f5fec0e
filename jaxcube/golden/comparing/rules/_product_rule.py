"""What the rules `matmul` and `codes` mean for a float matmul whose inputs are at hand."""

import math

import ml_dtypes
import numpy as np

from jaxcube.golden.comparing._differences import Differences, Errors
from jaxcube.golden.comparing.diagnosis._evidence import thinned
from jaxcube.golden.comparing.rules._bias import Bias
from jaxcube.golden.comparing.rules._levels import ROUNDOFF, Levels
from jaxcube.golden.comparing.rules._rules import Rule, Subject
from jaxcube.golden.comparing.rules._sums import Recomputed, Sums
from jaxcube.golden.files._storage import WINDOW, is_float, wide

_TERMS = 1 << 21  # that the sample may cost
_FIRST_BATCH, _BATCH = 16, 2048  # elements; a wrong kernel is found out in the first


class Product(Rule):
    """Each value is the rounding of a float32 sum of its terms, in some order.

    Working out every element would cost as much as the golden did. So that is done for those that
    look too far off, and for an even sample of the others that differ.
    """

    def __init__(self, subject: Subject, sums: Sums, name: str) -> None:
        super().__init__(subject)
        self.sums, self.title = sums, name
        layout = subject.actual.layout
        self.step = layout.matrix[1] if layout.matrix[1] <= WINDOW else 1
        self.levels = Levels(subject.golden)
        # In a narrower type, the sample shows any bias that matters.
        self.bias = Bias(self.dtype, self.levels) if self.dtype == np.float32 else None
        self.noise = 4 * ROUNDOFF * (math.sqrt(sums.k) + 2)
        self.sample_size = min(max(_TERMS // sums.k, 64), 4096)
        self.failed = self.sums_lean = False

    def __str__(self) -> str:
        return f"{self.title} (against the sums of the inputs)"

    def allowed(self, golden: np.ndarray) -> np.ndarray | float:
        """One step of the output's type, and the usual error of a sum of that size."""
        if not is_float(self.dtype):
            return 1.0
        info = ml_dtypes.finfo(self.dtype)
        size = np.abs(golden)
        return float(info.eps) * np.maximum(size, float(info.smallest_normal)) + self.noise * size

    def mismatches(self, found: Differences) -> np.ndarray:
        wrong = self.beyond_allowed(found)
        if (
            is_float(self.dtype)
            and (finite := np.flatnonzero(wrong & np.isfinite(found.error))).size
        ):
            room = self.allowed(found.golden[finite]) + self.noise * self.levels(
                found.index[finite]
            )
            wrong[finite] = found.error[finite] > room
        suspects = np.flatnonzero(wrong)
        for batch in np.split(suspects, range(_FIRST_BATCH, suspects.size, _BATCH)):
            if batch.size and not self.failed:
                sides = found.index[batch], found.actual[batch], found.golden[batch]
                wrong[batch] = ~self.sums.recompute(*sides).output_fits
                self.failed = bool(wrong[batch].any())
        if not self.failed:
            differing = np.concatenate([self.sample, found.index[found.error > 0]])
            self.sample = thinned(differing, self.sample_size)
            if self.bias:
                self.bias.add(found)
        return wrong

    def late_mismatches(self) -> np.ndarray:
        if self.failed or not self.sample.size:
            return super().late_mismatches()
        sides = (
            wide(side.take(self.sample)) for side in (self.subject.actual, self.subject.golden)
        )
        found = self.sums.recompute(self.sample, *sides)
        self.sums_lean = _lean(found)
        return self.sample[found.golden_fits & ~found.output_fits]

    def objections(self, errors: Errors, mismatches: int) -> list[str]:
        if mismatches and not self.failed:
            return [
                f"{mismatches} of {self.sample.size} differing elements that were worked out again "
                "are not their sum rounded to nearest"
            ]
        if mismatches or self.sums_lean or not self.bias:
            return super().objections(errors, mismatches)
        return self.bias.objections()


def _lean(found: Recomputed) -> bool:
    """Whether float32 sums of these inputs have a bias of their own, as very long ones do."""
    higher = np.sign(np.nan_to_num(found.in_order))
    nets = higher.sum(), (higher * np.sign(np.nan_to_num(found.exact))).sum()
    return bool(max(map(abs, nets)) > np.count_nonzero(higher) / 2 > 8)
