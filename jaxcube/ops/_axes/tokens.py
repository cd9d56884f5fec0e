"""From any leading axes, sharded or not, to the one axis of tokens that a device sees."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
from jax import Array, lax
from jax.sharding import NamedSharding, PartitionSpec

from jaxcube.core.integers import INT32_MAX
from jaxcube.ops._axes.mesh import over_leading

Run = Callable[[Any], Any]


def over_tokens(run: Callable[[Any, Any], Any], rank: int, tokens: Any, shared: Any) -> Any:
    """`run(tokens, shared)` on whole tokens, whose first `rank` axes are merged."""

    def run_shard(tokens: Any, shared: Any) -> Any:
        tokens, shared = _hold_whole(tokens, rank), _hold_whole(shared, 0)
        results = merged(lambda some: run(some, shared), rank, tokens, _in_turn)
        return _hold_whole(results, rank)

    return over_leading(run_shard, rank, tokens, shared)


def merged(run: Run, rank: int, rows: Any, each: Callable[[Run], Run]) -> Any:
    """`run(rows)` with the first `rank` axes of `rows` merged, and split again after.

    No schedule can be cut to a size that `jax.export` leaves open, so `each(run)` then takes the
    rows one by one.
    """
    lead = jax.tree.leaves(rows)[0].shape[:rank]
    inner = [math.prod(lead)]
    if jax.export.is_symbolic_dim(inner[0]):
        run, inner = each(run), [*inner, 1]
    elif inner[0] > INT32_MAX:  # the loops count in int32
        raise ValueError(f"a call takes fewer than 2**31 tokens or rows, got leading axes {lead}")
    results = run(jax.tree.map(lambda a: a.reshape(*inner, *a.shape[rank:]), rows))
    return jax.tree.map(lambda a: a.reshape(lead + a.shape[len(inner) :]), results)


def _in_turn(run: Run) -> Run:
    return partial(lax.map, run)


def _hold_whole(tree: Any, start: int) -> Any:
    """Keep XLA from splitting the axes from `start` on along a mesh's Auto axes.

    It would add up partial products of each token, which is slow and moves codes.
    """

    def hold(a: Array) -> Array:
        mesh = jax.typeof(a).sharding.mesh
        if not mesh.auto_axes or a.ndim <= start:
            return a
        spec = PartitionSpec(*[PartitionSpec.UNCONSTRAINED] * start)
        return lax.with_sharding_constraint(a, NamedSharding(mesh, spec))

    return jax.tree.map(hold, tree)
