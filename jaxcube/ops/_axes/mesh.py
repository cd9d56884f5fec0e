"""Running an op shard by shard on a mesh's Explicit axes, so that no kernel meets a sharding.

Array axes carry labels, as in `einsum`. Those with one label are split alike, and those with none
are gathered.
"""

import math
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any

import jax
from jax import Array
from jax.sharding import AbstractMesh, NamedSharding, PartitionSpec

Labels = Sequence[Hashable]
Operand = tuple[Any, Labels]  # a pytree of arrays, and the labels of their first axes
Splits = dict[Hashable, tuple[str, ...]]  # the mesh axes of each label


def over_leading(run: Callable[..., Any], rank: int, arrays: Any, *shared: Any) -> Any:
    """`run(arrays, *shared)`, where `arrays` and the results share their first `rank` axes."""
    operands = [(arrays, range(rank)), *((tree, ()) for tree in shared)]
    if (mesh := explicit_mesh((arrays, shared))) is None:
        return run(arrays, *shared)
    return by_shards(run, mesh, choose_splits(mesh, range(rank), operands), operands, range(rank))


def gathered(a: Array, start: int, unless_multiple_of: int | None = None) -> Array:
    """`a` with its axes from `start` on whole, unless each shard of them has such a length."""
    mesh, spec = jax.typeof(a).sharding.mesh, _spec(a)
    for axis in range(a.ndim)[start:]:
        length = a.shape[axis] // shard_count(mesh, spec[axis])
        if not unless_multiple_of or length % unless_multiple_of:
            spec[axis] = ()
    return a if spec == _spec(a) else _reshard(a, mesh, spec)


def split_like(a: Array, model: Array) -> Array:
    """`a` with each axis split as in `model`, where it divides evenly."""
    if (mesh := explicit_mesh(model)) is None:
        return a
    splits = choose_splits(mesh, range(a.ndim), [((model, a), range(a.ndim))])
    return _reshard(a, mesh, list(splits.values()))


def explicit_mesh(tree: Any) -> AbstractMesh | None:
    """The mesh whose Explicit axes split an array of `tree`, if any does."""
    split = (a for a in jax.tree.leaves(tree) if any(_spec(a)))
    return next((jax.typeof(a).sharding.mesh for a in split), None)


def choose_splits(mesh: AbstractMesh, labels: Labels, operands: Sequence[Operand]) -> Splits:
    """Each label in turn takes the free mesh axes of the first array that is split along it."""
    splits: Splits = {}
    for label in labels:
        axes = [
            (extent, split)
            for tree, own in operands
            for a in jax.tree.leaves(tree)
            for name, extent, split in zip(own, a.shape, _spec(a), strict=False)
            if name == label and extent != 1
        ]
        taken = sum(splits.values(), ())
        free = (tuple(name for name in split if name not in taken) for _, split in axes)
        even = (f for f in free if f and all(size % shard_count(mesh, f) == 0 for size, _ in axes))
        splits[label] = next(even, ())
    return splits


def by_shards(
    run: Callable[..., Any],
    mesh: AbstractMesh,
    splits: Splits,
    operands: Sequence[Operand],
    result: Labels,
) -> Any:
    def place(labels: Labels, a: Array) -> Array:
        axes = zip(labels, a.shape, strict=False)
        return _reshard(a, mesh, [splits.get(name, ()) * (size != 1) for name, size in axes])

    arrays = tuple(jax.tree.map(partial(place, labels), tree) for tree, labels in operands)
    # Only the mesh axes in use are taken over, since an enclosing `vmap` may hold another.
    used = {
        axis for tree, _ in operands for a in jax.tree.leaves(tree) for axis in sum(_spec(a), ())
    }
    with jax.sharding.use_abstract_mesh(mesh):
        return jax.shard_map(
            run,
            in_specs=jax.tree.map(lambda a: jax.typeof(a).sharding.spec, arrays),
            out_specs=PartitionSpec(*(splits.get(label) or None for label in result)),
            axis_names=used,
        )(*arrays)


def shard_count(mesh: AbstractMesh, axes: tuple[str, ...]) -> int:
    return math.prod(mesh.shape[axis] for axis in axes)


def _spec(a: Array) -> list[tuple[str, ...]]:
    """The Explicit mesh axes that split each axis of `a`."""
    return [(s,) if isinstance(s, str) else s or () for s in tuple(jax.typeof(a).sharding.spec)]


def _reshard(a: Array, mesh: AbstractMesh, spec: list[tuple[str, ...]]) -> Array:
    with jax.sharding.use_abstract_mesh(mesh):
        return jax.sharding.reshard(
            a, NamedSharding(mesh, PartitionSpec(*(s or None for s in spec)))
        )
