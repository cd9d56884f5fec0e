import jax
import numpy as np
import pytest

import jaxcube
from jaxcube.devices import Ascend, UnsupportedError, Xla
from tests import oracle
from tests.oracle import BF16, F16, F32

DEVICES = pytest.mark.parametrize("device", [Xla(), Ascend("950")], ids=["xla", "950"])


def assert_oracle(x, p1, p2, dst_type_max, device):
    result = jaxcube.flat_quant_mx(x, p1, p2, dst_type_max=dst_type_max, device=device)
    codes, exponents = oracle.flat_quant_mx(x, p1, p2, dst_type_max)
    assert result.scale.dtype.name == "float8_e8m0fnu"
    np.testing.assert_array_equal(np.asarray(result.scale).view(np.uint8), exponents, strict=True)
    np.testing.assert_array_equal(result.values, oracle.pack(codes), strict=True)
    powers = np.repeat(2.0 ** (exponents.reshape(len(x), -1) - 127.0), 32, axis=1)
    values = np.where(codes < 8, 1, -1) * oracle.FP4[codes % 8] * powers[:, : codes.shape[1]]
    np.testing.assert_array_equal(jaxcube.dequantize(result), values.astype(F32), strict=True)


@DEVICES
@pytest.mark.parametrize(
    ("shape", "dtype", "dst_type_max", "with_p2"),
    [
        ((203, 16, 32), F16, 0, True),
        ((5, 7, 10), BF16, 6, True),
        ((2, 128, 160), BF16, 7, False),
        ((3, 130, 134), F16, 9.5, True),
    ],
)
def test_exact_sums_give_the_oracles_bits(device, shape, dtype, dst_type_max, with_p2):
    x, p1, p2 = oracle.exact_inputs(shape, dtype)
    assert_oracle(x, p1, p2 if with_p2 else None, dst_type_max, device)


def test_float32_is_not_narrowed():
    x = np.random.default_rng(0).standard_normal((300, 64, 64), F32)
    x[0, 0, :2] = 4, 2.5000002
    assert_oracle(x, np.eye(64, dtype=F32), None, 0, Xla())


@pytest.mark.parametrize(
    ("dst_type_max", "exponents"),
    [
        (0, [127] * 3),
        (6, [127, 128, 128]),
        (7, [127, 127, 128]),
        (8, [127] * 3),
        (12, [126, 127, 127]),
    ],
)
def test_known_exponents(dst_type_max, exponents):
    x = np.array([[[6, 0]], [[7, 0]], [[7.5, 0]]], BF16)
    _, scale = jaxcube.flat_quant_mx(x, np.eye(1), None, dst_type_max=dst_type_max)
    assert np.asarray(scale).view(np.uint8).tolist() == [[[e, 0]] for e in exponents]


@DEVICES
def test_special_blocks_leave_their_neighbours_alone(device):
    x = np.ones((1, 1, 128), BF16)
    x[0, 0, 3], x[0, 0, 40], x[0, 0, 64:96] = np.nan, -np.inf, 0
    result = jaxcube.flat_quant_mx(x, np.eye(1, dtype=BF16), None, device=device)
    assert np.asarray(result.scale).view(np.uint8).ravel().tolist() == [255, 255, 0, 125]
    assert not result.values[0, :48].any()
    np.testing.assert_array_equal(
        jaxcube.dequantize(result)[0], [np.nan] * 64 + [0] * 32 + [1] * 32
    )


def test_refusals():
    x, p1, p2 = oracle.exact_inputs((2, 4, 6), F16)
    with pytest.raises(ValueError, match="dst_type_max must be 0 or from 6 to 12, got 5"):
        jaxcube.flat_quant_mx(x, p1, p2, dst_type_max=5)
    with pytest.raises(ValueError, match=r"x must be \[\.\.\., 4, 6\].*\(2, 24\)"):
        jaxcube.flat_quant_mx(x.reshape(2, 24), p1, p2)
    with pytest.raises(UnsupportedError, match="910B2 has no flat_quant_mx; these do: Ascend950"):
        jaxcube.flat_quant_mx(x, p1, p2, device="910B2")
    with pytest.raises(TypeError, match="fake_flat_quant"):
        jax.grad(lambda x: jaxcube.dequantize(jaxcube.flat_quant_mx(x, p1, p2)).sum())(x)
