"""The verdict of a comparison, as values, as text and as JSON."""

import dataclasses
import json
import math
from collections.abc import Iterator
from typing import Any

from jaxcube.golden.comparing.diagnosis._evidence import Tally


@dataclasses.dataclass(frozen=True)
class Mismatch:
    coordinate: tuple[int, ...]
    actual: float
    golden: float

    def __str__(self) -> str:
        actual, golden = (
            f"{value:.9g}" if isinstance(value, float) else value
            for value in (self.actual, self.golden)
        )
        return f"{list(self.coordinate)}: got {actual}, expected {golden}"


@dataclasses.dataclass(frozen=True)
class Fault:
    """A likely cause of a failure. docs/compare.md lists each `kind`."""

    kind: str
    text: str


@dataclasses.dataclass(frozen=True)
class Result:
    """One output. `status` is "passed", "failed" or "not checked", and `reasons` say why.

    `differing` elements are not the golden's; `mismatches` also break the rule. `non_finite`
    counts the differences with a NaN or an infinity, which the error figures leave out.
    """

    name: str
    status: str
    reasons: tuple[str, ...] = ()
    faults: tuple[Fault, ...] = ()
    rule: str = ""
    elements: int = 0
    differing: int = 0
    mismatches: int = 0
    non_finite: int = 0
    max_absolute_error: float = 0.0
    max_relative_error: float = 0.0
    mean_relative_error: float = 0.0
    rms_error: float = 0.0
    first: tuple[Mismatch, ...] = ()
    worst: Mismatch | None = None
    map: Tally | None = dataclasses.field(default=None, repr=False, compare=False)

    def lines(self) -> Iterator[str]:
        status = self.status.upper() if self.status == "failed" else self.status
        yield f"{self.name}: {status}" + (f", by the rule {self.rule}" if self.rule else "")
        yield from (f"  {reason}" for reason in self.reasons)
        yield from (f"  fault: {fault.text}" for fault in self.faults)
        if self.elements:
            yield (
                f"  {self.elements} elements, {self.differing} differ "
                f"({self.non_finite} by a NaN or an infinity), {self.mismatches} mismatch"
            )
        if self.worst:
            line = f"  error: max {self.max_absolute_error:.3g}, rms {self.rms_error:.3g}"
            relative = f"max {self.max_relative_error:.3g}, mean {self.mean_relative_error:.3g}"
            yield f"{line}; relative: {relative}" if isinstance(self.worst.golden, float) else line
            yield f"  largest at {self.worst}"
        if self.first:
            yield "  first mismatches:"
            yield from (f"    {mismatch}" for mismatch in self.first)


@dataclasses.dataclass(frozen=True, repr=False)
class Report:
    """True if everything passed, so that `assert compare(...)` shows the whole report.

    `problems` concern the folder itself, such as a golden whose checksum is off.
    """

    results: tuple[Result, ...]
    problems: tuple[str, ...] = ()

    @property
    def passed(self) -> bool:
        statuses = {result.status for result in self.results}
        return not self.problems and "passed" in statuses and "failed" not in statuses

    def __bool__(self) -> bool:
        return self.passed

    def __repr__(self) -> str:
        lines = [*self.problems, *(line for result in self.results for line in result.lines())]
        return "\n".join([*lines, "PASSED" if self.passed else "FAILED"])

    def to_json(self) -> str:
        """Strict JSON: NaN and the infinities are the strings "nan", "inf" and "-inf"."""
        return json.dumps({"passed": self.passed, **_plain(self)}, indent=2, allow_nan=False)


def _plain(value: Any) -> Any:
    if dataclasses.is_dataclass(value):
        shown = [field.name for field in dataclasses.fields(value) if field.repr]
        return {name: _plain(getattr(value, name)) for name in shown}
    if isinstance(value, tuple):
        return [_plain(item) for item in value]
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value
