"""Every op under JAX's global settings and transformations, and from several threads."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial
from threading import Barrier

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxcube
from tests import oracle
from tests.oracle import BF16, F16, F32
from tests.stress import trials as t
from tests.stress.trials import LONG, attempt, examples


def small_trials(chip, later_chip):
    return [
        partial(t.flat_quant, device=chip, shape=(6, 3, 8), dtype=F16, groups=True),
        partial(t.flat_quant_mx, device=later_chip, shape=(6, 3, 8), dtype=F16),
        partial(t.matmul, device=chip, mnk=(6, 3, 8), dtype=F32, out=F32, extras="bias hf32"),
        partial(t.w4a8_matmul, device=chip, mnk=(6, 3, 8)),
        partial(t.quant_matmul, device=chip, lead=(6,), n=3, k=8, bias=np.int32),
        partial(t.philox, device=later_chip, shape=(3, 4), stride=8, dtype=F32),
        partial(t.clamp, device=later_chip, shape=(6, 3), dtype=BF16, counted=True),
    ]


TRIALS = [
    *small_trials("xla", "xla"),
    *(small_trials("910b2", "950") if LONG else []),
    partial(t.dequantize, shape=(6, 3), fp4=True),
    partial(t.packing, shape=(6, 3), dtype="int64"),
    partial(t.formats, name="NZ", shape=(6, 3), dtype=F16),
]
IDS = [f"{make.func.__name__}-{make.keywords.get('device', 'xla')}" for make in TRIALS]


@pytest.mark.parametrize("make", TRIALS, ids=IDS)
@examples(3)
@given(data=st.data())
def test_x64_and_a_low_matmul_precision_change_nothing(make, data):
    with jax.enable_x64(), jax.default_matmul_precision("BF16_BF16_F32"):
        attempt(data.draw, make)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("make", TRIALS, ids=IDS)
@examples(2)
@given(data=st.data())
def test_no_step_makes_a_nan_or_an_infinity_of_finite_data(make, data):
    with jax.debug_nans(True), jax.debug_infs(True), jax.disable_jit():
        attempt(data.draw, make, finite=True)


@pytest.mark.parametrize(("device", "m"), [("xla", 3), *[("910b2", 1)] * bool(LONG)])
def test_nor_does_the_gradient_at_a_zero_token(device, m):
    x, p1, p2 = oracle.exact_inputs((6, m, 8), F16)
    x[2] = 0

    def loss(x, p1, p2, ratio):
        y = jaxcube.fake_flat_quant(x, p1, p2, clip_ratio=ratio, device=device)
        return y.astype(F32).sum()

    with jax.debug_nans(True), jax.debug_infs(True), jax.disable_jit():
        dx, *_ = jax.grad(loss, range(4))(x, p1, p2, F32(0.75))
    # With no scale to round to, the token's gradient is that of the transform.
    straight = np.outer(p1.astype(float).sum(0), p2.astype(float).sum(1))
    np.testing.assert_allclose(dx[2], straight, rtol=1e-3)


def test_each_thread_keeps_its_own_default_device():
    a, scale = np.full((1, 1), 100, np.int8), F32(0.7)
    chip = oracle.keep_bits(scale, 10, np.trunc)
    devices = {"xla": scale, "hopper": scale, t.DEVICES["like-910b2"]: chip, "950": chip}
    shared = jax.jit(lambda a: jaxcube.matmul(a, a, scale=0.7, out_dtype="float16"))
    together = Barrier(len(devices), timeout=60)

    def work(device):
        with jaxcube.default_device(device):
            together.wait()
            direct = (jaxcube.matmul(a, a, scale=0.7, out_dtype="float16") for _ in range(50))
            return {y.item() for y in (*direct, *(shared(a) for _ in range(50)))}

    with ThreadPoolExecutor(len(devices)) as pool:
        results = list(pool.map(work, devices))
    assert results == [{float(F16(10000 * scale))} for scale in devices.values()]
    assert results[0] != results[-1]


def test_an_exported_layer_takes_any_batch():
    x, p1, p2 = oracle.exact_inputs((5, 2, 4, 6), F16)
    w = np.arange(3 * 24).reshape(3, 24) % 16 - 8

    def layer(x):
        return jaxcube.quant_matmul(
            jaxcube.flat_quant(x, p1, p2), (oracle.pack(w), np.ones(3, F32))
        )

    any_batch = jax.ShapeDtypeStruct(jax.export.symbolic_shape("batch, 2, 4, 6"), F16)
    exported = jax.export.export(jax.jit(layer), platforms=["cpu", "cuda"])(any_batch)
    codes, scale = oracle.flat_quant(x, p1, p2)
    expected = (codes.reshape(5, 2, 24) @ w.T).astype(F32) * scale[..., None]
    np.testing.assert_array_equal(exported.call(x), expected)


def test_a_donated_argument_holds_the_result():
    x = jax.numpy.arange(8, dtype=F32)
    y = jax.jit(partial(jaxcube.clamp, min=2, max=5), donate_argnums=0)(x)
    assert x.is_deleted() and y.tolist() == [2, 2, 2, 3, 4, 5, 5, 5]


@pytest.mark.parametrize("dtype", ["float16", "int8"])
def test_each_side_of_an_exported_product_may_be_open(dtype):
    a, b = np.arange(24).reshape(2, 3, 4).astype(dtype), np.ones((2, 4, 5), dtype)
    shapes = jax.export.symbolic_args_specs((a, b), ("2, m, _", "2, _, n"))
    exported = jax.export.export(jax.jit(jaxcube.matmul))(*shapes)
    np.testing.assert_array_equal(exported.call(a, b), a @ b)


def test_a_mapped_axis_may_be_open_or_empty():
    def codes(x, ratio):
        p = np.eye(2, dtype=F16)
        return jaxcube.unpack_int4(jaxcube.flat_quant(x, p, p, clip_ratio=ratio).values)

    x, ratios = np.tile(F16([[7, -3], [0, 2]]), (3, 1, 1)), np.ones(3, "f")
    shapes = jax.export.symbolic_args_specs((x, ratios), "batch, ...")
    exported = jax.export.export(jax.jit(jax.vmap(codes)))(*shapes)
    np.testing.assert_array_equal(exported.call(x, ratios), x)
    assert jax.vmap(codes, (None, 0))(x[0], ratios[:0]).shape == (0, 2, 2)


def test_a_number_that_keeps_coming_serves_outside_jit():
    mesh, split = jax.sharding.Mesh(jax.devices(), "x"), jax.P("x")
    x = np.arange(4, dtype="f")
    clamp = jax.shard_map(
        lambda x: jaxcube.clamp(x, 0.375), mesh=mesh, in_specs=split, out_specs=split
    )
    for _ in range(12):
        assert clamp(x).tolist() == [0.375, 1, 2, 3]
