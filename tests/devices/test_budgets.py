"""What the vector work of each op holds in UB, counted by hand, and that tiles change no bit."""

import dataclasses

import chex
import jax
import numpy as np
import pytest

import jaxcube
from jaxcube import tiling
from jaxcube.devices import Ascend, BufferOverflowError, Columns, Matmul, PlatformInfo, Xla
from tests import oracle

RNG = np.random.default_rng(0)
A, B = RNG.integers(-8, 8, (37, 70), "int8"), RNG.integers(-8, 8, (70, 51), "int8")
X = oracle.pack(A), RNG.uniform(1, 2, 37).astype("float32")
W = oracle.pack(B.T), RNG.uniform(1, 2, 51).astype("float32")
ROW = np.arange(1000, dtype="float16")
FRACTAL = 16 * 16


def chip(name, **sizes):
    return Ascend(dataclasses.replace(PlatformInfo.named(name), **sizes))


def w4a8(out_dtype):
    return lambda d: jaxcube.w4a8_matmul(
        A, oracle.pack(B), W[1], n=51, out_dtype=out_dtype, device=d
    )


@pytest.mark.parametrize(
    ("name", "op", "least"),
    [
        # 512 codes: packed twice, as float16, and as int8 twice.
        ("910B2", w4a8("float16"), 2 * 256 + 2 * 512 + 2 * 512),
        # Sums twice, float32, a row of scales twice, and the result twice.
        ("910B2", w4a8("float32"), FRACTAL * (8 + 4 + 8) + 2 * 64),
        ("910B2", w4a8("bfloat16"), FRACTAL * (8 + 4 + 4) + 2 * 64),
        ("910B2", lambda d: jaxcube.quant_matmul(X, W, device=d), FRACTAL * 20 + 4 * 64),
        (
            "910B2",
            lambda d: jaxcube.quant_matmul(X, W, bias=W[1], out_dtype="float16", device=d),
            FRACTAL * 16 + 6 * 64,
        ),
        ("950", lambda d: jaxcube.clamp(ROW, 5, 9, device=d), 4 * 32),
        ("950", lambda d: jaxcube.clamp(ROW, ROW[::-1], ROW + 1, device=d), 8 * 32),
        # 128 values twice and in float32; then twice their codes, a power, a factor and a flag.
        ("950", lambda d: jaxcube.quantize(ROW, "int8", device=d), 128 * (4 + 4 + 2) + 2 * 9),
        ("910B2", lambda d: jaxcube.quantize(ROW, "int4", device=d), 128 * (4 + 4 + 1) + 2 * 9),
        ("950", lambda d: jaxcube.philox(1, 2, 1000, device=d), 2 * 32),
    ],
)
def test_the_smallest_ub_gives_the_same_bits_and_a_byte_less_overflows(name, op, least):
    expected = op(Xla(like=chip(name)))
    chex.assert_trees_all_equal(op(chip(name, ub_size=least)), expected, strict=True)
    with pytest.raises(BufferOverflowError) as caught:
        op(chip(name, ub_size=least - 1))
    assert (caught.value.buffer, caught.value.needed) == ("UB", least)


def test_the_smallest_products_need_a_whole_fractal():
    one, small = (np.uint8([[0x11]]), np.float32([1])), chip("910B2", ub_size=300)
    with pytest.raises(BufferOverflowError, match="UB overflows"):
        jaxcube.quant_matmul(one, one, device=small)
    with pytest.raises(BufferOverflowError, match="UB overflows"):
        jaxcube.w4a8_matmul(np.int8([[1]]), one[0], 1, device=small)


def test_what_the_cube_writes_by_itself_needs_no_ub():
    y = jaxcube.matmul(A, B, scale=0.5, device=chip("910B2", ub_size=300))
    np.testing.assert_array_equal(y, (A.astype(int) @ B * 0.5).astype("float16"))


@pytest.mark.parametrize(
    ("name", "shape", "mx", "ub"),
    [
        # Of each element: Y twice and Z in 16 bits, the product in 32, and half a byte twice.
        ("910B2", (9, 32, 64), False, 11 * 32 * 64 + 4),
        ("910B2", (9, 208, 208), False, 11 * 52 * 208 + 4),  # four even pieces of 64 rows at most
        ("910B2", (5000, 1, 64), False, 128 * (11 * 64 + 4)),
        ("950", (9, 32, 64), True, 11 * 32 * 64 + 64),
    ],
)
def test_flat_quant_holds_each_form_of_a_token(name, shape, mx, ub):
    assert Ascend(name).plan_flat_quant(shape, mx=mx).buffers["UB"] == ub


def test_gradients_pass_the_tiles_of_the_scaling():
    def total(scale, device):
        return jaxcube.quant_matmul((X[0], scale), W, device=device).sum()

    gradients = (jax.grad(total)(X[1], d) for d in (chip("910B2", ub_size=8000), Xla()))
    chex.assert_trees_all_equal(*gradients)


def traced_cube(platform):
    """The account of the cube's loops alone, with the tiling rules out of the way."""
    t = tiling.plan(64, 64, 128, cores=1, base_m=32, base_n=16, base_k=64, bias=True)
    steps = {"step_m": 1, "step_n": 1, "step_ka": 1, "step_kb": 2, "depth_a1": 2, "depth_b1": 2}
    t = dataclasses.replace(t, db_l0a=2, db_l0b=2, db_l0c=2, **steps)
    a, b, bias = (np.ones(shape, "float16") for shape in [(64, 128), (128, 64), (1, 64)])
    call = Matmul(64, 64, 128, a.dtype, a.dtype, tiling=t)
    jax.eval_shape(lambda: platform.matmul(a, b, Columns(bias), call))


@pytest.mark.parametrize(
    ("buffer", "needed"),
    [
        ("L1", 2 * (2 * 32 * 64 + 128 * 16 + 16)),  # two tiles of A, one of B, and the bias
        ("L0A", 2 * 2 * 32 * 64),
        ("L0B", 2 * 2 * 64 * 16),
        ("L0C", 2 * 4 * 32 * 16),
        ("BT", 4 * 16),
    ],
)
def test_the_cube_charges_each_tile_of_its_loops(buffer, needed):
    with pytest.raises(BufferOverflowError) as caught:
        traced_cube(chip("910B2", **{f"{buffer.lower()}_size": needed - 1}))
    assert (caught.value.buffer, caught.value.needed) == (buffer, needed)
