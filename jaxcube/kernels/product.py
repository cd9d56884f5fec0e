"""The cube's matrix product: operands of one type, summed in float32 or int32."""

from functools import partial

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from jaxcube.core.padding import pad_to
from jaxcube.core.rounding import narrow, round_to
from jaxcube.kernels.schedule import auto_shards


def product(a: Array, b: Array, dtype: DTypeLike, transpose_b: bool = False) -> Array:
    """`a @ b` once both are rounded to `dtype`. Gradients pass straight through that rounding."""
    if transpose_b and a.shape[0] == 1 and b.shape[0] != 1:
        return product(b, a, dtype, True).T  # up to three times as fast with B on the left
    if not jnp.issubdtype(dtype, jnp.integer):
        return _float_product(a, b, jnp.dtype(dtype), transpose_b)
    columns = int(not transpose_b)
    sums = _dot(_at_least_two(a, 0), _at_least_two(b, columns), transpose_b, jnp.int32)
    return sums[: a.shape[0], : b.shape[columns]]


def casts_slowly(x: Array) -> bool:
    """Whether the CPU would widen `x` one element at a time, as it does short rows of float16."""
    return x.dtype == jnp.float16 and x.shape[-1] in range(64)


def _at_least_two(a: Array, axis: int) -> Array:
    """XLA multiplies integers by one row or one column twenty times more slowly than by two."""
    return pad_to(a, 2, axis) if a.shape[axis] == 1 else a


def _dot(
    a: Array, b: Array, transpose_b: bool, sums: DTypeLike, precision: str = "default"
) -> Array:
    # Given `b.T`, XLA carries the transpose out if the product is of integers or has one row.
    axes = ((1,), (int(transpose_b),)), ((), ())
    return lax.dot_general(a, b, axes, precision, preferred_element_type=sums)


@partial(jax.custom_jvp, nondiff_argnums=(2, 3))
def _float_product(a: Array, b: Array, dtype: DTypeLike, transpose_b: bool) -> Array:
    def widened(x: Array) -> Array:
        if not casts_slowly(x) or auto_shards(x) > 1:
            return round_to(x, dtype)
        return lax.optimization_barrier(round_to(x.ravel(), dtype)).reshape(x.shape)

    def in_float32(a: Array, b: Array) -> Array:
        return _float32_dot(widened(a), widened(b), transpose_b)

    def on_tensor_cores(a: Array, b: Array) -> Array:
        return _dot(narrow(a, dtype), narrow(b, dtype), transpose_b, jnp.float32)

    if dtype == jnp.float32:
        return _float32_dot(round_to(a, dtype), round_to(b, dtype), transpose_b)
    return lax.platform_dependent(a, b, cpu=in_float32, default=on_tensor_cores)


@_float_product.defjvp
def _float_product_jvp(
    dtype: DTypeLike,
    transpose_b: bool,
    operands: tuple[Array, Array],
    tangents: tuple[Array, Array],
) -> tuple[Array, Array]:
    # Tangents stay in float32, since sums of them over many tokens overflow float16.
    a, b = (round_to(operand, dtype) for operand in operands)
    da, db = (tangent.astype(jnp.float32) for tangent in tangents)
    tangent = _float32_dot(da, b, transpose_b) + _float32_dot(a, db, transpose_b)
    return _float_product(*operands, dtype, transpose_b), tangent


def _float32_dot(a: Array, b: Array, transpose_b: bool) -> Array:
    """Anything less than the highest precision lets a GPU cut float32 to TF32.

    A CPU cuts nothing, but with one row or column that setting makes it up to 40 times slower.
    """
    plain = partial(_dot, transpose_b=transpose_b, sums=jnp.float32)
    highest = partial(plain, precision="highest")
    if 1 not in (a.shape[0], b.shape[not transpose_b]):
        return highest(a, b)
    return lax.platform_dependent(a, b, cpu=plain, default=highest)
