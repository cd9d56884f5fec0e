"""Sizes past 2**31: each call is traced in full, or refused at once."""

from functools import partial

import jax
import numpy as np
import pytest

import jaxcube
from jaxcube.devices import UnsupportedError
from tests import oracle

P, ONE, TWO = (np.eye(size, dtype="float16") for size in (64, 1, 2))


def array(dtype, *shape):
    return jax.ShapeDtypeStruct(shape, dtype)


TOKENS, BYTES = array("float16", 2**20 + 1, 64, 64), array("uint8", 2**16 + 1, 2**16)
QUANTIZED, ROW = (BYTES, array("float32", 2**16 + 1)), array("int8", 1, 2**16 + 1)


@pytest.mark.parametrize(
    ("op", "arguments", "shape"),
    [
        (jaxcube.flat_quant, (TOKENS, P, P), (2**20 + 1, 64, 32)),
        (jaxcube.flat_quant_mx, (TOKENS, P, P), (2**20 + 1, 2048)),
        (jaxcube.fake_flat_quant, (TOKENS, P, P), TOKENS.shape),
        (jaxcube.dequantize, (QUANTIZED,), (2**16 + 1, 2**17)),
        (jaxcube.pack_int4, (array("int8", 2**33 + 1),), (2**32 + 1,)),
        (jaxcube.unpack_int4, (array("uint8", 2**32 + 1),), (2**33 + 2,)),
        (partial(jaxcube.matmul, transpose_a=True), (ROW, ROW), (2**16 + 1, 2**16 + 1)),
        (jaxcube.w4a8_matmul, (ROW, BYTES, 1.0), (1, 2**17)),
        (jaxcube.quant_matmul, (QUANTIZED, QUANTIZED), (2**16 + 1, 2**16 + 1)),
        (partial(jaxcube.clamp, min=1), (BYTES,), BYTES.shape),
        (partial(jaxcube.to_format, format="NZ"), (BYTES,), (2**11, 2**12 + 1, 16, 32)),
    ],
)
def test_more_than_2_to_the_32_elements_are_lowered(op, arguments, shape):
    lowered = jax.jit(op).lower(*arguments)
    assert jax.tree.leaves(lowered.out_info)[0].shape == shape
    assert len(lowered.as_text()) < 200_000


def test_the_model_does_not_unroll_a_vast_product():
    a = array("float16", 2**19, 2**19)
    assert len(jax.jit(partial(jaxcube.matmul, device="910b2")).lower(a, a).as_text()) < 200_000


def zeros(dtype, *shape):
    """With no memory behind it."""
    return np.broadcast_to(np.zeros((), dtype), shape)


MANY, COLUMN = zeros("f2", 2**31, 1, 2), zeros("i1", 2**20, 1)
PAIR = zeros("u1", 2**20, 1), zeros("f4", 2**20)
REFUSED = {
    r"fewer than 2\*\*31 tokens": [
        lambda: jaxcube.flat_quant(MANY, ONE, TWO),
        lambda: jaxcube.flat_quant_mx(MANY, ONE, TWO),
        lambda: jaxcube.fake_flat_quant(MANY, ONE, TWO),
        lambda: jaxcube.flat_quant(zeros("f2", 10**14, 64, 64), P, P),
        lambda: jaxcube.w4a8_matmul(zeros("i1", 2**16, 2**15, 1), zeros("u1", 1, 1), 1.0),
    ],
    r"fewer than 2\*\*40 elements": [
        lambda: jaxcube.matmul(COLUMN, COLUMN.T),
        lambda: jaxcube.matmul(COLUMN, COLUMN.T, device="910b2"),
        lambda: jaxcube.matmul(COLUMN[..., None, None], COLUMN[..., None]),
        lambda: jaxcube.w4a8_matmul(zeros("i1", 2**30, 0), zeros("u1", 0), 1.0, n=2**31 - 1),
        lambda: jaxcube.quant_matmul(PAIR, PAIR),
        lambda: jaxcube.philox(0, 0, (2**30, 2**30, 2**30, 0)),
        lambda: jaxcube.from_format(zeros("i1", 0), "NZ", (2**30, 2**30, 2**30, 0)),
    ],
    r"M, N and K must each be below 2\*\*31": [
        lambda: jaxcube.matmul(zeros("f2", 1, 2**31), zeros("f2", 2**31, 1))
    ],
    r"at most 2\*\*30 tokens": [lambda: jaxcube.flat_quant(MANY[1:], ONE, TWO, group_list=[1])],
    "at most 64 axes": [lambda: jaxcube.philox(0, 0, range(10**10))],
    "at most 2147483647": [lambda: jaxcube.philox(0, 0, (2**16, 2**15))],
    r"fewer than 2\*\*32 elements": [lambda: jaxcube.clamp(zeros("i1", 2**32), 0, count=1)],
}


@pytest.mark.parametrize(
    ("message", "call"), [(message, call) for message, calls in REFUSED.items() for call in calls]
)
def test_a_size_past_a_limit_is_refused(message, call):
    with pytest.raises(ValueError, match=message):
        call()


def test_the_model_refuses_more_than_one_launch():
    with pytest.raises(UnsupportedError, match="262144 tokens"):
        jaxcube.flat_quant(zeros("f2", 2**30, 64, 64), P, P, device="910b2")
    with pytest.raises(UnsupportedError, match="elements"):
        jaxcube.clamp(zeros("i1", 2**31), 0, device="950")


@pytest.mark.parametrize(
    ("kind", "groups"), [(0, np.uint32([1, 2**32 - 1])), (1, np.int32([2**31 - 1, 2**31 - 1, 3]))]
)
def test_a_traced_group_total_does_not_wrap(kind, groups):
    x, p1, p2 = oracle.exact_inputs((6, 3, 8), oracle.F16)
    run = jax.jit(lambda g: jaxcube.flat_quant(x, p1, p2, group_list=g, group_list_type=kind))
    np.testing.assert_array_equal(run(groups).scale, oracle.flat_quant(x, p1, p2)[1])
