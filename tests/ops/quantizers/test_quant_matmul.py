import dataclasses
from functools import partial

import jax
import numpy as np
import pytest

import jaxcube
from jaxcube import Quantizer, dequantize, quant_matmul, quantize
from jaxcube.devices import Ascend, BufferOverflowError, PlatformInfo, UnsupportedError, Xla
from tests import oracle
from tests.ops.quantizers import reference
from tests.oracle import BF16, F16, F32

Q = Quantizer
equal = np.testing.assert_array_equal


def floats(rows, k):
    return (np.random.default_rng([rows, k]).normal(size=(rows, k)) + 0.3).astype(F32)


def operand(kind, rows, k):
    """As jaxcube takes it, and its values by the reference."""
    x = floats(rows, k)
    if not isinstance(kind, Quantizer):
        return x.astype(kind), F32(x.astype(kind))
    return quantize(x, kind), reference.restore(*reference.quantize(x, kind), kind)


PAIRS = [
    (Q("int8"), Q("int8")),
    (Q("int8"), Q("int4")),
    (Q("int4"), Q("int8")),
    (Q("int8"), Q("int4", 64)),
    (Q("int4"), Q("int4", 64, False)),
    (Q("int8", symmetric=False), Q("int8")),
    (Q("int8", 64), Q("int4")),
    (Q("int4", 64, False), Q("int8", 64, False)),
    (Q("fp8"), Q("fp8")),
    (Q("fp8", 64), Q("fp8", symmetric=False)),
    (Q("mxfp4"), Q("mxfp4")),
    (Q("mxfp8"), Q("mxfp4")),
    (Q("mxfp4"), Q("mxfp8")),
    (F32, Q("int4", 64, False)),
    (F32, Q("fp8")),
    (BF16, Q("mxfp4")),
]


@pytest.mark.parametrize(("x_kind", "w_kind"), PAIRS, ids=str)
def test_every_pair_is_the_product_of_what_it_stands_for(x_kind, w_kind):
    k = 198 if w_kind.name.startswith("mx") else 192
    (x, a), (w, b), bias = operand(x_kind, 6, k), operand(w_kind, 11, k), floats(1, 11)[0]
    y = quant_matmul(jax.tree.map(lambda v: v.reshape(2, 3, *v.shape[1:]), x), w, bias=bias)
    bound = 2e-6 * (abs(a) @ abs(b).T)
    assert (
        y.shape == (2, 3, 11)
        and (abs(y.reshape(6, 11) - (a @ np.float64(b).T + bias)) < bound).all()
    )


@pytest.mark.parametrize(
    ("x_kind", "w_kind", "m"),
    [
        (Q("int8"), Q("int4", 512), 600),
        (Q("int8"), Q("int4"), 130),
        (Q("mxfp4"), Q("mxfp4"), 1),
        (F32, Q("int8"), 2051),
    ],
    ids=str,
)
def test_large_products_go_in_ragged_blocks(x_kind, w_kind, m):
    (x, a), (w, b) = operand(x_kind, m, 2048), operand(w_kind, 2053, 2048)
    rows = [0, m // 2, m - 1]
    np.testing.assert_allclose(np.asarray(quant_matmul(x, w))[rows], a[rows] @ b.T, atol=2e-3)


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="a GPU takes larger blocks")
@pytest.mark.parametrize("m", [1, 256])
@pytest.mark.parametrize(
    ("x_kind", "w_kind"),
    [("int8", "int4"), ("int8", Q("int4", 128)), ("mxfp8", "mxfp4"), (None, "int4")],
    ids=str,
)
def test_the_weights_are_never_widened_whole(x_kind, w_kind, m):
    x, w = (jax.ShapeDtypeStruct((rows, 4096), BF16) for rows in (m, 2**16))
    x = jax.eval_shape(partial(quantize, quantizer=x_kind), x) if x_kind else x
    w = jax.eval_shape(partial(quantize, quantizer=w_kind), w)
    program = jax.jit(quant_matmul).lower(x, w).compile()
    assert program.memory_analysis().temp_size_in_bytes < w.values.size


@pytest.mark.parametrize("device", ["xla", "910b2", "950"])
def test_w8a8_scales_in_the_operators_order(device):
    (x, p, _), (w, s, _) = (reference.quantize(floats(n, 70), Q("int8")) for n in (5, 33))
    bias, operands = floats(1, 33)[0], [quantize(floats(n, 70), "int8") for n in (5, 33)]
    wanted = F32(np.float64(x) @ w.T) * s[:, 0].T * p[:, 0] + bias
    equal(quant_matmul(*operands, bias=bias, out_dtype=F16, device=device), F16(wanted))


@pytest.mark.parametrize("device", ["xla", "910b2"])
def test_grouped_int4_is_summed_group_by_group(device):
    kinds = Q("int4"), Q("int4", 256, False)
    (x, p, _), (w, s, z) = map(reference.quantize, (floats(3, 1024), floats(256, 1024)), kinds)
    z, total = z if device == "xla" else F32(F16(z)), F32(0)
    for g, (a, b) in enumerate(zip(np.split(x, 4, 1), np.split(w, 4, 1), strict=True)):
        total = total + (a @ b.T - a.sum(1, keepdims=True) * z[:, g].T) * s[:, g].T
    operands = map(quantize, (floats(3, 1024), floats(256, 1024)), kinds)
    equal(quant_matmul(*operands, device=device), total * p[:, 0])


@pytest.mark.parametrize("group", [None, 256])
def test_the_910b_multiplies_w4a8_as_two_int4_products(group):
    kinds, arrays = (Q("int8"), Q("int4", group)), (floats(3, 512), floats(40, 512))
    (x, p, _), (w, s, _) = map(reference.quantize, arrays, kinds)
    y = quant_matmul(*map(quantize, arrays, kinds), device="910b2")
    equal(y, reference.w4a8_in_halves(x, p[:, 0], w, s[..., 0]))


@pytest.mark.parametrize(
    ("dtype", "kind", "device"),
    [
        (F16, Q("int8", symmetric=False), "xla"),
        (BF16, Q("int4", 32, False), "xla"),
        (BF16, Q("int4", 32, False), "950"),
        (BF16, Q("int8", symmetric=False), "910b2"),
        (F16, Q("int4"), "910b2"),
    ],
    ids=str,
)
def test_weights_only_rounds_the_weights_as_the_operator_does(dtype, kind, device):
    w = floats(21, 96)
    wanted = reference.widened_weights(
        *reference.quantize(w, kind), kind, dtype, once=(device, dtype) == ("910b2", BF16)
    )
    equal(quant_matmul(np.eye(96, dtype=dtype), quantize(w, kind), device=device), wanted.T)


@pytest.mark.parametrize(("x_name", "w_name"), [("fp8", "fp8"), ("mxfp8", "mxfp4")])
def test_the_950_multiplies_fp8_and_mx(x_name, w_name):
    (x, a), (w, b) = operand(Q(x_name), 5, 72), operand(Q(w_name), 19, 72)
    np.testing.assert_allclose(quant_matmul(x, w, device="950"), a @ b.T, atol=1e-4)


def test_flat_quant_mx_feeds_the_product():
    x = jaxcube.flat_quant_mx(*oracle.random_inputs((3, 8, 12), F16))
    w, b = operand(Q("mxfp4"), 7, 96)
    np.testing.assert_allclose(quant_matmul(x, w), dequantize(x) @ b.T, atol=1e-4)


def test_float_tokens_get_a_gradient_and_may_be_mapped_or_single():
    (x, a), (w, b) = operand(BF16, 3, 2048), operand(Q("mxfp4"), 600, 2048)
    gradient = jax.grad(lambda x: quant_matmul(x, w).sum())(x)
    np.testing.assert_allclose(F32(gradient), np.tile(b.sum(0), (3, 1)), rtol=0.01)
    np.testing.assert_allclose(jax.vmap(quant_matmul, (0, None))(x, w), a @ b.T, atol=2e-3)
    assert quant_matmul(x[:0], w).shape == (0, 600)


@pytest.mark.parametrize(
    ("x_kind", "w_kind", "bias", "message"),
    [
        (Q("int8"), Q("fp8"), None, "x is int8 and w is fp8, which cannot be multiplied"),
        (Q("fp8"), Q("mxfp8"), None, "cannot be multiplied"),
        (Q("int8", 32), Q("int8", 64), None, "groups of 32 and w of 64"),
        (Q("mxfp4", 64), Q("mxfp4"), None, "groups of 64 and w of 32"),
        (F16, Q("int8"), np.int32([1, 2]), "bias must hold floats"),
        (F16, Q("int8"), F32([1, 2, 3]), "bias must be one number or one per column"),
        (np.int8, Q("int8"), None, "x must be float16, bfloat16 or float32, got int8"),
    ],
    ids=str,
)
def test_operands_that_do_not_fit_are_refused(x_kind, w_kind, bias, message):
    with pytest.raises((TypeError, ValueError), match=message):
        quant_matmul(operand(x_kind, 2, 64)[0], operand(w_kind, 2, 64)[0], bias=bias)


def test_int8_codes_are_not_taken_for_twice_as_many_packed_ones():
    with pytest.raises(ValueError, match="x has 64 values a token, and w has 128"):
        quant_matmul(quantize(floats(2, 64), "int8"), quantize(floats(2, 128), "int4"))


def traced(x_kind, w_kind, device, k=256):
    def run(x, w):
        x = quantize(x, x_kind) if isinstance(x_kind, Quantizer) else x.astype(x_kind)
        return quant_matmul(x, quantize(w, w_kind), device=device)

    return jax.eval_shape(run, *[jax.ShapeDtypeStruct((256, k), F16)] * 2)


@pytest.mark.parametrize(
    ("chip", "x_kind", "w_kind", "k", "message"),
    [
        ("310P3", Q("int8"), Q("int8"), 256, "no quant_matmul"),
        ("910B2", Q("fp8"), Q("fp8"), 256, "no fp8"),
        ("910B2", Q("mxfp4"), Q("mxfp4"), 256, "no mxfp4"),
        ("910B2", Q("int8"), Q("int8"), 65536, "K up to 65535"),
        ("910B2", Q("int8"), Q("int4", 128), 256, "each 256 weights"),
        ("910B2", Q("int8"), Q("int4"), 29576, "K up to 29575"),
        ("910B2", Q("int4"), Q("int4", 128), 256, "groups of 256"),
        ("910B2", Q("int4"), Q("int4", 256), 256, "K a multiple of 1024"),
        ("910B2", Q("int8", symmetric=False), Q("int8"), 256, "no offset"),
        ("910B2", F32, Q("int8"), 256, "16-bit float tokens"),
        ("950", F16, Q("int8", 16), 256, "multiples of 32"),
        ("950", Q("int8"), Q("int4"), 256, "no W4A8"),
        ("950", Q("mxfp4"), Q("mxfp8"), 256, "no FP4 tokens"),
        ("950", Q("mxfp8"), Q("mxfp4"), 36, "multiple of 8"),
    ],
    ids=str,
)
def test_a_chip_refuses_what_it_lacks(chip, x_kind, w_kind, k, message):
    with pytest.raises(UnsupportedError, match=message):
        traced(x_kind, w_kind, Xla(like=Ascend(chip)), k)


@pytest.mark.parametrize(
    ("chip", "x_kind", "w_kind", "buffer"),
    [
        ("910B2", F16, Q("int4"), "UB"),
        ("910B2", Q("int8"), Q("int8"), "UB"),
        ("910B2", Q("int4"), Q("int4", 256), "UB"),
        ("950", Q("fp8"), Q("fp8"), "UB"),
        ("950", Q("mxfp4"), Q("mxfp4"), "L0C"),
    ],
    ids=str,
)
def test_the_model_charges_every_product(chip, x_kind, w_kind, buffer):
    small = dataclasses.replace(PlatformInfo.named(chip), **{f"{buffer.lower()}_size": 150})
    with pytest.raises(BufferOverflowError, match=f"{buffer} overflows"):
        traced(x_kind, w_kind, Ascend(small), 1024)
