"""Cases of the quantizers, judged on honest and faulty kernels in NumPy."""

import shlex
from types import SimpleNamespace

import numpy as np
import pytest
from typer.testing import CliRunner

from jaxcube import Quantizer, golden
from jaxcube.cli import app
from jaxcube.core.errors import UnsupportedError
from tests.golden.files import contents, load
from tests.ops.quantizers import reference
from tests.oracle import F32

SHAPE = (16, 96)
CASES = {
    "int8": {"quantizer": "int8", "soc": "950"},
    "int4 in groups": {"quantizer": "int4", "group": 32, "dtype": "bf16"},
    "int4 with offsets": {"quantizer": "int4", "asymmetric": True},
    "int8 with offsets": {"quantizer": "int8", "asymmetric": True, "dtype": "bf16", "soc": "950"},
    "fp8": {"quantizer": "fp8", "dtype": "bf16"},
    "fp8 with offsets": {"quantizer": "fp8", "asymmetric": True, "group": 48},
    "mxfp4": {"quantizer": "mxfp4", "rounding": "away", "dtype": "bf16"},
    "mxfp8": {"quantizer": "mxfp8", "scale_rule": "up", "dtype": "fp32"},
}


def kernel(x, q, a2, fault=None):
    """The outputs by name. A `fault` is a bug, or a liberty that an honest kernel may take."""
    if fault == "flushes":
        x = np.where(abs(F32(x)) < reference.ml_dtypes.finfo(x.dtype).smallest_normal, x * 0, x)
    if fault == "tie rule":
        q = SimpleNamespace(**vars(q) | {"rounding": "even" if q.rounding == "away" else "away"})
    if fault == "scale rule":
        q = SimpleNamespace(**vars(q) | {"scale_rule": "up" if q.scale_rule == "down" else "down"})
    levels, scale, offset = reference.quantize(x, q, a2)
    grid = reference.grid(q.name)
    if fault == "neighbour's scale":
        scale = np.roll(scale.ravel(), 1).reshape(scale.shape)
    if fault in ("divides high", "divides low"):
        scale = np.nextafter(scale, F32(np.inf if fault == "divides high" else 0))
        if offset is not None:
            offset = grid[-1] - F32(x).reshape(*scale.shape[:2], -1).max(-1, keepdims=True) / scale
    if fault in ("divides high", "divides low", "truncates", "drops the offset"):
        z = F32(x) / reference.spread(scale, q, x.shape[1])
        z = np.nextafter(z, z * F32({"divides high": 2, "divides low": 0}.get(fault, 1)))
        if offset is not None and fault != "drops the offset":
            z += reference.spread(offset, q, x.shape[1])
        if fault == "truncates":
            z = np.copysign(grid[grid.searchsorted(abs(z), "right") - 1], z)
        levels = reference.cast(z, q.name)
    if fault == "clamps early":
        levels = np.maximum(levels, -grid[-1])
    codes = reference.stored(levels, q.name)
    if fault == "swaps nibbles":
        codes = codes << 4 | codes >> 4
    return {"codes": codes, "scales": scale, "offsets": offset}


def passes(folder, manifest, q, fault=None):
    with np.errstate(all="ignore"):
        x = load(folder, manifest, "x.bin")
        results = kernel(x, q, "910B" in manifest.options["soc"], fault)
    for output in manifest.outputs:
        results[output.name].tofile(folder / output.path)
    return bool(golden.compare(folder))


def quantizer_of(options):
    own = {key: options[key] for key in ("group", "rounding", "scale_rule") if key in options}
    return Quantizer(options["quantizer"], symmetric=not options.get("asymmetric"), **own)


@pytest.mark.parametrize("data", ["random", "exact", "edge"])
@pytest.mark.parametrize("name", CASES)
def test_honest_kernels_pass_and_faulty_ones_fail(tmp_path, name, data):
    manifest = golden.quantize(tmp_path, shape=SHAPE, data=data, **CASES[name])
    q = quantizer_of(CASES[name])
    honest = [None, "flushes"] + ["divides high", "divides low"] * (
        data == "random" and not q.is_mx
    )
    applies = {
        "truncates": True,
        "neighbour's scale": True,
        "tie rule": data != "random",
        "scale rule": q.is_mx,
        "swaps nibbles": "4" in q.name,
        "drops the offset": not q.symmetric,
        "clamps early": q.is_integer and not q.symmetric,
    }
    faults = [fault for fault, holds in applies.items() if holds]
    assert [each for each in honest + faults if passes(tmp_path, manifest, q, each)] == honest


def test_edge_data_has_special_rows(tmp_path):
    manifest = golden.quantize(tmp_path, shape=SHAPE, data="edge", **CASES["int8"])
    scales = load(tmp_path, manifest, "golden_scales")
    assert np.isnan(scales[1]) and scales[[2, 3, 5]].tolist() == [np.inf, 0, np.inf]


def test_a_clip_ratio_reaches_the_lowest_code(tmp_path):
    options = {"shape": SHAPE, "data": "exact", "clip_ratio": 0.5, **CASES["int4 in groups"]}
    manifest = golden.quantize(tmp_path, **options)
    x = F32(load(tmp_path, manifest, "x.bin")).reshape(16, 3, 32)
    codes = np.clip(np.rint(x / (abs(x).max(-1, keepdims=True) / 14)), -8, 7).reshape(SHAPE)
    assert codes.min() == -8 and (load(tmp_path, manifest, "golden_codes") == codes).all()


@pytest.mark.parametrize("data", ["random", "edge"])
def test_the_command_makes_the_same_bytes_in_small_chunks(tmp_path, data):
    options = {"shape": (2, 3, 70), "quantizer": Quantizer("mxfp4"), "data": data}
    manifest = golden.quantize(tmp_path / "a", chunk_size=100, **options)
    words = [*shlex.split(manifest.command)[1:], "-o", str(tmp_path / "b")]
    assert CliRunner().invoke(app, words).exit_code == 0
    assert contents(tmp_path / "a") == contents(tmp_path / "b")


def test_the_users_values_leave_room_for_a_division(tmp_path):
    x = np.random.default_rng(0).normal(size=SHAPE).astype("f2")
    x[0, :2] = 8, -4
    np.save(tmp_path / "x.npy", x)
    case, q = tmp_path / "case", Quantizer("int8")
    manifest = golden.quantize(case, shape=SHAPE, inputs=tmp_path, **CASES["int8"])
    assert (load(case, manifest, "x.bin") == x).all()
    kernels = "divides high", "divides low", "truncates"
    assert [passes(case, manifest, q, each) for each in kernels] == [True, True, False]


@pytest.mark.parametrize(
    ("options", "error", "text"),
    [
        ({"quantizer": "fp8", "soc": "910B2"}, UnsupportedError, "has no fp8"),
        ({"quantizer": "mxfp4", "scale_rule": "up"}, UnsupportedError, "only in mxfp8"),
        ({"quantizer": "int3"}, ValueError, "no stored form"),
        ({"group": 5}, ValueError, "does not divide"),
        ({"shape": 96}, ValueError, "two axes"),
        ({"dtype": "int8"}, TypeError, "dtype must be"),
        ({"clip_ratio": 0.9, "data": "exact"}, ValueError, "powers of two"),
        ({"range": (0, 1e-4)}, ValueError, "subnormal"),
        ({"range": (1, 1), "asymmetric": True}, ValueError, "different values"),
    ],
)
def test_bad_options_are_refused(tmp_path, options, error, text):
    with pytest.raises(error, match=text):
        golden.quantize(tmp_path / "case", **{"shape": SHAPE} | options)
    assert not (tmp_path / "case").exists()
