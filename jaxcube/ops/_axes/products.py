"""From batched or sharded operands to the two matrices that a device multiplies."""

import dataclasses
from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxcube.core.dtypes import INT4, INT8, bit_width
from jaxcube.core.integers import INT32_MAX
from jaxcube.devices import Device
from jaxcube.kernels.matmul import Columns, Matmul, with_bias
from jaxcube.ops._arguments import check_result
from jaxcube.ops._axes.mesh import Operand, by_shards, choose_splits, explicit_mesh, shard_count
from jaxcube.ops._axes.tokens import merged

Product = Callable[..., Array]  # `Device.matmul`, or its like


def over_products(
    run: Callable[..., Array], device: Device, a: Array, b: Array, columns: Columns, call: Matmul
) -> Array:
    """`run(product, a, b, columns, call)` on shards of the operands, with `call` cut to fit.

    `a` and `b` may have leading axes, which broadcast. A mesh axis splits the first that it can of
    those axes, M, N and K; what else it splits is gathered. Partial sums over K are added up ahead
    of the scales, so integer products keep their bits.
    """
    check_sizes(_batch_shape(a, b), call)
    if (mesh := explicit_mesh((a, b, columns))) is None:
        return run(partial(_accepted, device), a, b, columns, call)
    batch = range(max(a.ndim, b.ndim) - 2)
    # A tiling is made for whole matrices, and a packed row of odd length ends in half a byte.
    padded = "nk"[call.transpose_b] if call.packed_b else ""
    m, n, k = (
        None if call.tiling or (label == padded and size % 2) else label
        for label, size in zip("mnk", call.shape, strict=True)
    )
    operands: list[Operand] = [
        (a, [*batch[len(batch) + 2 - a.ndim :], *((k, m) if call.transpose_a else (m, k))]),
        (b, [*batch[len(batch) + 2 - b.ndim :], *((n, k) if call.transpose_b else (k, n))]),
        (columns._replace(row_scale=None), (None, n)),
        (columns.row_scale, (*batch, m)),
    ]
    splits = choose_splits(mesh, (*batch, "m", "n", "k"), operands)
    local = {label: getattr(call, label) // shard_count(mesh, splits[label]) for label in "mnk"}
    product = partial(partial(_summed_over, splits["k"]) if splits["k"] else _accepted, device)

    def run_shard(a: Array, b: Array, columns: Columns, row_scale: Array | None) -> Array:
        columns = columns._replace(row_scale=row_scale)
        return run(product, a, b, columns, dataclasses.replace(call, **local))

    return by_shards(run_shard, mesh, splits, operands, (*batch, m, n))


def batched(product: Product, a: Array, b: Array, columns: Columns, call: Matmul) -> Array:
    """One product for each pair of matrices."""
    rank = max(a.ndim, b.ndim)
    a, b = (x.reshape((1,) * (rank - x.ndim) + x.shape) for x in (a, b))
    one = partial(product, columns=columns, call=call)
    return jnp.vectorize(one, signature="(a,b),(c,d)->(m,n)")(a, b)


def stacked(product: Product, a: Array, b: Array, columns: Columns, call: Matmul) -> Array:
    """One product, for the rows of all the matrices in `a`."""

    def run(rows: tuple[Array, Array | None]) -> Array:
        a, row_scale = rows
        own, stack = columns._replace(row_scale=row_scale), dataclasses.replace(call, m=len(a))
        return product(a.T if call.transpose_a else a, b, own, stack)

    return merged(run, a.ndim - 1, (a.mT if call.transpose_a else a, columns.row_scale), jax.vmap)


def _accepted(device: Device, a: Array, b: Array, columns: Columns, call: Matmul) -> Array:
    return device.matmul(a, b, columns, device.accept_matmul(call, columns))


def _summed_over(
    axes: tuple[str, ...], device: Device, a: Array, b: Array, columns: Columns, call: Matmul
) -> Array:
    accumulator = np.dtype("int32" if jnp.issubdtype(call.dtype, jnp.integer) else "float32")
    part = _accepted(device, a, b, Columns(), dataclasses.replace(call, out_dtype=accumulator))
    total = with_bias(lax.psum(part, axes), columns.bias)
    return device.write_out(total, columns, device.accept_matmul(call, columns))


def _batch_shape(a: Array, b: Array) -> tuple[int, ...]:
    try:
        return jnp.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    except ValueError:
        raise ValueError(f"the batch axes of a {a.shape} and b {b.shape} must broadcast") from None


def check_sizes(batch: tuple[int, ...], call: Matmul) -> None:
    if any(isinstance(size, int) and size > INT32_MAX for size in call.shape):
        raise ValueError(f"M, N and K must each be below 2**31, got {call.shape}")
    if call.dtype in (INT4, INT8) and isinstance(call.k, int):
        bits = bit_width(call.dtype) + (4 if call.packed_b else bit_width(call.dtype))
        if call.k > (most := INT32_MAX >> (bits - 2)):  # the largest product is 2**(bits - 2)
            raise ValueError(
                f"K is {call.k}, and a sum of more than {most} such products can wrap around in "
                "int32: multiply parts of K, and add the results in a wider type"
            )
    check_result((*batch, call.m, call.n))
