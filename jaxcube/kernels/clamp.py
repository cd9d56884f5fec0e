"""min(max(x, low), high) on bits, because float comparisons flush subnormals and equate zeros."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxcube.core.integers import ceil_div
from jaxcube.kernels.buffers import Buffers
from jaxcube.kernels.schedule import auto_shards, block_filler, repeat

_LONG, _EVEN_PART = 2**17, 1024  # elements


def clamp(x: Array, low: Array | None, high: Array | None, count: Array | None) -> Array:
    """The whole array at once. Bounds broadcast to `x`; elements from `count` on are zero."""
    operands = jax.tree.map(_as_integers, (x, low, high))

    def clamped(operands: tuple[Array, Array | None, Array | None], count: Array | None) -> Array:
        return _zero_from(count, _clamp_bits(*operands, x.dtype))

    def part(start: int, stop: int) -> Array:
        def cut(a: Array) -> Array:
            return lax.slice_in_dim(a.ravel(), start, stop) if a.ndim else a

        left = None if count is None else count - jnp.minimum(count, np.uint32(start))
        return clamped(jax.tree.map(cut, operands), left)

    if _gains_by_split(x):
        even = x.size - x.size % _EVEN_PART
        bits = jnp.concatenate([part(0, even), part(even, x.size)]).reshape(x.shape)
    else:
        bits = clamped(operands, count)
    return lax.bitcast_convert_type(bits, x.dtype)


def _gains_by_split(x: Array) -> bool:
    """Whether `x` is one long row that a CPU's cores would share unequally.

    Each element is then tested for the end, and a loop that also reads a scalar is not vectorised.
    """
    if auto_shards(x) > 1 or not isinstance(x.size, int):
        return False
    return x.size > _LONG and x.size % 2 == 1 and x.size in x.shape


def clamp_in_tiles(
    x: Array, low: Array | None, high: Array | None, count: Array | None, size: int, ub: Buffers
) -> Array:
    """`size` elements at a time. A bound is a scalar, or has the shape of `x`."""
    operands = jax.tree.map(_as_integers, {"x": x, "min": low, "max": high})
    tensors = {k: v.ravel() for k, v in operands.items() if v is not None and v.shape == x.shape}

    def clamp_tile(tiles: dict[str, Array]) -> Array:
        held = operands | {k: ub.hold("UB", k, tile, x.dtype, 2) for k, tile in tiles.items()}
        result = _clamp_bits(held["x"], held["min"], held["max"], x.dtype)
        return ub.hold("UB", "result", result, x.dtype, 2)

    fill, blank = block_filler(clamp_tile, tensors, size)
    # XLA copies an array of odd length ten times as fast as it zeroes one.
    start = tensors["x"] if jax.typeof(blank) == jax.typeof(tensors["x"]) else blank
    bits = repeat(ceil_div(x.size, size), lambda i, done: fill(i * size, done), start)
    return lax.bitcast_convert_type(_zero_from(count, bits.reshape(x.shape)), x.dtype)


def before(count: Array, shape: tuple[int, ...]) -> Array:
    """Whether each element of a row-major array is among the first `count`."""
    return lax.iota(jnp.uint32, int(np.prod(shape))).reshape(shape) < count


def _zero_from(count: Array | None, a: Array) -> Array:
    return a if count is None else jnp.where(before(count, a.shape), a, 0)


def _as_integers(a: Array) -> Array:
    if jnp.issubdtype(a.dtype, jnp.integer):
        return a
    return lax.bitcast_convert_type(a, np.dtype(f"i{a.dtype.itemsize}"))


def _clamp_bits(x: Array, low: Array | None, high: Array | None, dtype: np.dtype) -> Array:
    if jnp.issubdtype(dtype, jnp.integer):
        return jnp.clip(x, low, high)
    magnitude = x.dtype.type(np.iinfo(x.dtype).max)
    infinity = np.array(np.inf, dtype).view(x.dtype)

    def ordered(bits: Array) -> Array:
        """Sign and magnitude to two's complement, and back."""
        return bits ^ ((bits >> 8 * dtype.itemsize - 1) & magnitude)

    def is_nan(bits: Array) -> Array:
        return bits & magnitude > infinity

    low = jnp.asarray(infinity | ~magnitude if low is None else low)
    high = jnp.asarray(infinity if high is None else high)
    # A NaN bound takes the place of the other one too, so that the result is that NaN.
    low = jnp.where(is_nan(high), high, low)
    high = jnp.where(is_nan(low), low, high)
    return jnp.where(is_nan(x), x, ordered(jnp.clip(ordered(x), ordered(low), ordered(high))))
