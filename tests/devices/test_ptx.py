"""What XLA makes of the ops for an H100, where it drops roundings that it keeps on a CPU."""

import math
import re
from functools import partial

import jax.numpy as jnp
import numpy as np
import pytest

import jaxcube
from jaxcube import Quantizer
from jaxcube.devices import Ascend, Xla
from tests.devices.h100 import APPROXIMATE_DIVISION, compile_for_h100, tokens

PTX_NAMES = {"float16": "f16", "bfloat16": "bf16", "int8": "s8"}
like_the_chip = partial(jaxcube.flat_quant, device=Xla(like=Ascend("910B2")))


def rounds_to(compiled, dtype):
    return bool(re.search(rf"cvt\.rn\.{PTX_NAMES[dtype]}(x2)?\.f32", compiled.ptx))


def on_tensor_cores(compiled, dtype):
    name = PTX_NAMES[dtype]
    return bool(re.search(rf"mma\S*\.{name}\.{name}\b", compiled.ptx))


def stores(compiled, dtype, shape):
    """Whether a kernel writes such an array, which no later one can widen back."""
    entry = compiled.hlo[compiled.hlo.index("\nENTRY") :]
    results = " ".join(re.findall(r" = (.*?) fusion\(", entry))
    sizes = re.findall(rf"\b{PTX_NAMES[dtype]}\[([\d,]+)\]", results)
    return math.prod(shape) in [math.prod(map(int, size.split(","))) for size in sizes]


def test_plain_jax_has_the_faults_that_these_tests_look_for():
    def plain(a, b):
        return (a @ b).astype(jnp.float16).astype(jnp.float32) / b

    compiled = compile_for_h100(plain, *[((256, 256), "float32")] * 2)
    assert not rounds_to(compiled, "float16")
    assert APPROXIMATE_DIVISION.search(compiled.ptx)
    assert "tf32" in compiled.ptx


@pytest.mark.parametrize(
    ("op", "shape", "dtype"),
    [
        (jaxcube.flat_quant, (16384, 112, 128), "float16"),
        (jaxcube.flat_quant, (4096, 1, 128), "bfloat16"),
        (jaxcube.fake_flat_quant, (4096, 64, 64), "bfloat16"),
    ],
)
def test_flat_quant_keeps_its_roundings_in_a_few_launches(op, shape, dtype):
    compiled = compile_for_h100(op, *tokens(*shape, dtype))
    assert rounds_to(compiled, dtype) and stores(compiled, dtype, shape)
    assert re.search(r"and\.b32 .*, -8192;", compiled.ptx)  # 11 significant bits
    assert "rcp.rn.f64" in compiled.ptx and not APPROXIMATE_DIVISION.search(compiled.ptx)
    assert on_tensor_cores(compiled, dtype)
    assert compiled.count("while") == 0 and compiled.count("fusion", "custom-call") <= 8


@pytest.mark.parametrize("shape", [(4096, 64, 64), (4096, 1, 128)])
def test_the_chips_y_is_float16_even_for_bfloat16(shape):
    compiled = compile_for_h100(like_the_chip, *tokens(*shape, "bfloat16"))
    for dtype in ("bfloat16", "float16"):
        assert rounds_to(compiled, dtype) and stores(compiled, dtype, shape)
    assert not APPROXIMATE_DIVISION.search(compiled.ptx)


@pytest.mark.parametrize(
    ("op", "arguments"),
    [
        (jaxcube.flat_quant, tokens(4096, 64, 64, "float32")),
        (jaxcube.matmul, [((1024, 1024), "float32")] * 2),
    ],
)
def test_float32_products_are_not_tf32(op, arguments):
    compiled = compile_for_h100(op, *arguments)
    assert compiled.count("custom-call") == 0  # or the product would be out of sight, in cuBLAS
    assert "fma.rn.f32" in compiled.ptx and "tf32" not in compiled.ptx
    assert not APPROXIMATE_DIVISION.search(compiled.ptx)


def w4a4(a, b, scale):
    return jaxcube.quant_matmul(jaxcube.Quantized(a, scale), jaxcube.Quantized(b, scale))


@pytest.mark.parametrize(
    ("op", "operands", "dtype"),
    [
        *((jaxcube.matmul, (dtype, dtype), dtype) for dtype in PTX_NAMES),
        (partial(jaxcube.w4a8_matmul, scale=1.5), ("int8", "uint8"), "int8"),
        (partial(w4a4, scale=np.ones(4096, np.float32)), ("uint8", "uint8"), "int8"),
    ],
)
def test_narrow_products_use_the_tensor_cores_without_a_loop(op, operands, dtype):
    compiled = compile_for_h100(op, *(((4096, 4096), operand) for operand in operands))
    assert on_tensor_cores(compiled, dtype) and compiled.count("while") == 0


def test_philox_writes_its_words_once_and_shares_the_rounds():
    words = partial(jaxcube.philox, shape=(2**24,))
    compiled = compile_for_h100(words, ((2,), "uint32"), ((4,), "uint32"))
    assert compiled.count("fusion") <= 2  # the other one steps the key
    assert compiled.ptx.count("mul.hi.u32") <= 20 and "st.global.v4" in compiled.ptx


def test_packing_is_one_pass():
    assert compile_for_h100(jaxcube.pack_int4, ((4096, 4096), "int8")).count("fusion") == 1


@pytest.mark.parametrize(
    ("op", "quantizer", "device"),
    [
        (jaxcube.quantize, Quantizer("int8"), None),
        (jaxcube.quantize, Quantizer("int4", 128, symmetric=False), Ascend("910B2")),
        (jaxcube.fake_quantize, Quantizer("fp8"), None),
    ],
)
def test_the_quantizers_divide_exactly_and_fuse_no_product(op, quantizer, device):
    run = partial(op, quantizer=quantizer, device=Xla(like=device))
    compiled = compile_for_h100(run, ((4096, 4096), "bfloat16"))
    assert "rcp.rn.f64" in compiled.ptx and not APPROXIMATE_DIVISION.search(compiled.ptx)
    assert "fma.rn.f32" not in compiled.ptx and compiled.count("while") == 0


def test_the_mx_twin_of_flat_quant_rounds_y():
    twin = partial(jaxcube.fake_flat_quant, quantizer="mxfp4")
    compiled = compile_for_h100(twin, *tokens(4096, 64, 64, "float16"))
    assert re.search(r"and\.b32 .*, -65536;", compiled.ptx)  # 8 significant bits


def test_stochastic_rounding_compiles():
    def noisy(x, key):
        return jaxcube.fake_quantize(x, "mxfp4", key=key)

    compiled = compile_for_h100(noisy, ((4096, 4096), "float32"), ((2,), "uint32"))
    assert "mul.hi.u32" in compiled.ptx and not APPROXIMATE_DIVISION.search(compiled.ptx)


@pytest.mark.parametrize(
    ("x_kind", "w_kind", "dtype"),
    [
        ("int8", Quantizer("int4", 256), "int8"),
        ("fp8", "fp8", "bfloat16"),
        ("mxfp8", "mxfp4", "bfloat16"),
        (None, Quantizer("int8", symmetric=False), "float16"),
    ],
)
def test_quantized_products_use_the_tensor_cores_and_keep_their_roundings(x_kind, w_kind, dtype):
    def run(x, w):
        x = jaxcube.quantize(x, x_kind) if x_kind else x
        return jaxcube.quant_matmul(x, jaxcube.quantize(w, w_kind))

    compiled = compile_for_h100(run, *[((2048, 2048), "float16")] * 2)
    assert on_tensor_cores(compiled, dtype) and "tf32" not in compiled.ptx
    assert "fma.rn.f32" not in compiled.ptx and not APPROXIMATE_DIVISION.search(compiled.ptx)
    assert x_kind or (rounds_to(compiled, dtype) and stores(compiled, dtype, (2048, 2048)))
