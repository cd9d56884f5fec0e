"""What counts as an array argument, and how a caller's own memory is passed to JAX safely."""

import functools
from collections.abc import Callable, Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.core import Tracer

from jaxcube.core.host import to_numpy


def is_traced(value: Any) -> bool:
    if isinstance(value, (list, tuple)):
        return any(map(is_traced, value))
    return isinstance(value, Tracer)


def as_array(name: str, value: Any) -> Any:
    """A JAX array as it is, and anything else that holds numbers as a NumPy array."""
    if isinstance(value, Array):
        return value
    array = jnp.asarray(value) if is_traced(value) else to_numpy(value, name)
    if array.dtype.kind in "OSU":
        raise TypeError(f"{name} must be an array of numbers, got {type(value).__name__}")
    return array if array.ndim else array.copy()


def entry_point[R](
    *, static: int | Iterable[int] = ()
) -> Callable[[Callable[..., R]], Callable[..., R]]:
    """`jax.jit` for a function that gets users' arrays; `static` is its `static_argnums`.

    JAX goes on reading a NumPy argument after a call has returned, when the caller may already be
    refilling it. So a call with such an argument waits for its result. Under a transformation
    there is no result to wait for yet, and the argument is copied.
    """

    def decorate(function: Callable[..., R]) -> Callable[..., R]:
        jitted = jax.jit(function, static_argnums=static if isinstance(static, int) else (*static,))

        @functools.wraps(function)
        def call(*arguments: Any) -> R:
            leaves = jax.tree.leaves(arguments)
            if not any(map(_is_borrowed, leaves)):
                return jitted(*arguments)
            if is_traced(leaves):
                return jitted(*jax.tree.map(_own, arguments))
            return jax.block_until_ready(jitted(*arguments))

        return call

    return decorate


def _is_borrowed(leaf: Any) -> bool:
    """Single numbers are not, since `as_array` copies them."""
    return type(leaf) is np.ndarray and leaf.ndim > 0


def _own(leaf: Any) -> Any:
    return leaf.copy() if _is_borrowed(leaf) else leaf
