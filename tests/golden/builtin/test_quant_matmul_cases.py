"""Cases of the quantized products, judged on honest and faulty kernels in NumPy."""

import shlex

import numpy as np
import pytest
from typer.testing import CliRunner

from jaxcube import golden
from jaxcube.cli import app
from jaxcube.core.errors import UnsupportedError
from tests.golden.files import contents
from tests.ops.quantizers import reference
from tests.oracle import F32

SIZES = {"m": 16, "n": 24, "k": 96, "bias": True}
CASES = {
    "W8A8": {"out_dtype": "fp16"},
    "W4A4, with an integer bias": {"w": "int4", "bias_dtype": "int32"},
    "W4A8": {"x": "int8", "w": "int4", "group": 256, "k": 512},
    "grouped int4": {"w": "int4", "group": 256, "asymmetric": True, "k": 1024, "n": 256},
    "fp8": {"w": "fp8", "out_dtype": "fp32"},
    "MX": {"x": "mxfp8", "w": "mxfp4"},
    "W8A16": {"x": "bf16", "asymmetric": True},
    "W4A16": {"x": "fp16", "w": "int4", "group": 32},
}


def operands(folder, manifest, swapped):
    """Every input as float32, by its name."""
    found = {}
    for file in (file for file in manifest.files if file.role == "input"):
        name, dtype = file.path[len("input/") : -len(".bin")], file.layout.dtype
        raw = np.fromfile(folder / file.path, np.uint8)
        if dtype.name in ("int4", "float4_e2m1fn"):
            raw = np.stack([raw & 15, raw >> 4][:: -1 if swapped and name == "w" else 1], -1)
        found[name] = raw.view(dtype).astype(F32).reshape(file.layout.shape[0], -1)
    return found


def kernel(folder, manifest, fault):
    """A `fault` is a bug, or a liberty that an honest kernel may take."""
    given, options = operands(folder, manifest, fault == "swaps nibbles"), manifest.options
    x, w, scale, k = given["x"], given["w"], given["w_scale"], options["k"]
    size, p = options["group"] or (32 if "mx" in options["w"] else k), given.get("x_scale", F32(1))
    bias = given["bias"].T * (fault != "drops the bias")
    early, late = (bias, 0) if options["bias_dtype"] == "int32" else (0, bias)
    if fault == "neighbour's scale":
        scale = np.roll(scale, 1, int(scale.shape[1] > 1))
    if fault == "clamps early":
        w = np.maximum(w, -w.max())
    if "w_offset" in given and fault != "drops the offset":
        w = w - given["w_offset"].repeat(size, 1)
    if fault == "drops a group":
        x = x * (np.arange(k) < k - min(size, k // 2))
    if (options["x"], options["w"]) == ("int8", "int4"):
        return reference.w4a8_in_halves(x, p, w, scale) + late
    if "mx" in options["w"]:
        x, p = x * p.repeat(size, 1)[:, :k], F32(1)
    if size < k:
        w, scale = w * scale.repeat(size, 1)[:, :k], np.ones((1, 1), F32)
    terms = x[:, None] * w
    sums = terms[..., ::-1].cumsum(-1)[..., -1] if fault == "sums backwards" else terms.sum(-1)
    if fault == "joins the scales":
        return (sums + early) * (p * scale.T) + late
    return (sums + early) * scale.T * p + late


def passes(folder, manifest, fault=None):
    (output,) = manifest.outputs
    dtype = manifest.file(output.golden).layout.dtype
    with np.errstate(all="ignore"):
        y = kernel(folder, manifest, fault)
        if fault == "tie rule":
            y = np.nextafter(y, 2 * y)
        rounded = y.astype(dtype)
        if fault == "truncates":
            rounded = (rounded.view("u2") - (abs(F32(rounded)) > abs(y))).view(dtype)
    rounded.tofile(folder / output.path)
    return bool(golden.compare(folder))


@pytest.mark.parametrize("data", ["random", "exact", "edge"])
@pytest.mark.parametrize("name", CASES)
def test_honest_kernels_pass_and_faulty_ones_fail(tmp_path, name, data):
    manifest = golden.quant_matmul(tmp_path, data=data, **SIZES | CASES[name])
    options, honest = manifest.options, [None, "sums backwards", "joins the scales"]
    applies = {
        "drops the bias": True,
        "drops a group": True,
        "neighbour's scale": True,
        "drops the offset": options["asymmetric"],
        "swaps nibbles": "4" in options["w"],
        "clamps early": options["w"] == "int4",
        "truncates": options["out_dtype"] != "float32",
        "tie rule": data == "exact",
    }
    faults = [fault for fault, holds in applies.items() if holds]
    assert [each for each in honest + faults if passes(tmp_path, manifest, each)] == honest


def test_long_exact_sums_stay_exact(tmp_path):
    sizes = {"m": 8, "n": 8, "k": 20000, "bias": True, "out_dtype": "fp32"}
    manifest = golden.quant_matmul(tmp_path, data="edge", **sizes)
    assert passes(tmp_path, manifest, "sums backwards")


@pytest.mark.parametrize("name", ["W8A8", "MX"])
def test_small_chunks_the_command_and_the_users_files_give_one_golden(tmp_path, name):
    a, b, c = (tmp_path / each for each in "abc")
    manifest = golden.quant_matmul(a, chunk_size=256, **SIZES | CASES[name])
    assert (
        CliRunner().invoke(app, [*shlex.split(manifest.command)[1:], "-o", str(b)]).exit_code == 0
    )
    assert contents(a) == contents(b)
    golden.quant_matmul(c, inputs=a, **SIZES | CASES[name])
    assert contents(c / "output") == contents(a / "output")


@pytest.mark.parametrize(
    ("options", "error", "text"),
    [
        ({"w": "fp8", "soc": "910B2"}, UnsupportedError, "has no fp8"),
        ({"x": "int8", "w": "fp8"}, TypeError, "cannot be multiplied"),
        (CASES["grouped int4"] | {"n": 24}, UnsupportedError, "N of 256"),
        ({"w": "int4", "k": 95}, ValueError, "must be even"),
        ({"w": "fp8", "bias_dtype": "int32"}, TypeError, "bias must hold floats"),
        ({"bias": False, "bias_dtype": "fp16"}, ValueError, "needs a bias"),
    ],
)
def test_bad_options_are_refused(tmp_path, options, error, text):
    with pytest.raises(error, match=text):
        golden.quant_matmul(tmp_path / "case", **SIZES | options)
    assert not (tmp_path / "case").exists()
