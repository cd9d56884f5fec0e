"""A tiling seen from one operand, so that a formula for A serves B too."""

import operator
from typing import Any, NamedTuple

from jaxcube.core.integers import Ints
from jaxcube.tiling._problem import Operand, Problem
from jaxcube.tiling._record import C_NAMES

_FIELDS = {
    "A": ("m", "ka", "single_core_m", "base_m", "step_m", "step_ka", "depth_a1"),
    "B": ("n", "kb", "single_core_n", "base_n", "step_n", "step_kb", "depth_b1"),
}
_of_a, _of_b = (operator.attrgetter(*fields) for fields in _FIELDS.values())


class Side(NamedTuple):
    """The fields that concern one operand. Sizes without "k" are along its free axis."""

    stored: Ints
    stored_k: Ints
    share: Ints
    base: Ints
    step: Ints
    step_k: Ints
    depth: Ints
    outermost: Ints  # whether the loop over its tiles is the outer one
    operand: Operand

    @property
    def pitch(self) -> Ints:
        """Elements from one stored row to the next."""
        return self.operand.as_stored(self.stored, self.stored_k)[1]

    @property
    def tile(self) -> Ints:
        """Base blocks in one L1 tile."""
        return self.step * self.step_k

    @property
    def one_buffer(self) -> Ints:
        return self.depth < 2 * self.tile

    def named(self, part: str) -> tuple[str, Ints]:
        """The C name and the value of a part: for A's "depth", "depthA1" and that field."""
        index = self._fields.index(part)
        return C_NAMES[_FIELDS[self.operand.name][index]], self[index]


def sides(t: Any, problem: Problem) -> tuple[Side, Side]:
    """A and B in a CubeTiling, or in the search's candidates, whose fields are arrays."""
    return (
        Side._make((*_of_a(t), t.iterate_order == 1, problem.a)),
        Side._make((*_of_b(t), t.iterate_order == 0, problem.b)),
    )
