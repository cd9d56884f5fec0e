import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from jaxcube import matmul, pack_int4, quant_matmul, tiling
from jaxcube.devices import Ascend, BufferOverflowError, PlatformInfo, UnsupportedError, Xla
from tests.oracle import BF16, F16, F32

DEVICES = pytest.mark.parametrize("device", [Xla(), Ascend("910B2")], ids=["xla", "910b2"])
equal = np.testing.assert_array_equal


def integers(*shapes, limit=128, dtype=np.int8):
    rng = np.random.default_rng(0)
    return [rng.integers(-limit, limit, shape).astype(dtype) for shape in shapes]


def exact(a, b):
    return a.astype(np.int64) @ b.astype(np.int64)


@settings(max_examples=10)
@given(st.tuples(*[st.integers(1, 300)] * 3), st.booleans(), st.booleans(), st.booleans())
def test_integer_products_are_exact(shape, transpose_a, transpose_b, four_bits):
    m, n, k = (size + size % 2 for size in shape) if four_bits else shape
    a, b, bias = integers((m, k), (k, n), (n,), limit=8 if four_bits else 128)
    transpose_a &= not four_bits
    stored = (a.T if transpose_a else a, b.T if transpose_b else b)
    stored = [jnp.asarray(x, jnp.int4) for x in stored] if four_bits else stored
    options = {"transpose_a": transpose_a, "transpose_b": transpose_b, "bias": bias}
    for device in ("xla", "910b2"):
        expected = (exact(a, b) + bias).astype(np.int32)
        equal(matmul(*stored, **options, device=device), expected, strict=True)


@st.composite
def legal_tilings(draw):
    m, n, k = (draw(st.integers(1, most)) for most in (150, 150, 500))
    shares = [-(-size // draw(st.integers(1, most))) for size, most in ((m, 3), (n, 3), (k, 2))]
    fields = dict(zip(("single_core_m", "single_core_n", "single_core_k"), shares, strict=True))
    fields |= {f"base_{axis}": 16 * draw(st.integers(1, 3)) for axis in "mn"}
    fields |= {"base_k": 32 * draw(st.integers(1, 2)), "iterate_order": draw(st.integers(0, 1))}
    k_blocks = -(-shares[2] // fields["base_k"])
    for operand, axis in ("am", "bn"):
        step_k = draw(st.integers(1, k_blocks + 1))
        step = draw(st.integers(1, 3)) if step_k >= k_blocks else 1
        fields |= {f"step_k{operand}": step_k, f"step_{axis}": step}
        fields[f"depth_{operand}1"] = step * step_k * draw(st.integers(1, 2))
    cores = np.prod([-(-size // share) for size, share in zip((m, n, k), shares, strict=True)])
    t = tiling.CubeTiling(used_core_num=cores, m=m, n=n, ka=k, kb=k, **fields)
    assume(not tiling.check(t, "int8"))
    return t


@settings(max_examples=20)
@given(legal_tilings())
def test_every_legal_tiling_gives_the_exact_product(t):
    a, b = integers((t.m, t.ka), (t.kb, t.n))
    for device in ("xla", "910b2"):
        equal(matmul(a, b, tiling=t, device=device), exact(a, b))


def test_k_tiles_must_nest_unless_one_spans_k():
    t = tiling.plan(16, 16, 12 * 32, "int8", cores=1, base_m=16, base_n=16, base_k=32)
    t = dataclasses.replace(t, step_ka=4, depth_a1=4, step_kb=5, depth_b1=5, step_m=1, step_n=1)
    a, b = integers((16, t.ka), (t.kb, 16))
    with pytest.raises(UnsupportedError, match="rule D3"):
        matmul(a, b, tiling=t, device="910b2")
    t = dataclasses.replace(t, step_ka=12, depth_a1=12)
    equal(matmul(a, b, tiling=t, device="910b2"), exact(a, b))


@DEVICES
def test_sums_beyond_float32s_integers(device):
    a, b = np.full((1, 18873), 127, np.int8), np.full((18873, 1), 7, np.int8)
    assert matmul(a, b, device=device).tolist() == [[16778097]]


@DEVICES
@pytest.mark.parametrize("dtype", [F32, F16, BF16])
def test_floats_are_summed_in_float32_and_rounded_once(device, dtype):
    a, b = integers((70, 333), (333, 45), limit=46, dtype=dtype)
    bias = np.arange(45, dtype=F32) / 4
    expected = (exact(a, b) + bias).astype(F32)
    equal(matmul(a, b, bias=bias, device=device), expected.astype(dtype), strict=True)


@DEVICES
def test_an_infinity_stays_in_its_row(device):
    a, b = np.ones((20, 40), F16), np.ones((40, 20), F16)
    a[3, 39] = np.inf
    expected = np.where(np.arange(20)[:, None] == 3, np.inf, np.full((20, 20), 40))
    equal(matmul(a, b, out_dtype=F32, device=device), expected)


@DEVICES
def test_batches_broadcast(device):
    a, b = integers((2, 1, 9, 5), (3, 9, 7))
    equal(matmul(a, b, transpose_a=True, device=device), exact(a.swapaxes(-1, -2), b))


@pytest.mark.parametrize(
    ("name", "kept"), [("xla", 0x3F801000), ("910b2", 0x3F801000), ("950", 0x3F800000)]
)
def test_hf32_rounds_to_even(name, kept):
    a, one = np.uint32([[0x3F800800], [0x3F801000]]).view(F32), F32([[1]])
    equal(matmul(a, one, device=name), a)
    rounded = np.asarray(matmul(a, one, hf32=True, device=name)).view(np.uint32)
    assert rounded.ravel().tolist() == [0x3F800000, kept]


@pytest.mark.parametrize(
    ("device", "expected"), [(Xla(), 1235), (Ascend(), 1234), (Xla(like=Ascend()), 1234)]
)
def test_the_chip_cuts_the_scale(device, expected):
    one = np.ones((1, 1), np.int8)
    result = matmul(one, one, bias=[12346], scale=0.1, device=device)
    assert (result.dtype, result.item()) == (F16, expected)


@DEVICES
def test_eight_bit_results(device):
    a, b = integers((33, 20), (20, 40), limit=8)
    scale, offset = np.arange(1, 41, dtype=F32) / 8, np.linspace(-300, 300, 40, dtype=F32)
    scaled = np.rint(np.clip(exact(a, b) * scale, -256, 255))
    expected = np.clip(scaled + np.clip(np.rint(offset), -256, 255), -128, 127).astype(np.int8)
    equal(matmul(a, b, scale=scale, offset=offset, device=device), expected, strict=True)


@DEVICES
def test_gradients(device):
    a, b, bias, g = integers((9, 20), (7, 20), (7,), (9, 7), limit=8, dtype=F32)

    def loss(a, b, bias, scale):
        options = {"transpose_b": True, "hf32": True, "device": device}
        return (matmul(a, b, bias=bias, scale=scale, **options) * g).sum()

    expected = (2 * g @ b, 2 * g.T @ a, 2 * g.sum(0), ((a @ b.T + bias) * g).sum())
    for got, wanted in zip(jax.grad(loss, range(4))(a, b, bias, 2.0), expected, strict=True):
        equal(got, wanted)


def test_x64_changes_nothing():
    a, b, bias = integers((40, 70), (70, 50), (50,))
    with jax.enable_x64(True):
        result = matmul(a, b, bias=bias.astype(np.int64), scale=0.25, device="910b2")
    equal(result, ((exact(a, b) + bias) * 0.25).astype(F16), strict=True)


def test_a_launch_from_the_vector_cores():
    a, b = integers((512, 64), (64, 512))
    t = tiling.plan(512, 512, 64, "int8", cores=48, single_m=64, single_n=96)
    assert t.used_core_num == 48
    equal(matmul(a, b, tiling=t, device="910b2"), exact(a, b))


def test_big_endian_arrays():
    a, b = integers((4, 5), (5, 6), dtype=F32)
    equal(matmul(a, b), matmul(a.astype(">f4"), b))


def test_empty_products():
    equal(matmul(np.ones((2, 0), F16), np.ones((0, 3), F16)), np.zeros((2, 3), F16), strict=True)
    with pytest.raises(ValueError, match="M, N and K of 1 or more"):
        matmul(np.ones((2, 0), F16), np.ones((0, 3), F16), device="910b2")


def test_the_program_does_not_grow_with_the_problem():
    def lines(size):
        a = jax.ShapeDtypeStruct((size, size), F16)
        return jax.jit(lambda a: matmul(a, a, device="910b2")).lower(a).as_text().count("\n")

    assert lines(32768) <= 1.3 * lines(2048)


A, B = integers((64, 96), (96, 32))
PLAN = tiling.plan(64, 32, 96, "int8", cores=1)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"b": B.T}, ValueError, r"inner sizes differ.*96.*32"),
        ({"a": A[0]}, ValueError, r"a must be a matrix.*\(96,\)"),
        ({"a": A.astype(F16)}, TypeError, "one dtype, got float16 and int8"),
        ({"a": A.astype(np.int16)}, TypeError, "a must be float16.*int16"),
        ({"a": np.stack([A] * 2), "b": np.stack([B] * 3)}, ValueError, "batch axes"),
        ({"bias": np.ones(32, F32)}, TypeError, "bias must hold integers"),
        ({"bias": np.full(32, 2**31)}, ValueError, "bias must fit int32"),
        ({"scale": np.ones(64)}, ValueError, r"scale.*per column, \[32\]"),
        ({"scale": np.uint64(1 << 46)}, TypeError, "unpack_scale"),
        ({"scale": np.uint64(0x3F000000)}, TypeError, "unpack_scale"),
        ({"offset": np.nan}, ValueError, "offset must hold numbers"),
        ({"scale": 2.0, "out_dtype": "int32"}, TypeError, "with a scale, got int32"),
        ({"offset": 1, "out_dtype": "fp16"}, TypeError, "int8 or uint8 with an offset"),
        ({"hf32": True}, TypeError, "hf32 rounds float32"),
        ({"tiling": b"\0" * 200}, TypeError, "tiling must be a CubeTiling"),
        ({"tiling": PLAN, "a": A[:, :64], "b": B[:64]}, ValueError, "does not cover"),
        ({"tiling": dataclasses.replace(PLAN, single_core_m=32)}, ValueError, "does not cover"),
        ({"tiling": dataclasses.replace(PLAN, base_m=24), "device": "910b2"}, ValueError, "A1"),
        (
            {"tiling": dataclasses.replace(PLAN, base_m=4096), "device": "910b2"},
            BufferOverflowError,
            "L0A",
        ),
        ({"scale": 1.0, "out_dtype": F32, "device": "910b2"}, UnsupportedError, "out_dtype"),
        ({"a": A.astype(BF16), "b": B.astype(BF16), "device": "310p3"}, UnsupportedError, "910B"),
    ],
)
def test_bad_input_is_named(changes, error, message):
    with pytest.raises(error, match=message):
        matmul(**({"a": A, "b": B} | changes))


@pytest.mark.parametrize("buffer", ["L1", "L0A", "L0B", "L0C", "BT"])
def test_a_buffer_too_small_for_any_tiling_is_named(buffer):
    chip = dataclasses.replace(PlatformInfo.named("910B2"), **{f"{buffer.lower()}_size": 32})
    with pytest.raises(BufferOverflowError) as caught:
        matmul(A, B, bias=np.ones(32, np.int32), device=Ascend(chip))
    assert caught.value.buffer == buffer


def test_gradients_pass_through_scales():
    a, b = np.float32([[1, 2], [3, 4]]), np.float32([[5, 6], [7, 8]])
    da, dscale = jax.grad(lambda a, s: matmul(a, b, scale=s).sum(), (0, 1))(a, 2.0)
    assert (da.tolist(), dscale) == ([[22, 30], [22, 30]], (a @ b).sum())
    codes, ones = pack_int4([[1, 2], [3, 4]]), np.ones(2, "f")
    total = jax.grad(lambda s: quant_matmul((codes, s), (codes, ones)).sum())
    assert total(ones).tolist() == [16, 36]


def test_second_derivatives_survive_a_scan():
    def curvature(product):
        def loss(w):
            h, _ = jax.lax.scan(lambda h, _: (product(h, w), None), np.ones((2, 2), F16), None, 2)
            return jnp.square(h).sum()

        return jax.grad(lambda w: jax.grad(loss)(w).sum())(F16([[0.5, 0.25], [0.125, 1]])).tolist()

    assert curvature(lambda h, w: matmul(h, w, scale=2.0)) == curvature(lambda h, w: h @ w * 2)
