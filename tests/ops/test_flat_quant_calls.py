"""Shapes, options, bad input, memory and compilation: what does not depend on the arithmetic."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jaxcube
from jaxcube import flat_quant
from tests import oracle
from tests.oracle import BF16, F16, F32


@settings(max_examples=12)
@given(
    lead=st.lists(st.integers(1, 5), max_size=2),
    m=st.integers(1, 40),
    half_n=st.integers(1, 20),
    dtype=st.sampled_from([F16, BF16, F32]),
    flat=st.booleans(),
    on_chip=st.booleans(),
)
def test_any_shape(lead, m, half_n, dtype, flat, on_chip):
    n, on_chip = 2 * half_n, on_chip and dtype != F32
    x, p1, p2 = oracle.exact_inputs((*lead, m, n), dtype)
    key_5 = on_chip and m == 1 and n % 8 == 0
    codes, scales = oracle.flat_quant(x, p1, p2, 0.9, chip=on_chip, key_5=key_5)
    if flat and m > 1:
        x, codes = x.reshape(*lead, -1), codes.reshape(*lead, -1)
    result = flat_quant(x, p1, p2, clip_ratio=0.9, device="910B2" if on_chip else None)
    np.testing.assert_array_equal(result.values, oracle.pack(codes), strict=True)
    np.testing.assert_array_equal(result.scale, scales, strict=True)
    spread = scales.reshape(scales.shape + (1,) * (codes.ndim - scales.ndim))
    np.testing.assert_array_equal(jaxcube.dequantize(result), codes.astype(F32) * spread)


@pytest.mark.parametrize(("tokens", "dtype"), [(1031, BF16), (1048, F16), (1026, F32)])
def test_token_counts_that_no_block_divides(tokens, dtype):
    x, p1, p2 = oracle.exact_inputs((tokens, 48, 56), dtype)
    ratios = np.linspace(0.5, 1, tokens, dtype=F32)
    codes, scales = oracle.flat_quant(x, p1, p2, ratios)
    codes[1001:], scales[1001:] = 0, 0
    values, scale = flat_quant(x, p1, p2, clip_ratio=ratios, group_list=[7, 1001])
    np.testing.assert_array_equal(values, oracle.pack(codes))
    np.testing.assert_array_equal(scale, scales)


def test_flat_tokens_may_have_an_odd_n():
    x, p1, p2 = oracle.exact_inputs((3, 4, 5), F16)
    codes, _ = oracle.flat_quant(x, p1, p2)
    values, _ = flat_quant(x.reshape(3, 20), p1, p2)
    np.testing.assert_array_equal(values, oracle.pack(codes.reshape(3, 20)))


def test_no_tokens_give_empty_results():
    x, p1, p2 = oracle.exact_inputs((2, 0, 4, 6), F16)
    result = flat_quant(x, p1, p2)
    assert (result.values.shape, result.scale.shape) == ((2, 0, 4, 3), (2, 0))
    assert jaxcube.dequantize(result).shape == jaxcube.fake_flat_quant(x, p1, p2).shape == x.shape
    assert jaxcube.dequantize(jaxcube.flat_quant_mx(x, p1, p2)).shape == (2, 0, 24)


def test_factors_are_cast_to_the_dtype_of_x():
    x, p1, p2 = oracle.random_inputs((3, 8, 8), F32)
    x = x.astype(BF16)
    got, cast = flat_quant(x, p1, p2), flat_quant(x, p1.astype(BF16), p2.astype(BF16))
    np.testing.assert_array_equal(got.scale, cast.scale)


@pytest.mark.parametrize(
    ("dtype", "value", "rounded"),
    [(F16, 2049, 2048), (BF16, 1.00390625, 1), (BF16, 1.01171875, 1.015625)],
)
def test_a_cast_in_the_callers_jit_keeps_its_rounding(dtype, value, rounded):
    p1, p2 = np.eye(1, dtype=dtype), np.eye(2, dtype=dtype)
    scale = jax.jit(lambda x: flat_quant(x.astype(dtype), p1, p2).scale)(F32([[value, 0]]))
    assert scale == F32(rounded) / F32(7)


@pytest.mark.parametrize("name", ["xla", "910b2"])
def test_x64_changes_nothing(name):
    x, p1, p2 = oracle.exact_inputs((700, 32, 48), F16)
    options = {"clip_ratio": np.float64(0.9), "group_list": np.int64([650]), "device": name}
    narrow = flat_quant(x, p1, p2, **options)
    with jax.enable_x64(True):
        wide = flat_quant(x, p1, p2, **options)
    chex.assert_trees_all_equal(narrow, wide, strict=True)


class TestVariants(chex.TestCase):
    """With and without `jit`, and with arrays on the host or on a device."""

    @chex.variants(with_jit=True, without_jit=True, with_device=True, without_device=True)
    def test_each_way_of_calling_gives_the_oracles_bits(self):
        arrays = oracle.exact_inputs((5, 4, 6), F16)
        codes, scales = oracle.flat_quant(*arrays, 0.5)
        run = self.variant(lambda x, p1, p2, c: flat_quant(x, p1, p2, clip_ratio=c))
        result = run(*arrays, F32(0.5))
        chex.assert_trees_all_equal(tuple(result), (oracle.pack(codes), scales), strict=True)


@pytest.mark.parametrize("name", ["xla", "910b2"])
def test_traced_options(name):
    x, p1, p2 = oracle.exact_inputs((5, 4, 6), F16)
    run = jax.jit(lambda c, g: flat_quant(x, p1, p2, clip_ratio=c, group_list=g, device=name))
    _, scales = oracle.flat_quant(x, p1, p2, 1.25)
    np.testing.assert_array_equal(run(1.25, np.int32([2, 99])).scale, scales)
    np.testing.assert_array_equal(run(1.25, np.int32([1, 2])).scale, scales * F32([1, 1, 0, 0, 0]))
    values, scale = run(0.0, np.int32([2, 5]))
    assert np.isnan(scale).all() and not values.any()


def test_stop_gradient_lets_it_into_a_differentiated_function():
    x, p1, p2 = oracle.exact_inputs((2, 4, 6), F32)
    gradient = jax.grad(lambda x: x.sum() * flat_quant(jax.lax.stop_gradient(x), p1, p2).scale[0])(
        x
    )
    np.testing.assert_array_equal(gradient, oracle.flat_quant(x, p1, p2)[1][0])


X, P1, P2 = oracle.exact_inputs((3, 4, 6), F16)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"x": X[0, 0]}, ValueError, r"x must be \[\.\.\., 4, 6\] or \[\.\.\., 24\].*\(6,\)"),
        ({"p1": P2, "p2": P1}, ValueError, r"x must be \[\.\.\., 6, 4\].*\(3, 4, 6\)"),
        ({"p1": P1[0]}, ValueError, r"p1 must be a square matrix.*\(4,\)"),
        ({"p2": P2[:5]}, ValueError, r"p2 must be a square matrix.*\(5, 6\)"),
        ({"p2": None}, TypeError, "p2 must be an array.*NoneType"),
        ({"x": X[..., :5], "p2": P2[:5, :5]}, ValueError, "last axis of x must be even"),
        ({"x": X.astype(np.int8)}, TypeError, "x must be float16, bfloat16 or float32, got int8"),
        ({"p1": P1.astype(np.int32)}, TypeError, "p1 must be float16.*int32"),
        ({"clip_ratio": 0}, ValueError, r"clip_ratio must be in \(0, 1\], got 0"),
        ({"clip_ratio": 1.5}, ValueError, "clip_ratio.*1.5"),
        ({"clip_ratio": float("nan")}, ValueError, "clip_ratio.*nan"),
        ({"clip_ratio": jnp.float32([1, -2, 1])}, ValueError, "clip_ratio.*-2"),
        ({"clip_ratio": [1.0, 0.5]}, ValueError, r"clip_ratio.*one per token.*\(3,\).*\(2,\)"),
        ({"clip_ratio": "0.5"}, TypeError, "clip_ratio"),
        ({"group_list": [2, 1]}, ValueError, "group_list of type 0 must.*never fall"),
        ({"group_list": [2, -1], "group_list_type": 1}, ValueError, "group_list.*negative"),
        ({"group_list": [2**62] * 4, "group_list_type": 1}, ValueError, "x has only 3"),
        ({"group_list": [4]}, ValueError, "group_list totals 4 tokens, but x has only 3"),
        ({"group_list": [1.0]}, TypeError, "group_list must hold integers"),
        ({"group_list": []}, ValueError, "G >= 1"),
        ({"group_list": [1], "group_list_type": 2}, ValueError, r"group_list.*\[G, 2\]"),
        ({"group_list": [1], "group_list_type": 3}, ValueError, "group_list_type.*0 to 2; got 3"),
        ({"device": "910B"}, ValueError, "ambiguous.*910B1.*910B4"),
        ({"device": "ascend911"}, ValueError, "unknown chip.*910B2"),
        ({"device": "tpu"}, ValueError, "unknown device 'tpu'.*xla"),
        ({"device": 3}, TypeError, "device must be"),
    ],
)
def test_bad_input_is_named(changes, error, message):
    with pytest.raises(error, match=message):
        flat_quant(**({"x": X, "p1": P1, "p2": P2} | changes))


@pytest.mark.parametrize("name", ["xla", "910b2"])
def test_new_values_do_not_recompile(name):
    compilations = []

    def listen(event, *_, **__):
        compilations.append(event)

    flat_quant(X, P1, P2, group_list=[1], device=name)
    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        for ratio, groups in ((0.5, [2]), (1, np.int32([1, 3])), (np.float64(0.7), [0, 1, 1])):
            flat_quant(X, P1, P2, clip_ratio=ratio, group_list=groups, device=name)
        assert not compilations
        flat_quant(X[:2], P1, P2, group_list=[1], device=name)
        assert compilations
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="a GPU takes larger blocks")
@pytest.mark.parametrize("dtype", [F16, BF16])
@pytest.mark.parametrize("name", ["xla", "910b2"])
def test_memory_and_program_stay_flat_as_tokens_grow(name, dtype):
    def compiled(tokens):
        shapes = [jax.ShapeDtypeStruct(s, dtype) for s in ((tokens, 64, 64), (64, 64), (64, 64))]
        return jax.jit(lambda *a: flat_quant(*a, device=name)).lower(*shapes).compile()

    small, large = compiled(4000), compiled(40000)
    temporary = [program.memory_analysis().temp_size_in_bytes for program in (small, large)]
    assert temporary[1] <= 1.1 * temporary[0] < 2**24
    assert large.as_text().count("\n") <= 1.1 * small.as_text().count("\n")
