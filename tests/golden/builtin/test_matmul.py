import numpy as np
import pytest

from jaxcube import golden, tiling
from tests.golden.files import load


def product(folder, manifest, sums=np.float64):
    a, b = (load(folder, manifest, name).astype(sums) for name in ("x1", "x2"))
    options = manifest.options
    c = (a.T if options["transpose_a"] else a) @ (b.T if options["transpose_b"] else b)
    return c + load(folder, manifest, "bias") if options["bias"] else c


@pytest.mark.parametrize(
    "options",
    [
        {"dtype": "half", "k": 8192, "bias": True},
        {"dtype": "bf16", "transpose_a": True, "out_dtype": "float32"},
        {"dtype": "float", "transpose_b": True},
        {"dtype": "int8", "bias": True, "chunk_size": 200},
        {"dtype": "int4", "chunk_size": 200},
    ],
    ids=lambda options: options["dtype"],
)
def test_exact_data_equals_a_float64_product(tmp_path, options):
    manifest = golden.matmul(tmp_path, **{"m": 13, "n": 22, "k": 40, "data": "exact"} | options)
    result = load(tmp_path, manifest, "golden")
    np.testing.assert_array_equal(result, product(tmp_path, manifest).astype(result.dtype))
    assert np.isfinite(result).all() and manifest.outputs[0].rule == "exact"
    if options["dtype"] == "half":
        assert (result != product(tmp_path, manifest)).mean() > 0.5  # they still need rounding


def test_default_rule_allows_rounding_and_no_more(tmp_path):
    manifest = golden.matmul(tmp_path, m=32, n=48, k=4096)
    record = tiling.CubeTiling.from_bytes(load(tmp_path, manifest, "tiling").tobytes())
    assert (record.m, record.n, record.ka) == (32, 48, 4096)
    honest = product(tmp_path, manifest).astype(np.float16)
    honest.tofile(tmp_path / "output/output.bin")
    assert golden.compare(tmp_path)
    honest[3, 5] *= 1.01
    honest.tofile(tmp_path / "output/output.bin")
    assert golden.compare(tmp_path).results[0].first[0].coordinate == (3, 5)


def test_int8_to_float16_does_not_overflow(tmp_path):
    manifest = golden.matmul(tmp_path, m=13, n=22, k=4096, dtype="int8", scale=2)
    result = load(tmp_path, manifest, "golden")
    np.testing.assert_array_equal(result, (2 * product(tmp_path, manifest)).astype(np.float16))
    assert np.isfinite(result).all()


@pytest.mark.parametrize("transpose_a", [False, True])
def test_edge_data_spoils_only_some_rows_and_has_ties(tmp_path, transpose_a):
    manifest = golden.matmul(tmp_path, m=8, n=64, k=16, data="edge", transpose_a=transpose_a)
    result = load(tmp_path, manifest, "golden")
    assert np.flatnonzero(~np.isfinite(result).all(axis=1)).tolist() == [1, 2, 5]
    with np.errstate(invalid="ignore"):
        error = np.abs(product(tmp_path, manifest)[0] - result[0])
    assert (error == np.spacing(np.abs(result[0])).astype(float) / 2).sum() > 4


def test_a_large_scale_narrows_the_default_range(tmp_path):
    manifest = golden.matmul(tmp_path, m=64, n=64, k=256, scale=10000)
    assert not any(file.non_finite for file in manifest.files)


def test_a_sum_that_can_wrap_is_refused(tmp_path):
    with pytest.raises(ValueError, match="can wrap"):
        golden.matmul(tmp_path, m=1, n=1, k=140_000, dtype="int8", range=(127, 127))
    with pytest.raises(ValueError, match="can wrap"):
        golden.w4a8(tmp_path, m=1, n=1, k=3_000_000)
