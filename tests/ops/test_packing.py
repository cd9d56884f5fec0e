import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from jaxcube import dequantize, pack_int4, unpack_int4
from tests import oracle


@pytest.mark.parametrize(
    ("codes", "raw"),
    [([1, 2], "21"), ([1, -2, -8, 7], "e178"), ([[1, -2, 3], [-8, 7, -1]], "e103780f")],
)
def test_known_bytes(codes, raw):
    assert pack_int4(codes).tobytes().hex() == raw
    assert pack_int4(jnp.array(codes, jnp.int4), dtype=jnp.int8).tobytes().hex() == raw


def test_known_word():
    codes = [1, -2, 3, -4, 5, -6, 7, -8]
    word = pack_int4(codes, dtype=jnp.int32)
    assert word.dtype == np.int32 and np.asarray(word).view(np.uint32).tolist() == [0x87A5C3E1]
    assert unpack_int4(word).tolist() == codes


@pytest.mark.parametrize("dtype", [np.uint8, np.int8, np.int32])
def test_every_byte_keeps_its_signs(dtype):
    every = np.arange(256, dtype=np.uint8)
    codes = unpack_int4(every.view(dtype))
    np.testing.assert_array_equal(codes, oracle.unpack(every).astype(np.int8), strict=True)
    assert codes[2 * 0xF8 :][:2].tolist() == [-8, -1]


@given(st.data())
def test_any_axis_and_length(data):
    shapes = arrays.array_shapes(max_dims=3, min_side=0, max_side=9)
    codes = data.draw(arrays.arrays(np.int8, shapes, elements=st.integers(-8, 7)))
    axis = data.draw(st.integers(-codes.ndim, codes.ndim - 1))
    packed = pack_int4(codes, axis=axis)
    expected = np.moveaxis(oracle.pack(np.moveaxis(codes, axis, -1)), -1, axis)
    np.testing.assert_array_equal(packed, expected, strict=True)
    restored = unpack_int4(packed, axis=axis, size=codes.shape[axis])
    np.testing.assert_array_equal(restored, codes, strict=True)


def test_a_traced_code_keeps_its_low_bits():
    assert jax.jit(pack_int4)(np.int32([9, 17])).tolist() == [0x19]


def test_dequantize_reads_words():
    words = pack_int4(np.arange(-8, 8).reshape(2, 8), dtype=np.int32)
    expected = np.arange(-8, 8).reshape(2, 8) * [[0.5], [2]]
    np.testing.assert_array_equal(dequantize((words, np.float32([0.5, 2]))), expected)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: pack_int4(np.int8([1, 9])), "-8 to 7; got 9"),
        (lambda: pack_int4(jnp.int32([-9, 1])), "-8 to 7; got -9"),
        (lambda: pack_int4(np.int64([2**32, 0])), "got 4294967296"),
        (lambda: pack_int4([1.0, 2.0]), "a must hold integers"),
        (lambda: pack_int4([1, 2, 3], dtype=np.int32), "multiple of 8.*got 3"),
        (lambda: pack_int4([1, 2], dtype=np.int16), "dtype must be uint8"),
        (lambda: pack_int4([1, 2], axis=1), "axis must be from -1 to 0; got 1"),
        (lambda: unpack_int4(np.int64([1])), "packed must be packed int4.*int64"),
        (lambda: dequantize(([[0x21, 0x43]], [1.0])), "values must be packed int4.*int64"),
        (lambda: unpack_int4(np.uint8([1, 2]), size=5), "size must be from 3 to 4; got 5"),
        (lambda: dequantize(np.uint8([1, 2])), r"pair \(values, scale\)"),
        (lambda: dequantize((np.ones((3, 2), "u1"), np.ones(2))), "scale must have the leading"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()
