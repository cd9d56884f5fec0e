"""One pass over an output and its golden, ending in a `Result`."""

import numpy as np

from jaxcube.golden._arguments import Block
from jaxcube.golden.comparing._differences import Errors
from jaxcube.golden.comparing._report import Mismatch, Result
from jaxcube.golden.comparing._sides import Listing, wrong_size
from jaxcube.golden.comparing.diagnosis._diagnose import diagnose, diagnose_size
from jaxcube.golden.comparing.diagnosis._evidence import Evidence
from jaxcube.golden.comparing.rules._base import Rule, Subject
from jaxcube.golden.files._storage import WINDOW, is_float, spans, wide


@np.errstate(all="ignore")  # NaNs and infinities are data here
def judge(
    name: str, rule: Rule, tile: Block, core: Block, show: int, case: Listing | None = None
) -> Result:
    actual, golden = rule.subject.actual, rule.subject.golden
    for source in (golden, rule.subject.benchmark):
        if flaw := wrong_size(source):
            return Result(name, "failed", (flaw,))
    if flaw := wrong_size(actual):
        return Result(name, "failed", (flaw,), tuple(diagnose_size(rule)))

    # Once glibc has freed a block this large, it keeps the memory of one window for the next.
    # Until then it hands that back each time, and the page faults make a pass five times as slow.
    np.empty(30 << 20, np.uint8)
    errors, evidence = Errors(golden.layout.size), Evidence(actual.layout, tile, core, show)
    for window in spans(errors.count, max(WINDOW // rule.step, 1) * rule.step):
        found = rule.differences(window)
        errors.add(found)
        evidence.add(found.index[rule.mismatches(found)])
    evidence.add(rule.late_mismatches())
    reasons = rule.objections(errors, evidence.count)
    return Result(
        name,
        "failed" if reasons else "passed",
        tuple(reasons),
        tuple(diagnose(rule, evidence, case)) if reasons else (),
        rule=str(rule),
        elements=errors.count,
        differing=errors.differing,
        mismatches=evidence.count,
        non_finite=errors.non_finite,
        max_absolute_error=errors.max_absolute,
        max_relative_error=errors.max_relative,
        mean_relative_error=errors.mean_relative,
        rms_error=errors.rms,
        first=_mismatches(rule.subject, evidence.first[:show]),
        worst=next(iter(_mismatches(rule.subject, errors.worst)), None),
        map=evidence.map,
    )


def _mismatches(subject: Subject, index: np.ndarray) -> tuple[Mismatch, ...]:
    sides = (source.take(index) for source in (subject.actual, subject.golden))
    values = ((wide(side) if is_float(side.dtype) else side).tolist() for side in sides)
    places = map(subject.golden.layout.coordinate, index.tolist())
    return tuple(map(Mismatch, places, *values, strict=True))
