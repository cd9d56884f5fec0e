import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.lax import stop_gradient

import jaxcube
from jaxcube import Quantizer, dequantize, fake_flat_quant, fake_quantize
from tests import oracle
from tests.ops.quantizers import reference
from tests.oracle import BF16, F16, F32

Q = Quantizer
RNG = np.random.default_rng(0)
X, WEIGHTS = RNG.normal(size=(2, 5, 128)).astype(F32)
equal = np.testing.assert_array_equal


def plain(x, ratio, q):
    """Straight-through rounding as people write it, for autodiff to differentiate."""
    values = reference.grid(q.name)
    lowest, top = float(values[0]), float(values[-1])
    v = x.reshape(len(x), -1, q.group or (32 if "mx" in q.name else x.shape[1]))
    high = (abs(v) if q.symmetric else v).max(-1, keepdims=True) * ratio
    if "mx" in q.name:
        scale, offset = stop_gradient(2 ** (jnp.floor(jnp.log2(high)) - int(np.log2(top)))), 0
    elif q.symmetric:
        scale, offset = high / top, 0
    else:
        scale = (high - v.min(-1, keepdims=True) * ratio) / (top - lowest)
        offset = top - high / scale
    z = v / scale + offset
    nearest = jnp.asarray(values)[abs(z[..., None] - values[None, None, None]).argmin(-1)]
    slack = 0.5 if "int" in q.name else 0
    inside = (z >= lowest - slack) & (z <= top + slack)
    levels = jnp.where(inside, z + stop_gradient(nearest - z), nearest)
    return ((levels - offset) * scale).reshape(x.shape)


@pytest.mark.parametrize(
    "q",
    [Q("int8"), Q("int3", 32), Q("int4", 64, False), Q("fp8"), Q("mxfp4"), Q("mxfp8")],
    ids=str,
)
def test_gradients_are_those_of_a_plain_straight_through_estimator(q):
    def gradients(run):
        return jax.jit(jax.grad(lambda *a: (run(*a) * WEIGHTS).sum(), (0, 1)))(X, F32(0.8))

    ours = gradients(lambda x, c: fake_quantize(x, q, clip_ratio=c))
    for got, wanted in zip(ours, gradients(lambda x, c: plain(x, c, q)), strict=True):
        np.testing.assert_allclose(got, wanted, rtol=2e-4, atol=2e-4)
    assert (ours[0] == 0).any() and (ours[1] == 0) == q.name.startswith("mx")


def test_the_gradient_over_blocks_is_that_of_each_row_and_zero_rows_have_one():
    x = RNG.normal(size=(1031, 1024)).astype(BF16)
    x[-1] = 0
    gradient = jax.grad(lambda x: fake_quantize(x, Q("int4", 128, False)).astype(F32).sum())
    whole = F32(gradient(x))
    np.testing.assert_allclose(whole[-3:], F32(gradient(x[-3:])), rtol=0.01)
    assert np.isfinite(whole).all()


@pytest.mark.parametrize("bits", [2, 3, 5, 6, 7])
def test_other_widths_of_integers(bits):
    q = Q(f"int{bits}", symmetric=bool(bits % 2))
    x = X[:, :127]
    equal(fake_quantize(x, q), reference.restore(*reference.quantize(x, q), q))


@pytest.mark.parametrize(
    "q", [Q("int4"), Q("int2", 16, False), Q("fp8"), Q("mxfp4", scale_rule="up")], ids=str
)
def test_stochastic_rounding_is_unbiased_and_takes_a_neighbour(q):
    draws = np.asarray(fake_quantize(np.tile(X[:1], (4096, 1)), q, key=jax.random.key(1)))
    low, high = draws.min(0), draws.max(0)
    assert (
        abs(draws.mean(0, dtype=float) - X[0]) <= 0.04 * (high - low) + 2e-3 * (high == low)
    ).all()
    assert ((draws == low) | (draws == high)).all() and (high > low).mean() > 0.8
    ups = draws[:, (high > low)] == high[high > low]
    assert abs(np.corrcoef(ups.T) - np.eye(ups.shape[1])).max() < 0.15


def test_a_key_decides_the_draw_and_leaves_exact_values_alone():
    def draw(key, x=X):
        return fake_quantize(x, "int4", key=key)

    equal(draw(jax.random.key(1)), jax.jit(draw)(jax.random.PRNGKey(1)))
    both = jax.vmap(draw)(jax.vmap(jax.random.key)(jnp.arange(2)))
    equal(both[1], draw(jax.random.key(1)))
    assert (both[0] != both[1]).mean() > 0.2
    exact = np.tile(np.arange(-7, 8, dtype=F32), (5, 9))
    equal(draw(jax.random.key(2), exact), exact)


@pytest.mark.parametrize(("dtype", "device"), [(F16, "xla"), (BF16, "950"), (F32, "xla")])
def test_fake_flat_quant_is_the_twin_of_flat_quant_mx(dtype, device):
    x, p1, p2 = oracle.exact_inputs((5, 6, 12), dtype)
    wanted = dequantize(jaxcube.flat_quant_mx(x, p1, p2, device=device)).reshape(x.shape)
    ours = fake_flat_quant(x, p1, p2, quantizer="mxfp4", device=device)
    assert np.asarray(ours).tobytes() == np.asarray(wanted.astype(dtype)).tobytes()


@pytest.mark.parametrize("q", ["mxfp4", Q("int4", 24, False)], ids=str)
def test_fake_flat_quant_applies_any_quantizer_to_the_transformed_token(q):
    arrays = oracle.random_inputs((5, 6, 12), F32)

    def apart(x, p1, p2):
        y = fake_flat_quant(x, p1, p2, bits=None)
        return fake_quantize(y.reshape(5, 72), q, clip_ratio=0.9).reshape(y.shape)

    def together(x, p1, p2):
        return fake_flat_quant(x, p1, p2, clip_ratio=0.9, quantizer=q)

    results = [
        jax.value_and_grad(lambda *a, f=f: (f(*a) ** 2).sum(), (0, 1, 2))(*arrays)
        for f in (apart, together)
    ]
    for wanted, got in zip(*map(jax.tree.leaves, results), strict=True):
        np.testing.assert_allclose(got, wanted, rtol=1e-4, atol=1e-4)


def test_a_plain_integer_quantizer_means_its_bits():
    arrays = oracle.random_inputs((2, 4, 6), F16)
    equal(fake_flat_quant(*arrays, quantizer="int3"), fake_flat_quant(*arrays, bits=3))
    with pytest.raises(ValueError, match="bits or quantizer, not both"):
        fake_flat_quant(*arrays, bits=8, quantizer="mxfp4")
