import shlex
import subprocess

import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
from typer.testing import CliRunner

from jaxcube import golden
from jaxcube.cli import app
from jaxcube.golden import In, Out
from tests.cli.test_golden import start_pair
from tests.golden.files import contents, load, run_perfect_kernel
from tests.golden.processes import finish

SOURCE = """
import numpy as np
from jaxcube import golden
from jaxcube.golden import In, Out

@golden.op(
    inputs={"x": In("T H", "float16", range=(-4, 4)), "gamma": In("H", "half", range=(0.5, 1.5))},
    outputs={"y": Out("T H", "int8", rule="codes"), "scale": Out("T", "float32", rtol=1e-3)},
    stream="T",
)
def rms_quant(x, gamma, *, eps=1e-6):
    x = x.astype(np.float32)
    y = x / np.sqrt((x * x).mean(-1, keepdims=True) + eps) * gamma
    scale = np.abs(y).max(-1) / 127
    return np.rint(y / scale[:, None]), scale
"""


@pytest.fixture
def rms_quant(tmp_path):
    (tmp_path / "my ops.py").write_text(SOURCE)
    return golden.load_op(f"{tmp_path}/my ops.py:rms_quant")


def simple(function, x=None, y=None, stream="T", **more):
    inputs = {"x": x or In("T H", "float32"), **more}
    return golden.op(inputs=inputs, outputs={"y": y or Out("T H", "f32")}, stream=stream)(function)


def fractals(a, width):
    a = np.pad(a, ((0, -len(a) % 16), (0, -a.shape[1] % width)))
    return a.reshape(-1, 16, a.shape[1] // width, width).transpose(2, 0, 1, 3)


def test_a_streamed_case_is_the_function_of_its_inputs(tmp_path, rms_quant):
    manifest = rms_quant.write(tmp_path / "a", T=3001, H=700, eps=0.5, seed=1)
    x, gamma, y, scale = (
        load(tmp_path / "a", manifest, part) for part in ("x.", "gamma", "_y", "_scale")
    )
    expected = rms_quant(x, gamma, eps=0.5)
    assert np.array_equal(y, expected[0]) and np.array_equal(scale, expected[1])
    assert -4 <= x.min() < -3.9 and 0.5 <= gamma.min() < gamma.max() <= 1.5
    again = [*shlex.split(manifest.command)[1:], "--chunk-size", "99999", "-o", str(tmp_path / "b")]
    assert CliRunner().invoke(app, again).exit_code == 0
    assert contents(tmp_path / "a") == contents(tmp_path / "b")
    run_perfect_kernel(tmp_path / "a", manifest)
    assert golden.compare(tmp_path / "a")


def test_two_processes_write_the_same(tmp_path, rms_quant):
    (tmp_path / "ops.py").write_text(SOURCE)
    pair = start_pair(f"{tmp_path}/ops.py:rms_quant --set T=3001 --set H=700", tmp_path / "two")
    alone = rms_quant.write(tmp_path / "one", T=3001, H=700)
    assert [finish(process)[2] for process in pair] == [0, 0]
    assert golden.Manifest.read(tmp_path / "two").files == alone.files


def test_a_function_keeps_its_own_defaults(tmp_path):
    manifest = simple(np.add, z=In("H", "float32")).write(tmp_path, T=4, H=6)
    x, z, y = (load(tmp_path, manifest, part) for part in ("x.", "z.", "_y"))
    assert np.array_equal(y, x + z)


def test_edge_data_spoils_some_rows_and_no_weight(tmp_path, rms_quant):
    manifest = rms_quant.write(tmp_path / "a", T=16, H=24, data="edge")
    x, gamma = (load(tmp_path / "a", manifest, part) for part in ("x.", "gamma"))
    assert np.isnan(x).any() and {np.inf, -np.inf, 4, -4, 2.5} <= set(x.ravel().tolist())
    assert np.isfinite(x).all(1).sum() == 10 and np.isfinite(gamma).all()


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x / np.abs(x).max(),
        lambda x: np.cumsum(x, 0),
        lambda x: x + np.arange(len(x))[:, None],
        lambda x: x / len(x),
        lambda x: x + np.random.default_rng().random(x.shape),
    ],
)
def test_a_function_that_cannot_be_streamed_is_refused(tmp_path, function):
    with pytest.raises(ValueError, match="not independent along T"):
        simple(function).write(tmp_path / "a", T=40, H=8)
    assert not (tmp_path / "a").exists()
    simple(function, stream=None).write(tmp_path / "a", T=40, H=8)


@pytest.mark.parametrize(
    ("function", "options", "words"),
    [
        (lambda x: 1 / 0, {}, r"raised ZeroDivisionError at .*test_op.py:\d+"),
        (lambda x: (x, x), {}, r"must return 1 result \(y\), and returned 2"),
        (lambda x: x[:, 0], {}, r"y with the shape \[4\], but \[T, H\] is \[4, 6\]"),
        (lambda x: x * 1j, {}, "real numbers"),
        (lambda x: x * np.inf, {}, "all results are infinite or NaN"),
        (lambda x: x, {"H": None}, "needs the size H"),
        (lambda x: x, {"eps": 1}, "no option 'eps'"),
        (lambda x: x, {"x": None}, "not optional"),
        (lambda x: x, {"x.file": "../x"}, "leaves the folder"),
        (lambda x: x, {"x.file": "OUTPUT/y.bin"}, "collide"),
    ],
)
def test_bad_input_names_its_cause_and_leaves_nothing(tmp_path, function, options, words):
    with pytest.raises((ValueError, TypeError), match=words):
        simple(function).write(tmp_path / "a", **{"T": 4, "H": 6} | options)
    assert not (tmp_path / "a").exists()


def test_derived_sizes_stream_in_whole_groups(tmp_path):
    def maxima(x, *, group=32):
        starts = np.arange(0, len(x), group)
        return np.maximum.reduceat(x, starts)[:, ::2]

    op = simple(maxima, y=Out("ceil(T/group) H/2", "float32"))
    manifest = op.write(tmp_path, T=300_001, H=8, group=7)
    assert np.array_equal(
        load(tmp_path, manifest, "_y"), maxima(load(tmp_path, manifest, "x."), group=7)
    )
    with pytest.raises(ValueError, match=r"H / 2 must be a whole number.*H = 7"):
        op.write(tmp_path, T=4, H=7)
    with pytest.raises(ValueError, match="a shape is sizes"):
        In("__import__('os').getpid()", "float32")


@pytest.mark.parametrize(("dtype", "width"), [("float16", 16), ("int4", 64)])
def test_the_function_sees_nd_and_the_files_hold_fractals(tmp_path, dtype, width):
    declared = In("T H", dtype, range=(-7, 7)), Out("T H", dtype)
    op, sizes = simple(lambda x: -x.astype("f4"), *declared), {"T": 16_001, "H": 67}
    plain = op.write(tmp_path / "nd", **sizes)
    formats = {"x.format": "NZ", "y.format": "NZ"}
    cut = op.write(tmp_path / "nz", **sizes, **formats, chunk_size=100_000)
    for part in ("x.", "_y"):
        expected = fractals(load(tmp_path / "nd", plain, part), width)
        assert np.array_equal(load(tmp_path / "nz", cut, part), expected)
    assert op.write(tmp_path / "again", inputs=tmp_path / "nz", **formats).files == cut.files


def test_scalars_and_empty_absent_and_made_inputs(tmp_path):
    def function(x, gain, bias, none, groups):
        assert (gain.shape, bias, none.shape, groups.tolist()) == ((), None, (0, 3), [1, 5])
        return jnp.asarray(x) * gain

    more = {"gain": In((), "f32", range=(2, 2)), "bias": In(None), "none": In((0, 3), "bool")}
    more["groups"] = In(2, "int64", values=lambda T: [1, T])
    manifest = simple(function, **more).write(tmp_path, T=5, H=3, dtypes={"y": "bf16"})
    expected = (2 * load(tmp_path, manifest, "x.")).astype(ml_dtypes.bfloat16)
    assert np.array_equal(load(tmp_path, manifest, "_y"), expected)
    assert [file.path[6:-4] for file in manifest.files[:-1]] == ["x", "gain", "none", "groups"]


@pytest.mark.parametrize("dtype", ["bool", "uint64", "e4m3", "fp4", "float6_e2m3fn", "f64"])
def test_ranges_and_included_values(tmp_path, dtype):
    op = simple(lambda x: x, In("T H", dtype, range=(1, 1), include=[0]))
    manifest = op.write(tmp_path, T=9, H=5)
    assert sorted(load(tmp_path, manifest, "_y").ravel()) == [0] + [1] * 44


def test_given_inputs_give_the_sizes_and_are_never_lost(tmp_path):
    op, x = simple(lambda x, *, gain=1: x * gain), np.arange(600.0).reshape(20, 30)
    manifest = op.write(tmp_path / "a", x=x, gain=3)
    assert np.array_equal(load(tmp_path / "a", manifest, "_y"), 3 * x)
    with pytest.raises(ValueError, match="no seed can make it again"):
        op.write(tmp_path / "a", T=20, H=30)
    with pytest.raises(ValueError, match="has gain = 3"):
        op.write(tmp_path / "b", inputs=tmp_path / "a")
    (tmp_path / "mine").mkdir()
    np.save(tmp_path / "mine/x.npy", x)
    assert op.write(tmp_path / "b", inputs=tmp_path / "mine", gain=3).files == manifest.files
    np.save(tmp_path / "mine/bias.npy", x)
    with pytest.raises(ValueError, match=r"bias\.npy would not be used"):
        op.write(tmp_path / "b", inputs=tmp_path / "mine")


@pytest.mark.parametrize("compiler", ["gcc -std=c99 -x c", "g++ -std=c++11 -x c++"])
def test_the_header_compiles_and_agrees_with_the_files(tmp_path, compiler):
    text = 'a "*/ \\ ??/ 案例\n#error'
    kind = np.dtype([("class", "u1"), ("t", "i8"), ("gain", "f4", 2)], align=True)
    tiling = In(values=lambda T: np.array((3, T, (0.1, -np.inf)), kind))
    own = simple(lambda x, *, note="": x, tiling=tiling)
    cases = {
        text: (own, {"T": 4, "H": 6, "note": text}, "CASE_OPTION_NOTE"),
        "float16": (golden.flat_quant, {"shape": "4,6,8", "soc": "950"}, "CASE_INPUT_X_DTYPE"),
    }
    for number, (shown, (op, options, macro)) in enumerate(cases.items()):
        op.write(folder := tmp_path / str(number), header=True, **options)
        (folder / "host.c").write_text(
            '#include <stdio.h>\n#include "case.h"\nint main(void) {'
            f'printf("%s|%s|%d|", {macro}, CASE_INPUT_TILING_FILE, CASE_INPUT_X_ELEMENTS);'
            "return !fwrite(&CASE_TILING, sizeof CASE_TILING, 1, stdout); }\n"
        )
        flags = ["-Wall", "-pedantic", "-Werror", "host.c", "-o", "host"]
        subprocess.run([*compiler.split(), *flags], cwd=folder, check=True)
        note, path, count, struct = subprocess.check_output(folder / "host").split(b"|", 3)
        assert (note.decode(), int(count)) == (shown, (24, 192)[number])
        assert struct == (folder / path.decode()).read_bytes()
