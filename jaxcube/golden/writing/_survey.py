"""Looks over a case's finished files, and refuses a golden that could not judge a kernel."""

from typing import NamedTuple

import ml_dtypes
import numpy as np

from jaxcube.golden.files._storage import WINDOW, RawFile, bits, is_float, spans
from jaxcube.golden.writing._case import Case, Files, remarks
from jaxcube.golden.writing.data._random import limits


class Census(NamedTuple):
    """How many elements of a file are of each kind."""

    non_finite: int = 0
    subnormal: int = 0
    at_limit: int = 0


def census(file: RawFile) -> Census:
    dtype, counts = file.layout.dtype, np.zeros(3, np.int64)
    if file.layout.packed or not (is_float(dtype) or dtype.itemsize == 1):
        return Census()
    for span in spans(file.layout.units, WINDOW):
        counts += [np.count_nonzero(kind) for kind in _kinds(file.read(span.start, span.stop))]
    return Census(*counts.tolist())


def _kinds(values: np.ndarray) -> tuple[np.ndarray | bool, ...]:
    if not is_float(values.dtype):
        least, most = limits(values.dtype)
        return False, False, (values == most) | (values == (least or most))
    info = ml_dtypes.finfo(values.dtype)
    if values.itemsize == 1:  # each of these types has its own codes for NaN and infinity
        return ~np.isfinite(values), False, np.abs(values) == info.max
    infinity = ((1 << info.nexp) - 1) << info.nmant
    size = bits(values) & (1 << info.nexp + info.nmant) - 1
    return size >= infinity, size - 1 < (1 << info.nmant) - 1, size == infinity - 1


def vet(case: Case, files: Files, found: Census) -> None:
    """`found` is the census of the golden of the case's first output."""
    if case.results is None:
        return
    options, (count, remedy) = case.options, case.results
    golden = files[case.outputs[0].golden].layout.dtype
    clips = options.get("saturate") or not is_float(golden)
    if (
        found.non_finite + found.at_limit * bool(clips) >= count
        and not options.get("allow_non_finite")
        and not any(census(files[each.path]).non_finite for each in case.inputs)
    ):
        outcome = "saturate" if clips else "are infinite or NaN"
        raise ValueError(
            f"the inputs are finite, but all results {outcome}, so a kernel that reads nothing "
            f"could pass: {remedy}, or pass --allow-non-finite"
        )
    if options.get("allow_subnormal"):
        return
    if "inputs" in options:
        _remark_on_subnormals(case, files, found)
    elif found.subnormal and case.outputs[0].rule == "exact":
        raise ValueError(
            f"{found.subnormal} results are subnormal in {golden} and must match exactly, but "
            "whether the chip flushes subnormals is unknown: use a scale of 2^-14 = 6.104e-05 or "
            "more, or pass --allow-subnormal"
        )


def _remark_on_subnormals(case: Case, files: Files, found: Census) -> None:
    """The user's values are theirs to choose, so they are not refused."""
    counts = {each.path: census(files[each.path]).subnormal for each in case.inputs if each.origin}
    counts[case.outputs[0].golden] = found.subnormal
    if places := [f"{count} in {path}" for path, count in counts.items() if count]:
        remarks.warning(
            "Some values are subnormal: %s. Whether the chip flushes them is unknown, so a correct "
            "kernel may differ where they decide a result.",
            ", ".join(places),
        )
