"""All that calibration needs to know of a linear's input, gathered batch by batch."""

import dataclasses
import functools
import itertools
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jaxcube.core.integers import INT32_MAX, integer
from jaxcube.learn import _arguments as check
from jaxcube.learn._chunks import chunks
from jaxcube.learn._factors import WIDEST
from jaxcube.learn._trust import Trust, evening, trust

# Times the typical length. At 32, one token in a thousand has the energy of all the others.
_HUGE_TOKEN, _HUGE_ERROR = 32, 20
_FEW = 32  # tokens, below which the typical length is not known yet
_CAUTION = 3  # times the usual doubt, since a wrong correction changes the float function itself
_QUIET, _LONGEST_COLUMN = 0.05, 2  # relative to the energy and the correction of loud channels
_LARGEST_SAMPLE = 2**16
_FLOOR = 1e-4  # of the mean energy, which a dead channel counts as having


class Sample(NamedTuple):
    """Tokens, and for how many tokens of the whole stream each one stands."""

    x: Any
    weights: Any


class _Lengths(NamedTuple):
    """A running geometric mean of the lengths that are not zero."""

    log_sum: Any = np.float32(0)
    number: Any = np.float32(0)

    def add(self, lengths: Array) -> _Lengths:
        logs = jnp.log(jnp.where(lengths > 0, lengths, 1))
        return _Lengths(self.log_sum + logs.sum(), self.number + jnp.sign(lengths).sum())

    def typical(self) -> Array:
        return jnp.exp(self.log_sum / jnp.maximum(self.number, 1))


class _Errors(NamedTuple):
    cross: Any  # error.T @ x
    energy: Any = np.float32(0)
    lengths: _Lengths = _Lengths()


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Statistics:
    """Second moments of every token seen, and a sample of the tokens themselves.

    Memory is `in * (in + sample_size)` numbers, however long the stream. In the moments, a token
    counts as at most 32 times the typical length, so that an attention sink cannot drown the rest.
    The sample favours large tokens, so that a rare huge one is never missed, and does not depend on
    how batches are cut.
    """

    count: Any
    gram: Any  # x.T @ x
    kept: Any  # by falling priority
    priority: Any  # of those, and of the best token that was left out
    lengths: _Lengths = dataclasses.field(default_factory=_Lengths)
    errors: _Errors | None = None
    opening: Any = None  # the tokens and errors so far, while they are few

    @classmethod
    def empty(cls, width: int, *, sample_size: int = 2048) -> Statistics:
        """Of no tokens yet. The first batch sets the dtype."""
        width = integer("width", width, 1, WIDEST)
        size = integer("sample_size", sample_size, 1, _LARGEST_SAMPLE)
        gram, kept, priority = (
            np.zeros(shape, np.float32) for shape in ((width, width), (size, width), size + 1)
        )
        return cls(np.int32(0), gram, kept, priority)

    @classmethod
    def of(cls, x: Any, *, sample_size: int = 2048) -> Statistics:
        """Of one array `[..., in]`, or an iterable of them."""
        width, stream = batches(x)
        return functools.reduce(cls.add, stream, cls.empty(width, sample_size=sample_size))

    @property
    def width(self) -> int:
        return len(self.gram)

    def add(self, x: ArrayLike, *, error: ArrayLike | None = None) -> Statistics:
        """These statistics with the batch `x`, `[..., in]`.

        `error`, `[..., out]`, is the wanted output less `x @ w.T`: the damage done by the layers
        upstream, which `correction` undoes as far as a linear map can. An error of more than 20
        times the typical length counts as none.
        """
        batch, statistics = self._checked(x, error), self
        if int(self.count) < _FEW:  # start again, to judge the first tokens beside more
            if self.opening is not None:
                batch = jax.tree.map(lambda *parts: np.concatenate(parts), self.opening, batch)
            statistics = self._cleared(*batch)
        with check.offline():
            for size, chunk in chunks(batch):
                statistics, fits = _add(statistics, *chunk, size)
                if not check.on_host(fits):
                    name = "x" if error is None else "x or error"
                    raise ValueError(f"{name} is too large: its sum of squares overflows float32")
        if 0 < int(statistics.count) < _FEW:
            return dataclasses.replace(statistics, opening=jax.tree.map(np.array, batch))
        return statistics

    def sample(self, limit: int | None = None) -> Sample:
        """At most `limit` tokens, weighted so that sums over them estimate those over all."""
        return _sample(self.kept, self.priority, limit)

    def correction(self) -> Array:
        """What to add to `w`, `[out, in]`, to explain the errors given to `add`.

        This is least squares, shrunk along each direction of the input by the share of the fit
        that chance would give, and shrunk further where the tokens were quiet. So few tokens and
        dormant channels give a small correction and not a wild one.
        """
        if self.errors is None or not self.count:
            raise ValueError("there is no error to correct: pass error= to add")
        with check.offline():
            return _correction(self, self.errors)

    def _checked(self, x: Any, error: Any) -> tuple[np.ndarray, np.ndarray | None]:
        x, count, outputs = check.tokens("x", x, self.width), int(self.count), None
        if count + len(x) > INT32_MAX:
            raise ValueError(f"statistics hold at most {INT32_MAX} tokens, got {count + len(x)}")
        if count and x.dtype != self.kept.dtype:
            raise TypeError(f"x must be {self.kept.dtype}, like earlier batches, got {x.dtype}")
        if count and (error is None) != (self.errors is None):
            raise ValueError("error must come with every batch or with none")
        if error is None:
            return x, None
        if count and self.errors is not None:
            outputs = len(self.errors.cross)
        error = check.tokens("error", error, outputs).astype(np.float32, copy=False)
        if len(error) != len(x):
            raise ValueError(f"error must have the {len(x)} tokens of x, got {len(error)}")
        return x, error

    def _cleared(self, x: np.ndarray, error: np.ndarray | None) -> Statistics:
        cross = None if error is None else np.zeros((error.shape[1], self.width), np.float32)
        return dataclasses.replace(
            self.empty(self.width, sample_size=len(self.kept)),
            kept=np.zeros(self.kept.shape, x.dtype),
            errors=None if cross is None else _Errors(cross),
        )


def batches(x: Any) -> tuple[int, Iterator[Any]]:
    """The width of an array or of a stream of them, and the arrays."""
    stream = iter(x if isinstance(x, Iterable) and not hasattr(x, "shape") else [x])
    for first in stream:
        first = check.floats("x", first)
        if not first.ndim:
            raise ValueError("x must be [..., in], got a single number")
        width = integer("the last axis of x", first.shape[-1], 1, WIDEST)
        return width, itertools.chain([first], stream)
    raise ValueError("x must hold at least one token, got no batch")


@jax.jit
def trusted(statistics: Statistics) -> tuple[Array, Trust]:
    """The second moments to expect of a later token, and the doubt that they include."""
    doubt = trust(statistics.gram, statistics.kept, count := statistics.lengths.number)
    moments = statistics.gram / jnp.maximum(count, 1)
    floor = doubt.floor + evening(jnp.diagonal(moments) + doubt.floor)
    return moments + jnp.diag(floor), doubt._replace(floor=floor)


def relative(energies: Array) -> Array:
    """Energies over their mean, and never zero."""
    mean = energies.mean()
    return jnp.where(mean > 0, energies / mean, 1) + _FLOOR


@jax.jit
def _add(old: Statistics, x: Array, error: Array | None, size: Array) -> tuple[Statistics, Array]:
    """The new statistics, and whether float32 holds them."""
    wide = x.astype(jnp.float32)
    own = jnp.linalg.norm(wide, axis=1)
    lengths = old.lengths.add(own)
    limit = _HUGE_TOKEN * lengths.typical()
    shares = jnp.where(own > limit, limit / own, 1)[:, None]
    # Many CPUs multiply bfloat16 faster than float32, and the sums are float32 either way.
    operand = jnp.bfloat16 if x.dtype == jnp.bfloat16 else jnp.float32
    gram = old.gram + _gram((wide * shares).astype(operand))
    largest, errors = jnp.diagonal(gram).sum() + lengths.log_sum, None
    if error is not None and old.errors is not None:
        errors = _add_errors(old.errors, x.astype(operand), error, shares)
        largest += errors.energy + errors.lengths.log_sum

    # A token's draw depends on its place in the stream alone.
    places = old.count + jnp.arange(len(x), dtype=jnp.int32)
    keys = jax.vmap(jax.random.fold_in, (None, 0))(jax.random.key(0), places)
    draws = 1 - jax.vmap(lambda key: jax.random.uniform(key, (), jnp.float32))(keys)
    priority, order = lax.top_k(jnp.append(old.priority[:-1], own / draws), len(old.priority))
    kept = jnp.concatenate([old.kept, x])[order[:-1]]
    count, priority = old.count + jnp.int32(size), priority.at[-1].max(old.priority[-1])
    return Statistics(count, gram, kept, priority, lengths, errors), jnp.isfinite(largest)


def _add_errors(old: _Errors, x: Array, error: Array, shares: Array) -> _Errors:
    own = jnp.linalg.norm(error, axis=1, keepdims=True)
    lengths = old.lengths.add(own)
    # The fit is asked to leave a huge error as it is: to chase one would turn the correction wild.
    error = jnp.where(own > _HUGE_ERROR * lengths.typical(), 0, error * shares)
    cross = _moments((error * shares).astype(x.dtype), x)
    return _Errors(old.cross + cross, old.energy + jnp.square(error).sum(), lengths)


def _moments(a: Array, b: Array) -> Array:
    """`a.T @ b`. A CPU's bfloat16 product is twice as fast once the transpose is stored."""
    rows = lax.optimization_barrier(a.T) if a.dtype == jnp.bfloat16 else a.T
    return jnp.matmul(rows, b, preferred_element_type=jnp.float32)


def _gram(x: Array, halvings: int = 2) -> Array:
    """`x.T @ x`, with the blocks below the diagonal copied from those above."""
    if not halvings or x.shape[1] < 256:
        return _moments(x, x)
    left, right = jnp.split(x, [x.shape[1] // 2], axis=1)
    corner = _moments(left, right)
    return jnp.block([[_gram(left, halvings - 1), corner], [corner.T, _gram(right, halvings - 1)]])


@jax.jit(static_argnums=2)
def _sample(kept: Array, priority: Array, limit: int | None) -> Sample:
    """Priority sampling: Duffield, Lund and Thorup, Journal of the ACM 54(6), 2007."""
    x = kept[:limit]
    norms = jnp.linalg.norm(x.astype(jnp.float32), axis=1)
    return Sample(x, jnp.where(norms > 0, jnp.maximum(priority[len(x)] / norms, 1), 0))


@jax.jit
def _correction(statistics: Statistics, errors: _Errors) -> Array:
    gram, count, total = statistics.gram, statistics.lengths.number, errors.energy
    tokens, floor = trust(gram, statistics.kept, count)
    balance = relative(jnp.diagonal(gram) + count * floor)[:, None] ** -0.25
    energies, directions = jnp.linalg.eigh(gram * balance * balance.T)
    # They come sorted, so the one in the middle is the median.
    energies = jnp.maximum(energies, 0)
    energies += 1e-3 * energies[len(gram) // 2] + 1e-7 * energies[-1]
    directions = directions * balance
    along = errors.cross @ directions
    explained = jnp.square(along / jnp.sqrt(energies)[None]).sum(0)
    # What the fit leaves over is the better measure of chance, given tokens enough to leave some.
    left_over = jnp.maximum(total - explained.sum(), 0) / (tokens - len(gram))
    by_chance = jnp.where(tokens > 2 * len(gram), left_over, total / tokens)
    # The James-Stein estimate, with the outputs as its many means.
    shares = jnp.where(explained > by_chance, 1 - by_chance / explained, 0)
    # The quiet directions are believed only if the active ones explain nearly all of the error.
    ridge = _CAUTION * count * floor @ jnp.square(directions)
    ridge *= jnp.square(1 - (explained / total) @ (energies / (energies + ridge)))
    gains = jnp.where((energies > 0) & (total > 0), shares / (energies + ridge), 0)
    return _modest((along * gains[None]) @ directions.T, relative(jnp.diagonal(gram)))


def _modest(change: Array, energies: Array) -> Array:
    """`change`, with no quiet channel's column much longer than those of the loud channels.

    A quiet channel may have held only the noise of the layers upstream. The best fit then cancels
    its weights, which later tokens need.
    """
    lengths, loudness = jnp.square(change).sum(0), jnp.square(energies)
    allowed = _LONGEST_COLUMN**2 * (lengths @ loudness) / loudness.sum()
    is_capped = (energies < _QUIET * loudness.sum() / energies.sum()) & (lengths > allowed)
    return change * jnp.sqrt(jnp.where(is_capped, allowed / lengths, 1))[None]
