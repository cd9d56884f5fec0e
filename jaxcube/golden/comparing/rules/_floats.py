"""The default rules for float outputs."""

import ml_dtypes
import numpy as np

from jaxcube.golden.comparing._differences import Differences, Errors, thinned
from jaxcube.golden.comparing._sides import wrong_size
from jaxcube.golden.comparing.rules._base import FloatRule, Subject, Tolerance
from jaxcube.golden.comparing.rules._bias import Bias, Signs, Variety, one_sided
from jaxcube.golden.comparing.rules._levels import CANCELLATION, Levels
from jaxcube.golden.files._storage import WINDOW, spans

_LEAST_NORMAL = 2.0**-126


class Matmul(FloatRule):
    """Two units of rounding, room for a sum that nearly cancels, and no bias."""

    name = "matmul"

    def __init__(self, subject: Subject) -> None:
        super().__init__(subject)
        self.levels = Levels(subject.golden)
        self.bias = Bias(self.dtype, self.levels)
        info = ml_dtypes.finfo(self.dtype)
        self.cancellation = CANCELLATION * 2.0**-29 if self._is_double() else CANCELLATION
        self.eps, self.smallest = float(info.eps), float(info.smallest_normal)

    def _is_double(self) -> bool:
        """A float64 golden whose values all fit float32 was computed in that, as JAX does."""
        golden = self.subject.golden
        if self.dtype != np.float64 or golden.layout.dtype != np.float64 or wrong_size(golden):
            return False
        windows = (golden.elements(w.start, w.stop) for w in spans(golden.layout.size, WINDOW))
        with np.errstate(all="ignore"):
            return any((np.abs(each - each.astype(np.float32)) > 0).any() for each in windows)

    def allowed(self, golden: np.ndarray) -> np.ndarray:
        """Without their places, the values given stand in for each other's neighbours."""
        sizes = np.abs(golden[np.isfinite(golden)])
        level = np.median(sizes) if sizes.size else 0.0
        return self.rounding(golden) + self.cancellation * level

    def rounding(self, golden: np.ndarray) -> np.ndarray:
        """The error that an element's own size excuses."""
        size = np.abs(golden)
        return np.maximum(2 * self.eps * np.maximum(size, self.smallest), self.cancellation * size)

    def mismatches(self, found: Differences) -> np.ndarray:
        wrong = self.suspects(found)
        self.failed |= bool(wrong.any())
        if found.index.size and not self.failed:
            self.bias.add(found)
            self.sample = thinned(self.sample, found.index)
        return wrong

    def suspects(self, found: Differences) -> np.ndarray:
        excess = np.where(np.isinf(found.error), np.inf, found.error - self.rounding(found.golden))
        # Either side may have flushed a result that is subnormal in float32.
        flushed = (found.error < _LEAST_NORMAL) & ((found.golden == 0) | (found.actual == 0))
        wrong = (excess > 0) & ~(flushed & (self.smallest >= _LEAST_NORMAL))
        if (doubtful := np.flatnonzero(wrong & np.isfinite(excess))).size:
            room = self.cancellation * self.levels(found.index[doubtful])
            wrong[doubtful] = excess[doubtful] > room
        return wrong

    def objections(self, errors: Errors, mismatches: int) -> list[str]:
        return super().objections(errors, mismatches) or self.bias.objections()


class Scales(Tolerance):
    """FlatQuant's scales. Each follows a 16-bit peak, which an honest sum seldom moves."""

    def __init__(self, subject: Subject) -> None:
        super().__init__(subject)
        self.signs, self.variety = Signs(1), Variety(3)
        self.ratios = [np.inf, -np.inf]  # the least and the largest

    def mismatches(self, found: Differences) -> np.ndarray:
        # The last bits depend on the order of the factors, which the vendor's kernels vary.
        moved = found.select(found.error > 2**-21 * np.abs(found.golden))
        self.signs.add(moved, moved.error)
        self.variety.add(moved.golden)
        ratios = moved.actual / moved.golden
        self.ratios = [ratios.min(initial=self.ratios[0]), ratios.max(initial=self.ratios[1])]
        return super().mismatches(found)

    def objections(self, errors: Errors, mismatches: int) -> list[str]:
        if mismatches or not self.variety:
            return super().objections(errors, mismatches)
        (least, most), count = self.ratios, int(self.signs.count[0])
        if most - least < 2**-21 and 2 * count > errors.count:
            return [f"{count} of {errors.count} scales are {least:.7g} times the golden's"]
        leaning = self.signs.leaning(-np.inf)[:, 0]
        return [*one_sided(self.signs.net[:, 0], count, leaning, "scales that differ")]
