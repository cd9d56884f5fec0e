"""The Philox4x32 stream of Salmon et al., "Parallel Random Numbers: As Easy as 1, 2, 3"."""

from collections.abc import Callable
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import DTypeLike

from jaxcube.core.fusion import unfused
from jaxcube.core.integers import ceil_div, even_piece, round_up
from jaxcube.kernels.schedule import repeat

_MULTIPLIERS = np.array([0xD2511F53, 0xCD9E8D57], np.uint32)
_KEY_STEPS = np.array([0x9E3779B9, 0xBB67AE85], np.uint32)
_GRAIN = 8  # words; an odd number of blocks is five times slower on the CPU


@dataclass(frozen=True)
class Stream:
    """Which words to make: `rows` runs of `columns`, which start `stride` words apart."""

    rows: int
    columns: int
    stride: int
    rounds: int
    dtype: DTypeLike

    @property
    def ragged(self) -> bool:
        """Whether spare words are made, and cut off with a copy."""
        return self.columns % _GRAIN != 0


def generate(
    key: Array,
    counter: Array,
    stream: Stream,
    tile_words: int,
    hold: Callable[[Array], Array] = lambda tile: tile,
) -> Array:
    """The words `[rows, columns]`, made in tiles of about `tile_words` that pass through `hold`."""
    rows, columns = stream.rows, stream.columns
    if rows * columns <= tile_words:
        return hold(_tile(key, counter, stream, jnp.uint32(0), jnp.uint32(0), rows, columns))
    width = even_piece(columns, tile_words)
    height = even_piece(rows, tile_words // width)
    down, across = ceil_div(rows, height), ceil_div(columns, width)

    def fill(step: Array, words: Array) -> Array:
        # A tile at an edge is moved back, so it may start in the middle of a block.
        row = jnp.minimum(step // across * height, rows - height).astype(jnp.uint32)
        column = jnp.minimum(step % across * width, columns - width).astype(jnp.uint32)
        tile = _tile(key, counter, stream, row, column, height, width + 3)
        tile = hold(lax.dynamic_slice_in_dim(tile, column & 3, width, axis=1))
        return lax.dynamic_update_slice(words, tile, (row, column))

    blank = jnp.zeros_like(key[0] ^ counter[0], stream.dtype, shape=(rows, columns))
    return repeat(down * across, fill, blank)


def _tile(
    key: Array, counter: Array, stream: Stream, row: Array, column: Array, height: int, width: int
) -> Array:
    """`height` by `width` words, from the start of the block that holds (`row`, `column`)."""
    per_row = round_up(width, _GRAIN) // 4
    shape = (height * per_row, 4)

    def by_axes() -> tuple[Array, ...]:
        return tuple(lax.broadcasted_iota(jnp.uint32, shape, axis) for axis in range(2))

    def by_index() -> tuple[Array, ...]:
        # Given an axis of blocks, a GPU stores all four words and selects in a second pass.
        index = lax.iota(jnp.uint32, 4 * height * per_row).reshape(shape)
        return index >> 2, index & 3

    def make() -> Array:
        # One element for each word, with the word chosen by a select: LLVM then shares the rounds
        # among a block's four. Stacking them, or fusing this with the reshape, is far slower.
        blocks, words = lax.platform_dependent(cpu=by_axes, default=by_index)
        if stream.rows == 1:
            offset = [blocks + (column >> 2)]
        else:
            rows, blocks = row + blocks // per_row, blocks % per_row + (column >> 2)
            stride = jnp.full(shape, stream.stride, jnp.uint32)
            low, high = rows * stride, _high_word(rows, stride)
            if stream.stride % 4:
                words += low & 3
                blocks, words = blocks + (words >> 2), words & 3
            offset = _add([(low >> 2) | (high << 30), high >> 2], [blocks])
        c0, c1, c2, c3 = _block(key, _add(list(counter), offset), stream.rounds)
        chosen = jnp.where(words < 2, jnp.where(words == 0, c0, c1), jnp.where(words == 2, c2, c3))
        return _as_dtype(chosen, stream.dtype)

    return unfused(make).ravel().reshape(height, 4 * per_row)[:, :width]


def _add(number: list[Array], addend: list[Array]) -> list[Array]:
    """The sum of two numbers of uint32 words, lowest first. It wraps at the length of the first."""
    total, carry = [], jnp.uint32(0)
    for index, word in enumerate(number):
        partial = word + addend[index] if index < len(addend) else word
        total.append(partial + carry)
        carry = ((partial < word) | (total[-1] < partial)).astype(jnp.uint32)
    return total


def _block(key: Array, counter: list[Array], rounds: int) -> tuple[Array, Array, Array, Array]:
    (k0, k1), (c0, c1, c2, c3) = key, counter
    m0, m1 = (jnp.full(c0.shape, multiplier) for multiplier in _MULTIPLIERS)
    for _ in range(rounds):
        c0, c1, c2, c3 = (
            _high_word(c2, m1) ^ c1 ^ k0,
            c2 * m1,
            _high_word(c0, m0) ^ c3 ^ k1,
            c0 * m0,
        )
        k0, k1 = k0 + _KEY_STEPS[0], k1 + _KEY_STEPS[1]
    return c0, c1, c2, c3


def _high_word(a: Array, b: Array) -> Array:
    unsharded = jax.device_count() == 1 and jax.sharding.get_abstract_mesh().empty
    if unsharded or jax.__version_info__ >= (0, 12):
        return lax.mulhi(a, b)
    with jax.enable_x64(True):  # jax 0.11, which GPU hosts may have, cannot shard `mulhi`
        return (a.astype(jnp.uint64) * b.astype(jnp.uint64) >> 32).astype(jnp.uint32)


def _as_dtype(words: Array, dtype: DTypeLike) -> Array:
    if dtype == jnp.float32:
        return (words & 0x7FFFFF).astype(jnp.int32).astype(jnp.float32) * 2.0**-23
    return lax.bitcast_convert_type(words, dtype)
