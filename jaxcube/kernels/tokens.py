"""FlatQuant over many tokens, in blocks that suit a cache. `x` is `[tokens, M, N]`."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from jaxcube.core.padding import pad_to_multiple
from jaxcube.core.rounding import round_to, widen_by_bits
from jaxcube.kernels.cpu.dots import casts_slowly
from jaxcube.kernels.flat_quant import (
    Arithmetic,
    Product,
    fake_quantize,
    fake_quantize_as,
    quantize,
    quantize_mx,
    transform,
)
from jaxcube.kernels.product import product
from jaxcube.kernels.quantizers.rows import Method
from jaxcube.kernels.schedule import differentiable_blocks, map_blocks, per_row

_VECTOR = 8  # float32 elements


def flat_quant(
    x: Array,
    p1: Array,
    p2: Array,
    clip_ratio: Array,
    active: Array | None,
    how: Arithmetic,
    block: int,
) -> tuple[Array, Array]:
    def one_token(y: Array, own_ratio: Array | None, active: Array | None) -> tuple[Array, Array]:
        return quantize(y, clip_ratio if own_ratio is None else own_ratio, active, how)

    return _map_tokens(one_token, x, p1, p2, (per_row(clip_ratio), active), block)


def flat_quant_mx(
    x: Array, p1: Array, p2: Array | None, dst_type_max: float, block: int
) -> tuple[Array, Array]:
    one_token = partial(quantize_mx, dtype=x.dtype, dst_type_max=dst_type_max)
    return _map_tokens(one_token, x, p1, p2, (), block)


def fake_flat_quant(
    x: Array, p1: Array, p2: Array, clip_ratio: Array, how: Arithmetic | Method | None, block: int
) -> Array:
    """With FlatQuant's own arithmetic, with another quantizer, or the transform alone."""

    def some_tokens(factors: tuple[Array, Array], tokens: tuple[Array, Array]) -> Array:
        x, ratio = tokens
        y = _transform(x, *factors)
        if isinstance(how, Arithmetic):
            y = jax.vmap(fake_quantize, (0, 0, None))(y, ratio, how)
        elif how is not None:
            y = fake_quantize_as(y, x.dtype, ratio, how)
        return y.astype(x.dtype)

    # Gradients are summed over blocks in the type that the factors enter the loop with.
    factors = p1.astype(jnp.float32), p2.astype(jnp.float32)
    each_token = x, jnp.broadcast_to(clip_ratio, len(x))
    return differentiable_blocks(some_tokens, factors, each_token, block)


def _transform(x: Array, p1: Array, p2: Array | None, right: Product = product) -> Array:
    # Rows of U that end in the middle of a vector are rounded and moved one element at a time.
    padded = None if p2 is None else pad_to_multiple(p2, _VECTOR)
    return transform(x, p1, padded, x.dtype, right)[..., : x.shape[2]]


def _product_by_bits(x: Array, p2: Array, dtype: DTypeLike) -> Array:
    """`product` for ops with no gradient, which widens short float16 rows faster by their bits."""
    return lax.platform_dependent(
        cpu=lambda: product(widen_by_bits(x), round_to(p2, dtype), jnp.float32),
        default=lambda: product(x, p2, dtype),
    )


def _map_tokens(
    one_token: Callable[..., Any], x: Array, p1: Array, p2: Array | None, more: Any, block: int
) -> Any:
    def some_tokens(tokens: tuple[Any, ...]) -> Any:
        y = _transform(tokens[0], p1, p2, _product_by_bits if casts_slowly(x) else product)
        return jax.vmap(one_token)(y, *tokens[1:])

    return map_blocks(some_tokens, (x, *more), block, jax.device_count())
