"""Names the cause of a failure if one explains the output, and says where the mismatches lie."""

import contextlib
import copy
import itertools
from collections.abc import Iterable

import numpy as np

from jaxcube.golden.comparing._report import Fault
from jaxcube.golden.comparing._sides import Listing
from jaxcube.golden.comparing.diagnosis import _flat_quant, _matmul, _philox, _places, _values
from jaxcube.golden.comparing.diagnosis._evidence import Evidence
from jaxcube.golden.comparing.diagnosis._locate import locate
from jaxcube.golden.comparing.diagnosis._trial import Fit, Predict, Sample
from jaxcube.golden.comparing.rules._base import Rule

_OPS = {
    "flat-quant": _flat_quant.hypotheses,
    "matmul": _matmul.hypotheses,
    "w4a8": _matmul.hypotheses,
    "philox": _philox.hypotheses,
}
_BLOCKS = [1 << power for power in range(10)]


def diagnose(rule: Rule, evidence: Evidence, case: Listing | None) -> list[Fault]:
    # Where only the errors' bias fails, no one element is to blame.
    mismatches = evidence.sample if evidence.sample.size else rule.sample
    faults: Iterable[Fault | None] = ()
    if mismatches.size:
        cause, whole = _cause(rule, mismatches, case, [*_BLOCKS, *evidence.block_sizes])
        faults = cause, *(() if whole else locate(rule.subject.actual, evidence, bool(cause)))
    if evidence.in_guard:
        text = f"guard overwritten: {evidence.in_guard} of the zeros after the result are not zero"
        faults = *faults, Fault("overrun", text)
    return [fault for fault in faults if fault]


def diagnose_size(rule: Rule) -> list[Fault]:
    fault = _places.stored_otherwise(rule.subject, lambda golden: np.asarray(rule.allowed(golden)))
    return [fault] if fault else []


def _cause(
    rule: Rule, mismatches: np.ndarray, case: Listing | None, blocks: list[int]
) -> tuple[Fault | None, bool]:
    """The best explanation, and whether it holds for the whole output."""
    subject, layout = rule.subject, rule.subject.golden.layout
    sample = Sample.drawn(rule, mismatches, 256)
    if not sample.actual.any():
        return None, False
    own, right = _recomputed(rule, mismatches, case)
    if own and not own[0].partial:
        return own[1], True

    # A loose tolerance says nothing about how well a prediction should fit.
    noise = np.fmin(rule.allowed(sample.golden), rule.allowed(sample.actual))
    noise = np.fmin(noise, np.where(sample.error > 0, sample.error / 4, sample.step))
    sample = copy.replace(sample, noise=np.nan_to_num(noise, posinf=0))
    places = _places.true_places(subject, sample)
    moves = _places.displacements(layout, places, blocks), _places.layouts(layout, layout.size)
    general = sample.explanation(
        itertools.chain(
            _places.as_hypotheses(subject.golden, itertools.chain(*moves)),
            _values.changed_values(subject, sample),
            _values.misapplied_inputs(subject, case.inputs() if case else {}),
        )
    )
    if (
        found := general
        if general and (not general[0].partial or general[1].kind == "moved")
        else own or general
    ):
        return found[1], not found[0].partial
    fault = _values.carried_over(subject, sample, blocks, right and _matmul.bias_of(right))
    fault = fault or _places.misplaced(layout, places)
    if not fault and (found := sample.explanation(_values.changed_lines(subject, sample))):
        return found[1], False
    # With the op at hand, every rounding has been tried and has failed.
    return fault or _values.one_step_off(subject, sample, may_be_rounding=not right), False


def _recomputed(
    rule: Rule, mismatches: np.ndarray, case: Listing | None
) -> tuple[tuple[Fit, Fault] | None, Predict | None]:
    """The best of a built-in op's own hypotheses, and its right kernel if that gives the golden."""
    # An edited manifest, or one with options that are unknown here, need not fit those kernels.
    with contextlib.suppress(ValueError, TypeError, LookupError, ArithmeticError):
        if case and case.manifest.op in _OPS:
            sample, right, others = _OPS[case.manifest.op](rule, case, mismatches)
            # Zeros that were never written would fit any hypothesis that loses the values.
            if sample.actual[sample.wrong].any() and sample.is_reproduced_by(right):
                return sample.explanation(others), right
    return None, None
