import re
from functools import partial

import chex
import jax
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxcube
from tests import oracle

pytestmark = pytest.mark.skipif(jax.device_count() != 4, reason="needs four devices")
AUTO, EXPLICIT = AxisType.Auto, AxisType.Explicit
COLLECTIVE = re.compile(
    r"= \(?(\w+)\[.* (all-gather|all-reduce|all-to-all|collective-permute|reduce-scatter)\("
)


def mesh_of(kind, shape=(4,), names=("d",)):
    return jax.make_mesh(shape, names, axis_types=(kind,) * len(shape))


def split(a, mesh, *spec):
    return jax.device_put(a, NamedSharding(mesh, P(*spec)))


def codes(*shape, dtype="int8"):
    return np.random.default_rng(shape).integers(-8, 8, shape).astype(dtype)


def compiled(function, *arguments):
    """The program, and its collectives with the dtypes that they move."""
    program = jax.jit(function).lower(*arguments).compile()
    return program, {f"{op} {dtype}" for dtype, op in COLLECTIVE.findall(program.as_text())}


def local_results(function, *arguments):
    program, collectives = compiled(function, *arguments)
    assert not collectives
    results = program(*arguments)
    assert all(a.addressable_shards[0].data.size == a.size // 4 for a in jax.tree.leaves(results))
    return results


def assert_same_bits(results, expected):
    def bits(tree):
        return [np.asarray(a).view(f"u{a.dtype.itemsize}") for a in jax.tree.leaves(tree)]

    chex.assert_trees_all_equal_dtypes(jax.tree.leaves(results), jax.tree.leaves(expected))
    chex.assert_trees_all_equal(bits(results), bits(expected), strict=True)


@pytest.mark.parametrize(("kind", "tokens"), [(AUTO, 1084), (EXPLICIT, 1084), (EXPLICIT, 4)])
def test_sharded_tokens_stay_where_they_are(kind, tokens):
    x, p1, p2 = oracle.exact_inputs((tokens, 64, 72), oracle.BF16)
    results = local_results(jaxcube.flat_quant, split(x, mesh_of(kind), "d"), p1, p2)
    expected, scale = oracle.flat_quant(x, p1, p2)
    assert_same_bits(results, (oracle.pack(expected), scale))


@pytest.mark.parametrize("kind", [AUTO, EXPLICIT])
def test_training_on_many_sharded_tokens_only_sums_gradients(kind):
    x, p1, p2 = oracle.random_inputs((1084, 32, 64), oracle.F32)
    gradient = jax.grad(lambda p1, x: jaxcube.fake_flat_quant(x, p1, p2, bits=None).sum(), (0, 1))
    mesh = mesh_of(kind)
    with jax.set_mesh(mesh):
        program, collectives = compiled(gradient, p1, split(x, mesh, "d"))
        summed, dx = program(p1, split(x, mesh, "d"))
    assert collectives == {"all-reduce f32"}
    expected = (x.astype(float) @ p2).sum((0, 2))
    np.testing.assert_allclose(summed, np.tile(expected, (32, 1)), atol=1e-2)
    each = np.outer(p1.sum(0), p2.sum(1))  # a shard's 271 tokens end in a ragged block
    np.testing.assert_allclose(dx, np.broadcast_to(each, x.shape), atol=1e-4)


@pytest.mark.parametrize("name", ["xla", "910b2"])
def test_under_shard_map(name):
    x, p1, p2 = oracle.exact_inputs((1084, 64, 72), oracle.F16)
    mesh, local = mesh_of(EXPLICIT), partial(jaxcube.flat_quant, device=name)
    mapped = jax.shard_map(local, mesh=mesh, in_specs=(P("d"), P(), P()), out_specs=P("d"))
    expected, scale = oracle.flat_quant(x, p1, p2)
    results = local_results(mapped, split(x, mesh, "d"), p1, p2)
    assert_same_bits(results, (oracle.pack(expected), scale))


def test_two_explicit_axes_with_a_group_list_and_ratios():
    x, p1, p2 = oracle.random_inputs((2, 6, 8, 8), oracle.F16)
    ratios = np.linspace(0.5, 1, 12, dtype=np.float32).reshape(2, 6)

    def run(x):
        return jaxcube.flat_quant(x, p1, p2, clip_ratio=ratios, group_list=[8])

    mesh = mesh_of(EXPLICIT, (2, 2), ("batch", "sequence"))
    with jax.set_mesh(mesh):
        results = local_results(run, split(x, mesh, "batch", "sequence"))
    assert_same_bits(results, run(x))


@pytest.mark.parametrize("kind", [AUTO, EXPLICIT])
def test_a_split_token_is_gathered_and_keeps_its_bits(kind):
    x, p1, p2 = oracle.random_inputs((6, 16, 16), oracle.F32)
    x = x.reshape(6, 256)

    def run(x):
        return jaxcube.flat_quant(x, p1, p2), jaxcube.fake_flat_quant(x, p1, p2)

    sharded = split(x, mesh_of(kind), None, "d")
    program, collectives = compiled(run, sharded)
    (values, _), fake = results = program(sharded)
    assert collectives == {"all-gather f32"}
    assert_same_bits(results, jax.jit(run)(x))
    assert kind == AUTO or values.sharding.spec == fake.sharding.spec == P(None, "d")


@pytest.mark.parametrize("kind", [AUTO, EXPLICIT])
@pytest.mark.parametrize(("axis", "moved"), [("out", set()), ("in", {"all-reduce s32"})])
def test_tensor_parallel_weights_stay_where_they_are(kind, axis, moved):
    x, w, scale = codes(3, 2048), codes(1536, 2048), codes(1536, dtype="f4")
    mesh, spec = mesh_of(kind), ("d", None) if axis == "out" else (None, "d")

    def run(rows, columns):
        w4a4 = jaxcube.quant_matmul((oracle.pack(x), scale[:3]), (rows, scale), bias=codes(1536))
        return w4a4, jaxcube.w4a8_matmul(x, columns, scale, out_dtype="float32")

    weights = split(oracle.pack(w), mesh, *spec), split(oracle.pack(w.T), mesh, *spec[::-1])
    program, collectives = compiled(run, *weights)
    results, sums = program(*weights), x.astype("f4") @ w.T.astype("f4")
    assert collectives == moved
    np.testing.assert_array_equal(results[0], (sums + codes(1536)) * scale * scale[:3, None])
    np.testing.assert_array_equal(results[1], sums * scale)
    assert axis == "in" or all(y.sharding.spec == P(None, "d") for y in results)


@pytest.mark.parametrize("spec", [("d", None), (None, "d")])
def test_weights_on_the_axis_of_the_tokens_are_gathered_as_bytes(spec):
    mesh, x, w = mesh_of(EXPLICIT), codes(8, 32), codes(16, 32)

    def run(x, w):
        return jaxcube.quant_matmul((x, np.ones(8, "f4")), (w, np.ones(16, "f4")))

    operands = split(oracle.pack(x), mesh, "d"), split(oracle.pack(w), mesh, *spec)
    program, collectives = compiled(run, *operands)
    y = program(*operands)
    assert (collectives, y.sharding.spec) == ({"all-gather u8"}, P("d", None))
    np.testing.assert_array_equal(y, x.astype(int) @ w.T)


@pytest.mark.parametrize("name", ["xla", "910b2"])
@pytest.mark.parametrize(
    ("of_a", "of_b", "of_result", "moved"),
    [
        (("x",), (None, "y"), P("x", None, "y"), set()),
        ((None, "x", "y"), ("y",), P(None, "x", None), {"all-reduce s32"}),
    ],
)
def test_a_product_on_two_explicit_axes(name, of_a, of_b, of_result, moved):
    mesh = mesh_of(EXPLICIT, (2, 2), ("x", "y"))
    a, b, bias = codes(2, 6, 40), codes(40, 18), codes(18)
    run = partial(jaxcube.matmul, bias=bias, scale=0.1, out_dtype="float16", device=name)
    operands = split(a, mesh, *of_a), split(b, mesh, *of_b)
    program, collectives = compiled(run, *operands)
    y = program(*operands)
    assert (collectives, y.sharding.spec) == (moved, of_result)
    scale = np.float32(0.1 if name == "xla" else 819 / 8192)  # the chip keeps 10 mantissa bits
    assert_same_bits(y, ((a.astype(int) @ b + bias).astype("f4") * scale).astype("f2"))


def test_the_gradient_of_a_product_with_k_split():
    mesh, a, b = mesh_of(EXPLICIT), codes(3, 8, dtype="f4"), codes(8, 5, dtype="f4")
    gradient = jax.grad(lambda a, b, c: jaxcube.matmul(a, b, bias=c).sum(), (0, 1, 2))
    with jax.set_mesh(mesh):
        results = jax.jit(gradient)(split(a, mesh, None, "d"), split(b, mesh, "d"), b[0])
    ones = np.ones((3, 5), "f4")
    assert_same_bits(results, (ones @ b.T + 0, a.T @ ones + 0, ones.sum(0)))


@pytest.mark.parametrize("kind", [AUTO, EXPLICIT])
def test_float16_columns_stay_where_they_are(kind):
    a, b = codes(8, 16, dtype="f2"), codes(16, 16, dtype="f2")
    assert_same_bits(local_results(jaxcube.matmul, a, split(b, mesh_of(kind), None, "d")), a @ b)


def every_op(x, device):
    """Of float16 `[4, 4, 12]`. A shard of its last axis is odd, so it holds no whole bytes."""
    p1, p2, whole = codes(4, 4, dtype="f2"), codes(12, 12, dtype="f2"), x.astype("int8")
    as_bytes, chip = x.astype("int8").astype("uint8"), "950" if device != "xla" else device
    tokens = as_bytes, np.ones(4, "f4")
    return (
        jaxcube.flat_quant(x, p1, p2, device=device),
        jaxcube.dequantize(jaxcube.flat_quant_mx(x, p1, p2, device=chip)),
        jaxcube.fake_flat_quant(x, p1, p2, device=device),
        jaxcube.dequantize(tokens),
        jaxcube.pack_int4(whole),
        jaxcube.unpack_int4(as_bytes, size=23),
        jaxcube.matmul(x, x, transpose_b=True, device=device),
        jaxcube.w4a8_matmul(whole, as_bytes.sum(0, "uint8").T, 0.5, n=7, device=device),
        jaxcube.quant_matmul(tokens, tokens, device=device),
        jaxcube.philox(3, as_bytes.sum((0, 2), "uint32"), (3, 4), device=chip),
        jaxcube.clamp(x, -x, 3, count=50, device=chip),
        jaxcube.from_format(jaxcube.to_format(x, "ZZ"), "ZZ", (4, 12)),
        jaxcube.from_format(x, "ND", x.shape),
        jaxcube.to_batch_layout(x[..., None, None], "NORMAL"),
    )


@pytest.mark.parametrize(
    ("kind", "spec"), [(EXPLICIT, ("d",)), (EXPLICIT, (None, None, "d")), (AUTO, (None, "d"))]
)
def test_every_op_takes_sharded_arrays(kind, spec):
    x, run = codes(4, 4, 12, dtype="f2"), partial(every_op, device="xla")
    assert_same_bits(jax.jit(run)(split(x, mesh_of(kind), *spec)), run(x))


@pytest.mark.parametrize(("name", "axis"), [("xla", 1), ("910b2", 2)])
def test_every_op_traces_under_vmap_over_one_explicit_axis_with_another_split(name, axis):
    mesh, spec = mesh_of(EXPLICIT, (2, 2), ("x", "y")), ("x", *[None] * axis, "y")
    x = split(codes(2, 4, 4, 12, dtype="f2"), mesh, *spec)
    with jax.set_mesh(mesh):
        results = jax.eval_shape(jax.vmap(partial(every_op, device=name)), x)
    assert {result.sharding.spec[0] for result in jax.tree.leaves(results)} == {"x"}


def test_the_model_clamps_each_shard():
    x, run = codes(6, 8, dtype="f2"), partial(jaxcube.clamp, min=-2, max=3, count=21, device="950")
    expected = np.where(np.arange(48).reshape(6, 8) < 21, x.clip(-2, 3), 0)
    assert_same_bits(local_results(run, split(x, mesh_of(EXPLICIT), None, "d")), expected)


@pytest.mark.parametrize("kind", [AUTO, EXPLICIT])
def test_philox_from_sharded_keys(kind):
    keys = np.uint32([[key, 0] for key in range(4)])
    draw = jax.vmap(lambda key: jaxcube.philox(key, 0, (2, 5)))
    expected = [oracle.philox_words(key, 0, np.arange(10).reshape(2, 5)) for key in range(4)]
    assert_same_bits(local_results(draw, split(keys, mesh_of(kind), "d")), np.stack(expected))


@pytest.mark.parametrize("name", ["xla", "950"])
def test_each_shard_draws_its_own_slice_of_a_philox_stream(name):
    def draw():
        return jaxcube.philox(7, 3 * jax.lax.axis_index("d"), 12, device=name)

    words = jax.jit(jax.shard_map(draw, mesh=mesh_of(EXPLICIT), in_specs=(), out_specs=P("d")))()
    np.testing.assert_array_equal(words, oracle.philox_words(7, 0, np.arange(48)))


@pytest.mark.parametrize("kind", [AUTO, EXPLICIT])
def test_codes_split_along_a_row_stay_where_they_are(kind):
    def run(a):
        packed = jaxcube.pack_int4(a, dtype="int32")
        return jaxcube.unpack_int4(packed), jaxcube.dequantize((packed, np.ones(3, "f4")))

    a = codes(3, 64)
    results = local_results(run, split(a, mesh_of(kind), None, "d"))
    assert_same_bits(results, (a, a.astype("f4")))


def test_every_op_is_exported_with_its_sharding():
    x = split(codes(4, 4, 12, dtype="f2"), mesh_of(EXPLICIT), "d")
    exported = jax.export.export(jax.jit(partial(every_op, device="xla")), platforms=["cuda"])(x)
    assert exported.nr_devices == 4
