import re

import jax
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxcube
from tests import oracle

pytestmark = pytest.mark.skipif(jax.device_count() != 4, reason="needs four devices")
COLLECTIVE = re.compile("all-gather|all-reduce|all-to-all|collective-permute|reduce-scatter")


def mesh_of(kind, shape=(4,), names=("tokens",)):
    return jax.make_mesh(shape, names, axis_types=(kind,) * len(shape))


def assert_local_and_same(function, mesh, spec, x, *others):
    sharded = jax.device_put(x, NamedSharding(mesh, spec))
    program = jax.jit(function).lower(sharded, *others).compile()
    assert not COLLECTIVE.search(program.as_text())
    results = program(sharded, *others)
    assert all(result.addressable_shards[0].data.size == result.size // 4 for result in results)
    return results


def assert_same_bits(results, expected):
    for result, wanted in zip(results, expected, strict=True):
        np.testing.assert_array_equal(result, wanted)


@pytest.mark.parametrize(
    ("kind", "tokens"),
    [
        (AxisType.Auto, 768),
        (AxisType.Auto, 1084),
        (AxisType.Explicit, 1084),
        (AxisType.Explicit, 4),
    ],
)
def test_sharded_tokens_stay_where_they_are(kind, tokens):
    x, p1, p2 = oracle.random_inputs((tokens, 64, 72), oracle.BF16)
    results = assert_local_and_same(jaxcube.flat_quant, mesh_of(kind), P("tokens"), x, p1, p2)
    assert_same_bits(results, jaxcube.flat_quant(x, p1, p2))


@pytest.mark.parametrize("name", ["xla", "910b2"])
def test_under_shard_map(name):
    x, p1, p2 = oracle.exact_inputs((1084, 64, 72), oracle.F16)
    mesh, specs = mesh_of(AxisType.Explicit), (P("tokens"), P(), P())

    def local(*arrays):
        return jaxcube.flat_quant(*arrays, device=name)

    mapped = jax.shard_map(local, mesh=mesh, in_specs=specs, out_specs=P("tokens"))
    codes, scale = oracle.flat_quant(x, p1, p2)
    results = assert_local_and_same(mapped, mesh, P("tokens"), x, p1, p2)
    assert_same_bits(results, (oracle.pack(codes), scale))


def test_two_explicit_axes_with_a_group_list_and_ratios():
    x, p1, p2 = oracle.random_inputs((2, 6, 8, 8), oracle.F16)
    ratios = np.linspace(0.5, 1, 12, dtype=np.float32).reshape(2, 6)

    def run(x):
        return jaxcube.flat_quant(x, p1, p2, clip_ratio=ratios, group_list=[8])

    mesh = mesh_of(AxisType.Explicit, (2, 2), ("batch", "sequence"))
    with jax.set_mesh(mesh):
        results = assert_local_and_same(run, mesh, P("batch", "sequence"), x)
    assert_same_bits(results, run(x))


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.parametrize("spec", [P("tokens"), P(None, "tokens")])
def test_every_op_takes_sharded_arrays(kind, spec):
    x, p1, p2 = oracle.exact_inputs((8, 8, 16), oracle.F16)
    w = jaxcube.flat_quant(x[:3], p1, p2)

    def run(x):
        quantized, rows = jaxcube.flat_quant(x, p1, p2), x[..., 0]
        codes = jaxcube.unpack_int4(quantized.values)
        return (
            jaxcube.dequantize(quantized),
            jaxcube.pack_int4(codes),
            jaxcube.quant_matmul(quantized, w),
            jaxcube.dequantize(jaxcube.flat_quant_mx(x, p1, p2)),
            jaxcube.fake_flat_quant(x, p1, p2),
            jaxcube.clamp(rows, -0.5, 0.5, count=50),
            jaxcube.matmul(x, p2),
            jaxcube.w4a8_matmul(codes, w.values[:2].reshape(16, 8), 0.5),
        )

    assert_same_bits(run(jax.device_put(x, NamedSharding(mesh_of(kind), spec))), run(x))


def test_gradients_are_summed_over_explicit_shards():
    x, p1, p2 = oracle.random_inputs((8, 4, 6), oracle.F32)
    gradient = jax.jit(jax.grad(lambda p1, x: jaxcube.fake_flat_quant(x, p1, p2).sum()))
    expected, mesh = gradient(p1, x), mesh_of(AxisType.Explicit)
    with jax.set_mesh(mesh):
        summed = gradient(p1, jax.device_put(x, P("tokens")))
    np.testing.assert_allclose(summed, expected, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("name", ["xla", "950"])
def test_each_shard_draws_its_own_slice_of_a_philox_stream(name):
    def draw():
        return jaxcube.philox(7, 3 * jax.lax.axis_index("tokens"), 12, device=name)

    mesh = mesh_of(AxisType.Explicit)
    words = jax.jit(jax.shard_map(draw, mesh=mesh, in_specs=(), out_specs=P("tokens")))()
    np.testing.assert_array_equal(words, oracle.philox_words(7, 0, np.arange(48)))


def test_a_product_with_sharded_columns():
    x, _, p2 = oracle.exact_inputs((1, 8, 16), oracle.F16)
    b = jax.device_put(p2, NamedSharding(mesh_of(AxisType.Explicit), P(None, "tokens")))
    np.testing.assert_array_equal(jaxcube.matmul(x[0], b), jaxcube.matmul(x[0], p2))
