"""Looks over a case's finished files, and refuses a golden that could not judge a kernel."""

from collections.abc import Mapping
from typing import NamedTuple

import ml_dtypes
import numpy as np

from jaxcube.golden.files._storage import WINDOW, RawFile, bits, is_float, limits, spans
from jaxcube.golden.writing._blocks import Files
from jaxcube.golden.writing._job import Job, remarks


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


def vet(job: Job, files: Files, found: Mapping[str, Census]) -> None:
    """`found` has the census of each golden."""
    options, outputs = job.options, [each for each in job.outputs if each.name in job.computed]
    for output in outputs:
        dtype, counts = files[output.golden].layout.dtype, found[output.golden]
        clips = options.get("saturate") or not is_float(dtype)
        spoilt = counts.non_finite + counts.at_limit * bool(clips) >= job.computed[output.name]
        if spoilt and not options.get("allow_non_finite"):
            where = f" in {output.name}" * (len(outputs) > 1)
            outcome = f"all results{where} {'saturate' if clips else 'are infinite or NaN'}"
            if not any(census(files[each.path]).non_finite for each in job.inputs):
                raise ValueError(
                    f"the inputs are finite, but {outcome}, so a kernel that reads nothing "
                    f"could pass: {job.remedy}, or pass --allow-non-finite"
                )
            remarks.warning("This case tests little, since %s.", outcome)
        drawn = not (options.get("allow_subnormal") or "inputs" in options)
        if drawn and counts.subnormal and output.rule == "exact":
            remedy = (
                "a scale of 2^-14 = 6.104e-05 or more" if "scale" in options else "a wider range"
            )
            raise ValueError(
                f"{counts.subnormal} results are subnormal in {dtype} and must match exactly, but "
                f"whether the chip flushes subnormals is unknown: use {remedy}, or pass "
                "--allow-subnormal"
            )
    if outputs and "inputs" in options and not options.get("allow_subnormal"):
        _remark_on_subnormals(job, files, {o.golden: found[o.golden].subnormal for o in outputs})


def _remark_on_subnormals(job: Job, files: Files, goldens: dict[str, int]) -> None:
    """The user's values are theirs to choose, so they are not refused."""
    counts = {each.path: census(files[each.path]).subnormal for each in job.inputs if each.origin}
    if places := [f"{count} in {path}" for path, count in (counts | goldens).items() if count]:
        remarks.warning(
            "Some values are subnormal: %s. Whether the chip flushes them is unknown, so a correct "
            "kernel may differ where they decide a result.",
            ", ".join(places),
        )
