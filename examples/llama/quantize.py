"""A whole model to W4A4, block after block.

Two residual streams go through the model: the float one, and that of the blocks quantized so far.
Each linear is calibrated on the second, and its weight is corrected to aim at the first.
"""

import functools
from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np
import optax

from examples.llama.model import (
    ATTENTION,
    BRANCHES,
    Block,
    Branch,
    Config,
    Linear,
    Model,
    embed,
    linear_inputs,
    mix,
    rms_norm,
    run_block,
)
from jaxcube import learn

Stream = list[jax.Array]  # one array for each window
Transforms = dict[tuple[str, ...], learn.Transform]  # by the linears that share each
Moves = dict[tuple[str, ...], learn.Parameters]

SAMPLE_SIZE = 512
START_WINDOWS = 8  # enough for the closed form that refinement starts from
LEARNING_RATE = 1e-2
HUGE = 20  # times the median token's length

_norm = jax.jit(rms_norm, static_argnums=0)
_mix = jax.jit(mix, static_argnums=(0, 1))
_apply = jax.jit(Linear.__call__)


def quantize(model: Model, windows: np.ndarray, *, steps: int, gptq: bool) -> Iterator[Block]:
    """Each block in turn, with W4A4 linears whose channel scales are not folded yet."""
    exact = noisy = [embed(model, window) for window in windows]
    for block in model.blocks:
        moves = refine(model.config, block, noisy, steps) if steps else {}
        done = dict(block)
        for branch in BRANCHES:
            layers, exact, noisy = _branch(model.config, block, branch, exact, noisy, moves, gptq)
            done |= layers
        yield done


def _branch(
    config: Config,
    block: Block,
    branch: Branch,
    exact: Stream,
    noisy: Stream,
    moves: Moves,
    gptq: bool,
) -> tuple[Block, Stream, Stream]:
    def calibrate(names: tuple[str, ...], xs: Stream, wanted: Iterator[jax.Array]) -> Block:
        linears = [block[name] for name in names]
        statistics = learn.Statistics.empty(xs[0].shape[1], sample_size=SAMPLE_SIZE)
        for x, y in zip(xs, wanted, strict=True):
            statistics = statistics.add(x, error=_error(linears, x, y))
        ends = np.cumsum([len(linear.weight) for linear in linears])
        changes = jnp.split(statistics.correction(), ends[:-1])
        weights = {name: block[name].weight + c for name, c in zip(names, changes, strict=True)}
        ties, start = _ties(config, block, names), None
        if names in moves:  # learned from a rougher closed form, which this one is close to
            start = moves[names].move(_closed_form(statistics, weights, ties), ties=ties)
        bias = {name: block[name].bias for name in names}
        return learn.calibrate(statistics, weights, bias=bias, gptq=gptq, ties=ties, start=start)

    exact_after = []

    def float_outputs() -> Iterator[list[jax.Array]]:
        for h in exact:
            x = _norm(config, block[branch.norm], h)
            outputs = [_apply(block[name], x) for name in branch.first]
            exact_after.append(h + _apply(block[branch.last], _mix(config, branch, *outputs)))
            yield outputs

    xs = [_norm(config, block[branch.norm], h) for h in noisy]
    layers = calibrate(branch.first, xs, float_outputs())
    xs = [_mix(config, branch, *(layers[name](x) for name in branch.first)) for x in xs]
    # The last linear writes to the stream, so it can also take back errors that are already there.
    wanted = ([after - h] for after, h in zip(exact_after, noisy, strict=True))
    layers |= calibrate((branch.last,), xs, wanted)
    return layers, exact_after, [h + layers[branch.last](x) for h, x in zip(noisy, xs, strict=True)]


@jax.jit
def _error(linears: list[Linear], x: jax.Array, wanted: list[jax.Array]) -> jax.Array:
    return jnp.concatenate([y - linear(x) for linear, y in zip(linears, wanted, strict=True)], 1)


def refine(config: Config, block: Block, stream: Stream, steps: int) -> Moves:
    """Moves of the block's four transforms, trained together on the error of its output.

    A block with huge tokens gets none, and so keeps the closed form: a step sees one such token,
    which is too few to learn from and enough to swamp the gradient.
    """
    inputs = [linear_inputs(config, block, h) for h in stream[:: -(-len(stream) // START_WINDOWS)]]
    lengths = np.array([[np.linalg.norm(x, axis=1) for x in each.values()] for each in inputs])
    if (lengths > HUGE * np.median(lengths, 2, keepdims=True)).any():
        return {}
    starts = {}
    for names in inputs[0]:
        statistics = learn.Statistics.of((x[names] for x in inputs), sample_size=SAMPLE_SIZE)
        weights = {name: block[name].weight for name in names}
        starts[names] = _closed_form(statistics, weights, _ties(config, block, names))
    parameters = {names: learn.Parameters.zeros(start) for names, start in starts.items()}
    state = optax.scale_by_adam().init(parameters)
    for step in range(steps):
        rate = LEARNING_RATE * (1 - step / steps)
        h = stream[step * len(stream) // steps]
        parameters, state = _step(config, block, starts, parameters, state, h, rate)
    return parameters


def _closed_form(
    statistics: learn.Statistics, weights: dict, ties: np.ndarray | None
) -> learn.Transform:
    layers = learn.calibrate(
        statistics, list(weights.values()), search=False, gptq=False, ties=ties
    )
    return layers[0].transform


@functools.partial(jax.jit, static_argnums=0)
def _step(
    config: Config,
    block: Block,
    starts: Transforms,
    parameters: Moves,
    state: optax.OptState,
    h: jax.Array,
    rate: float,
) -> tuple[Moves, optax.OptState]:
    wanted = run_block(config, block, h)

    def loss(parameters: Moves) -> jax.Array:
        transforms = {
            n: parameters[n].move(starts[n], ties=_ties(config, block, n)) for n in starts
        }
        # Five bits stand in for GPTQ, which will leave less noise than four bits to nearest.
        twins = with_twins(block, transforms, weight_bits=5, weight_clip=0.92)
        return learn.log_noise(jnp.square(run_block(config, twins, h) - wanted).sum(1))

    direction, state = optax.scale_by_adam().update(jax.grad(loss)(parameters), state)
    return optax.tree.add_scale(parameters, -rate, direction), state


def with_twins(block: Block, transforms: Transforms, **options: float | None) -> Block:
    """A float block with its linears under the given transforms."""
    return block | {
        name: learn.FakeQuantLinear(transform, *block[name], **options)
        for names, transform in transforms.items()
        for name in names
    }


def fold(config: Config, block: Block) -> Block:
    """The block with every channel scale moved into a norm, into v_proj or into up_proj."""
    block = dict(block)
    for norm, first, last in BRANCHES:
        ties = _ties(config, block, (last,))
        block[first[-1]], block[last] = learn.fold(block[first[-1]], block[last], ties=ties)
        block[norm], layers = learn.fold(block[norm], {name: block[name] for name in first})
        block |= layers
    return block


def _ties(config: Config, block: Block, names: tuple[str, ...]) -> np.ndarray | None:
    """For the input of o_proj, the row of v_proj that each channel comes from."""
    if names != (ATTENTION.last,):
        return None
    queries, _, values = (len(jax.tree.leaves(block[name].weight)[0]) for name in ATTENTION.first)
    heads = np.arange(values).reshape(-1, config.head_dim)
    return np.repeat(heads, queries // values, axis=0).ravel()
