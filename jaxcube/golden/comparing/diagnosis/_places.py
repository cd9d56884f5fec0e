"""Hypotheses for any op, in which the values are right and their places are not."""

import dataclasses
import math
from collections.abc import Iterator
from functools import partial

import numpy as np

from jaxcube.core.dtypes import bit_width, c0
from jaxcube.core.integers import ceil_div
from jaxcube.golden.comparing._report import Fault
from jaxcube.golden.comparing.diagnosis._locate import in_words
from jaxcube.golden.comparing.diagnosis._trial import Hypothesis, Predict, Sample
from jaxcube.golden.comparing.diagnosis._values import NIBBLES
from jaxcube.golden.comparing.rules._base import Subject
from jaxcube.golden.files._storage import Elements, Layout, RawFile, bits, wide

_REACH = 1 << 19  # elements on either side, within which a wrong value's true place is sought
_ANCHORS = 8
_RUNS = {4: 20, 8: 8, 16: 4}  # elements in a row that identify a place, by their bits
_ORDERS = {"NZ": (2, 0, 1, 3), "ZZ": (0, 2, 1, 3), "ZN": (0, 2, 3, 1), "NN": (2, 0, 3, 1)}

type Move = tuple[str, str, Predict]  # its function gives the index that each value belongs to


def as_hypotheses(golden: Elements, moves: Iterator[Move]) -> Iterator[Hypothesis]:
    """What belongs nowhere, such as padding, is taken to be zero."""

    def predict(source: Predict, index: np.ndarray) -> np.ndarray:
        there = source(index)
        known = (there >= 0) & (there < golden.layout.size)
        return np.where(known, wide(golden.take(there * known)), 0)

    return (Hypothesis(kind, text, partial(predict, source)) for kind, text, source in moves)


def layouts(layout: Layout, size: int) -> Iterator[Move]:
    """Other ways to store the tensor in `size` elements."""
    if len(layout.shape) > 1 and not layout.guard:
        rows, columns = layout.shape[-2:]
        text = "transposed result: the last two axes are exchanged"
        if size == layout.size:
            yield "transposed", text, partial(_permuted, (rows, columns), (1, 0))
        for name, text, view in fractal_views(layout):
            if size == layout.size // (rows * columns) * math.prod(view):
                text = f"{name} result: the output is stored in {text}, the golden as ND"
                yield "nz", text, partial(_unfolded, layout, view, _ORDERS[name])
            if size == layout.size and math.prod(view) == rows * columns:
                text = f"ND result: the output is stored row by row, the golden as {name}"
                yield "nz", text, partial(folded, view, name)
    if size != layout.size:
        return
    width = layout.shape[-1]

    def within_rows(mask: int, index: np.ndarray) -> np.ndarray:
        column = index % width ^ mask
        return np.where(column < width, index - index % width + column, -1)

    if layout.packed:
        yield "nibbles", NIBBLES, partial(within_rows, 1)
    for group in (2, 4, 8, 16, 32, 64):
        text = f"wrong order: each group of {group} elements is reversed"
        yield "moved", text, partial(within_rows, group - 1)
        text = f"wrong order: the halves of each group of {2 * group} elements are exchanged"
        yield "moved", text, partial(within_rows, group)
    for length in {width, math.prod(layout.shape[1:])}:
        if length % 2 == 0:
            text = f"wrong order: the two halves of every {length} elements are interleaved"
            yield "moved", text, partial(_permuted, (2, length // 2), (1, 0))
            text = f"wrong order: of every {length} elements, the even ones come first"
            yield "moved", text, partial(_permuted, (length // 2, 2), (1, 0))


def fractal_views(layout: Layout) -> Iterator[tuple[str, str, tuple[int, ...]]]:
    """Each cube format, with the padded matrix as [band, row in it, strip, column in it]."""
    rows, columns = layout.shape[-2:]
    for name in _ORDERS:
        for side in dict.fromkeys((16, c0(layout.dtype))):
            height, width = (16, side) if name[1] == "Z" else (side, 16)
            view = ceil_div(rows, height), height, ceil_div(columns, width), width
            yield name, f"{height}x{width} fractals", view


def folded(view: tuple[int, ...], name: str, index: np.ndarray) -> np.ndarray:
    """Where that format stores an element of the padded matrix."""
    order = _ORDERS[name]
    return _permuted(tuple(view[axis] for axis in order), tuple(np.argsort(order)), index)


def _permuted(shape: tuple[int, ...], order: tuple[int, ...], index: np.ndarray) -> np.ndarray:
    """The former index of an element, once tensors of `shape` have their axes in `order`."""
    within = index % math.prod(shape)
    place = np.unravel_index(within, [shape[axis] for axis in order])
    return index - within + np.ravel_multi_index([place[at] for at in np.argsort(order)], shape)


def _unfolded(
    layout: Layout, view: tuple[int, ...], order: tuple[int, ...], index: np.ndarray
) -> np.ndarray:
    (rows, columns), padded = layout.shape[-2:], (view[0] * view[1], view[2] * view[3])
    matrix, within = np.divmod(_permuted(view, order, index), math.prod(padded))
    row, column = np.divmod(within, padded[1])
    return np.where((row < rows) & (column < columns), (matrix * rows + row) * columns + column, -1)


def stored_otherwise(subject: Subject, room: Predict) -> Fault | None:
    """A file of the wrong size may hold the result in fractals or in padded rows."""
    actual, layout = subject.actual, subject.golden.layout
    if not (isinstance(actual, RawFile) and actual.path.is_file()):
        return None
    size = (actual.path.stat().st_size - actual.offset) * 8 // bit_width(actual.layout.dtype)
    rows, columns = layout.matrix
    moves = list(layouts(layout, size)) if size != layout.size else []
    if size % rows == 0 and size // rows > columns > 1:
        moves.append(_written_with_pitch(layout, size // rows))
    flat = dataclasses.replace(actual, layout=Layout(actual.layout.dtype, (size,)))
    index = np.random.default_rng(0).choice(size, min(size, 512), replace=False)
    for kind, text, source in moves:
        there = source(index)
        got = wide(flat.take(index[there >= 0]))
        expected = wide(subject.golden.take(there[there >= 0]))
        if np.unique(expected).size > 2 and np.mean(abs(got - expected) <= room(expected)) > 0.95:
            return Fault(kind, text)
    return None


def _written_with_pitch(layout: Layout, pitch: int) -> Move:
    rows, columns = layout.matrix

    def source(index: np.ndarray) -> np.ndarray:
        row = np.minimum(index // pitch, rows - 1)
        return np.where(index - row * pitch < columns, index + row * (columns - pitch), -1)

    text = f"wrong stride: the output's rows start {pitch} elements apart, not {columns}"
    return "stride", text, source


def true_places(subject: Subject, sample: Sample) -> dict[int, int | None]:
    """For a few wrong elements, where the golden has the run of values that starts there."""
    actual, golden, found = subject.actual, subject.golden, dict[int, int | None]()
    size, dtype = golden.layout.size, golden.layout.dtype
    length, wrong = _RUNS.get(bit_width(dtype), 3), np.flatnonzero(sample.wrong)
    noise = np.broadcast_to(sample.noise, sample.index.shape)
    for pick in np.random.default_rng(0).permutation(wrong)[:_ANCHORS] if size > length else ():
        at = min(int(sample.index[pick]), size - length)
        run, start = actual.elements(at, at + length).astype(dtype), max(at - _REACH, 0)
        if len(found) >= _ANCHORS // 2 and set(found.values()) == {None}:
            break
        found[at] = None
        if np.unique(bits(run)).size < 3:
            continue
        near = golden.elements(start, min(at + _REACH, size))
        places: np.ndarray | slice = slice(near.size - length + 1)
        for offset, value in enumerate(run):
            values = near[offset:][places]
            if dtype.kind == "f" and dtype.itemsize > 2:
                same = np.abs(values - value) <= noise[pick]
            else:
                same = bits(values) == bits(run)[offset]
            places = np.flatnonzero(same) if isinstance(places, slice) else places[same]
        matches = start + np.asarray(places)
        if matches.size == 1 and matches[0] != at:
            found[at] = int(matches[0])
    return found


def displacements(
    layout: Layout, places: dict[int, int | None], blocks: list[int]
) -> Iterator[Move]:
    """The shifts, strides and repetitions that would take values from those places."""
    rows, columns = layout.matrix
    pairs = [(at, source) for at, source in places.items() if source is not None]
    shifts = [source - at for at, source in pairs]
    beyond_reach = [-size * columns for size in blocks if _REACH < size * columns < layout.size]
    for shift in dict.fromkeys([*sorted(shifts, key=abs), -1, 1, *beyond_reach]):
        side = "earlier" if shift < 0 else "later"
        text = f"shifted or stale data: the values belong {in_words(layout, abs(shift))} {side}"
        yield "moved", text, partial(lambda by, index: (index + by) % (rows * columns), shift)
    for period in {math.gcd(*shifts), *(size * columns for size in blocks)} - {0}:
        text = f"repeated data: the output repeats its first {in_words(layout, period)}"
        yield "moved", text, partial(lambda n, index: index % n, period)
    for period in {math.gcd(*shifts), *blocks} & set(range(1, min(columns, _REACH))):
        text = f"repeated data: each row repeats its first {period} elements"
        yield "moved", text, partial(lambda n, i: i - i % columns + i % columns % n, period)
    for at, source in pairs if columns > 1 else ():
        row = source // columns
        if row and (at - source) % row == 0 and (pitch := columns + (at - source) // row) > 0:
            yield _written_with_pitch(layout, pitch)
        if (row := at // columns) and (source - at) % row == 0:
            more = (source - at) // row
            text = f"wrong stride: rows are read {columns + more} elements apart, not {columns}"
            yield "stride", text, partial(lambda n, index: index + index // columns * n, more)


def misplaced(layout: Layout, places: dict[int, int | None]) -> Fault | None:
    """No one rule gives the places, but nearly every wrong value belongs somewhere else."""
    pairs = sorted((at, source) for at, source in places.items() if source is not None)
    if len(pairs) < 4 or 4 * len(pairs) < 3 * len(places):
        return None
    examples = (
        f"{list(layout.coordinate(at))} holds the value of {list(layout.coordinate(source))}"
        for at, source in (pairs[0], pairs[-1])
    )
    return Fault("moved", f"right values in wrong places: {', and '.join(examples)}")
