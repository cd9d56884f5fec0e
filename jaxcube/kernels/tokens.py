"""FlatQuant over many tokens, in blocks that suit a cache. `x` is `[tokens, M, N]`."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_batching import custom_vmap
from jax.typing import DTypeLike

from jaxcube.core.padding import pad_to_multiple
from jaxcube.core.rounding import round_to, widen_by_bits
from jaxcube.kernels import mx
from jaxcube.kernels.cpu.dots import casts_slowly
from jaxcube.kernels.flat_quant import Arithmetic, Product, fake_quantize, quantize, transform
from jaxcube.kernels.product import product
from jaxcube.kernels.schedule import map_blocks, scan_blocks, with_gradient_of

Kernel = Callable[..., tuple[Array, Array]]

_VECTOR = 8  # float32 elements


def per_token(clip_ratio: Array) -> Array | None:
    """`clip_ratio` if a loop has to slice it. One ratio for all is never spread to an array."""
    return clip_ratio if clip_ratio.ndim else None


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

    return _map_tokens(one_token, x, p1, p2, (per_token(clip_ratio), active), block)


def flat_quant_mx(
    x: Array, p1: Array, p2: Array | None, dst_type_max: float, block: int
) -> tuple[Array, Array]:
    one_token = partial(mx.quantize, dtype=x.dtype, dst_type_max=dst_type_max)
    return _map_tokens(one_token, x, p1, p2, (), block)


def fake_flat_quant(
    x: Array, p1: Array, p2: Array, clip_ratio: Array, how: Arithmetic | None, block: int
) -> Array:
    """With no arithmetic, the transform alone."""

    def some_tokens(p1: Array, p2: Array, tokens: tuple[Array, Array]) -> Array:
        x, ratio = tokens
        y = _transform(x, p1, p2)
        y = y if how is None else jax.vmap(fake_quantize, (0, 0, None))(y, ratio, how)
        return y.astype(x.dtype)

    def for_gradients(p1: Array, p2: Array, tokens: tuple[Array, Array]) -> Array:
        # The backward pass recomputes a block, so that only `x` is kept.
        return scan_blocks(jax.checkpoint(partial(some_tokens, p1, p2)), tokens, block)

    def with_no_copy(p1: Array, p2: Array, tokens: tuple[Array, Array]) -> Array:
        return map_blocks(partial(some_tokens, p1, p2), tokens, block, jax.device_count())

    run = with_gradient_of(for_gradients, with_no_copy) if len(x) > block else for_gradients
    # Gradients are summed over blocks in the type that the factors enter the loop with.
    p1, p2 = p1.astype(jnp.float32), p2.astype(jnp.float32)
    return run(p1, p2, (x, jnp.broadcast_to(clip_ratio, len(x))))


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


def batchable(kernel: Kernel) -> Kernel:
    """`kernel(x, p1, p2, *options)`, to which a batch that shares its factors is just more tokens.

    Plain `vmap` would multiply each block by the size of the batch. An option is None, one number,
    or one number a token.
    """
    run = custom_vmap(kernel)

    @run.def_vmap
    def _(size: int, mapped: list[Any], x: Array, p1: Array, p2: Any, *options: Any) -> Any:
        arguments = x, p1, p2, *options
        sharded = any(any(jax.typeof(a).sharding.spec) for a in jax.tree.leaves(arguments))
        empty_or_open = not isinstance(size, int) or size * x.size == 0
        if mapped[1] or mapped[2] or sharded or empty_or_open:
            axes = jax.tree.map(lambda is_mapped: 0 if is_mapped else None, tuple(mapped))
            return jax.vmap(kernel, axes)(*arguments), (True, True)
        lead = (size, x.shape[-3])

        def as_tokens(a: Any, is_mapped: bool, token: tuple[int, ...] = ()) -> Any:
            if a is None or a.ndim == 0:
                return a
            a = a.reshape(size if is_mapped else 1, -1, *token)
            return jnp.broadcast_to(a, lead + token).reshape(-1, *token)

        results = run(
            as_tokens(x, mapped[0], x.shape[-2:]), p1, p2, *map(as_tokens, options, mapped[3:])
        )
        return tuple(a.reshape(lead + a.shape[1:]) for a in results), (True, True)

    return run
