import copy
import pickle
from functools import partial

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxcube
from jaxcube import Quantized, Quantizer, dequantize, fake_quantize, quantize
from jaxcube.devices import Ascend, UnsupportedError, Xla
from tests.ops.quantizers import reference
from tests.oracle import BF16, F16, F32

Q = Quantizer
equal = np.testing.assert_array_equal
X = np.random.default_rng(0).normal(size=(6, 128)).astype(F32)


def assert_reference(x, q, device, a2=False):
    levels, scale, offset = reference.quantize(x, q, a2)
    ours = quantize(x, q, device=device)
    assert ours.quantizer == q
    equal(np.asarray(ours.values).view(np.uint8), reference.stored(levels, q.name), strict=True)
    own_scale = np.asarray(ours.scale).view(scale.dtype)
    equal(own_scale, scale.reshape(own_scale.shape), strict=True)
    if offset is not None:
        equal(ours.offset, offset.reshape(ours.offset.shape), strict=True)
    return ours


@pytest.mark.parametrize(
    ("q", "dtype"),
    [
        *((Q(name), dtype) for name in ("int8", "fp8", "mxfp4") for dtype in reference.DTYPES),
        (Q("int4"), F16),
        (Q("int4", group=32, symmetric=False), BF16),
        (Q("int8", symmetric=False), F32),
        (Q("int8", group=48, rounding="away"), F16),
        (Q("fp8", symmetric=False), F16),
        (Q("fp8", rounding="away"), BF16),
        (Q("mxfp4", rounding="away"), BF16),
        (Q("mxfp4", scale_rule="up"), F32),
        (Q("mxfp8"), BF16),
        (Q("mxfp8", scale_rule="up"), F32),
        (Q("mxfp8", group=64), F16),
    ],
    ids=str,
)
def test_xla_gives_the_950s_bits_and_the_fake_gives_them_back(q, dtype):
    x = reference.edge_rows(dtype, 96)
    restored = np.asarray(dequantize(assert_reference(x, q, "xla")))
    fake = np.asarray(fake_quantize(x, q))
    with np.errstate(over="ignore"):
        equal(F32(fake), F32(restored.astype(dtype)))
    assert fake.dtype == dtype and (np.signbit(fake) == np.signbit(restored))[fake == 0].all()
    usual = [*range(7, 11), *range(-12, 0)]
    wanted = reference.restore(*reference.quantize(x, q), q)[usual]
    np.testing.assert_allclose(restored[usual], wanted, rtol=0, atol=2.0**-116)


@pytest.mark.parametrize(
    ("chip", "q", "dtype", "width"),
    [
        ("910B2", Q("int8"), BF16, 300),
        ("910B2", Q("int4"), F16, 16328),
        ("910B2", Q("int8"), BF16, 15041),
        ("910B2", Q("int8"), F16, 16320),
        ("910B2", Q("int4", group=32, symmetric=False), BF16, 96),
        ("950", Q("int8", symmetric=False), F16, 300),
        ("950", Q("fp8"), BF16, 300),
        ("950", Q("mxfp4", rounding="away"), F32, 70),
        ("950", Q("mxfp8", scale_rule="up"), BF16, 97),
    ],
    ids=str,
)
def test_each_chip_has_its_own_formulas(chip, q, dtype, width):
    x = reference.edge_rows(dtype, width)
    ours = assert_reference(x, q, chip, a2=chip != "950")
    equal(F32(fake_quantize(x, q, device=chip))[7:11], F32(dequantize(ours)[7:11].astype(dtype)))


def test_the_chips_differ():
    x = np.random.default_rng(1).normal(size=(64, 4096)).astype(F16)
    a2, a5 = (quantize(x, "int8", device=Xla(like=Ascend(chip))) for chip in ("910B2", "950"))
    assert 0 < np.mean(a2.values != a5.values) < 0.002


def test_the_operators_documented_examples():
    q = quantize(F16([-1, 0, 2, 6.5]), Q("int4", symmetric=False), device="910b2")
    assert (q.scale, q.offset, jaxcube.unpack_int4(q.values).tolist()) == (0.5, -6, [-8, -6, -2, 7])
    block = F32([7, 5, 2.5, 0.25, -1.25, 0])
    assert dequantize(quantize(block, "mxfp4")).tolist() == [6, 4, 2, 0, -1, 0]
    assert dequantize(quantize(block, Q("mxfp4", rounding="away"))).tolist() == [
        6,
        6,
        3,
        0.5,
        -1.5,
        0,
    ]
    for rule, byte, code in [("down", 127, 448), ("up", 128, 224)]:
        q = quantize(F32([450]), Q("mxfp8", scale_rule=rule))
        assert (q.scale.view("uint8").tolist(), float(q.values[0])) == ([[byte, 0]], code)


@pytest.mark.parametrize("name", ["int8", "int4", "fp8", "mxfp4", "mxfp8"])
def test_every_code_survives_the_round_trip_and_the_product(name):
    values = reference.grid(name)
    top, inner = values[-1], values[values >= -values[-1]]
    x = np.zeros((len(inner), 32), F32)
    x[:, 0], x[:, 1] = inner, top  # which sets the scale to 1
    q = quantize(x, name)
    equal(dequantize(q), x)
    levels = np.zeros((len(values), 32), F32)
    levels[:, 0] = values  # the least integer too, which no symmetric row reaches
    scale = jnp.broadcast_to(q.scale[:1], (len(values), *q.scale.shape[1:]))
    w = Quantized(reference.stored(levels, name).view(q.values.dtype), scale, quantizer=name)
    equal(dequantize(w), levels)
    for tokens in (q, x):
        equal(jaxcube.quant_matmul(tokens, w), np.outer(inner, values))


def test_the_nan_code_of_fp8_stays_nan():
    q = Quantized(np.uint8([0x7F, 0xFF, 0x80]).view(reference.FP8), F32(2))
    assert str(dequantize(q).tolist()) == "[nan, nan, -0.0]"


@pytest.mark.parametrize("q", [Q("int8"), Q("int4", 64, False), Q("mxfp4")], ids=str)
def test_many_rows_in_blocks_with_a_ratio_each(q):
    x = np.random.default_rng(2).normal(size=(3, 701, 1024)).astype(BF16)
    assert_reference(x, q, "xla")
    ratios = np.linspace(0.5, 1, 2103, dtype=F32).reshape(3, 701)
    whole = quantize(x, q, clip_ratio=ratios)
    last = quantize(x[2, -1], q, clip_ratio=1.0), quantize(x[0, 0], q, clip_ratio=0.5)
    chex.assert_trees_all_equal(jax.tree.map(lambda a: a[2, -1], whole), last[0])
    chex.assert_trees_all_equal(jax.tree.map(lambda a: a[0, 0], whole), last[1])
    equal(F32(fake_quantize(x, q, clip_ratio=ratios)), F32(dequantize(whole).astype(BF16)))


def test_a_clip_ratio_scales_the_extremes():
    x = F32([-4, 1, 2, 14])
    assert dequantize(quantize(x, "int4", clip_ratio=0.5)).tolist() == [-4, 1, 2, 7]
    q = quantize(F32([-2, 0, 2, 28]), Q("int4", symmetric=False), clip_ratio=0.5)
    assert dequantize(q).tolist() == [-1, 0, 2, 14]
    assert dequantize(quantize(x, "mxfp4", clip_ratio=0.5)).tolist() == [-4, 1, 2, 6]


def test_an_asymmetric_group_of_zeros_stays_zero():
    x = X.copy()
    x[:, :32] = 0
    w = quantize(x, Q("int4", 32, False))
    assert np.isnan(w.offset[:, 0]).all() and not dequantize(w)[:, :32].any()
    for tokens in (X, F16(X), quantize(X, "int8")):
        assert np.isfinite(jaxcube.quant_matmul(tokens, w)).all()


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="a GPU takes larger blocks")
@pytest.mark.parametrize("op", [quantize, fake_quantize])
def test_memory_is_flat_under_vmap(op):
    x = jax.ShapeDtypeStruct((256, 64, 4096), BF16)
    program = jax.jit(jax.vmap(partial(op, quantizer="mxfp4"))).lower(x).compile()
    assert program.memory_analysis().temp_size_in_bytes < 2**24


def test_vmap_x64_and_empty_batches():
    q = Q("int4", 32, False)
    with jax.enable_x64(True):
        mapped = jax.vmap(lambda x, c: quantize(x, q, clip_ratio=c))(np.float64(X), np.ones(6))
    chex.assert_trees_all_equal(mapped, quantize(X, q), strict=True)
    for each in (q, "mxfp4", "fp8"):
        assert (
            dequantize(quantize(X[:0], each)).shape == fake_quantize(X[:0], each).shape == (0, 128)
        )


def test_new_values_do_not_trace_anew():
    @jax.jit
    @chex.assert_max_traces(n=1)
    def restore(q):
        return dequantize(q)

    for x in (X, 2 * X):
        np.testing.assert_allclose(restore(quantize(x, "INT8")), x, atol=0.05)


@pytest.mark.parametrize(
    "same",
    [
        jax.jit(lambda q: q),
        lambda q: q._replace(scale=q.scale),
        lambda q: pickle.loads(pickle.dumps(q)),
        copy.deepcopy,
        lambda q: Quantized(*q, q.offset, q.quantizer),
    ],
)
def test_a_quantized_keeps_its_quantizer_and_its_offset(same):
    q = quantize(X, Q("int8", symmetric=False))
    values, scale = copied = same(q)
    assert copied.quantizer == q.quantizer and (values.dtype, scale.shape) == (np.int8, (6,))
    equal(dequantize(copied), dequantize(q))


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit])
def test_int8_codes_are_refused_as_a_bare_pair_and_packed_int8_bytes_are_not(wrap):
    def square(x):
        values, scale = quantize(x, "int8")
        return jaxcube.quant_matmul((values, scale), (values, scale))

    with pytest.raises(TypeError, match="int8 codes, and a bare pair means packed int4"):
        wrap(square)(X)
    assert wrap(dequantize)((np.int8([0x21]), F32(2))).tolist() == [2, 4]


def test_a_bare_pair_is_what_flat_quant_gives():
    for name in ("int4", "mxfp4", "fp8", "mxfp8"):
        assert Quantized(*quantize(X, name)).quantizer == Q(name)
    structure = jax.tree.structure(Quantized(values=0, scale=0))
    assert {jax.tree.structure(quantize(X, name)) for name in ("int4", "mxfp4")} == {structure}


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: quantize(X, "mxpf4"), "unknown quantizer 'mxpf4': did you mean 'mxfp4'"),
        (lambda: quantize(X, "uint8"), "did you mean 'int8'"),
        (lambda: quantize(X, jnp.int8), "must be a Quantizer or a name"),
        (lambda: quantize(X, "int3"), "only fake_quantize takes it"),
        (lambda: quantize(X, Q("int8", 48)), "group 48 does not divide a row of 128"),
        (lambda: fake_quantize(X, Q("int8", 256)), "group 256 does not divide"),
        (lambda: quantize(X[:, :9], "mxfp4"), "last axis must be even.*got 9"),
        (lambda: quantize(X[:, :6], Q("int4", 3)), "group must be even"),
        (lambda: quantize(np.int8(X), "int8"), "x must be float16, bfloat16 or float32"),
        (lambda: quantize(1.0, "int8"), r"x must be \[\.\.\., K\]"),
        (lambda: quantize(X, "int8", clip_ratio=2), r"clip_ratio must be in \(0, 1\]"),
        (lambda: fake_quantize(X, "int8", key=3), "key must be one key"),
        (lambda: Q("int8", 0), "group must be positive"),
        (lambda: Q("int8", symmetric="false"), "symmetric must be True or False"),
        (lambda: Q("int8", rounding="up"), "rounding must be one of even, away"),
        (lambda: Q("int8", scale_rule="up"), "scale_rule is for the MX formats"),
        (lambda: Q("mxfp4", 48), "multiple of 32"),
        (lambda: Q("mxfp4", symmetric=False), "no offset"),
        (lambda: Quantized(*quantize(X, "int4"), quantizer="mxfp4"), "mxfp4 has no values of"),
        (lambda: dequantize(Quantized(*quantize(X, "int4"), None, "int8")), "must be int8"),
        (lambda: dequantize(quantize(X, Q("int8", 32))._replace(scale=X)), r"shape \(6, 4\)"),
        (lambda: dequantize(quantize(X, Q("int8", None, False))._replace(offset=None)), "lacks"),
        (lambda: jax.grad(lambda x: quantize(x, "int8").scale.sum())(X), "use fake_quantize"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()


@pytest.mark.parametrize(
    ("chip", "q", "dtype", "message"),
    [
        ("910B2", "fp8", F16, "910B2 has no fp8; these do: Ascend950"),
        ("910B2", "mxfp4", F16, "no mxfp4"),
        ("310P3", "int8", F16, "no quantize"),
        ("950", "int8", F32, "float16 or bfloat16"),
        ("950", Q("mxfp8", 64), F32, "blocks of 32"),
        ("950", Q("int8", rounding="away"), F16, "ties away only in mxfp4"),
        ("950", Q("mxfp4", scale_rule="up"), F16, "rounded up only in mxfp8"),
    ],
    ids=str,
)
def test_a_chip_refuses_what_it_lacks(chip, q, dtype, message):
    for op in (quantize, fake_quantize):
        with pytest.raises(UnsupportedError, match=message):
            op(X.astype(dtype), q, device=Xla(like=Ascend(chip)))
