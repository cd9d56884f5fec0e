"""The quantizers and their products on a mesh, exported, and under JAX's debugging flags."""

import chex
import jax
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

from jaxcube import Quantizer, dequantize, fake_quantize, quant_matmul, quantize

GROUPED = Quantizer("int4", 16, symmetric=False)
X = np.random.default_rng(0).integers(-9, 9, (4, 8, 128)).astype("float16")
four_devices = pytest.mark.skipif(jax.device_count() != 4, reason="needs four devices")


def split(a, kind, *spec):
    mesh = jax.make_mesh((4,), ("d",), axis_types=(kind,))
    return jax.device_put(a, NamedSharding(mesh, P(*spec)))


def every_op(x, w):
    tokens, grouped, mx = quantize(x, "int8"), quantize(w, GROUPED), quantize(w, "mxfp4")
    return (
        dequantize(grouped),
        dequantize(mx),
        fake_quantize(x, "int3", key=jax.random.key(0)),
        quant_matmul(tokens, quantize(w, "int8")),
        quant_matmul(tokens, grouped),
        quant_matmul(quantize(x, "mxfp8"), mx, bias=1),
    )


@four_devices
@pytest.mark.parametrize(
    ("kind", "x_spec", "w_spec"),
    [
        (AxisType.Explicit, (None, "d"), ("d",)),
        (AxisType.Explicit, (None, None, "d"), (None, "d")),
        (AxisType.Auto, ("d",), ("d",)),
    ],
)
def test_no_bit_and_no_draw_depends_on_the_sharding(kind, x_spec, w_spec):
    ours = jax.jit(every_op)(split(X, kind, *x_spec), split(X[0], kind, *w_spec))
    chex.assert_trees_all_equal(jax.device_get(ours), every_op(X, X[0]), strict=True)


@four_devices
@pytest.mark.parametrize("kind", [AxisType.Explicit, AxisType.Auto])
def test_rows_stay_on_their_devices(kind):
    def layer(x, w):
        noisy = fake_quantize(x, "int8", key=jax.random.key(0))
        return noisy, quant_matmul(quantize(x, "mxfp4"), w)

    x = split(np.zeros((2048, 1024), "float16"), kind, "d")
    text = jax.jit(layer).lower(x, quantize(np.ones((8, 1024)), "mxfp4")).compile().as_text()
    assert "all-gather" not in text and "all-to-all" not in text


@four_devices
def test_vmap_over_one_explicit_axis_with_another_split():
    mesh = jax.make_mesh((2, 2), ("x", "y"))
    x = jax.device_put(X, NamedSharding(mesh, P("x", "y")))
    with jax.set_mesh(mesh):
        results = jax.eval_shape(jax.vmap(lambda x: every_op(x, x)), x)
    assert {result.sharding.spec[0] for result in results} == {"x"}


def test_an_exported_layer_takes_any_batch():
    def layer(x):
        return quant_matmul(quantize(x, GROUPED), quantize(X[0], GROUPED)), quantize(x, "int8")

    any_batch = jax.ShapeDtypeStruct(jax.export.symbolic_shape("batch, 128"), X.dtype)
    exported = jax.export.export(jax.jit(layer))(any_batch)
    chex.assert_trees_all_equal(exported.call(X[1]), layer(X[1]))


@pytest.mark.parametrize("q", ["int8", "mxfp4"])
def test_no_step_makes_a_nan_or_an_infinity_of_finite_rows(q):
    x = X[0, :2] * np.float16([[0], [1]])
    with jax.debug_nans(True), jax.debug_infs(True), jax.disable_jit():
        gradient = jax.grad(lambda x: fake_quantize(x, q).sum())(x)
        assert not dequantize(quantize(x, q))[0].any() and (gradient[0] == 1).all()
