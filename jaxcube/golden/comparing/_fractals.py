"""Reads a file in a cube format as the padded matrices that it holds."""

import dataclasses
import functools

import numpy as np

from jaxcube.golden.files._storage import Elements, Layout


def as_matrix(stored: Elements, format: str) -> Elements:
    return stored if format == "ND" else _Fractals(stored, format)


@dataclasses.dataclass(frozen=True)
class _Fractals:
    """A format's first letter orders the fractals and its second their elements: N by columns."""

    stored: Elements
    format: str

    @functools.cached_property
    def _sizes(self) -> tuple[int, ...]:
        """Fractals down and across, and the height and width of one."""
        shape, (outer, inner) = self.stored.layout.shape, self._steps
        return *shape[-4:-2][::outer], *shape[-2:][::inner]

    @property
    def _steps(self) -> list[int]:
        return [1 if letter == "Z" else -1 for letter in self.format]

    @functools.cached_property
    def layout(self) -> Layout:
        (down, across, height, width), own = self._sizes, self.stored.layout
        return Layout(own.dtype, (*own.shape[:-4], down * height, across * width))

    def take(self, index: np.ndarray) -> np.ndarray:
        (down, across, height, width), (outer, inner) = self._sizes, self._steps
        matrix, rest = np.divmod(index, down * height * across * width)
        band, row, strip, column = np.unravel_index(rest, (down, height, across, width))
        place = *(band, strip)[::outer], *(row, column)[::inner]
        within = np.ravel_multi_index(place, self.stored.layout.shape[-4:])
        return self.stored.take(matrix * down * height * across * width + within)

    def elements(self, start: int, stop: int) -> np.ndarray:
        down, across, height, width = self._sizes
        size = across * height * width  # of a band, which is a row of fractals
        pieces, band, end = [np.empty(0, self.layout.dtype)], start // size, -(-stop // size)
        while band < end:
            count = min(end - band, down - band % down)
            pieces.append(self._bands(band, count).reshape(-1))
            band += count
        return np.concatenate(pieces)[start % size :][: stop - start]

    def _bands(self, first: int, count: int) -> np.ndarray:
        """Some bands of one matrix, as [band, row in it, strip, column in it]."""
        down, across, height, width = self._sizes
        fractal, inner = height * width, self.stored.layout.shape[-2:]
        if self.format[0] == "Z":
            run = self.stored.elements(first * across * fractal, (first + count) * across * fractal)
            fractals = run.reshape(count, across, *inner)
        else:
            starts = ((first // down * across + n) * down + first % down for n in range(across))
            runs = [self.stored.elements(at * fractal, (at + count) * fractal) for at in starts]
            fractals = np.reshape(runs, (across, count, *inner)).swapaxes(0, 1)
        return fractals.transpose((0, 2, 1, 3) if self.format[1] == "Z" else (0, 3, 1, 2))
