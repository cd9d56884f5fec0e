"""The values of FlatQuant's tokens and factors, for each kind of data."""

import functools
from collections.abc import Callable

import ml_dtypes
import numpy as np

from jaxcube.golden.builtin._flat_quant_op import FlatQuant, file_name
from jaxcube.golden.declaring._tensors import In
from jaxcube.golden.writing._inputs import Drawn, Supply
from jaxcube.golden.writing.data._edges import Plant, by_row, zeros
from jaxcube.golden.writing.data._exact import by_matrix, widen_left, widen_right, widen_tokens
from jaxcube.golden.writing.data._magnitudes import (
    Moments,
    Range,
    least_typical,
    require_clear_of_subnormals,
)
from jaxcube.golden.writing.data._random import Distribution, choice, uniform


def operand_inputs(supply: Supply, op: FlatQuant, bounds: Range | None) -> dict[str, In]:
    """x, p1 and, if the op has it, p2."""
    # A random subnormal is lost in the rounding of its sum, but edge data has no sums to hide it.
    subnormal = supply.data != "edge" or supply.allow_subnormal
    values = left = uniform(op.dtype, *(bounds or (-1, 1)), subnormal=subnormal)
    if bounds and not supply.allow_subnormal:
        _require_normal_values(op, bounds, supply.data)
    if supply.data == "exact":
        # In units of 2^-12, the absolute terms of the right product sum to less than 2^24, and
        # those of the left to about 2^22, many deviations short of it. Both results need rounding.
        values = choice((np.arange(-63, 64) / 64).astype(op.dtype))
        left = choice(np.array([-1, 1, 0][: 2 + (op.m >= 16)], op.dtype))
    partial, m, n = functools.partial, op.m, op.n

    def declared(
        what: str,
        shape: str,
        matrix: tuple[int, int],
        drawn: Distribution,
        edges: Plant,
        widen: Callable[..., None],
    ) -> In:
        exact = partial(by_matrix, shape=matrix, change=widen)
        return In(
            shape, op.dtype, file=file_name(op.dtype, what), values=Drawn(drawn, edges, exact)
        )

    tokens, rows = (partial(each, has_p2=op.has_p2) for each in (widen_tokens, widen_left))
    p2 = declared("input_kronecker_p2", "N N", (n, n), values, partial(_shift, n, 1), widen_right)
    return {
        "x": declared("input_x", "K M N", (m, n), values, _edges(op), tokens),
        "p1": declared("input_kronecker_p1", "M M", (m, m), left, partial(_shift, m, 2), rows),
        "p2": p2 if op.has_p2 else In(None),
    }


def _require_normal_values(op: FlatQuant, bounds: Range, data: str) -> None:
    x = u = y = Moments.of_uniform(op.dtype, *bounds)
    if data == "random":
        u = x.dot(x, op.n) if op.has_p2 else x
        y = x.dot(u, op.m)
    # Int4 rounds every value below a fourteenth of its token's largest to zero, flushed or not.
    least_y = least_typical(np.dtype(ml_dtypes.bfloat16)) if op.mx else 2.0**-10
    least = least_typical(op.dtype)
    for what, values, bound in (("x", x, least), ("x @ p2", u, least), ("the results", y, least_y)):
        require_clear_of_subnormals(what, values.typical, bound, "use a wider --range")


def _edges(op: FlatQuant) -> Plant:
    info = ml_dtypes.finfo(op.dtype)
    # With 7 as the largest, the quarters are ties of int4 and of FP4.
    ties = np.array([7, 2.5, -0.5, 1.5, -3.5, 0.25, -0.75, 1.25, -1.75, 5, -4.5, 6.5, -7])
    faint = np.array([2, -3.75, -2, 3.75]) * float(info.smallest_normal)
    patterns = {0: ties.astype(op.dtype), 3: zeros(op.dtype), 4: faint.astype(op.dtype)}
    # The least subnormal is the int4 code 0, flushed or not. In FP4 it would decide a zero's sign.
    least = 0.0 if op.mx else float(info.smallest_subnormal)
    few = np.array([-0.0, least, 0.0, -least]).astype(op.dtype)
    return by_row(op.m * op.n, patterns, few, huge=True)


def _shift(size: int, gain: int, values: np.ndarray, index: np.ndarray) -> None:
    """A factor that only moves and negates values, so that ties reach the quantizer as ties."""
    row, column = np.divmod(index, size)
    values[:] = (column == (row + 1) % size) * np.where(row % 3 == 1, -gain, gain)
