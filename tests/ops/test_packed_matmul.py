import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jaxcube
from jaxcube import quant_matmul, w4a8_matmul
from jaxcube.devices import UnsupportedError
from tests import oracle
from tests.oracle import BF16, F16, F32

DEVICES = pytest.mark.parametrize("name", ["xla", "910b2"])
equal = np.testing.assert_array_equal


def check_w4a8(m, n, k, transpose_a, transpose_b, name):
    rng = np.random.default_rng(0)
    a, b = rng.integers(-128, 128, (m, k), np.int8), rng.integers(-8, 8, (k, n), np.int8)
    packed = oracle.pack(b.T if transpose_b else b)
    if (k if transpose_b else n) % 2:
        packed[:, -1] |= 0x70  # whatever the padding holds must not count
    options = {"transpose_a": transpose_a, "transpose_b": transpose_b, "device": name}
    result = w4a8_matmul(a.T if transpose_a else a, packed, 0.5, n=n, out_dtype=F32, **options)
    equal(result, (a.astype(np.int64) @ b / 2).astype(F32), strict=True)


@settings(max_examples=10)
@given(st.tuples(*[st.integers(1, 200)] * 3), st.booleans(), st.booleans())
def test_w4a8_is_exact(shape, transpose_a, transpose_b):
    for name in ("xla", "910b2"):
        check_w4a8(*shape, transpose_a, transpose_b, name)


@pytest.mark.parametrize("transpose_b", [False, True])
def test_w4a8_in_blocks_that_do_not_divide_b(transpose_b):
    check_w4a8(3, 3001, 3005, False, transpose_b, "xla")


@DEVICES
def test_w4a8_rounds_once_to_float16(name):
    sums = [1367, 1369, 2049, 43679, 43680]
    a = np.array([np.clip(total - 127 * np.arange(344), 0, 127) for total in sums], np.int8)
    result = w4a8_matmul(a, np.ones((344, 1), np.uint8), 1.5, n=1, device=name)
    equal(result, F16([[2050], [2054], [3074], [65504], [np.inf]]), strict=True)


def test_w4a8_reads_a_flat_file_words_and_batches():
    a, b = np.int8([[[1, -2]], [[0, 1]]]), np.int8([[3, -8], [7, -1]])
    expected = [[[-11, -6]], [[7, -1]]]
    equal(w4a8_matmul(a, oracle.pack(b).view(np.int8).ravel(), 1, n=2), expected)
    equal(w4a8_matmul(a, oracle.pack(b.T), 1, transpose_b=True), expected)
    words = oracle.pack(np.tile(b, 4)).view(np.int32)
    equal(w4a8_matmul(a, words, 1), np.tile(expected, 4))


def int4_rows(shape, seed):
    rng = np.random.default_rng(seed)
    codes, scale = rng.integers(-8, 8, shape), rng.uniform(0.01, 1, shape[:-1]).astype(F32)
    return codes, jaxcube.Quantized(oracle.pack(codes), scale)


@DEVICES
@pytest.mark.parametrize("lead", [(), (2, 3), (150,)])
def test_quant_matmul_rounds_each_step(name, lead):
    (x_codes, x), (w_codes, w) = int4_rows((*lead, 130), 0), int4_rows((37, 130), 1)
    bias = np.random.default_rng(2).standard_normal(37, F32)
    expected = (x_codes @ w_codes.T).astype(F32) * w.scale * np.asarray(x.scale)[..., None] + bias
    equal(quant_matmul(x, w, bias=bias, device=name), expected, strict=True)


def test_quant_matmul_adds_an_integer_bias_ahead_of_the_scales():
    (x_codes, x), (w_codes, w) = int4_rows((3, 16), 0), int4_rows((5, 16), 1)
    expected = (x_codes @ w_codes.T + np.arange(5)).astype(F32) * w.scale * x.scale[:, None]
    equal(quant_matmul(x, w, bias=np.arange(5), out_dtype=BF16), expected.astype(BF16), strict=True)


def test_quant_matmul_takes_flat_quants_result_as_it_comes():
    x, p1, p2 = oracle.random_inputs((2, 6, 4, 8), F16)
    tokens, rows = jaxcube.flat_quant(x, p1, p2), jaxcube.flat_quant(x[0].reshape(6, 32), p1, p2)
    dense = np.asarray(jaxcube.dequantize(tokens)).reshape(2, 6, 32)
    expected = dense @ np.asarray(jaxcube.dequantize(rows)).T
    np.testing.assert_allclose(quant_matmul(tokens, rows), expected, atol=1e-4)
    equal(jax.vmap(quant_matmul, (0, None))(tokens, rows), quant_matmul(tokens, rows))
    assert quant_matmul(jaxcube.flat_quant(x[:0], p1, p2), rows).shape == (0, 6, 6)


@pytest.mark.parametrize("lead", [(1,), (3, 1), (3,)])
@pytest.mark.parametrize("out", [1, 5])
def test_no_axis_is_lost_where_m_is_one(lead, out):
    x, p1, p2 = oracle.random_inputs((*lead, 1, 8), F16)
    tokens = jaxcube.flat_quant(x.reshape(*lead, 8), p1, p2, clip_ratio=np.full(lead, 0.9))
    rows = jaxcube.flat_quant(np.ones((out, 8), F16), p1, p2)
    expected = np.asarray(jaxcube.dequantize(tokens)) @ np.asarray(jaxcube.dequantize(rows)).T
    assert expected.shape == (*lead, out)
    np.testing.assert_allclose(quant_matmul(tokens, rows), expected, atol=1e-5, strict=True)


def test_bad_input_is_named():
    a, (_, x), (_, w) = np.ones((2, 5), np.int8), int4_rows((3, 16), 0), int4_rows((5, 18), 1)
    with pytest.raises(ValueError, match=r"packed_b must have shape \(5, 2\).*N = 3.*\(5, 3\)"):
        w4a8_matmul(a, np.ones((5, 3), np.uint8), 1, n=3)
    with pytest.raises(TypeError, match=r"packed_b must be packed int4.*float32"):
        w4a8_matmul(a, np.ones((5, 3), F32), 1)
    with pytest.raises(TypeError, match="a must be int8, got int32"):
        w4a8_matmul(a.astype(np.int32), np.ones((5, 3), np.uint8), 1)
    with pytest.raises(ValueError, match="x has 16 values a token, and w has 18"):
        quant_matmul(x, w)
    with pytest.raises(TypeError, match="x is mxfp4 and w is int4, which cannot be multiplied"):
        quant_matmul(jaxcube.flat_quant_mx(*oracle.random_inputs((1, 4, 4), F16)), x)
    with pytest.raises(UnsupportedError, match=r"950 cannot multiply int4.*910B"):
        quant_matmul(x, x, device="950")


def test_the_chip_cuts_a_scale_and_does_not_round_it():
    one, nearly_two = (np.int8([[1]]), np.uint8([[1]])), 2 - 2.0**-20
    assert w4a8_matmul(*one, nearly_two, n=1, device="910b2").item() == 2 - 2.0**-10
