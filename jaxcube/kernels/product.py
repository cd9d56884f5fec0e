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
    if not jnp.issubdtype(dtype, jnp.integer):
        return _float_product(a, b.T if transpose_b else b, jnp.dtype(dtype))
    # XLA folds a transpose into a float product, but would carry this one out.
    inner, columns = ((1,), (int(transpose_b),)), int(not transpose_b)
    wide = _at_least_two(a, 0), _at_least_two(b, columns)
    sums = lax.dot_general(*wide, (inner, ((), ())), preferred_element_type=jnp.int32)
    return sums[: a.shape[0], : b.shape[columns]]


def casts_slowly(x: Array) -> bool:
    """Whether the CPU would widen `x` one element at a time, as it does short rows of float16."""
    return x.dtype == jnp.float16 and x.shape[-1] in range(64)


def _at_least_two(a: Array, axis: int) -> Array:
    """XLA multiplies integers by one row or one column twenty times more slowly than by two."""
    return pad_to(a, 2, axis) if a.shape[axis] == 1 else a


def _matmul(a: Array, b: Array) -> Array:
    # Anything less than the highest precision lets a GPU cut float32 to TF32.
    precision = "highest" if a.dtype == jnp.float32 else "default"
    return jnp.matmul(a, b, precision=precision, preferred_element_type=jnp.float32)


@partial(jax.custom_jvp, nondiff_argnums=(2,))
def _float_product(a: Array, b: Array, dtype: DTypeLike) -> Array:
    def widened(x: Array) -> Array:
        if not casts_slowly(x) or auto_shards(x) > 1:
            return round_to(x, dtype)
        return lax.optimization_barrier(round_to(x.ravel(), dtype)).reshape(x.shape)

    def in_float32(a: Array, b: Array) -> Array:
        return _matmul(widened(a), widened(b))

    def on_tensor_cores(a: Array, b: Array) -> Array:
        return _matmul(narrow(a, dtype), narrow(b, dtype))

    if dtype == jnp.float32:
        return _matmul(round_to(a, dtype), round_to(b, dtype))
    return lax.platform_dependent(a, b, cpu=in_float32, default=on_tensor_cores)


@_float_product.defjvp
def _float_product_jvp(
    dtype: DTypeLike, operands: tuple[Array, Array], tangents: tuple[Array, Array]
) -> tuple[Array, Array]:
    # Tangents stay in float32, since sums of them over many tokens overflow float16.
    a, b = (round_to(operand, dtype) for operand in operands)
    da, db = (tangent.astype(jnp.float32) for tangent in tangents)
    return _float_product(*operands, dtype), _matmul(da, b) + _matmul(a, db)
