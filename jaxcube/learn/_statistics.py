"""All that calibration needs to know of a linear's input, gathered batch by batch."""

import dataclasses
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jaxcube.core.packing import pad_to_multiple
from jaxcube.learn import _arguments as check

_CHUNK = 2048  # tokens in one step; a shorter one is padded to a power of two, to share compiles
_FLOOR = 1e-4  # of the mean energy, which a dead channel counts as having


class Sample(NamedTuple):
    """Tokens, and for how many tokens of the whole stream each one stands."""

    x: Array
    weights: Array


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Statistics:
    """Second moments of every token seen, and a sample of the tokens themselves.

    Memory is `in * (in + sample_size)` numbers, however long the stream. The sample favours large
    tokens, so that a rare huge one is never missed, and does not depend on how batches are cut.
    """

    count: Array
    gram: Array  # x.T @ x
    kept: Array  # by falling priority
    priority: Array
    cross: Array | None  # error.T @ x
    error_energy: Array | None

    @classmethod
    def of(cls, batches: Any, *, sample_size: int = 2048) -> "Statistics":
        """From one array `[..., in]`, or an iterable of them."""
        statistics = None
        is_stream = isinstance(batches, Iterable) and not hasattr(batches, "shape")
        for x in batches if is_stream else [batches]:
            if statistics is None:
                x = check.tokens("x", x)
                statistics = cls.empty(x.shape[1], x.dtype, sample_size=sample_size)
            statistics = statistics.add(x)
        if statistics is None:
            raise ValueError("x must hold at least one token, got no batch")
        return statistics

    @classmethod
    def empty(
        cls, width: int, dtype: Any = jnp.float32, *, sample_size: int = 2048
    ) -> "Statistics":
        width, size = check.count("width", width, 1), check.count("sample_size", sample_size, 1)
        return cls(
            count=jnp.zeros((), jnp.int32),
            gram=jnp.zeros((width, width), jnp.float32),
            kept=jnp.zeros((size, width), dtype),
            priority=jnp.zeros(size + 1, jnp.float32),  # the last is the best that was left out
            cross=None,
            error_energy=None,
        )

    @property
    def width(self) -> int:
        return len(self.gram)

    def add(self, x: ArrayLike, *, error: ArrayLike | None = None) -> "Statistics":
        """These statistics with the batch `x`, `[..., in]`.

        `error`, `[..., out]`, is the wanted output less `x @ w.T`: the damage done by the layers
        upstream, which `correction` undoes as far as a linear map can.
        """
        x = check.tokens("x", x, self.width)
        if x.dtype != self.kept.dtype:
            raise TypeError(f"x must be {self.kept.dtype}, like the statistics, got {x.dtype}")
        if (error is None) != (self.cross is None) and self.count:
            raise ValueError("error must come with every batch or with none")
        if error is not None:
            error = check.tokens("error", error, None if self.cross is None else len(self.cross))
            if len(error) != len(x):
                raise ValueError(f"error must have the {len(x)} tokens of x, got {len(error)}")
        statistics = self
        with check.offline():
            for size, chunk in chunks((x, error)):
                statistics = _add(statistics, *chunk, size)
        if not np.isfinite(float(jnp.trace(statistics.gram))):
            raise ValueError("x is too large: the sum of its squares overflows float32")
        return statistics

    def sample(self, limit: int | None = None) -> Sample:
        """At most `limit` tokens, weighted so that sums over them estimate those over all."""
        return _sample(self.kept, self.priority, limit)

    def correction(self) -> Array:
        """What to add to `w`, `[out, in]`, to explain the errors given to `add`.

        This is least squares, shrunk along each direction of the input by the share of the fit
        that chance would give, so that few tokens give a small correction and not a wild one.
        """
        if self.cross is None:
            raise ValueError("there is no error to correct: pass error= to add")
        with check.offline():
            return _correction(self)


def chunks(arrays: Any) -> Iterator[tuple[int, Any]]:
    """Rows of equally long arrays, a few at a time: how many, and the rows padded with zeros."""
    total = len(jax.tree.leaves(arrays)[0])
    for start in range(0, total, _CHUNK):
        size = min(_CHUNK, total - start)
        rows, padded = slice(start, start + size), 1 << max(size - 1, 63).bit_length()
        yield size, jax.tree.map(lambda a, r=rows, n=padded: pad_to_multiple(a[r], n, 0), arrays)


def relative(energies: Array) -> Array:
    """Energies over their mean, and never zero."""
    mean = energies.mean()
    return jnp.where(mean > 0, energies / mean, 1) + _FLOOR


@jax.jit
def _add(old: Statistics, x: Array, error: Array | None, size: Array) -> Statistics:
    wide = x.astype(jnp.float32)
    # A token's draw depends on its place in the stream alone.
    places = old.count + jnp.arange(len(x), dtype=jnp.int32)
    keys = jax.vmap(jax.random.fold_in, (None, 0))(jax.random.key(0), places)
    draws = 1 - jax.vmap(lambda key: jax.random.uniform(key, (), jnp.float32))(keys)
    priorities = jnp.concatenate([old.priority[:-1], jnp.linalg.norm(wide, axis=1) / draws])
    priority, order = lax.top_k(priorities, len(old.priority))
    cross = energy = None
    if error is not None:
        error = error.astype(jnp.float32)
        cross, energy = error.T @ wide, jnp.square(error).sum()
        if old.cross is not None and old.error_energy is not None:
            cross, energy = cross + old.cross, energy + old.error_energy
    return Statistics(
        count=old.count + jnp.asarray(size, jnp.int32),
        gram=old.gram + wide.T @ wide,
        kept=jnp.concatenate([old.kept, x])[order[:-1]],
        priority=priority.at[-1].max(old.priority[-1]),
        cross=cross,
        error_energy=energy,
    )


@jax.jit(static_argnums=2)
def _sample(kept: Array, priority: Array, limit: int | None) -> Sample:
    """Priority sampling: Duffield, Lund and Thorup, Journal of the ACM 54(6), 2007."""
    x = kept[:limit]
    norms = jnp.linalg.norm(x.astype(jnp.float32), axis=1)
    return Sample(x, jnp.where(norms > 0, jnp.maximum(priority[len(x)] / norms, 1), 0))


@jax.jit
def _correction(statistics: Statistics) -> Array:
    assert statistics.cross is not None and statistics.error_energy is not None
    balance = relative(jnp.diag(statistics.gram))[:, None] ** -0.25
    energies, directions = jnp.linalg.eigh(statistics.gram * balance * balance.T)
    energies = jnp.maximum(energies, 0) + 1e-3 * jnp.median(energies) + 1e-7 * energies[-1]
    directions = directions * balance
    along = statistics.cross @ directions
    explained = jnp.square(along).sum(0) / energies
    total, count = statistics.error_energy, statistics.count.astype(jnp.float32)
    # What the fit leaves over is the better measure of chance, given tokens enough to leave some.
    left_over = jnp.maximum(total - explained.sum(), 0) / (count - len(energies))
    by_chance = jnp.where(count > 2 * len(energies), left_over, total / count)
    # The James-Stein estimate, with the outputs as its many means.
    trust = jnp.where(explained > by_chance, (1 - by_chance / explained) / energies, 0)
    return (along * jnp.where(energies > 0, trust, 0)[None]) @ directions.T
