"""From arrays that may be sharded to the plain ones that a device sees.

On a mesh's Explicit axes an op runs shard by shard, so no kernel has to know about sharding. Array
axes carry labels, as in `einsum`. Those with one label are split alike; those with none are whole.
"""

import dataclasses
import math
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import AbstractMesh, NamedSharding, PartitionSpec

from jaxcube.devices import Device
from jaxcube.kernels.matmul import Columns, Matmul, write_out

Labels = Sequence[Hashable]
Operand = tuple[Any, Labels]  # a pytree of arrays, and the labels of their first axes
Splits = dict[Hashable, tuple[str, ...]]  # the mesh axes of each label


def merged(
    run: Callable[[Any], Any], rank: int, rows: Any, each: Callable[..., Any] = jax.vmap
) -> Any:
    """`run(rows)` with the first `rank` axes of `rows` merged, and split again after.

    No schedule can be cut to a size that `jax.export` leaves open, so `each(run)` then takes the
    rows one by one.
    """
    lead = jax.tree.leaves(rows)[0].shape[:rank]
    inner: tuple[Any, ...]
    if jax.export.is_symbolic_dim(count := math.prod(lead)):
        run, inner = each(run), (count, 1)
    else:
        inner = (count,)
    results = run(jax.tree.map(lambda a: a.reshape(inner + a.shape[rank:]), rows))
    return jax.tree.map(lambda a: a.reshape(lead + a.shape[len(inner) :]), results)


def over_leading(run: Callable[..., Any], rank: int, arrays: Any, *shared: Any) -> Any:
    """`run(arrays, *shared)`, where `arrays` and the results share their first `rank` axes."""
    operands = [(arrays, range(rank)), *((tree, ()) for tree in shared)]
    if (mesh := explicit_mesh((arrays, shared))) is None:
        return run(arrays, *shared)
    return _by_shards(run, mesh, _splits(mesh, range(rank), operands), operands, range(rank))


def over_tokens(run: Callable[[Any, Any], Any], rank: int, tokens: Any, shared: Any) -> Any:
    """`run(tokens, shared)` on whole tokens, whose first `rank` axes are merged.

    If the first result has the axes of the first array, it is split as that array was.
    """

    def in_turn(run: Callable[[Any], Any]) -> Callable[[Any], Any]:
        return partial(lax.map, run)

    def run_merged(tokens: Any, shared: Any) -> Any:
        tokens, shared = _hold_whole(tokens, rank), _hold_whole(shared, 0)
        results = merged(lambda some: run(some, shared), rank, tokens, in_turn)
        return _hold_whole(results, rank)

    (first, *others), tree = jax.tree.flatten(over_leading(run_merged, rank, tokens, shared))
    x = jax.tree.leaves(tokens)[0]
    if first.ndim == x.ndim and any(_spec(x)[rank:]):
        mesh, operands = jax.typeof(x).sharding.mesh, [((first, x), range(x.ndim))]
        splits = _splits(mesh, range(x.ndim), operands)
        first = _reshard(first, mesh, [splits[axis] for axis in range(x.ndim)])
    return jax.tree.unflatten(tree, [first, *others])


def over_products(
    run: Callable[..., Array], device: Device, a: Array, b: Array, columns: Columns, call: Matmul
) -> Array:
    """`run(device.matmul, a, b, columns, call)` on shards of the operands, with `call` cut to fit.

    `a` and `b` may have leading axes, which broadcast. A mesh axis splits the first that it can of
    those axes, M, N and K; what else it splits is gathered. Partial sums over K are added up ahead
    of the scales, so integer products keep their bits.
    """
    if (mesh := explicit_mesh((a, b, columns))) is None:
        return run(device.matmul, a, b, columns, call)
    batch = range(max(a.ndim, b.ndim) - 2)
    # A tiling is made for whole matrices, and a packed row of odd length ends in half a byte.
    padded = "nk"[call.transpose_b] if call.packed_b else ""
    m, n, k = (
        None if call.tiling or (label == padded and size % 2) else label
        for label, size in zip("mnk", call.shape, strict=True)
    )
    operands: Sequence[Operand] = [
        (a, [*batch[len(batch) + 2 - a.ndim :], *((k, m) if call.transpose_a else (m, k))]),
        (b, [*batch[len(batch) + 2 - b.ndim :], *((n, k) if call.transpose_b else (k, n))]),
        (columns._replace(row_scale=None), (None, n)),
        (columns.row_scale, (*batch, m)),
    ]
    splits = _splits(mesh, (*batch, "m", "n", "k"), operands)
    local = {label: getattr(call, label) // _count(mesh, splits[label]) for label in "mnk"}
    product = partial(_summed_over, splits["k"], device) if splits["k"] else device.matmul

    def run_shard(a: Array, b: Array, columns: Columns, row_scale: Array | None) -> Array:
        columns = columns._replace(row_scale=row_scale)
        return run(product, a, b, columns, dataclasses.replace(call, **local))

    return _by_shards(run_shard, mesh, splits, operands, (*batch, m, n))


def gathered(a: Array, start: int, unless_multiple_of: int | None = None) -> Array:
    """`a` with its axes from `start` on whole, unless each shard of them has such a length."""
    mesh, spec = jax.typeof(a).sharding.mesh, _spec(a)
    for axis in range(a.ndim)[start:]:
        if not unless_multiple_of or a.shape[axis] // _count(mesh, spec[axis]) % unless_multiple_of:
            spec[axis] = ()
    return a if spec == _spec(a) else _reshard(a, mesh, spec)


def _summed_over(
    axes: tuple[str, ...], device: Device, a: Array, b: Array, columns: Columns, call: Matmul
) -> Array:
    accumulator = np.dtype("int32" if jnp.issubdtype(call.dtype, jnp.integer) else "float32")
    part = device.matmul(a, b, Columns(), dataclasses.replace(call, out_dtype=accumulator))
    total = lax.psum(part, axes)
    total = total if columns.bias is None else total + columns.bias.astype(accumulator)
    return write_out(total, columns, device.accept_matmul(call, columns))


def explicit_mesh(tree: Any) -> AbstractMesh | None:
    """The mesh whose Explicit axes split an array of `tree`, if any does."""
    split = (a for a in jax.tree.leaves(tree) if any(_spec(a)))
    return next((jax.typeof(a).sharding.mesh for a in split), None)


def _splits(mesh: AbstractMesh, labels: Labels, operands: Sequence[Operand]) -> Splits:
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
        even = (f for f in free if f and all(size % _count(mesh, f) == 0 for size, _ in axes))
        splits[label] = next(even, ())
    return splits


def _by_shards(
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


def _spec(a: Array) -> list[tuple[str, ...]]:
    """The Explicit mesh axes that split each axis of `a`."""
    return [(s,) if isinstance(s, str) else s or () for s in tuple(jax.typeof(a).sharding.spec)]


def _count(mesh: AbstractMesh, axes: tuple[str, ...]) -> int:
    return math.prod(mesh.shape[axis] for axis in axes)


def _reshard(a: Array, mesh: AbstractMesh, spec: list[tuple[str, ...]]) -> Array:
    with jax.sharding.use_abstract_mesh(mesh):
        return jax.sharding.reshard(
            a, NamedSharding(mesh, PartitionSpec(*(s or None for s in spec)))
        )
