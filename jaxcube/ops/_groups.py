"""A group list, which comes down to one number: how many leading tokens to process."""

from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxcube.core.arrays import as_array, is_traced
from jaxcube.core.integers import integer
from jaxcube.devices import Device

_SHAPES = ("[G] running totals", "[G] group sizes", "[G, 2] rows of (group, size)")


def tokens_to_process(group_list: Any, group_list_type: int, tokens: int, device: Device) -> Any:
    kind = integer("group_list_type", group_list_type, 0, 2)
    groups = as_array("group_list", group_list)
    if groups.ndim == 0 or groups.size == 0 or groups.shape[1:] != ((2,) if kind == 2 else ()):
        raise ValueError(
            f"group_list of type {kind} must be {_SHAPES[kind]} with G >= 1, "
            f"got shape {groups.shape}"
        )
    if not jnp.issubdtype(groups.dtype, jnp.integer):
        raise TypeError(f"group_list must hold integers, got {groups.dtype}")
    if not is_traced(groups):
        groups = np.asarray(groups).astype(object)  # Python integers do not wrap
    counts = groups[:, 1] if kind == 2 else groups
    total = counts[-1] if kind == 0 else counts.sum()
    if is_traced(total):
        return device.accept_group_list(len(groups), total.astype(jnp.int32))
    if ((np.diff(counts, prepend=0) if kind == 0 else counts) < 0).any():
        rule = "start at 0 or more and never fall" if kind == 0 else "hold no negative size"
        raise ValueError(f"group_list of type {kind} must {rule}, got {counts}")
    if total > tokens:
        raise ValueError(f"group_list totals {total} tokens, but x has only {tokens}")
    return np.int32(device.accept_group_list(len(groups), total))
