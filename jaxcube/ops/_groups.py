"""A group list, which comes down to one number: how many leading tokens to process."""

import operator
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxcube.core.arrays import as_array, is_traced
from jaxcube.core.integers import integer
from jaxcube.devices import Device
from jaxcube.ops._arguments import resident
from jaxcube.ops._axes.mesh import gathered

_SHAPES = ("[G] running totals", "[G] group sizes", "[G, 2] rows of (group, size)")
_LARGEST_TOTAL = 2**30


def tokens_to_process(group_list: Any, group_list_type: int, tokens: int, device: Device) -> Any:
    kind = integer("group_list_type", group_list_type, 0, 2)
    groups = as_array("group_list", group_list)
    if not (traced := is_traced(groups)):
        groups = np.asarray(groups)
    if groups.ndim == 0 or groups.size == 0 or groups.shape[1:] != ((2,) if kind == 2 else ()):
        raise ValueError(
            f"group_list of type {kind} must be {_SHAPES[kind]} with G >= 1, "
            f"got shape {groups.shape}"
        )
    if groups.dtype.kind not in "iu":
        raise TypeError(f"group_list must hold integers, got {groups.dtype}")
    if isinstance(tokens, int) and tokens > _LARGEST_TOTAL:
        raise ValueError(f"group_list needs an x of at most 2**30 tokens, got {tokens}")
    if traced:
        return device.accept_group_list(len(groups), _traced_total(gathered(groups, 0), kind))
    total = _known_total(groups, kind)
    if total > tokens:
        raise ValueError(f"group_list totals {total} tokens, but x has only {tokens}")
    return resident(np.int32(device.accept_group_list(len(groups), total)))


def _known_total(groups: np.ndarray, kind: int) -> int:
    counts = (groups[:, 1] if kind == 2 else groups).tolist()  # Python's integers do not wrap
    sizes = list(map(operator.sub, counts, [0, *counts])) if kind == 0 else counts
    if min(sizes) < 0:
        rule = "start at 0 or more and never fall" if kind == 0 else "hold no negative size"
        raise ValueError(f"group_list of type {kind} must {rule}, got {np.array(counts)}")
    return sum(sizes)


def _traced_total(groups: Array, kind: int) -> Array:
    sizes = groups[-1:] if kind == 0 else groups if kind == 1 else groups[:, 1]
    # A rough sum in float32 tells when the exact one would wrap.
    fits = sizes.astype(jnp.float32).sum() < 1.5 * _LARGEST_TOTAL
    return jnp.where(fits, sizes.sum(dtype=jnp.int32), _LARGEST_TOTAL)
