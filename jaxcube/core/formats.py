"""The cube's fractal layouts. They rearrange the last two axes."""

from typing import NamedTuple

from jax import Array

from jaxcube.core.integers import FRACTAL, ceil_div
from jaxcube.core.padding import pad_to_multiple

# A padded matrix is viewed as [fractal row, row in it, fractal column, column in it]. A format is
# an order of those axes: its first letter orders the fractals and its second their elements, Z by
# rows and N by columns.
ORDERS = {"NZ": (2, 0, 1, 3), "ZZ": (0, 2, 1, 3), "ZN": (0, 2, 3, 1), "NN": (2, 0, 3, 1)}


class Fractals(NamedTuple):
    """A format, for elements of which `c0` lie side by side."""

    name: str
    c0: int

    def view(self, rows: int, columns: int) -> tuple[int, int, int, int]:
        height, width = (FRACTAL, self.c0) if self.name[1] == "Z" else (self.c0, FRACTAL)
        return ceil_div(rows, height), height, ceil_div(columns, width), width

    def shape(self, rows: int, columns: int) -> tuple[int, ...]:
        return tuple(self.view(rows, columns)[axis] for axis in ORDERS[self.name])

    def cut(self, a: Array) -> Array:
        *lead, rows, columns = a.shape
        view = self.view(rows, columns)
        padded = pad_to_multiple(pad_to_multiple(a, view[1], -2), view[3], -1)
        return _permute(padded.reshape(*lead, *view), ORDERS[self.name])

    def join(self, fractals: Array, rows: int, columns: int) -> Array:
        view = _permute(fractals, tuple(map(ORDERS[self.name].index, range(4))))
        *lead, down, height, across, width = view.shape
        # Two steps, since JAX follows a sharded batch through only one merge at a time.
        view = view.reshape(*lead, down * height, across, width)
        return view.reshape(*lead, down * height, across * width)[..., :rows, :columns]


def _permute(a: Array, order: tuple[int, ...]) -> Array:
    lead = a.ndim - len(order)
    return a.transpose(*range(lead), *(lead + axis for axis in order))
