"""From any leading axes, sharded or not, to the one axis of tokens that a device sees."""

import math
from collections.abc import Callable
from typing import Any

import jax
from jax.sharding import NamedSharding, PartitionSpec


def over_tokens(run: Callable[[Any, Any], Any], rank: int, tokens: Any, shared: Any) -> Any:
    """`run(tokens, shared)` with the first `rank` axes of `tokens` merged, and split again after.

    On a mesh's Explicit axes it runs shard by shard, following the first array of `tokens`.
    """

    def run_merged(tokens: Any, shared: Any) -> Any:
        lead = jax.tree.leaves(tokens)[0].shape[:rank]
        merged = jax.tree.map(lambda a: a.reshape(math.prod(lead), *a.shape[rank:]), tokens)
        return jax.tree.map(lambda a: a.reshape(lead + a.shape[1:]), run(merged, shared))

    shardings = [jax.typeof(a).sharding for a in jax.tree.leaves((tokens, shared))]
    mesh = next((sharding.mesh for sharding in shardings if any(sharding.spec)), None)
    if mesh is None:
        return run_merged(tokens, shared)
    split, whole = PartitionSpec(*tuple(shardings[0].spec)[:rank]), PartitionSpec()
    with jax.sharding.use_abstract_mesh(mesh):
        tokens = jax.sharding.reshard(tokens, NamedSharding(mesh, split))
        shared = jax.sharding.reshard(shared, NamedSharding(mesh, whole))
        axes = frozenset(mesh.explicit_axes)
        return jax.shard_map(run_merged, in_specs=(split, whole), out_specs=split, axis_names=axes)(
            tokens, shared
        )
