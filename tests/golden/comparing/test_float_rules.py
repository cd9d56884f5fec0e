"""The default rule for floats, with no inputs at hand: in both directions, on data of any shape."""

import ml_dtypes
import numpy as np
import pytest

from jaxcube.golden import compare
from jaxcube.golden.comparing import _judge
from tests.golden.kernels import sequential, truncated

F16, BF16, F32 = np.float16, ml_dtypes.bfloat16, np.float32
FP8 = [ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2]


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).normal(size=shape)


def spread(count):
    return 10 ** np.random.default_rng(count).uniform(-5, 1, count)


def product(m, n, k=256):
    """A sequential float32 sum, and the exact one."""
    a, b = F32(normal(m, k)), F32(normal(k, n, seed=1))
    return sequential(a, b), a.astype(float) @ b


PATTERNS = {
    "padded rows": lambda y: y * (np.arange(len(y)) <= len(y) // 9)[:, None],
    "padded columns": lambda y: y * (np.arange(y.shape[1]) <= y.shape[1] // 9),
    "uneven rows": lambda y: y * spread(len(y))[:, None],
    "uneven columns": lambda y: y * spread(y.shape[1]),
    "both uneven": lambda y: y * spread(len(y))[:, None] * spread(y.shape[1]),
    "one loud row": lambda y: y * np.where(np.arange(len(y)) == 0, 1, 1e-5)[:, None],
    "loud blocks": lambda y: (
        y * np.where(np.equal.outer(*(np.arange(size) * 6 // size for size in y.shape)), 1, 1e-4)
    ),
    "rectified": lambda y: np.maximum(y, 0),
    "sparse": lambda y: y * (normal(*y.shape, seed=2) > 2),
    "causal": np.tril,
    "one row repeated": lambda y: y[:1].repeat(len(y), axis=0),
}


@pytest.mark.parametrize("shape", [(64, 128), (1, 2048), (2048, 1), (1024, 2), (4, 512)], ids=str)
def test_honest_sums_pass_whatever_the_sizes_around_them(shape):
    sides = product(*shape)
    for name, pattern in PATTERNS.items():
        for dtype in (F32, F16, BF16, *FP8):
            actual, golden = (pattern(side).astype(dtype) for side in sides)
            assert compare(actual, golden), (name, dtype)


@pytest.mark.parametrize("dtype", [F32, BF16])
@pytest.mark.parametrize("shape", [(64, 128), (300, 8), (3, 5000)], ids=str)
@pytest.mark.parametrize("transposed", [False, True], ids=["row", "column"])
def test_a_wrong_quiet_line_fails(dtype, shape, transposed):
    sizes = np.where(np.arange(shape[0]) == 1, 1e-6, 1)[:, None]
    actual, golden = ((side * sizes).astype(dtype) for side in product(*shape, k=32))
    turned = np.transpose if transposed else np.asarray
    assert compare(turned(actual), turned(golden))
    actual[1] = np.roll(actual[1], 1)
    assert not compare(turned(actual), turned(golden))


def test_padding_must_stay_zero_and_a_flat_file_has_quiet_parts_too():
    actual, golden = (F32(PATTERNS["padded rows"](side)) for side in product(64, 128))
    actual[40, 7] = 1e-9
    assert not compare(actual, golden) and not compare(actual.ravel(), golden.ravel())
    golden[3] *= 1e-7
    actual = golden.copy()
    actual[3] *= -1
    assert not compare(actual.ravel(), golden.ravel())


@pytest.mark.parametrize("dtype", [F16, BF16, F32, *FP8])
@pytest.mark.parametrize("shape", [(32, 64), (2048,), (1, 2048), (2048, 1)], ids=str)
def test_truncation_fails(dtype, shape):
    exact = normal(*shape)
    for golden in (exact, exact.astype(dtype)):
        assert compare(exact.astype(dtype), golden)
        assert not compare(truncated(exact, dtype), golden)
    exact.reshape(-1)[256:] = 0
    report = compare(truncated(exact, dtype), exact.astype(dtype))
    assert not report and report.results[0].faults[0].kind == "rounding"


@pytest.mark.parametrize(("dtype", "error"), [(BF16, 2**-12), (F16, 2**-14), (F32, 2**-21)])
def test_a_small_factor_or_offset_fails(dtype, error):
    exact = 1 + normal(64, 256) / 8
    for wrong in (exact * (1 + error), exact * (1 - error), exact + error):
        assert "one sign" in str(compare(wrong.astype(dtype), exact.astype(dtype)))


def test_a_dropped_bias_or_one_truncated_line_fails():
    exact = 88 + 4 * normal(64, 130)
    bias = np.random.default_rng(0).uniform(-1, 1, 130)
    assert "columns" in str(compare(exact.astype(BF16), (exact + bias).astype(BF16)))
    exact = normal(512, 512)
    for line, words in ((np.s_[-1], "rows"), (np.s_[:, -1], "columns")):
        actual = exact.astype(F16)
        actual[line] = truncated(exact[line], F16)
        assert f"1 of 512 {words}, first in number 511" in str(compare(actual, exact.astype(F16)))


def total(x):
    return np.cumsum(x, axis=-1)[..., -1:]


def softmax(x, weight, rounded):
    powers = np.exp(x - x.max(axis=-1, keepdims=True))
    return powers / total(powers)


def layer_norm(x, weight, rounded):
    x = x - total(x) / x.shape[-1]
    return x / np.sqrt(total(x * x) / x.shape[-1]) * weight + weight[::-1]


def gelu(x, weight, rounded):
    return x / 2 * (1 + np.tanh(0.7978845608028654 * (x + 0.044715 * x * x * x)))


def swish(x, weight, rounded):
    return x * rounded(1 / (1 + np.exp(-x)))


def third(x, weight, rounded):
    return x * (1 / 3)


def rms_norm(x, weight, rounded):
    return rounded(x / np.sqrt(total(x * x) / x.shape[-1])) * weight


@pytest.mark.parametrize("op", [softmax, layer_norm, gelu, swish, third, rms_norm])
@pytest.mark.parametrize("dtype", [F32, F16, BF16])
def test_other_ops_pass_though_their_errors_are_correlated(op, dtype):
    for shape in [(1, 4096), (4, 1000), (32, 768), (512, 24)]:
        x, weight = (4 * normal(*shape)).astype(dtype), (1 + normal(shape[1]) / 3).astype(dtype)
        golden = op(x.astype(float), weight.astype(float), lambda v: v)
        actual = op(F32(x), F32(weight), lambda v: F32(v.astype(dtype)))
        assert compare(actual.astype(dtype), golden.astype(dtype)), shape


def test_one_repeated_difference_or_a_handful_is_no_bias():
    golden = np.tile(normal(16).astype(F16), (500, 1))
    actual = golden.copy()
    actual[:, 3] = np.nextafter(actual[:, 3], F16(9))
    assert compare(actual, golden)
    assert compare(np.nextafter(golden[0], F16(9)), golden[0])


@pytest.mark.parametrize(("dtype", "factor"), [(FP8[0], 0.875), (FP8[1], 0.65), (FP8[0], 1.0005)])
@pytest.mark.parametrize("rule", [None, "matmul", "codes"])
def test_eight_bit_floats_are_codes(dtype, factor, rule):
    exact = normal(64, 256)
    assert not compare((exact * factor).astype(dtype), exact.astype(dtype), rule=rule)
    nearly = exact * (1 + 1e-4 * normal(64, 256, seed=1))
    report = compare(nearly.astype(dtype), exact.astype(dtype), rule=rule)
    assert report and report.results[0].differing and report.results[0].rule.startswith("codes")


def test_the_report_does_not_depend_on_the_window(monkeypatch):
    honest, exact = (PATTERNS["both uneven"](side) for side in product(96, 64))
    pairs = [(honest.astype(t), exact.astype(t)) for t in (F32, BF16)]
    pairs += [(truncated(exact, t), exact.astype(t)) for t in (F32, BF16, FP8[1])]
    pairs += [(F32(exact * (1 + 1e-4 * normal(96, 64))), F32(exact))]

    def verdicts():
        results = (compare(*pair).results[0] for pair in pairs)
        return [(result.status, result.reasons, result.mismatches) for result in results]

    whole = verdicts()
    monkeypatch.setattr(_judge, "WINDOW", 200)
    assert verdicts() == whole and [status for status, *_ in whole].count("passed") == 2
