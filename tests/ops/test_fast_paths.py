"""Schedules that only some sizes or some callers reach."""

import itertools
from functools import partial

import jax
import numpy as np
import pytest

import jaxcube
from tests import oracle
from tests.oracle import BF16, F16, F32

FLIPS = list(itertools.product([False, True], repeat=2))
LONG, DEEP = 1031, 1103  # primes, whose product is over 2**20, so each walk ends in a ragged block


def codes(*shape):
    return np.random.default_rng(shape).integers(-8, 8, shape, np.int8)


def stored(a, transposed):
    return np.ascontiguousarray(a.T if transposed else a)


def has_a_loop(run, *arguments):
    """On a CPU, whatever runs the test. A GPU needs no blocks at these sizes."""
    lowered = jax.jit(run).trace(*arguments).lower(lowering_platforms=("cpu",))
    return "stablehlo.while" in lowered.as_text()


@pytest.mark.parametrize(("flip_a", "flip_b"), FLIPS)
@pytest.mark.parametrize(
    ("m", "n", "dtype"),
    [(3, LONG, F16), (1, LONG, F16), (LONG, 2, BF16), (LONG, 1, BF16), (1, LONG, BF16)],
)
def test_a_thin_float_product(m, n, dtype, flip_a, flip_b):
    a, b = codes(m, 3 * DEEP).astype(F32), codes(3 * DEEP, n).astype(F32)
    # Were a block to count twice, or to be masked with zeros, these would turn to NaN.
    a[0], b[:, 0] = abs(a[0]) + 1, abs(b[:, 0]) + 1
    a[0, 2 * DEEP], b[DEEP, 0] = np.inf, np.inf
    run = partial(jaxcube.matmul, transpose_a=flip_a, transpose_b=flip_b, out_dtype=F32)
    operands = stored(a, flip_a).astype(dtype), stored(b, flip_b).astype(dtype)
    with np.errstate(invalid="ignore"):
        np.testing.assert_array_equal(run(*operands), a @ b)
    assert has_a_loop(run, *operands) == (dtype == F16)


@pytest.mark.parametrize(("flip_a", "flip_b"), FLIPS)
def test_a_thin_bfloat16_product_with_short_sums(flip_a, flip_b):
    a, b = codes(3, 256).astype(F32), codes(256, 17 * LONG).astype(F32)
    run = partial(jaxcube.matmul, transpose_a=flip_a, transpose_b=flip_b, out_dtype=F32)
    operands = stored(a, flip_a).astype(BF16), stored(b, flip_b).astype(BF16)
    np.testing.assert_array_equal(run(*operands), a @ b)
    assert has_a_loop(run, *operands)


@pytest.mark.parametrize(("flip_a", "flip_b"), FLIPS)
def test_a_thin_packed_product(flip_a, flip_b):
    a, b = codes(2, 5 * DEEP) * 15, codes(5 * DEEP, LONG)
    options = {"n": LONG, "transpose_a": flip_a, "transpose_b": flip_b, "out_dtype": F32}
    run = partial(jaxcube.w4a8_matmul, scale=1.0, **options)
    operands = stored(a, flip_a), oracle.pack(stored(b, flip_b))
    np.testing.assert_array_equal(run(*operands), a.astype(F32) @ b.astype(F32))
    assert has_a_loop(run, *operands)


def test_the_gradient_of_a_thin_product():
    a, b, weights = (codes(*s).astype(F32) for s in [(3, DEEP), (DEEP, LONG), (3, LONG)])

    def loss(a, b, bias):
        return (jaxcube.matmul(a, b, bias=bias, out_dtype=F32) * weights).sum()

    gradients = jax.jit(jax.grad(loss, (0, 1, 2)))(a.astype(F16), b.astype(F16), weights[0])
    expected = (weights @ b.T).astype(F16), (a.T @ weights).astype(F16), weights.sum(0)
    for gradient, wanted in zip(gradients, expected, strict=True):
        np.testing.assert_array_equal(gradient, wanted)


def test_the_gradient_over_ragged_blocks_is_that_of_their_parts():
    x, p1, p2 = oracle.exact_inputs((523, 64, 64), F32)
    ratios, weights = np.linspace(0.5, 1, 523, dtype=F32), codes(523, 64, 64).astype(F32)

    @jax.jit
    @partial(jax.grad, argnums=(0, 1, 2))
    def gradients(x, ratios, p1, weights):
        return (jaxcube.fake_flat_quant(x, p1, p2, clip_ratio=ratios) * weights).sum()

    # With a zero token, which adds nothing, there are four equal parts that need no loop.
    parts = (np.split(np.concatenate([a, a[:1] * (a is ratios)]), 4) for a in (x, ratios, weights))
    dx, dratio, dp1 = zip(
        *(gradients(a, c, p1, w) for a, c, w in zip(*parts, strict=True)), strict=True
    )
    expected = np.concatenate(dx)[:523], np.concatenate(dratio)[:523], np.sum(dp1, 0)
    for gradient, wanted in zip(gradients(x, ratios, p1, weights), expected, strict=True):
        np.testing.assert_allclose(gradient, wanted, atol=1e-5 * abs(wanted).max())
    assert has_a_loop(gradients, x, ratios, p1, weights)


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="a GPU takes larger blocks")
@pytest.mark.parametrize("op", [jaxcube.flat_quant, jaxcube.flat_quant_mx])
def test_vmap_over_single_tokens_keeps_its_temporaries_small(op):
    x, p = jax.ShapeDtypeStruct((2**14, 64, 64), F16), np.eye(64, dtype=F16)
    program = jax.jit(jax.vmap(op, (0, None, None))).lower(x, p, p).compile()
    assert program.memory_analysis().temp_size_in_bytes < x.size  # half the bytes of `x`


def test_vmap_over_factors_and_over_ratios_alone():
    x, p1, p2 = oracle.exact_inputs((3, 4, 6), F16)
    factors, ratios = np.stack([p1, -p1.T]), F32([0.5, 0.75])
    by_factor = jax.vmap(lambda p1: jaxcube.flat_quant(x, p1, p2))(factors)
    by_ratio = jax.vmap(lambda c: jaxcube.flat_quant(x, p1, p2, clip_ratio=c))(ratios)
    for i in range(2):
        for result, arguments in (by_factor, (factors[i], p2)), (by_ratio, (p1, p2, ratios[i])):
            expected, scale = oracle.flat_quant(x, *arguments)
            np.testing.assert_array_equal(result.values[i], oracle.pack(expected))
            np.testing.assert_array_equal(result.scale[i], scale)


@pytest.mark.parametrize(
    ("dtype", "bad"), [("int8", -9), ("uint8", 255), ("int32", 256), ("int64", 2**32)]
)
def test_one_bad_code_among_many_is_found(dtype, bad):
    for place in (0, 40_001, -1):
        many = np.zeros((257, 259), dtype)
        many.flat[place] = bad
        with pytest.raises(ValueError, match=f"got {bad}$"):
            jaxcube.pack_int4(many)


@pytest.mark.parametrize(("low", "first_in_jit"), [(-0.0, False), (0.0, False), (0.3125, True)])
def test_a_number_that_keeps_coming_keeps_its_bits(low, first_in_jit):
    x = np.full(4, -1, F32)

    def many(x):
        return [jaxcube.clamp(x, low) for _ in range(12)]

    results = (jax.jit(many)(x) if first_in_jit else []) + many(x)
    results += many(jax.device_put(x, jax.devices()[-1]))
    assert {y.tobytes() for y in results} == {np.full(4, low, F32).tobytes()}


@pytest.mark.parametrize("dtype", [BF16, np.int32])
@pytest.mark.parametrize("shape", [(2**17 + 7,), (1, 2**17 + 7, 1)])
def test_clamp_of_one_long_odd_row(dtype, shape):
    x = codes(*shape).astype(dtype)
    low, high = np.array(-3, dtype), np.flip(x)
    wanted = oracle.clamp(x, low, high)
    assert np.asarray(jaxcube.clamp(x, low, high)).tobytes() == wanted.tobytes()
    for count in (2**17 + 3, 2**17, 5):  # in the short part, between the two, and in the long one
        wanted.reshape(-1)[count:] = 0
        result = jaxcube.clamp(x, low, high, count=count)
        np.testing.assert_array_equal(result, wanted, strict=True)


@pytest.mark.parametrize("flip", [False, True])
@pytest.mark.parametrize(("m", "n"), [(1, 300), (300, 1)])
def test_one_row_or_column_keeps_all_of_float32(m, n, flip):
    # Products of 21 bits, which TF32 or bfloat16 would cut.
    a, b = codes(m, 4).astype(F32) * 16385, codes(4, n).astype(F32)
    run = jax.jit(partial(jaxcube.matmul, transpose_b=flip))
    np.testing.assert_array_equal(run(a, stored(b, flip)), np.float64(a) @ b)
    traced = run.trace(a, stored(b, flip))
    highest = {
        p: "HIGHEST" in traced.lower(lowering_platforms=(p,)).as_text() for p in ("cpu", "cuda")
    }
    assert highest == {"cpu": False, "cuda": True}  # a CPU would be many times slower with it
