"""FlatQuant under `vmap`, which would otherwise multiply each block by the size of the batch."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.custom_batching import custom_vmap

Kernel = Callable[..., tuple[Array, Array]]


def batchable(kernel: Kernel) -> Kernel:
    """`kernel(x, p1, p2, *options)`, to which a batch that shares its factors is just more tokens.

    An option is None, one number, or one number a token.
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
