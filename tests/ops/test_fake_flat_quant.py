import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxcube
from jaxcube import fake_flat_quant
from tests import oracle
from tests.oracle import BF16, F16, F32


@pytest.mark.parametrize(
    ("shape", "dtype", "name"),
    [((601, 40, 48), F16, "xla"), ((3, 6, 8), F32, "xla"), ((9, 1, 16), BF16, "910b2")],
)
def test_it_equals_the_dequantized_result(shape, dtype, name):
    x, p1, p2 = oracle.random_inputs(shape, dtype)
    x[0], x[1, 0, 0] = 0, np.nan
    options = {"clip_ratio": 0.8, "device": name}
    real = jaxcube.dequantize(jaxcube.flat_quant(x, p1, p2, **options)).astype(dtype)
    fake = fake_flat_quant(x, p1, p2, **options)
    assert fake.dtype == dtype
    np.testing.assert_array_equal(fake.astype(F32), real.astype(F32))


@pytest.mark.parametrize("bits", [2, 3, 8, None])
def test_other_widths(bits):
    x, p1, p2 = oracle.exact_inputs((4, 6, 7), F16)
    codes, scale = oracle.flat_quant(x, p1, p2, 0.7, bits=bits or 4)
    y = codes.astype(F32) * scale[:, None, None] if bits else oracle.transform(x, p1, p2)
    fake = fake_flat_quant(x.reshape(4, 42), p1, p2, clip_ratio=0.7, bits=bits)
    np.testing.assert_array_equal(fake, y.astype(F16).reshape(4, 42), strict=True)


def gradients(x, p1, p2, ratio, g, top):
    """The straight-through gradient, with the scale's part, by hand in float64."""
    x, p1, p2, g = (a.astype(float) for a in (x, p1, p2, g))
    u = x @ p2
    y = p1 @ u
    largest = np.abs(y).max((1, 2), keepdims=True)
    z = y / (ratio[:, None, None] * largest / top)
    codes = np.clip(np.rint(z), -top - 1, top)
    inside = codes == np.rint(z)
    dscale = (g * (codes - inside * z)).sum((1, 2), keepdims=True)
    dy = g * inside + dscale * ratio[:, None, None] / top * np.sign(y) * (np.abs(y) == largest)
    du = p1.T @ dy
    dp1, dp2 = (dy @ u.swapaxes(1, 2)).sum(0), (x.swapaxes(1, 2) @ du).sum(0)
    return du @ p2.T, dp1, dp2, (dscale * largest / top).ravel()


def assert_close(got, expected, tolerance=1e-4):
    for a, b in zip(got, expected, strict=True):
        assert np.linalg.norm(np.asarray(a, float) - b) <= tolerance * np.linalg.norm(b)


@pytest.mark.parametrize(("shape", "bits"), [((5, 6, 8), 4), ((5, 6, 8), 3), ((601, 40, 48), 4)])
def test_both_modes_follow_the_formula(shape, bits):
    x, p1, p2 = oracle.random_inputs(shape, F32)
    ratio = np.linspace(0.6, 1, len(x), dtype=F32)
    g = np.random.default_rng(1).standard_normal(shape, F32)
    expected = gradients(x, p1, p2, ratio, g, 2 ** (bits - 1) - 1)

    def loss(x, p1, p2, ratio):
        return (fake_flat_quant(x, p1, p2, clip_ratio=ratio, bits=bits) * g).sum()

    arguments = (x, p1, p2, ratio)
    # Among a million values, float32 puts one or two on the other side of a tie.
    tolerance = 1e-4 if len(x) < 10 else 1e-2
    assert_close(jax.jit(jax.grad(loss, range(4)))(*arguments), expected, tolerance)
    _, slope = jax.jit(lambda a, t: jax.jvp(loss, a, t))(arguments, tuple(map(F32, expected)))
    assert_close([slope], [sum((part**2).sum() for part in expected)], tolerance)


def test_gradients_under_vmap_with_one_ratio():
    x, p1, p2 = oracle.random_inputs((2, 5, 6, 8), F32)

    def loss(x, p1, ratio):
        return fake_flat_quant(x, p1, p2, clip_ratio=ratio).sum()

    factors, ratios = np.stack([p1, p1.T]), F32([0.7, 0.9])
    got = jax.jit(jax.vmap(jax.grad(loss, (0, 1, 2))))(x, factors, ratios)
    for i in range(2):
        dx, dp1, _, dratio = gradients(x[i], factors[i], p2, np.full(5, ratios[i]), 1 + 0 * x[i], 7)
        assert_close([part[i] for part in got], [dx, dp1, dratio.sum()])


def test_float32_factors_get_gradients_beyond_float16s_range():
    x, p1, p2 = oracle.random_inputs((64, 6, 8), F32)
    x = (np.abs(x) * 1000).astype(F16)
    gradient = jax.grad(lambda p: fake_flat_quant(x, p, p2, bits=None).astype(F32).sum())(p1)
    expected = np.broadcast_to((x.astype(float) @ p2).sum((0, 2)), (6, 6))
    assert np.abs(expected).max() > 65504
    assert_close([gradient], [expected], 1e-2)


def test_a_zero_token_has_a_finite_gradient():
    _, p1, p2 = oracle.random_inputs((1, 4, 6), F32)
    gradient = jax.grad(lambda x: fake_flat_quant(x, p1, p2).sum())(jnp.zeros((1, 4, 6)))
    assert_close([gradient[0]], [p1.T @ np.ones((4, 6)) @ p2.T])


@pytest.mark.parametrize("tokens", [8, 2048, 2039])
def test_the_backward_pass_keeps_little_more_than_x(tokens):
    shapes = [jax.ShapeDtypeStruct(s, F32) for s in ((tokens, 64, 64), (64, 64), (64, 64), ())]

    def backward(*arguments):
        return jax.vjp(lambda x, p1, p2, c: fake_flat_quant(x, p1, p2, clip_ratio=c), *arguments)[1]

    kept = sum(leaf.size for leaf in jax.tree.leaves(jax.eval_shape(backward, *shapes)))
    assert kept <= tokens * (64 * 64 + 4) + 8 * 64 * 64


@pytest.mark.parametrize("bits", [1, 9, 4.0])
def test_bad_bits(bits):
    with pytest.raises((ValueError, TypeError), match=f"bits must be.*{bits}"):
        fake_flat_quant(*oracle.exact_inputs((1, 2, 2), F32), bits=bits)
