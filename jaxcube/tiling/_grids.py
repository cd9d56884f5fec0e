"""Ways to share a product among the cores."""

import math

import numpy as np

from jaxcube.core.integers import FRACTAL, ceil_div, round_up
from jaxcube.tiling._cost import turns
from jaxcube.tiling._request import Request
from jaxcube.tiling._table import SHARES, Table, cross, select

_MOST_GRIDS = 48
_MOST_CUTS = 64  # the cores of the largest real chip
# Rough times, in units of that of reading one element.
_MULTIPLY_ADDS_A_READ, _READS_A_WRITE = 85, 2


def core_grids(request: Request) -> Table:
    """The shares, and the cores that they use, which leave the busiest core the least to do."""
    cores, extents = request.problem.cores, request.extents
    most_shares = float(cores)
    if request.problem.caller_loops:
        most_shares *= math.prod(map(ceil_div, extents, (b.high for b in request.shares)))
    cuts = np.arange(1, min(cores, _MOST_CUTS) + 1)
    cuts = np.concatenate([cuts, cores // cuts])  # with more cores, one axis may take the rest

    table: Table = {"shares": np.ones(1)}
    for name, extent, bounds in zip(SHARES, extents, request.shares, strict=True):
        even = ceil_div(extent, cuts)
        on_fractals = np.minimum(round_up(even, FRACTAL), extent)
        sizes = sorted({*bounds.clip(np.concatenate([even, on_fractals])).tolist()})
        table, size = cross(table, np.array(sizes))
        table |= {name: size, "shares": table["shares"] * ceil_div(extent, size)}
        table = select(table, table["shares"] <= most_shares)

    shares = table.pop("shares")
    table["used_core_num"] = used = np.minimum(shares, cores).astype(np.int64)
    m, n, k = (table[name].astype(float) for name in SHARES)
    one_share = k * (m + n) + m * n * (k / _MULTIPLY_ADDS_A_READ + _READS_A_WRITE)
    burden = one_share * turns(shares, used, request.problem)
    return select(table, np.argsort(burden, kind="stable")[:_MOST_GRIDS])
