import jax.numpy as jnp
import numpy as np
import pytest

import jaxcube
from jaxcube import from_format, tiling, to_format
from tests import oracle

equal = np.testing.assert_array_equal


@pytest.mark.parametrize(
    ("name", "dtype", "offset", "length"),
    [
        ("ND", "float16", 157, 800),
        ("ND_ALIGN", "float16", 181, 960),
        ("NZ", "float16", 1077, 1536),
        ("ZZ", "float16", 565, 1536),
        ("ZN", "float16", 595, 1536),
        ("NN", "float16", 1107, 1536),
        ("NZ", "float32", 1053, 1280),
        ("ZN", "float32", 299, 1152),
        ("NZ", "int8", 1125, 2048),
        ("ZN", "int8", 1187, 1536),
        ("NZ", "int4", 229, 2048),
        ("ZN", "int4", 2371, 3072),
    ],
)
def test_where_an_element_lands(name, dtype, offset, length):
    a = np.zeros((20, 40), np.int8)
    a[3, 37] = 5
    stored = to_format(jnp.asarray(a, dtype), name, role="input")
    flat = np.asarray(stored).astype(np.int8).ravel()
    assert (flat.nonzero()[0].tolist(), flat.size) == ([offset], length)
    equal(np.asarray(from_format(stored, name, a.shape, role="input")).astype(np.int8), a)


@pytest.mark.parametrize("name", ["ND", "ND_ALIGN", "NZ", "ZZ", "ZN", "NN", "VECTOR"])
def test_packed_int4_in_batches(name):
    codes = np.random.default_rng(0).integers(-8, 8, (2, 1 if name == "VECTOR" else 70, 66))
    stored = to_format(oracle.pack(codes), name, packed=True)
    equal(stored, oracle.pack(to_format(jnp.asarray(codes, jnp.int4), name)), strict=True)
    equal(from_format(stored, name, codes.shape[1:], packed=True), oracle.pack(codes))
    equal(from_format(stored.ravel(), name, codes.shape, packed=True), oracle.pack(codes))


def test_a_32_bit_result_has_square_fractals():
    a = np.arange(800, dtype=np.int32).reshape(20, 40)
    stored = to_format(a, tiling.CubeFormat.NZ, role="result")
    assert stored.shape == (3, 2, 16, 16) and stored[2, 0, 3, 5] == a[3, 37]
    with pytest.raises(ValueError, match=r"role='input'.*role='result'"):
        to_format(a, "nz")


@pytest.mark.parametrize(
    ("layout", "index"),
    [
        ("BSNGD", (1, 4, 2, 3, 5)),
        ("SBNGD", (4, 1, 2, 3, 5)),
        ("BNGS1S2", (1, 2, 3, 4, 5)),
        ("NORMAL", (23, 4, 5)),
    ],
)
def test_batch_layouts(layout, index):
    a = np.arange(2 * 3 * 4 * 5 * 6, dtype=np.int32).reshape(2, 3, 4, 5, 6)
    a[1, 2, 3, 4, 5] = -1
    stored = jaxcube.to_batch_layout(a, layout)
    assert stored[index] == -1 and stored.shape == tuple(i + 1 for i in index)
    equal(jaxcube.from_batch_layout(stored, layout).ravel(), a.ravel())


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda a: to_format(a, "ZX"), "format must be one of ND.*'ZX'"),
        (lambda a: to_format(a, "VECTOR"), r"\[\.\.\., 1, columns\]"),
        (lambda a: to_format(a.astype(float), "NZ"), "4 to 32 bits, got float64"),
        (lambda a: to_format(a, "NZ", packed=True), "must be uint8.*float16"),
        (lambda a: from_format(a, "NZ", (4, 4)), r"z must have shape \(1, 1, 16, 16\)"),
        (lambda a: jaxcube.to_batch_layout(a, "BSNGD"), "5 axes"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call(np.ones((4, 4), np.float16))
