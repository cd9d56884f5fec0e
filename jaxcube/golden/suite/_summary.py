"""What became of each case, as values, as a table, as JSON and as JUnit XML."""

import collections
import dataclasses
import json
import re
import textwrap
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, Self
lazy from xml.etree import ElementTree

from jaxcube.golden.comparing._report import Report

_KERNEL_FAULTS = ("failed", "crashed", "timed out")
_INPUT_FAULTS = ("not served", "not checked")
_NO_CASE = "there is no case, or all are skipped"
_DETAILED = 3  # failures that are shown in full above the table
_LOG_LINES = 10
# What XML 1.0 forbids, and what a terminal would take for a command.
_UNPRINTABLE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff\ufffe\uffff]")


@dataclasses.dataclass(frozen=True)
class Outcome:
    """One case, with one kind of data.

    `status` is "written", "passed" or "skipped"; or "failed", "crashed" or "timed out", which are
    the kernel's faults; or "not served" or "not checked", which are faults of the input.
    `folder` is None if there is none, as after a pass. `log` is what the kernel printed.
    """

    name: str
    status: str
    reason: str = ""
    folder: Path | None = None
    seconds: float = 0.0
    report: Report | None = None
    log: str = ""

    @classmethod
    def of(cls, name: str, report: Report, folder: Path) -> Self:
        # The maps of mismatches are only for plots, and hundreds of them would fill the memory.
        results = tuple(dataclasses.replace(result, map=None) for result in report.results)
        report = dataclasses.replace(report, results=results)
        if report:
            return cls(name, "passed", folder=folder, report=report)
        return cls(name, "failed", next(_findings(report), ""), folder, report=report)

    def details(self) -> str:
        return str(self.report) if self.report is not None else self.reason


def _findings(report: Report) -> Iterator[str]:
    yield from report.problems
    for result in report.results:
        if result.status == "failed":
            found = (*(fault.text for fault in result.faults), *result.reasons)
            yield f"{result.name}: {found[0] if found else f'{result.mismatches} mismatches'}"


@dataclasses.dataclass(frozen=True, repr=False)
class Summary:
    """True if all went well, so that a failing `assert` shows the table.

    A summary with no case, or with only skipped ones, is false.
    """

    outcomes: tuple[Outcome, ...]

    @property
    def error(self) -> str | None:
        """One line on the faults of the input, if there are any."""
        if all(each.status == "skipped" for each in self.outcomes):
            return _NO_CASE
        if not (faulty := [each for each in self.outcomes if each.status in _INPUT_FAULTS]):
            return None
        first, *others = faulty
        more = f"; the table names {len(others)} more" if others else ""
        return _printable(_one_line(f"{first.name} was {first.status}: {first.reason}{more}"))

    @property
    def exit_status(self) -> int:
        """2 if there is an `error`, else 1 if a kernel is at fault, else 0."""
        return 2 if self.error else int(any(o.status in _KERNEL_FAULTS for o in self.outcomes))

    def __bool__(self) -> bool:
        return self.exit_status == 0

    def __repr__(self) -> str:
        failures = [each for each in self.outcomes if each.status in _KERNEL_FAULTS]
        parts = [*map(_failure, failures[:_DETAILED]), "\n".join([*self._table(), *self._totals()])]
        return _printable("\n\n".join(parts))

    def _table(self) -> Iterator[str]:
        rows = [("Case", "Result", "Seconds", "Reason")]
        rows += [
            (_one_line(each.name), each.status, f"{each.seconds:.1f}", _one_line(each.reason))
            for each in self.outcomes
        ]
        widths = [min(max(len(row[column]) for row in rows), 60) for column in (0, 1)]
        for name, status, seconds, reason in rows:
            yield f"{name:{widths[0]}}  {status:{widths[1]}}  {seconds:>7}  {reason}".rstrip()

    def _totals(self) -> Iterator[str]:
        counts = self._counts()
        yield ", ".join(f"{count} {status}" for status, count in counts.items()) or "0 cases"
        if "written" not in counts:  # writing gives no verdict on a kernel
            yield "PASSED" if self else "FAILED"

    def _counts(self) -> dict[str, int]:
        return collections.Counter(outcome.status for outcome in self.outcomes)

    def to_json(self) -> str:
        def plain(outcome: Outcome) -> dict[str, Any]:
            report = None if outcome.report is None else json.loads(outcome.report.to_json())
            folder = outcome.folder and str(outcome.folder)
            return vars(outcome) | {"folder": folder, "report": report}

        cases = list(map(plain, self.outcomes))
        return json.dumps(
            {"passed": bool(self), "counts": self._counts(), "cases": cases}, indent=2
        )

    def to_junit(self, name: str = "jaxcube") -> str:
        """A test case for each outcome. A fault of the input is an error, not a failure."""
        outcomes = self.outcomes
        if self.error == _NO_CASE:
            outcomes += (Outcome("cases", "not checked", _NO_CASE),)
        tags = dict.fromkeys(_KERNEL_FAULTS, "failure") | dict.fromkeys(_INPUT_FAULTS, "error")
        tags["skipped"] = "skipped"
        counts = collections.Counter(tags.get(outcome.status) for outcome in outcomes)
        totals = {
            "name": name,
            "tests": len(outcomes),
            "failures": counts["failure"],
            "errors": counts["error"],
            "time": f"{sum(outcome.seconds for outcome in outcomes):.3f}",
        }
        root = ElementTree.Element("testsuites", _attributes(totals))
        suite = _add(root, "testsuite", **totals, skipped=counts["skipped"])
        for each in outcomes:
            case = _add(
                suite, "testcase", classname=name, name=each.name, time=f"{each.seconds:.3f}"
            )
            if tag := tags.get(each.status):
                _add(case, tag, each.details(), message=each.reason, type=each.status)
            if each.log:
                _add(case, "system-out", each.log)
        ElementTree.indent(root)
        return ElementTree.tostring(root, "utf-8", xml_declaration=True).decode() + "\n"


def _failure(outcome: Outcome) -> str:
    lines = outcome.details().removesuffix("\nFAILED").splitlines()
    if printed := outcome.log.splitlines()[-_LOG_LINES:]:
        lines += ["the kernel's output ends with:", *(f"  {line[:200]}" for line in printed)]
    body = textwrap.indent("\n".join(lines), "  ")
    return f"{_one_line(outcome.name)} {outcome.status}, in {outcome.folder}\n{body}"


def _add(
    parent: ElementTree.Element, tag: str, text: str = "", /, **attributes: object
) -> ElementTree.Element:
    element = ElementTree.SubElement(parent, tag, _attributes(attributes))
    element.text = _printable(text) or None
    return element


def _attributes(values: dict[str, object]) -> dict[str, str]:
    return {key: _printable(str(value)) for key, value in values.items()}


def _one_line(text: str) -> str:
    return " ".join(text.splitlines())


def _printable(text: str) -> str:
    return _UNPRINTABLE.sub(lambda found: ascii(found[0])[1:-1], text.replace("\r\n", "\n"))


def reason_of(error: BaseException) -> str:
    if isinstance(error, OSError) and error.strerror:
        return f"{error.filename}: {error.strerror}" if error.filename else error.strerror
    return f"out of memory. {error}" if isinstance(error, MemoryError) else str(error)


def counted[T](cases: Sequence[T], progress: Callable[[int, int], None] | None) -> Iterator[T]:
    """The cases. `progress` hears how many are done, and how many there are."""
    for done in range(len(cases) + 1):
        if progress:
            progress(done, len(cases))
        yield from cases[done : done + 1]
