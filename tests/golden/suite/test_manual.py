"""docs/testing.md does what it says, from top to bottom, and so does a quantizer's whole loop."""

import os
import re
import shlex
import sys
from pathlib import Path

import numpy as np
import pytest
from typer.testing import CliRunner

from jaxcube import golden
from jaxcube.cli import app

PAGE = (Path(__file__).parents[3] / "docs/testing.md").read_text(encoding="utf-8")

OPS = """
import numpy as np
from jaxcube.golden import In, Out, op

@op(
    inputs={"x": In("R C", "float16", range=(-3, 3)), "gain": In("C", "float16", range=(1, 2))},
    outputs={"codes": Out("R C", "int8", rule="codes"), "step": Out("R", "float32", rtol=1e-3)},
    stream="R",
)
def quantize(x, gain, *, floor=1e-6):
    x = x.astype(np.float32) * gain
    step = np.abs(x).max(1) / 127 + floor
    return np.rint(x / step[:, None]), step
"""
KERNEL = """
import json, sys
import numpy as np
sizes = json.load(open("manifest.json"))["options"]
x, gain = (np.fromfile(f"input/{name}.bin", "f2").astype("f4") for name in ("x", "gain"))
rows = x.reshape(sizes["R"], -1) * gain
steps = np.float32([abs(row).max() / int(sys.argv[1]) + sizes["floor"] for row in rows])
np.nan_to_num((rows.T / steps).T.round()).astype("i1").tofile("output/codes.bin")
steps.tofile("output/step.bin")
"""


@pytest.fixture(autouse=True)
def with_this_python(monkeypatch):
    monkeypatch.setenv("PATH", os.path.dirname(sys.executable), prepend=os.pathsep)
    monkeypatch.syspath_prepend(Path.cwd())
    yield
    sys.modules.pop("ops", None)


def jaxcube(line):
    return CliRunner().invoke(app, shlex.split(line, comments=True), catch_exceptions=False)


def test_the_page():
    commands = 0
    for language, text in re.findall(r"^```(\w+)\n(.*?)^```", PAGE, re.M | re.S):
        first, *others = text.splitlines()
        if language == "console":
            result, status = (
                jaxcube(first.removeprefix("$ jaxcube")),
                re.search(r"exits (\d)", first),
            )
            assert result.exit_code == int(status[1] if status else 0), result.output
            assert set(others) - {"..."} <= set(result.stdout.splitlines()), result.stdout
            commands += 1
        elif language == "diff":
            kernel = Path("kernel.py")
            kernel.write_text(kernel.read_text().replace(first[1:], others[0][1:]))
        elif first.startswith("# "):
            Path(first[2:]).write_text(text)
        else:
            exec(text, {})
    assert commands == 5 and not os.listdir("jaxcube-test")


def test_a_quantizer_with_two_outputs():
    Path("mine.py").write_text(OPS), Path("kernel.py").write_text(KERNEL)
    golden.load_op("mine.py:quantize").write("case", R=24, C=40, floor=0.5, data="edge", seed=2)
    assert np.nanmin(np.fromfile("case/output/golden_step.bin", np.float32)) >= 0.5
    test = "test mine.py:quantize --set R=24 --set C=40 --set floor=1e-5 -- python kernel.py"
    assert jaxcube(f"{test} 127").exit_code == 0
    wrong = jaxcube(f"{test} 120")
    assert wrong.exit_code == 1 and "step: FAILED" in wrong.stdout
