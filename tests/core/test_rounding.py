import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxcube.core import rounding
from tests import oracle


def test_division_by_a_constant_or_a_row_is_a_true_division():
    a, rows = np.arange(1, 20001, dtype=np.float32).reshape(200, 100), np.full((200, 1), 127, "f")
    assert np.asarray(jax.jit(lambda a: rounding.divide(a, 127))(a)).view("u4")[0, 8] == 0x3D912245
    np.testing.assert_array_equal(jax.jit(rounding.divide)(a, rows), a / rows)


def test_chained_divisions_are_not_regrouped():
    c, a = np.random.default_rng(0).uniform(0.1, 1, (2, 10000)).astype(np.float32)
    chain = jax.jit(lambda c, a: rounding.divide(rounding.divide(7, c), a))
    np.testing.assert_array_equal(chain(c, a), np.float32(7) / c / a)


def test_a_product_is_not_fused_with_the_next_sum():
    unfused = jax.jit(lambda a, b, c: rounding.multiply(a, b) + c)
    assert not unfused(*(np.full(64, v, "f") for v in (4097, 1 + 2**-12, -4098))).any()


@pytest.mark.parametrize("dtype", [oracle.F16, oracle.BF16])
def test_rounding_at_every_tie_and_beside_it(dtype):
    values = np.arange(0x7C00, dtype=np.uint16).view(dtype).astype(np.float32)
    values = values[values > 1e-30]
    ties = values[:-1] / 2 + values[1:] / 2
    x = np.concatenate([ties, np.nextafter(ties, 0), -np.nextafter(ties, np.inf)])
    rounded = jax.jit(lambda x: rounding.round_to(x, jnp.dtype(dtype)))(x)
    np.testing.assert_array_equal(rounded, x.astype(dtype).astype(np.float32))
    np.testing.assert_array_equal(rounding.round_mantissa(x, 10), oracle.eleven_bits(x))


def test_every_float16_widens_by_bits_as_by_a_cast():
    halves = np.arange(2**16, dtype=np.uint16).view(np.float16)
    wide, number = np.asarray(jax.jit(rounding.widen_by_bits)(halves)), ~np.isnan(halves)
    assert wide[number].tobytes() == halves[number].astype(np.float32).tobytes()
    assert np.isnan(wide[~number]).all()
