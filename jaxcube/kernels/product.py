"""The cube's matrix product: operands of one type, summed in float32 or int32."""

from functools import partial

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from jaxcube.core.rounding import narrow, round_to
from jaxcube.kernels.cpu.dots import at_least_two, needs_no_widening, widened

# The axis of each operand that is summed over. Given `b.T` instead, XLA carries the transpose out
# if the product is of integers or has one row.
Inner = tuple[int, int]


def product(
    a: Array, b: Array, dtype: DTypeLike, transpose_b: bool = False, transpose_a: bool = False
) -> Array:
    """`a @ b` once both are rounded to `dtype`. Gradients pass straight through that rounding."""
    inner = int(not transpose_a), int(transpose_b)
    m, n = _result_shape(a, b, inner)
    if transpose_b and m == 1 and n != 1:  # up to three times as fast with B on the left
        return product(b, a, dtype, not transpose_a).T
    if not jnp.issubdtype(dtype, jnp.integer):
        return _float_product(a, b, jnp.dtype(dtype), inner)
    a, b = at_least_two(a, 1 - inner[0]), at_least_two(b, 1 - inner[1])
    return _dot(a, b, inner, jnp.int32)[:m, :n]


def _result_shape(a: Array, b: Array, inner: Inner) -> tuple[int, int]:
    return a.shape[1 - inner[0]], b.shape[1 - inner[1]]


def _dot(a: Array, b: Array, inner: Inner, sums: DTypeLike, precision: str = "default") -> Array:
    axes = (inner[:1], inner[1:]), ((), ())
    return lax.dot_general(a, b, axes, precision, preferred_element_type=sums)


def _float32_dot(a: Array, b: Array, inner: Inner) -> Array:
    """Anything less than the highest precision lets a GPU cut float32 to TF32.

    A CPU cuts nothing, but with one row or column that setting makes it up to 40 times slower.
    """
    plain = partial(_dot, inner=inner, sums=jnp.float32)
    highest = partial(plain, precision="highest")
    if 1 not in _result_shape(a, b, inner):
        return highest(a, b)
    return lax.platform_dependent(a, b, cpu=plain, default=highest)


@partial(jax.custom_jvp, nondiff_argnums=(2, 3))
def _float_product(a: Array, b: Array, dtype: DTypeLike, inner: Inner) -> Array:
    def in_float32(a: Array, b: Array) -> Array:
        return _float32_dot(widened(a, dtype), widened(b, dtype), inner)

    def in_16_bits(a: Array, b: Array) -> Array:
        return _dot(narrow(a, dtype), narrow(b, dtype), inner, jnp.float32)

    if dtype == jnp.float32:
        return _float32_dot(round_to(a, dtype), round_to(b, dtype), inner)
    if a.dtype == dtype and needs_no_widening(a, b, a.shape[inner[0]]):
        columns = 1 - inner[1]
        return in_16_bits(a, at_least_two(b, columns))[:, : b.shape[columns]]
    return lax.platform_dependent(a, b, cpu=in_float32, default=in_16_bits)


@_float_product.defjvp
def _float_product_jvp(
    dtype: DTypeLike, inner: Inner, operands: tuple[Array, Array], tangents: tuple[Array, Array]
) -> tuple[Array, Array]:
    # Tangents stay in float32, since sums of them over many tokens overflow float16.
    a, b = (round_to(operand, dtype) for operand in operands)
    da, db = (tangent.astype(jnp.float32) for tangent in tangents)
    tangent = _float32_dot(da, b, inner) + _float32_dot(a, db, inner)
    return _float_product(*operands, dtype, inner), tangent
