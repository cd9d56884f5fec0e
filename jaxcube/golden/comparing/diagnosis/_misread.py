"""Finds an input that a kernel has misread, such as a factor that it took to be transposed.

That spoils every value, so the golden says nothing about it. Instead a corner of the result is
estimated from the inputs under each reading, and set beside the output.
"""

import math
from pathlib import Path

import numpy as np

from jaxcube.core.integers import ceil_div
from jaxcube.golden.comparing._report import Fault
from jaxcube.golden.files._manifest import Manifest, size_flaw
from jaxcube.golden.files._storage import Elements, Layout, RawFile, nibbles, wide

_CORNER = 16  # tokens, or rows and columns
_LONGEST_SUM = 1 << 16
_RIGHTLY = "as they are"

Estimates = dict[str, np.ndarray]  # by reading; each is right but for a constant factor


@np.errstate(all="ignore")
def misread_input(folder: Path, manifest: Manifest, actual: Elements) -> tuple[Fault, ...]:
    inputs = [RawFile(folder / f.path, f.numeric) for f in manifest.files if f.role == "input"]
    if not isinstance(actual, RawFile) or any(size_flaw(file.path, file.layout) for file in inputs):
        return ()
    try:
        reading = _likeliest_reading(manifest, inputs, actual)
    except ValueError:  # the shapes of an edited manifest need not agree
        return ()
    return (Fault("misread", f"misread input: the output fits {reading}"),) if reading else ()


def _likeliest_reading(manifest: Manifest, inputs: list[RawFile], actual: RawFile) -> str | None:
    if manifest.op == "flat-quant" and actual.layout.dtype.name != "float8_e8m0fnu":
        x, p1, p2, *_ = inputs
        estimates = _flat_quant(x, p1, None if manifest.options.get("no_p2") else p2, actual)
        return _best_fit(estimates, actual.elements(0, estimates[_RIGHTLY].size))
    if manifest.op in ("matmul", "w4a8"):
        a, b, *_ = inputs
        transpose_a, transpose_b = (bool(manifest.options.get(f"transpose_{n}")) for n in "ab")
        if a.layout.matrix[not transpose_a] <= _LONGEST_SUM:
            corner = actual.read_block(
                *(range(min(size, _CORNER)) for size in actual.layout.matrix)
            )
            return _best_fit(_product(a, b, transpose_a, not transpose_b), corner)
    return None


def _flat_quant(x: RawFile, p1: RawFile, p2: RawFile | None, actual: RawFile) -> Estimates:
    tokens, m, n = x.layout.shape
    values = wide(x.elements(0, min(tokens, _CORNER) * m * n)).reshape(-1, m, n)
    left, right = wide(p1.read_all()), wide(p2.read_all()) if p2 else np.eye(n)
    results = {
        _RIGHTLY: left @ values @ right,
        "p1 transposed": left.T @ values @ right,
        "p2 transposed": left @ values @ right.T,
        "both factors transposed": left.T @ values @ right.T,
    }
    peaks = {reading: np.abs(y).max((1, 2), keepdims=True) for reading, y in results.items()}
    return {r: y / peaks[r] for r, y in results.items()} if actual.layout.packed else peaks


def _product(a: RawFile, b: RawFile, a_by_columns: bool, b_by_columns: bool) -> Estimates:
    left, right = _vectors(a, a_by_columns), _vectors(b, b_by_columns)
    readings = {_RIGHTLY: (left, right)}
    if other := _transposed(a):
        readings["A read as if it were transposed"] = _vectors(other, not a_by_columns), right
    if other := _transposed(b):
        readings["B read as if it were transposed"] = left, _vectors(other, not b_by_columns)
    if b.layout.packed:
        readings["B's nibbles swapped"] = left, _vectors(b, b_by_columns, swapped=True)
        readings["B's codes read as unsigned"] = left, right % 16
    k = left.shape[1]
    for kept in {k - k % 2**power for power in range(3, 11)} - {0, k}:
        readings[f"the last {k - kept} of K left out"] = left[:, :kept], right[:, :kept]
    return {reading: rows @ columns.T for reading, (rows, columns) in readings.items()}


def _transposed(file: RawFile) -> RawFile | None:
    """The same bytes under the reversed shape, unless its padding would need more of them."""
    layout = Layout(file.layout.dtype, file.layout.shape[::-1])
    return RawFile(file.path, layout) if layout.nbytes <= file.layout.nbytes else None


def _vectors(file: RawFile, by_columns: bool, swapped: bool = False) -> np.ndarray:
    """The first few rows of a stored matrix, or its first few columns as rows."""
    (height, width), packed = file.layout.shape, file.layout.packed
    height, width = (height, min(width, _CORNER)) if by_columns else (min(height, _CORNER), width)
    block = file.read_block(range(height), range(ceil_div(width, 1 + packed)))
    if packed:
        block = nibbles(block << 4 | block >> 4 if swapped else block).view(file.layout.dtype)
    return wide(block[:, :width].T if by_columns else block[:, :width])


def _best_fit(estimates: Estimates, output: np.ndarray) -> str | None:
    """The reading that fits `output` better than the right one, far beyond chance."""
    output = wide(output).reshape(-1)
    table = np.stack([estimate.reshape(-1) for estimate in estimates.values()])
    usable = np.isfinite(table).all(axis=0) & np.isfinite(output) & (output != 0)
    table, output = table[:, usable], output[usable]
    if output.size < 4:
        return None
    fit = np.square(table @ output) / (np.square(table).sum(axis=1) * (output @ output))
    misfit = np.maximum(1 - np.nan_to_num(fit), 1e-12)
    best = int(misfit.argmin())
    gain = math.log(misfit[0] / misfit[best])
    return list(estimates)[best] if gain > math.log(4) and gain * (output.size - 1) > 25 else None
