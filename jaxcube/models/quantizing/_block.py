"""Rounding the linears of one block.

Two residual streams go through the model: the float one, and that of the blocks quantized so far.
Each linear is calibrated on the second, and its weight is corrected to aim at the first.
"""

import dataclasses
from collections.abc import Iterable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxcube import learn
from jaxcube.learn._schemes import Scheme
from jaxcube.models._config import ATTENTION, BRANCHES, Branch
from jaxcube.models._forward import Block, Linear, mixed, normed
from jaxcube.models._kv_cache import fitted
from jaxcube.models.quantizing._transforms import SAMPLE_SIZE, Transforms, find_transforms, folded

# A correction has a whole matrix to estimate, which fewer tokens for each channel leave to chance.
_TOKENS_FOR_A_CHANNEL = 4
_FEW_BATCHES = 4
_BEST_SQNR = 99.0


@dataclasses.dataclass
class Streams:
    """Batches `[windows, tokens, hidden]`, each replaced in place so that memory holds it once."""

    exact: list[Array]
    noisy: list[Array]

    @property
    def few(self) -> list[Array]:
        """Enough of the float stream for a transform, which has few numbers to estimate."""
        return self.exact[:_FEW_BATCHES]


@dataclasses.dataclass
class Rounding:
    """The work on one block.

    Attributes:
        schemes: of the linears to quantize.
        steps: gradient steps on each transform.
        trust: the share of each correction that is applied.
        sqnr: of each linear that is done, for its median token.
        kv: the quantizer that suits the block's keys and values.
    """

    schemes: Mapping[str, Scheme]
    steps: int
    trust: float
    sqnr: dict[str, float] = dataclasses.field(default_factory=dict)
    kv: Any = None
    _transforms: Transforms = dataclasses.field(default_factory=dict)

    def run(self, block: Block, streams: Streams) -> Block:
        """The quantized block. The streams move past it."""
        for branch in BRANCHES:
            block |= self._branch(block, branch, streams)
        return block

    def _branch(self, block: Block, branch: Branch, streams: Streams) -> dict[str, Any]:
        exact, noisy = streams.exact, streams.noisy
        self._transforms = find_transforms(block, branch, streams.few, self.schemes)
        parts = folded(block, branch, self._transforms)
        if branch == ATTENTION:
            self.kv = fitted((block | parts).rough(), streams.few[:2])
        done = {branch.norm: parts[branch.norm]}
        inputs = [jax.block_until_ready(_normed(block | done, branch, h)) for h in noisy]
        errors = (_input_error(block | done, branch, *xh) for xh in zip(inputs, exact, strict=True))
        done |= self._group({n: parts.pop(n) for n in branch.first}, inputs, errors, of_input=True)

        for i, x in enumerate(inputs):
            inputs[i] = _mixed(block | done, branch, x)
            exact[i] = jax.block_until_ready(_through(block.rough(), branch, exact[i]))
        # The last linear writes to the stream, so it can also take back errors that are there.
        last = parts[branch.last]
        errors = (_output_error(last, *each) for each in zip(inputs, noisy, exact, strict=True))
        done |= self._group({branch.last: last}, inputs, errors, of_input=False)
        for i, x in enumerate(inputs):
            noisy[i] = jax.block_until_ready(_added(done[branch.last], x, noisy[i]))
        return done

    def _group(
        self,
        linears: dict[str, Linear],
        inputs: list[Array],
        errors: Iterable[Array],
        of_input: bool,
    ) -> dict[str, Any]:
        """`errors` are what is wanted less what there is, in the input or else in the output."""
        if (first := next(iter(linears))) not in self.schemes:
            return linears
        width, scheme = inputs[0].shape[-1], self.schemes[first]
        corrects = sum(x.size for x in inputs) >= _TOKENS_FOR_A_CHANNEL * width * width
        statistics = learn.Statistics.empty(width, sample_size=SAMPLE_SIZE)
        for x, error in zip(inputs, errors if corrects else [None] * len(inputs), strict=True):
            statistics = statistics.add(x, error=error)
        if corrects:
            change = statistics.correction() * np.float32(self.trust)
            linears = {n: _corrected(linear, change, of_input) for n, linear in linears.items()}
        layers = learn.calibrate(
            statistics,
            {name: linear.weight for name, linear in linears.items()},
            bias={name: linear.bias for name, linear in linears.items()},
            scheme=scheme.name,
            start=self._transforms[first].replace(channel_scale=None),
            steps=self.steps,
        )
        self.sqnr |= {n: round(float(_sqnr(layers[n], linears[n], inputs[0])), 2) for n in layers}
        return layers


# The inputs of a linear are kept in bfloat16, whose noise is far below that of any scheme.
@jax.jit(static_argnums=1)
def _normed(block: Block, branch: Branch, h: Array) -> Array:
    return normed(block, branch, h).astype(jnp.bfloat16)


@jax.jit(static_argnums=1)
def _mixed(block: Block, branch: Branch, x: Array) -> Array:
    return mixed(block, branch, x.astype(jnp.float32)).astype(jnp.bfloat16)


@jax.jit(static_argnums=1)
def _through(block: Block, branch: Branch, h: Array) -> Array:
    return h + block[branch.last](mixed(block, branch, normed(block, branch, h)))


@jax.jit
def _added(linear: Any, x: Array, h: Array) -> Array:
    return h + linear(x.astype(jnp.float32))


@jax.jit(static_argnums=1)
def _input_error(block: Block, branch: Branch, x: Array, exact: Array) -> Array:
    return normed(block, branch, exact) - x.astype(jnp.float32)


@jax.jit
def _output_error(linear: Linear, x: Array, noisy: Array, exact: Array) -> Array:
    return exact - noisy - dataclasses.replace(linear, rough=True)(x)


@jax.jit(static_argnums=2)
def _corrected(linear: Linear, change: Array, of_input: bool) -> Linear:
    weight = linear.weight.astype(jnp.float32)
    return Linear(weight + (weight @ change if of_input else change), linear.bias)


@jax.jit
def _sqnr(layer: learn.QuantLinear, linear: Linear, x: Array) -> Array:
    x = x[0].astype(jnp.float32)
    wanted = Linear(linear.weight)(x)
    noise = jnp.square(layer.replace(bias=None)(x) - wanted).sum(1)
    ratio = jnp.where(noise > 0, jnp.square(wanted).sum(1) / noise, jnp.inf)
    return jnp.median(jnp.clip(10 * jnp.log10(ratio), -_BEST_SQNR, _BEST_SQNR))
