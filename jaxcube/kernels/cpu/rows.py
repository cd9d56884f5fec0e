"""Elementwise work on one long row of odd length, which a CPU's cores would share unequally.

Each element is then tested for the end, and a loop that also reads a scalar is not vectorised.
"""

from collections.abc import Callable

import jax.numpy as jnp
from jax import Array

from jaxcube.kernels.schedule import auto_shards

_LONG, _EVEN_PART = 2**17, 1024  # elements


def elementwise(compute: Callable[..., Array], operands: dict[str, Array]) -> Array:
    """`compute(**operands)`, which broadcast to the first. A long odd row is done in two parts."""
    x = next(iter(operands.values()))
    is_odd_row = isinstance(x.size, int) and x.size > _LONG and x.size % 2 and x.size in x.shape
    if not is_odd_row or auto_shards(x) > 1:
        return compute(**operands)

    def part(span: slice) -> Array:
        return compute(**{name: a.ravel()[span] if a.ndim else a for name, a in operands.items()})

    even = x.size - x.size % _EVEN_PART
    return jnp.concatenate([part(slice(even)), part(slice(even, None))]).reshape(x.shape)
