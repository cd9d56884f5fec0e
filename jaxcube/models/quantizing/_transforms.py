"""The transforms of a branch in closed form, and their channel scales folded into its weights."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxcube import learn
from jaxcube.learn._calibrate import stacked_weights
from jaxcube.learn._closed_form import closed_form
from jaxcube.learn._schemes import Scheme
from jaxcube.models._config import O_PROJ, Branch, Config
from jaxcube.models._forward import Block, Linear, mixed, normed

SAMPLE_SIZE = 512
_LARGEST_SCALE = 2.0**8

type Transforms = dict[str, learn.Transform]  # by the first linear of each group


def find_transforms(
    block: Block, branch: Branch, stream: list[Array], schemes: Mapping[str, Scheme]
) -> Transforms:
    """For the groups of the branch that are to be quantized."""
    transforms = {}
    inputs = zip(*(_inputs(block.rough(), branch, h) for h in stream), strict=True)
    for group, batches in zip((branch.first, (branch.last,)), inputs, strict=True):
        if (name := group[0]) in schemes:
            statistics = learn.Statistics.of(batches, sample_size=SAMPLE_SIZE)
            rows, _ = stacked_weights([block[each].weight for each in group], False)
            # A linear that stays in float is kept exactly as it is, so no scale is folded into it.
            scaled, tied = branch.first[0] in schemes, ties(block.config, name)
            transforms[name] = closed_form(statistics, rows, tied, scaled, schemes[name].name)
    return jax.block_until_ready(transforms)


@jax.jit(static_argnums=1)
def _inputs(block: Block, branch: Branch, h: Array) -> tuple[Array, Array]:
    x = normed(block, branch, h)
    return x.astype(jnp.bfloat16), mixed(block, branch, x).astype(jnp.bfloat16)


def ties(config: Config, name: str) -> np.ndarray | None:
    """For the input of o_proj, the row of v_proj that each channel comes from."""
    if name != O_PROJ:
        return None
    rows = np.arange(config.kv_heads * config.head_dim, dtype=np.int32)
    return np.repeat(rows.reshape(config.kv_heads, -1), config.heads // config.kv_heads, 0).ravel()


def folded(block: Block, branch: Branch, transforms: Transforms) -> dict[str, Any]:
    """The float parts of a branch that compute the same, with inputs that are scaled already.

    The scales are folded ahead of the rounding, because an MX layer could not take them later.
    """
    parts = {name: block[name] for name in (branch.norm, *branch.first, branch.last)}
    scales = {
        n: np.asarray(t.channel_scale) for n, t in transforms.items() if t.channel_scale is not None
    }
    if (scale := scales.get(branch.first[0])) is not None:
        parts[branch.norm], scale = _into_gain(np.asarray(parts[branch.norm]), scale)
        parts |= {name: _scaled(parts[name], None, scale) for name in branch.first}
    if (scale := scales.get(branch.last)) is not None:
        source, tied = parts[branch.first[-1]], ties(block.config, branch.last)
        by_row = scale if tied is None else scale[np.unique(tied, return_index=True)[1]]
        parts[branch.first[-1]] = _scaled(source, by_row, None)
        parts[branch.last] = _scaled(parts[branch.last], None, scale)
    return parts


def _into_gain(gain: np.ndarray, scale: np.ndarray) -> tuple[Array, np.ndarray]:
    """The gain in its own dtype, and the scale that this rounded gain really holds."""
    wide = gain.astype(np.float32)
    with np.errstate(all="ignore"):
        new = (wide * np.clip(scale, 1 / _LARGEST_SCALE, _LARGEST_SCALE)).astype(gain.dtype)
        held = new.astype(np.float32) / wide
    fits = np.isfinite(held) & (held > 0)
    return jnp.asarray(np.where(fits, new, gain)), np.where(fits, held, np.float32(1))


@jax.jit
def _scaled(linear: Linear, outputs: Array | None, inputs: Array | None) -> Linear:
    weight, bias = linear.weight.astype(jnp.float32), linear.bias
    if outputs is not None:
        weight *= outputs[:, None]
        bias = None if bias is None else (bias.astype(jnp.float32) * outputs).astype(bias.dtype)
    return Linear(weight if inputs is None else weight / inputs[None], bias)
