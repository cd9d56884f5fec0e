import dataclasses
import json
import subprocess
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from typer.testing import CliRunner

from jaxcube import tiling
from jaxcube.cli import app


def tile(*arguments):
    return CliRunner().invoke(app, ["tile", *map(str, arguments)])


def test_the_report():
    result = tile(2048, 128, 2048, "--soc", "910B2", "--dtype", "fp16")
    t = tiling.plan(2048, 128, 2048)
    assert result.exit_code == 0
    for text in (
        f"baseM {t.base_m}",
        "L0C",
        "####",
        f"{tiling.estimate(t).time_us:.2f} us",
        "Legal",
    ):
        assert text in result.stdout


def test_options_reach_the_planner(tmp_path):
    flags = "--soc 950 --cores 8 --dtype int8 --out-dtype half --transpose-b --bias --base-k 64"
    result = tile(512, 512, 512, *flags.split(), "--b-format", "nz", "--json", "-o", tmp_path / "t")
    options = {"out_dtype": "f16", "transpose_b": True, "bias": True, "b_format": "NZ"}
    t = tiling.plan(512, 512, 512, "int8", "950", 8, base_k=64, **options)
    assert json.loads(result.stdout)["tiling"] == t.to_dict()
    assert (tmp_path / "t").read_bytes() == t.to_bytes()


def test_json_remembers_its_problem_and_flags_override_it(tmp_path):
    path = tmp_path / "切分 [bold].json"
    planned = tile(4096, 4096, 4096, "--dtype", "int8", "--soc", "950", "-o", path)
    checked = tile("--check", path)
    assert (checked.exit_code, checked.stdout) == (0, planned.stdout)
    wider = tile("--check", path, "--dtype", "float32")
    assert wider.exit_code == 1
    assert "rule B1" in wider.stdout


@pytest.mark.parametrize(
    ("change", "rule"), [({"base_m": 100}, "A1"), ({"base_k": 0}, "P"), ({"m": 4096}, "C2")]
)
def test_an_illegal_tiling_exits_with_1(tmp_path, change, rule):
    path = tmp_path / "t.bin"
    path.write_bytes(dataclasses.replace(tiling.plan(512, 512, 512), **change).to_bytes())
    result = tile("--check", path)
    assert result.exit_code == 1
    assert f"rule {rule}" in result.stdout
    assert rule in [
        v["rule"] for v in json.loads(tile("--check", path, "--json").stdout)["violations"]
    ]


def test_notes_say_what_the_kernel_must_do(tmp_path):
    assert "intrinsicsCheck" in tile(16, 128256, 64).stdout
    assert "rough under Norm" in tile(64, 64, 64, "--template", "norm").stdout
    assert "zero the result first" in tile(16, 16, 16384, "--split-k").stdout
    assert "note" not in tile(64, 64, 64, "--cores", 1, "-o", tmp_path / "t").stdout
    assert "if not float16 on Ascend910B2" in tile("--check", tmp_path / "t").stdout
    assert "note" not in tile("--check", tmp_path / "t", "--dtype", "f16", "--soc", "950").stdout
    tiling.save(tmp_path / "t", tiling.plan(64, 64, 64, cores=1, org_shape=(128, 64, 64, 64)))
    assert "unless the caller loops" in tile("--check", tmp_path / "t").stdout
    assert "unless the caller loops" not in tile(64, 64, 64, "--check", tmp_path / "t").stdout


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("", "three sizes"),
        ("16 16", "got '16 16'"),
        ("1,024 512", "three sizes"),
        ("1,024,512", "no thousands separator"),
        ("4,096 512 512", "three sizes"),
        ("2,560x512", "three sizes"),
        ("16 16 16 --trans-a", "no such option: --trans-a"),
        ("0 16 16", "m must be positive"),
        ("16 -5 16", "-5"),
        ("16 16 16 --soc 910B", "ambiguous"),
        ("16 16 16 --soc 950 --dtype int4", "cannot multiply int4"),
        ("16 16 16 --dtype float17", "dtype must be one of"),
        ("16 16 16 --soc bare.ini", "SoC_version is missing"),
        ("512 512 512 --base-m 256 --base-n 256", "rule B3"),
        ("16 16 16 -o absent/t.bin", "absent"),
        ("--check short.bin", "short.bin: a tiling is 200 bytes (50 int32 values), got 199"),
        ("--check absent.bin", "absent.bin"),
        ("--check short.bin --base-m 16", "cannot go with --check"),
    ],
)
def test_bad_input_is_one_line(tmp_path, monkeypatch, arguments, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "short.bin").write_bytes(bytes(199))
    (tmp_path / "bare.ini").write_text("[version]\n")
    result = tile(*arguments.split())
    assert (result.exit_code, result.stdout, result.stderr.count("\n")) == (2, "", 1)
    assert message in result.stderr


@pytest.mark.parametrize("typed", ["64x32x16", "64,32,16", "(64, 32, 16)", "64\uff0c32\uff0c16"])
def test_sizes_as_people_type_them(typed):
    assert tile(*typed.split()).stdout == tile(64, 32, 16).stdout


VALUES = {
    "--soc": ["950", "310P3", "910A", "."],
    "--cores": [1, 48],
    **dict.fromkeys(["--dtype", "--out-dtype", "--bias-dtype"], ("half", "int8", "f32", "int4")),
    **dict.fromkeys(["--a-format", "--b-format", "--out-format"], ("nz", "vector", "nd_align")),
    "--template": ["norm"],
    **dict.fromkeys(["--base-m", "--base-n", "--base-k"], (16, 128, 2**30)),
    "--check": ["t.bin", "t.json", "zeros.bin", "."],
    "--output": ["out.json", "out 切.bin", "."],
}
JUNK = ["", "-1", "0", 2**31, "9" * 5000, "1e3", "a\nb", "[/x]", "\udcff", "a.ini"]
FLAGS = (
    "--transpose-a --transpose-b --bias --per-column-scale --hf32 --split-k --caller-loops --json"
)
OPTIONS = st.sampled_from(
    [[option, value] for option, values in VALUES.items() for value in values]
    + [[flag] for flag in FLAGS.split()]
) | st.tuples(st.sampled_from(list(VALUES)), st.sampled_from(JUNK))
SIZES = st.tuples(*[st.sampled_from([1, 64, 1000, 4096, 2**31 - 1])] * 3)


@settings(max_examples=100)
@given(
    SIZES | SIZES.map(list) | st.lists(st.sampled_from([64, *JUNK]), max_size=3),
    st.lists(OPTIONS, max_size=3),
)
def test_any_command_gets_a_report_or_one_line(tmp_path, monkeypatch, sizes, options):
    monkeypatch.chdir(tmp_path)
    if not (tmp_path / "t.bin").exists():
        (tmp_path / "zeros.bin").write_bytes(bytes(200))
        for name in ("t.bin", "t.json"):
            tiling.save(name, tiling.plan(64, 64, 64))
    words = [word for option in options for word in option]
    result = tile(*sizes, *words)
    assert isinstance(result.exception, SystemExit | None)
    if result.exit_code == 2:
        assert (result.stdout, result.stderr.count("\n")) == ("", 1)
    else:
        assert result.exit_code == 0 or "--check" in words
        assert "baseM" in result.stdout


def test_tile_loads_no_jax():
    code = (
        "import sys; from jaxcube.cli import app;"
        "app(['tile', '64', '64', '64'], standalone_mode=False); sys.exit('jax' in sys.modules)"
    )
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    assert "Legal" in done.stdout
