"""What every op makes of the arrays, numbers and flags that it is given."""

from functools import partial

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxcube
from jaxcube.devices import Ascend
from tests import oracle
from tests.oracle import BF16, F16, F32

EYE = np.eye(64, dtype=F16)


def lent(values):
    """A copy on a 64-byte boundary, which JAX reads in place."""
    room = np.empty(values.nbytes + 64, np.uint8)
    start = -room.ctypes.data % 64
    copy = room[start : start + values.nbytes].view(values.dtype).reshape(values.shape)
    copy[...] = values
    return copy


def in_eager_vmap(x):
    return jax.vmap(lambda c: jaxcube.flat_quant(x, EYE, EYE, clip_ratio=c))(jnp.ones(1))


@pytest.mark.parametrize(
    "op",
    [
        lambda x: jaxcube.flat_quant(x, EYE, EYE),
        lambda x: jaxcube.fake_flat_quant(x, EYE, EYE),
        lambda x: jaxcube.matmul(x, EYE),
        lambda x: jaxcube.clamp(x, -1, 1),
        lambda x: jaxcube.to_format(x, "ND"),
        lambda x: jaxcube.unpack_int4(x.view(np.uint8)),
        lambda x: jaxcube.dequantize((x.view(np.uint8), jnp.ones(len(x)))),
        in_eager_vmap,
    ],
)
def test_a_buffer_may_be_refilled_once_the_call_returns(op):
    values = np.random.default_rng(0).integers(-7, 8, (1024, 64, 64)).astype(F16)
    expected = jax.tree.map(np.array, op(values))
    for _ in range(3):
        result = op(x := lent(values))
        x[::-1] = 0
        chex.assert_trees_all_equal(result, expected)


def test_a_backward_pass_sees_the_buffer_as_it_was_at_the_call():
    x, p = lent(np.ones((4, 4, 4), F32)), jnp.eye(4)
    y, backward = jax.vjp(lambda p1: jaxcube.fake_flat_quant(x, p1, p, bits=None), p)
    x[:] = 0
    assert (backward(jnp.ones_like(y))[0] == 16).all()


@pytest.mark.parametrize(("name", "dtype"), [("bfloat16", BF16), ("float16", F16)])
def test_torch_tensors_are_read_with_or_without_a_gradient(name, dtype):
    torch = pytest.importorskip("torch")
    arrays = oracle.exact_inputs((3, 4, 6), dtype)
    x, p1, p2 = (torch.tensor(F32(a)).to(getattr(torch, name)).requires_grad_() for a in arrays)
    codes, scale = oracle.flat_quant(*arrays)
    ours = jaxcube.flat_quant(x, p1, p2.T.contiguous().T)
    np.testing.assert_array_equal(ours.values, oracle.pack(codes))
    np.testing.assert_array_equal(ours.scale, scale)
    np.testing.assert_array_equal(jaxcube.clamp(x, -x), abs(arrays[0]), strict=True)
    assert jaxcube.unpack_scale(jaxcube.pack_scale(p1 * 0 + 2))[0].max() == 2


def test_masked_values_are_refused_and_not_used():
    x = np.ma.masked_greater(F32([1, 9]), 5)
    for arguments in [(x, 0), (x.data, x)]:
        with pytest.raises(TypeError, match="has masked values"):
            jaxcube.clamp(*arguments)


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit])
def test_a_python_number_is_the_same_bias_as_an_integer_or_a_float(wrap):
    q = jaxcube.pack_int4([[1, 2], [3, 4]]), F32([0.5, 0.5])
    a = np.ones((2, 2), F16)
    for product, expected in [
        (lambda bias: jaxcube.quant_matmul(q, q, bias=bias), [[2.25, 3.75], [3.75, 7.25]]),
        (lambda bias: jaxcube.matmul(a, a, bias=bias), [[3, 3], [3, 3]]),
    ]:
        for bias in (1, 1.0, [1, 1], [1.0, 1.0]):
            assert wrap(product)(bias).tolist() == expected


def test_an_integer_product_takes_a_whole_float_as_its_bias_and_no_other():
    a = np.ones((2, 2), np.int8)
    assert jaxcube.matmul(a, a, bias=3.0).tolist() == [[5, 5], [5, 5]]
    for bias in (1.5, np.nan, 1e30):
        with pytest.raises(TypeError, match="bias must hold integers"):
            jaxcube.matmul(a, a, bias=bias)


@pytest.mark.parametrize(
    ("call", "name"),
    [
        *((partial(jaxcube.matmul, EYE, EYE), n) for n in ("transpose_a", "transpose_b", "hf32")),
        (partial(jaxcube.w4a8_matmul, np.int8([[1]]), np.uint8([[1]]), 1), "transpose_b"),
        (partial(jaxcube.to_format, np.uint8([[1]]), "NZ"), "packed"),
        (partial(jaxcube.from_format, np.uint8([[1]]), "ND", (1, 1)), "packed"),
        (partial(Ascend("950").plan_flat_quant, (1, 16, 16)), "mx"),
    ],
)
def test_text_is_no_flag(call, name):
    with pytest.raises(TypeError, match=f"{name} must be True or False, got 'false'"):
        call(**{name: "false"})


@pytest.mark.parametrize(
    ("most", "product"),
    [
        (2**17 - 1, lambda a: jaxcube.matmul(a, a.T)),
        (2**25 - 1, lambda a: jaxcube.matmul(a.astype(jnp.int4), a.T.astype(jnp.int4))),
        (2**21 - 1, lambda a: jaxcube.w4a8_matmul(a, a.T, 1.0)),
        (2**24 - 1, lambda a: jaxcube.quant_matmul(*[(a, jnp.ones(1))] * 2)),  # two codes a byte
    ],
)
def test_a_sum_that_could_wrap_is_refused(most, product):
    jax.eval_shape(product, jax.ShapeDtypeStruct((1, most), jnp.int8))
    with pytest.raises(ValueError, match="can wrap around in int32"):
        jax.eval_shape(product, jax.ShapeDtypeStruct((1, most + 1), jnp.int8))


def test_the_longest_int8_sum_is_exact():
    a = np.full((1, 2**17 - 1), -128, np.int8)
    assert jaxcube.matmul(a, a.T).item() == 128 * 128 * (2**17 - 1)
