"""The suite that every device passes."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxcube
from jaxcube.devices import Ascend
from tests import oracle
from tests.oracle import BF16, F16

SHAPE = (5, 56, 64)  # most tests share it, and with it one compilation for each device


def chip_family(device):
    chip = device if isinstance(device, Ascend) else device.like
    return chip and chip.platform.family


def expected(device, x, p1, p2, clip_ratio=1.0):
    family = chip_family(device)
    key_5 = family == "910B" and x.shape[-2] == 1 and x.shape[-1] % 8 == 0
    return oracle.flat_quant(x, p1, p2, clip_ratio, chip=bool(family), key_5=key_5)


def assert_same(result, codes, scale):
    assert (result.values.dtype, result.scale.dtype) == (np.uint8, np.float32)
    np.testing.assert_array_equal(result.values, oracle.pack(codes), strict=True)
    np.testing.assert_array_equal(result.scale, scale, strict=True)


@pytest.mark.parametrize(
    ("shape", "dtype"),
    [
        (SHAPE, F16),
        ((3, 64, 80), BF16),
        ((3, 86, 128), BF16),
        ((101, 7, 10), F16),
        ((419, 1, 24), BF16),
        ((2, 150, 130), F16),
    ],
)
def test_exact_sums_give_the_oracles_bits(device, shape, dtype):
    x, p1, p2 = oracle.exact_inputs(shape, dtype)
    for ratio in (1.0, 0.83):
        result = jaxcube.flat_quant(x, p1, p2, clip_ratio=ratio, device=device)
        assert_same(result, *expected(device, x, p1, p2, ratio))


def test_the_exact_inputs_do_need_the_roundings():
    inputs = oracle.exact_inputs(SHAPE, F16)
    codes, scale = oracle.flat_quant(*inputs)
    wide_codes, wide_scale = oracle.flat_quant(*(a.astype(np.float32) for a in inputs))
    assert (codes != wide_codes).any() and (scale != wide_scale).any()


def test_random_data_differs_rarely_and_by_one(device):
    differences = []
    for seed in range(6):
        x, p1, p2 = oracle.random_inputs(SHAPE, F16, seed)
        values, scale = jaxcube.flat_quant(x, p1, p2, clip_ratio=0.9, device=device)
        codes, scales = expected(device, x, p1, p2, 0.9)
        differences.append(oracle.unpack(values) - codes)
        np.testing.assert_allclose(scale, scales, rtol=2**-10)
    assert np.abs(differences).max() <= 1
    assert np.count_nonzero(differences) <= np.size(differences) / 10_000


def through_identities(device, row, clip_ratio=1.0, dtype=F16):
    x = np.zeros(SHAPE, dtype)
    x[0, 0, : len(row)] = row
    p1, p2 = (np.eye(size, dtype=dtype) for size in SHAPE[1:])
    values, scale = jaxcube.flat_quant(x, p1, p2, clip_ratio=clip_ratio, device=device)
    return np.asarray(values)[0, 0], np.asarray(scale)[0]


@pytest.mark.parametrize(("ratio", "word"), [(1.0, 0xE0290427), (0.5, 0xB038F757)])
def test_ties_go_to_even_and_clipping_reaches_minus_eight(device, ratio, word):
    values, scale = through_identities(device, [7, 2.5, 3.5, -0.5, -7, 1.5, 0, -2.5], ratio)
    assert (values[:4].view("<u4")[0], scale) == (word, ratio)


def test_z_is_rounded_to_float16_before_it_becomes_a_code(device):
    values, scale = through_identities(device, [10, 0.71435546875, 2.142578125])
    assert oracle.unpack(values)[:3].tolist() == [7, 0, 2]
    assert scale == np.float32(10) / np.float32(7)


def test_scales_are_true_quotients(device):
    largest = np.arange(1, 41, dtype=np.float32)
    scales = [through_identities(device, [value], 0.9)[1] for value in largest]
    np.testing.assert_array_equal(scales, largest * np.float32(0.9) / np.float32(7))


def test_special_tokens_leave_their_neighbours_alone(device):
    x, p1, p2 = oracle.exact_inputs(SHAPE, F16)
    codes, scales = expected(device, x, p1, p2)
    x[0], x[1, 55, 63], x[3, 2, 0] = 0, np.nan, -np.inf
    values, scale = map(np.asarray, jaxcube.flat_quant(x, p1, p2, device=device))
    assert scale[0] == 0 and np.isnan(scale[1]) and not np.isfinite(scale[3])
    assert not values[[0, 1, 3]].any()
    np.testing.assert_array_equal(values[[2, 4]], oracle.pack(codes[[2, 4]]))
    np.testing.assert_array_equal(scale[[2, 4]], scales[[2, 4]])


@pytest.mark.parametrize("power", [-60, -16, 14, 60])
def test_y_has_float16s_range_on_the_chip_alone(device, power):
    x, p1, p2 = oracle.exact_inputs((3, 64, 80), BF16)
    x = (x.astype(np.float32) * np.float32(2.0**power)).astype(BF16)
    result = jaxcube.flat_quant(x, p1, p2, device=device)
    assert_same(result, *expected(device, x, p1, p2))
    survives = np.isfinite(result.scale).all() and (result.scale > 0).all()
    assert survives == (not chip_family(device) or power == -16)


def test_one_clip_ratio_for_each_token(device):
    x, p1, p2 = oracle.exact_inputs(SHAPE, F16)
    ratios = np.float32([1, 0.3, 0.77, 0.5, 0.91])
    result = jaxcube.flat_quant(x, p1, p2, clip_ratio=ratios, device=device)
    assert_same(result, *expected(device, x, p1, p2, ratios))


@pytest.mark.parametrize(
    ("kind", "groups", "total"),
    [(0, [1, 1, 3], 3), (1, [1, 0, 3], 4), (2, [[9, 1], [4, 0]], 1), (0, [5], 5), (1, [0, 0], 0)],
)
def test_a_group_list_limits_the_tokens(device, kind, groups, total):
    x, p1, p2 = oracle.exact_inputs(SHAPE, F16)
    options = {"group_list": np.int64(groups), "group_list_type": kind, "device": device}
    if chip_family(device) == "950":
        with pytest.raises(ValueError, match=r"has no group_list.*910B2"):
            jaxcube.flat_quant(x, p1, p2, **options)
        return
    total = 5 if total == 0 and chip_family(device) else total
    codes, scale = expected(device, x, p1, p2)
    x[total:], codes[total:], scale[total:] = np.nan, 0, 0
    assert_same(jaxcube.flat_quant(x, p1, p2, **options), codes, scale)


def test_under_jit_and_vmap_with_leading_axes_and_flat_tokens(device):
    x, p1, p2 = oracle.exact_inputs((2, 2, 3, 64, 64), F16)
    factors, ratios = np.stack([p1, p1.T]), np.float32([0.9, 0.6])

    def one_expert(x, p1, ratio):
        return jaxcube.flat_quant(x, p1, p2, clip_ratio=ratio, device=device)

    values, scale = jax.jit(jax.vmap(one_expert))(x.reshape(2, 2, 3, -1), factors, ratios)
    for i in range(2):
        codes, scales = expected(device, x[i], factors[i], p2, ratios[i])
        assert_same(jaxcube.Quantized(values[i], scale[i]), codes.reshape(2, 3, -1), scales)


def test_differentiating_names_the_op_that_can_be(device):
    x, p1, p2 = oracle.exact_inputs(SHAPE, F16)
    with pytest.raises(TypeError, match="fake_flat_quant"):
        jax.grad(lambda x: jaxcube.flat_quant(x, p1, p2, device=device).scale.sum())(jnp.asarray(x))
