"""The C++ examples are right, and `compare` finds the bugs that are planted in them."""

import functools
import re
import shutil

import pytest

from tests.golden.comparing.planted import BUGS, EXAMPLES, LATER, build

pytestmark = pytest.mark.skipif(not shutil.which("c++"), reason="there is no C++ compiler")

ALL = {op: BUGS[op] | LATER[op] for op in BUGS}
PLACES = {"tail", "region", "cores", "tiles", "fill", "steps"}  # kinds that claim no cause


@pytest.fixture(scope="module")
def kernel(tmp_path_factory):
    return functools.cache(lambda op: build(op, ALL[op], tmp_path_factory.mktemp(op)))


@pytest.mark.parametrize("op", ALL)
def test_the_example_passes(kernel, op):
    for data in ("random", "exact", "edge"):
        assert kernel(op)(None, data), data


@pytest.mark.parametrize(("op", "name"), [(op, name) for op in ALL for name in ALL[op]])
def test_a_planted_bug_is_found_and_no_other_is_named(kernel, op, name):
    bug = ALL[op][name]
    report = kernel(op)(name, bug.data)
    faults = [fault for result in report.results for fault in result.faults]
    true = [fault for fault in faults if bug.truth and re.search(bug.truth, fault.text)]
    assert not report and bool(true) == bool(bug.truth), report
    assert all(fault in true or fault.kind in PLACES for fault in faults), report


def test_the_manual_shows_the_real_report(kernel):
    page = (EXAMPLES.parent / "docs/compare.md").read_text(encoding="utf-8")
    right, wrong = re.search(r"```diff\n-(.*)\n\+(.*)\n```", page).groups()
    assert right.replace(*ALL["flat_quant"]["p1 transposed"][:2]) == wrong
    assert f"```text\n{kernel('flat_quant')('p1 transposed', 'exact', show=2)}\n```" in page
