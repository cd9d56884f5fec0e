"""Each kind of fault, in a real output: the command exits 1 and names it."""

import json
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
from typer.testing import CliRunner

from jaxcube import golden
from jaxcube.cli import app
from tests.golden.files import load, packed, run_perfect_kernel

CASES = {
    "matmul": lambda folder: golden.matmul(folder, m=256, n=512, k=32),
    "flat-quant": lambda folder: golden.flat_quant(folder, shape=(64, 32, 32)),
    "philox": golden.philox,
}


def assign(where, value):
    def corrupt(result):
        result[where] = value
        return result

    return corrupt


def compare(*arguments):
    return CliRunner().invoke(app, ["compare", *map(str, arguments)])


@pytest.mark.parametrize(
    ("op", "corrupt", "kind", "words"),
    [
        ("flat-quant", lambda q: q.reshape(-1, 2)[:, ::-1], "nibbles", "swapped nibbles"),
        ("flat-quant", lambda q: q.transpose(0, 2, 1), "transposed", "transposed"),
        ("flat-quant", assign(np.s_[60:], 0), "tail", "unwritten tail: from [60, 0, 0]"),
        ("flat-quant", assign(np.s_[8:12], 7), "cores", "1 of 16 cores: 2"),
        ("matmul", lambda c: c.T, "transposed", "transposed"),
        ("matmul", lambda c: c.reshape(256, 32, 16).transpose(1, 0, 2), "nz", "NZ result"),
        ("matmul", assign(np.s_[200:], np.nan), "tail", "unwritten tail: from [200, 0]"),
        ("matmul", lambda c: c * np.float16(0.5), "factor", "0.5 times the golden"),
        ("matmul", assign(np.s_[16:32, 48:64], 99), "tiles", "tiles of 16x16: [16:32, 48:64]"),
        ("philox", assign(np.s_[31, 28:], 0), "tail", "unwritten tail: from [31, 28]"),
    ],
)
def test_faults_are_named(tmp_path, op, corrupt, kind, words):
    manifest = CASES[op](tmp_path)
    run_perfect_kernel(tmp_path, manifest)
    assert compare(tmp_path).exit_code == 0
    output = manifest.outputs[-1]
    wrong = corrupt(load(tmp_path, manifest, output.golden))
    with open(tmp_path / output.path, "r+b") as file:
        file.write((packed(wrong) if op == "flat-quant" else wrong).tobytes())
    result = compare(tmp_path)
    assert result.exit_code == 1 and words in result.stdout
    report = json.loads(compare(tmp_path, "--json").stdout)
    assert not report["passed"]
    assert kind in [fault["kind"] for fault in report["results"][-1]["faults"]]


def test_an_overrun_into_the_guard(tmp_path):
    run_perfect_kernel(tmp_path, golden.philox(tmp_path))
    with open(tmp_path / "output/output.bin", "r+b") as file:
        file.seek(4096)
        file.write(b"\1" * 32)
    result = compare(tmp_path)
    assert result.exit_code == 1 and "guard overwritten: 8 of" in result.stdout


@pytest.fixture
def pair(tmp_path):
    paths = tmp_path / "[red]结果 $1$.bin", tmp_path / "golden.bin"
    values = np.ones((64, 64), np.float16)
    values.tofile(paths[1])
    assign(np.s_[3, 4], 1.25)(values).tofile(paths[0])
    return *paths, "--dtype", "Half", "--shape", "64x64"


def test_two_files(pair):
    result = compare(*pair)
    assert result.exit_code == 1 and "[3, 4]: got 1.25, expected 1" in result.stdout
    assert str(pair[0]) in result.stdout
    assert compare(*pair, "--rtol", "0.25").exit_code == 0
    assert compare(pair[0], pair[1].with_name("absent"), "--dtype", "half").exit_code == 1


@pytest.mark.filterwarnings("ignore:Glyph")
def test_the_plot_marks_the_mismatch(pair, tmp_path):
    from matplotlib.image import imread

    assert compare(*pair, "--plot", tmp_path / "map.png").exit_code == 1
    picture = imread(tmp_path / "map.png")
    rows, columns = np.nonzero((picture[:, :500, :3] == (1, 0, 0)).all(axis=-1))
    assert rows.size and rows.max() < 100 and columns.max() < 120


def test_the_plot_names_its_extra(pair, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib.figure", None)
    result = compare(*pair, "--plot", tmp_path / "map.png")
    assert result.exit_code == 2 and "jaxcube[plot]" in result.stderr


def test_a_stored_case_needs_its_codes_unless_they_are_waived(tmp_path):
    shutil.copytree(
        Path(__file__).parents[1] / "golden/released/flat_quant", tmp_path, dirs_exist_ok=True
    )
    scales = str(tmp_path / "float16_{}_quant_scale_flat_quant.bin")
    shutil.copyfile(scales.format("golden"), scales.format("output"))
    assert compare(tmp_path, "--ignore-age").exit_code == 1
    assert compare(tmp_path, "--ignore-age", "--allow-missing", "codes").exit_code == 0
