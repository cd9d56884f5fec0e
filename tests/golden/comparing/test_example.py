"""The C++ example is right, and `compare` names each bug that is planted in it."""

import re
import shutil
import subprocess
from pathlib import Path

import pytest

from jaxcube import golden

ROOT = Path(__file__).parents[3]
SOURCE = (ROOT / "examples/flat_quant_kernel.cpp").read_text()
PAGE = (ROOT / "docs/compare.md").read_text(encoding="utf-8")
COMPILER = shutil.which("c++")
RIGHT, WRONG = re.search(r"```diff\n-(.*)\n\+(.*)\n```", PAGE).groups()
# The kind of fault, with the right code and the wrong code.
BUGS = {
    "misread": (RIGHT.strip(" ;").partition("+= ")[2], WRONG.strip(" ;").partition("+= ")[2]),
    "nibbles": ("i % 2 ? 4 : 0", "i % 2 ? 0 : 4"),
    "tail": ("k < K", "k < K / 8 * 8"),
    "rounding": (
        "std::rint(half(y[i] * (7 / tiling.clipRatio / peak)))",
        "std::round(half(y[i] * (7 / peak)))",
    ),
}

pytestmark = pytest.mark.skipif(not COMPILER, reason="there is no C++ compiler")


@pytest.fixture(scope="module")
def kernel(tmp_path_factory):
    """One build serves all: the environment chooses the bug."""
    folder, source = tmp_path_factory.mktemp("kernel"), SOURCE
    for kind, (right, wrong) in BUGS.items():
        assert source.count(right) == 1
        source = source.replace(right, f'(bug == "{kind}" ? {wrong} : {right})')
    source = source.replace("int main(", 'const std::string bug = std::getenv("BUG");\nint main(')
    (folder / "kernel.cpp").write_text(source)
    subprocess.run([COMPILER, "-std=c++17", "kernel.cpp", "-o", "kernel"], cwd=folder, check=True)
    return lambda case, bug="": subprocess.run(
        [folder / "kernel", case], env={"BUG": bug}, check=True
    )


@pytest.mark.parametrize("data", ["random", "exact", "edge"])
def test_the_example_passes(kernel, tmp_path, data):
    golden.flat_quant(tmp_path, shape=(20, 16, 32), data=data, clip_ratio=0.9)
    kernel(tmp_path)
    assert [result.status for result in golden.compare(tmp_path).results] == ["passed"] * 2


@pytest.mark.parametrize("kind", BUGS)
def test_a_planted_bug_is_named(kernel, tmp_path, kind):
    golden.flat_quant(tmp_path, shape=(20, 16, 32), data="edge" if kind == "rounding" else "exact")
    kernel(tmp_path, kind)
    report = golden.compare(tmp_path, show=2)
    assert not report and report.results[1].faults[0].kind == kind
    assert kind != "misread" or f"```text\n{report}\n```" in PAGE
