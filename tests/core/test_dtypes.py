import jax.numpy as jnp
import numpy as np
import pytest

from jaxcube.core.dtypes import bit_width, parse_dtype


@pytest.mark.parametrize(
    ("name", "bits", "spellings"),
    [
        ("float16", 16, ["fp16", "half", " FP16 ", "DT_FLOAT16", "torch.float16", np.float16]),
        ("bfloat16", 16, ["bf16", "DT_BF16", "bfloat16_t", jnp.bfloat16]),
        ("float32", 32, ["float", "DT_FLOAT", "f32", jnp.float32, np.dtype("float32")]),
        ("int4", 4, ["int4", "int4b_t", jnp.int4]),
        ("int8", 8, ["i8", "int8_t"]),
        ("uint64", 64, ["u64", np.uint64]),
        ("float8_e4m3fn", 8, ["fp8", "e4m3"]),
        ("float4_e2m1fn", 4, ["fp4"]),
        ("bool", 8, [bool, "DT_BOOL", "torch.bool"]),
        ("float6_e2m3fn", 8, ["float6_e2m3fn"]),
    ],
)
def test_spellings(name, bits, spellings):
    for spelling in spellings:
        dtype = parse_dtype(spelling)
        assert (dtype.name, bit_width(dtype)) == (name, bits)


@pytest.mark.parametrize("bad", ["float17", "", "int", np.complex64, str])
def test_an_unknown_dtype_lists_the_known_ones(bad):
    with pytest.raises(ValueError, match=r"out_dtype must be one of float16, .*uint64; got"):
        parse_dtype(bad, "out_dtype")


@pytest.mark.parametrize("bad", [None, 16, np.zeros(2)])
def test_other_objects_are_not_dtypes(bad):
    with pytest.raises(TypeError, match="dtype must be a dtype or the name of one"):
        parse_dtype(bad)
