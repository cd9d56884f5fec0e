import dataclasses
import itertools
import math

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest

from jaxcube import clamp
from jaxcube.devices import Ascend, BufferOverflowError, PlatformInfo, UnsupportedError, Xla
from tests.oracle import BF16, F16, F32

SMALL_950 = Ascend(dataclasses.replace(PlatformInfo.named("950"), ub_size=1024))
DEVICES = pytest.mark.parametrize("device", [Xla(), SMALL_950], ids=["xla", "950"])
INTEGERS = [np.dtype(f"{sign}{size}") for size in (1, 2, 4, 8) for sign in "iu"]


def bits(a):
    return np.asarray(a).view(f"u{a.dtype.itemsize}")


def edge_values(dtype):
    if dtype in INTEGERS:
        least, most = np.iinfo(dtype).min, np.iinfo(dtype).max
        return np.array([least, least + 1, 0, 1, 100, most - 1, most], dtype)
    tiny = float(ml_dtypes.finfo(dtype).smallest_subnormal)
    values = np.array([-np.inf, -1, -tiny, -0.0, 0.0, tiny, 2, np.inf, np.nan, -np.nan], dtype)
    bits(values)[-1] |= 1  # a payload
    return values


def expected(x, low, high):
    """One element at a time, with -0 below +0."""

    def rank(value):
        return value.item(), math.copysign(1, value)

    def one(*three):
        nans = [value for value in (three[0], three[2], three[1]) if math.isnan(value)]
        return nans[0] if nans else min(max(three[:2], key=rank), three[2], key=rank)

    return np.array(
        [one(*three) for three in zip(*np.broadcast_arrays(x, low, high), strict=True)], x.dtype
    )


@DEVICES
@pytest.mark.parametrize("dtype", [*INTEGERS, F16, BF16, F32])
def test_every_triple_of_edge_values(device, dtype):
    values = edge_values(dtype)
    x, low, high = values[np.array(list(itertools.product(range(len(values)), repeat=3))).T]
    with jax.enable_x64(x.itemsize == 8):
        result = clamp(x, low, high, device=device)
    assert result.dtype == dtype
    np.testing.assert_array_equal(bits(result), bits(expected(x, low, high)))


@DEVICES
@pytest.mark.parametrize("low", [None, -0.0, 0, np.full(10, -1, F32)])
@pytest.mark.parametrize("high", [None, 0.0, np.full(10, 1, F32)])
def test_scalar_tensor_and_absent_bounds(device, low, high):
    x = edge_values(F32)
    wanted = expected(
        x, F32(-np.inf if low is None else low), F32(np.inf if high is None else high)
    )
    np.testing.assert_array_equal(bits(clamp(x, low, high, device=device)), bits(wanted))


def test_float64_takes_numbers_and_lists_as_bounds():
    with jax.enable_x64(True):
        assert clamp(np.float64([-3, 0.1, 7]), 0, [1, 1, 5]).tolist() == [0, 0.1, 5]


def test_a_traced_scalar_bound_is_cast():
    assert jax.jit(clamp)(F16([-1, 2]), F32(0.5)).tolist() == [0.5, 2]


def test_crossed_bounds_and_signed_zeros():
    np.testing.assert_array_equal(clamp([np.nan, 0], 5, 2), [np.nan, 2])
    assert [bits(clamp(F32(-0.0), *bounds)) for bounds in ((0.0, 1), (-1, 0.0))] == [0, 2**31]


@DEVICES
def test_count_zeroes_the_tail(device):
    x = np.arange(300, dtype=np.int16).reshape(3, 100)
    wanted = np.where(x < 205, np.clip(x, 5, 200), 0)
    np.testing.assert_array_equal(clamp(x, 5, 200, count=205, device=device), wanted)
    traced = jax.jit(lambda low, high, count: clamp(x, low, high, count=count, device=device))
    np.testing.assert_array_equal(traced(5, 200, 205), wanted)
    np.testing.assert_array_equal(traced(-(2**20), 2**20, 999), x)
    assert not traced(5, 200, -1).any()


@DEVICES
def test_it_has_the_gradient_of_jnp_clip(device):
    x, low = F32([-2, -1, 0, 1, 2, 0.5]), np.full(6, -1, F32)
    weights = F32([1, 2, 3, 4, 5, 6])
    ours = jax.grad(lambda *a: clamp(*a, count=5, device=device) @ weights, range(3))(x, low, 1.0)
    plain = jax.grad(lambda *a: jnp.clip(*a)[:5] @ weights[:5], range(3))(x, low, 1.0)
    for got, wanted in zip(ours, plain, strict=True):
        np.testing.assert_array_equal(got, wanted)


def test_bounds_broadcast_on_xla_alone():
    x, low = np.zeros((2, 3), F16), F16([1, -1, 2])
    np.testing.assert_array_equal(clamp(x, low), [[1, 0, 2]] * 2)
    with pytest.raises(UnsupportedError, match=r"min as a scalar or in shape \(2, 3\)"):
        clamp(x, low, device="950")


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"x": np.int64([2**40 + 5])}, TypeError, "int64, which JAX would cut to 32 bits"),
        ({"x": np.ones(2, bool)}, TypeError, "x must be int8.*bool"),
        ({"max": 300}, ValueError, "max must be a whole number from -128 to 127.*300"),
        ({"min": 0.5}, ValueError, "min must be a whole number.*0.5"),
        ({"min": np.ones(200, np.int16)}, TypeError, "min must.*int8; got int16"),
        ({"min": np.ones(3, np.int8)}, ValueError, r"min must broadcast.*\(200,\).*\(3,\)"),
        ({"count": 201}, ValueError, "count must be from 0 to 200; got 201"),
        ({"device": "910b2"}, UnsupportedError, "no clamp; these do: Ascend950"),
        (
            {"device": Ascend(dataclasses.replace(SMALL_950.platform, ub_size=64))},
            BufferOverflowError,
            "UB overflows: 128 bytes needed",
        ),
    ],
)
def test_bad_input_is_named(changes, error, message):
    with pytest.raises(error, match=message):
        clamp(**({"x": np.ones(200, np.int8), "min": 0, "max": 1} | changes))
