"""A float matmul in a folder is judged against the sums of its inputs."""

import ml_dtypes
import numpy as np
import pytest

from jaxcube import golden
from tests.golden import kernels
from tests.golden.files import load

F32 = np.float32
M, N, K = 12, 20, 2048


def case(folder, a, b, bias=None, **options):
    """Writes the case of these inputs, and returns a function that judges a result."""
    (folder / "own").mkdir()
    stored = {"a": a.T if options.get("transpose_a") else a}
    stored["b"] = b.T if options.get("transpose_b") else b
    for name, values in (stored | ({} if bias is None else {"bias": bias})).items():
        np.save(folder / "own" / name, np.ascontiguousarray(values))
    sizes = {"m": len(a), "n": b.shape[1], "k": len(b), "bias": bias is not None}
    golden.matmul(folder, **sizes, dtype=a.dtype, inputs=folder / "own", **options)

    def judged(result):
        result.tofile(folder / "output/output.bin")
        return golden.compare(folder, ignore_age=True)

    return judged


def operands(kind):
    rng = np.random.default_rng(0)
    a, b = rng.uniform(0, 1, (M, K)), rng.uniform(0, 1, (K, N))
    if kind in ("halves cancel", "neighbours cancel"):
        one, other = (np.s_[: K // 2], np.s_[K // 2 :]) if "halves" in kind else np.s_[::2, 1::2]
        a[:, other], b[other] = a[:, one], -b[one] * (1 + 1e-3 * rng.normal(size=(K // 2, N)))
    elif kind == "nearly equal terms":
        a, b = 1 + a / 2e4, 1 + b / 2e4
    else:
        a, b = (a - 0.5) * 10 ** rng.uniform(-9, 9, (M, 1)), (b - 0.5) * 10 ** rng.uniform(-9, 9, N)
    return F32(a), F32(b)


@pytest.mark.parametrize(
    "kind", ["halves cancel", "neighbours cancel", "nearly equal terms", "uneven sizes"]
)
def test_every_order_passes_and_one_lost_term_fails(tmp_path, kind):
    a, b = operands(kind)
    judged = case(tmp_path, a, b)
    for order in kernels.ORDERS:
        assert judged(F32(order(a, b))), order.__name__
    result = F32(kernels.float64(a, b))
    row, column = np.unravel_index(np.abs(result).argmin(), result.shape)
    terms = a[row] * b[:, column]
    result[row, column] -= terms[np.abs(terms).argmax()]
    report = judged(result)
    assert not report and report.results[0].first[0].coordinate == (row, column)


@pytest.mark.parametrize("transposed", ["transpose_a", "transpose_b"])
def test_a_bias_below_one_step_may_not_be_dropped(tmp_path, transposed):
    rng = np.random.default_rng(0)
    a, b = (rng.random(shape).astype(ml_dtypes.bfloat16) for shape in ((M, 351), (351, N)))
    bias = F32(rng.uniform(-0.1, 0.1, N))
    judged = case(tmp_path, a, b, bias, **{transposed: True})
    assert judged((kernels.sequential(a, b) + bias).astype(a.dtype))
    assert not judged(kernels.sequential(a, b).astype(a.dtype))


def test_a_handful_of_elements_shows_truncation(tmp_path):
    manifest = golden.matmul(tmp_path, m=1, n=8, k=64)
    exact = kernels.float64(*(load(tmp_path, manifest, name) for name in ("x1", "x2")))
    kernels.truncated(exact, np.float16).tofile(tmp_path / "output/output.bin")
    assert "rounded to nearest" in str(golden.compare(tmp_path))


@pytest.mark.parametrize("low", [-1, 0])
def test_a_very_long_sum_passes_in_order(tmp_path, low):
    manifest = golden.matmul(tmp_path, m=4, n=8, k=1 << 19, dtype="float32", range=(low, 1))
    a, b = (load(tmp_path, manifest, name) for name in ("x1", "x2"))
    np.concatenate([kernels.sequential(row[None], b) for row in a]).tofile(
        tmp_path / "output/output.bin"
    )
    assert golden.compare(tmp_path)


def test_a_golden_that_holds_a_flushed_subnormal_does_not_fail_a_kernel_that_keeps_it(tmp_path):
    """An earlier release wrote such goldens for edge data, as a CPU computes them."""
    a, b = F32([[np.inf, 1], [1e-40, 0], [1, 2]]), F32([[1e-40, 1], [1, 1]])
    judged = case(tmp_path, a, b, allow_subnormal=True)
    exact = F32([[np.inf, np.inf], [0, 1e-40], [2, 3]])
    assert judged(exact) and judged(np.fromfile(tmp_path / "output/golden.bin", F32))
    exact[0, 0] = -np.inf
    assert not judged(exact)


def test_a_sum_gets_no_more_room_than_float32_needs_and_none_under_an_unknown_option(tmp_path):
    a, b = (np.random.default_rng(0).normal(size=size).astype(F32) for size in ((M, K), (K, N)))
    judged, result = case(tmp_path, a, b), F32(kernels.float64(a, b))
    assert "sums of the inputs" in str(judged(result))
    result[3, 3] += 4e-3
    assert not judged(result)
    path = tmp_path / "manifest.json"
    path.write_text(path.read_text().replace('"options": {', '"options": {"new": 1,'))
    assert "sums of the inputs" not in str(judged(result))
