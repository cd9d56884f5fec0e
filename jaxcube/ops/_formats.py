"""Into and out of the layouts that a cube kernel reads and writes."""

import math
from collections.abc import Sequence
from typing import Any, Literal

from jax import Array
from jax.typing import ArrayLike

from jaxcube.core import packing
from jaxcube.core.arguments import flag, one_of
from jaxcube.core.arrays import as_array, entry_point
from jaxcube.core.dtypes import INT4, bit_width, c0
from jaxcube.core.formats import ORDERS, Fractals
from jaxcube.core.integers import FRACTAL, ceil_div, round_up
from jaxcube.core.padding import pad_to_multiple
from jaxcube.devices import Device, resolve
from jaxcube.ops._arguments import PACKED, as_shape, check_result, with_dtype
from jaxcube.ops._axes.mesh import gathered, over_leading

Role = Literal["input", "result"] | None

_FORMATS = ("ND", "ND_ALIGN", "VECTOR", *ORDERS)
# The axes of [B, N, G, S, D] in the order that each batch layout stores them.
_BATCH_ORDERS = {"BSNGD": (0, 3, 1, 2, 4), "SBNGD": (3, 0, 1, 2, 4), "BNGS1S2": (0, 1, 2, 3, 4)}
_LAYOUTS = (*_BATCH_ORDERS, "NORMAL")


def to_format(
    a: ArrayLike,
    format: Any,
    *,
    role: Role = None,
    packed: bool = False,
    device: Device | str | None = None,
) -> Array:
    """Lay the last two axes of `a` out in a cube format, padded with zeros.

    With C0 the elements in 32 bytes, an `[R, C]` matrix becomes:

        ND  [R, C]              ND_ALIGN  [R, C up to a multiple of C0]     VECTOR  [C], for R = 1
        NZ  [C/C0, R/16, 16, C0]    ZZ  [R/16, C/C0, 16, C0]
        ZN  [R/C0, C/16, 16, C0]    NN  [C/16, R/C0, 16, C0]

    Args:
        a: of a type of 4 (`jnp.int4`) to 32 bits.
        format: its name, or a `tiling.CubeFormat`.
        role: needed for NZ of 32-bit types, where C0 is 8 for an "input" and 16 for a "result".
        packed: `a` holds packed int4, and the result is packed too, in uint8.
        device: a device or its name.
    """
    resolve(device)
    return _to_format(
        _elements("a", a), one_of("format", format, _FORMATS), role, flag("packed", packed)
    )


@entry_point(static=(1, 2, 3))
def _to_format(a: Array, name: str, role: Role, packed: bool) -> Array:
    if a.ndim < 2 or (name == "VECTOR" and a.shape[-2] != 1):
        rows = 1 if name == "VECTOR" else "rows"
        raise ValueError(f"a must be [..., {rows}, columns] for {name}, got shape {a.shape}")
    width = _fractal_width(a, name, role, packed)

    def lay_out(a: Array) -> Array:
        a = packing.unpack(a) if packed else a
        if name in ORDERS:
            a = Fractals(name, width).cut(a)
        elif name == "ND_ALIGN":
            a = pad_to_multiple(a, width)
        elif name == "VECTOR":
            a = a[..., 0, :]
        return packing.pack(a) if packed else a

    return over_leading(lay_out, a.ndim - 2, a)


def from_format(
    z: ArrayLike,
    format: Any,
    shape: Sequence[int],
    *,
    role: Role = None,
    packed: bool = False,
    device: Device | str | None = None,
) -> Array:
    """The inverse of `to_format`. `z` has the format's shape, or is flat, as read from a file.

    `shape` is that of the result, or its last two axes. With `packed`, it counts int4 values.
    """
    resolve(device)
    shape, packed = as_shape(shape), flag("packed", packed)
    return _from_format(_elements("z", z), one_of("format", format, _FORMATS), shape, role, packed)


@entry_point(static=(1, 2, 3, 4))
def _from_format(z: Array, name: str, shape: tuple[int, ...], role: Role, packed: bool) -> Array:
    if len(shape) < 2 or (name == "VECTOR" and shape[-2] != 1):
        raise ValueError(f"shape must be that of a matrix (one row for VECTOR), got {shape}")
    check_result(shape)
    *lead, rows, columns = shape
    width = _fractal_width(z, name, role, packed)
    if name in ORDERS:
        stored = Fractals(name, width).shape(rows, columns)
    else:
        length = round_up(columns, width) if name == "ND_ALIGN" else columns
        stored = (length,) if name == "VECTOR" else (rows, length)
    if packed:
        z, stored = packing.to_bytes(z), (*stored[:-1], ceil_div(stored[-1], 2))
    if not lead and z.shape[-len(stored) :] == stored:
        lead = list(z.shape[: -len(stored)])
    if z.shape not in ((*lead, *stored), (math.prod((*lead, *stored)),)):
        raise ValueError(
            f"z must have shape {(*lead, *stored)}, or be that flattened, to hold {shape} in "
            f"{name}; got shape {z.shape}"
        )
    rank = len(lead) if z.ndim > 1 else 0

    def read(z: Array) -> Array:
        own = (*z.shape[:rank], *lead[rank:])
        z = z.reshape(*own, *stored)
        z = packing.unpack(z) if packed else z
        if name in ORDERS:
            a = Fractals(name, width).join(z, rows, columns)
        else:
            a = z[..., :columns].reshape(*own, rows, columns)
        return packing.pack(a) if packed else a

    return over_leading(read, rank, z)


def to_batch_layout(a: ArrayLike, layout: str) -> Array:
    """Store `[B, N, G, S, D]`, the matrices that `matmul` batches over, in a batch layout.

    `layout` is BSNGD, SBNGD, BNGS1S2 (as it is) or NORMAL (`[B*N*G, S, D]`).
    """
    return _to_batch_layout(_elements("a", a), one_of("layout", layout, _LAYOUTS))


@entry_point(static=1)
def _to_batch_layout(a: Array, name: str) -> Array:
    _check_rank(a, name, 5)
    if name == "NORMAL":
        return gathered(a, 1).reshape(math.prod(a.shape[:3]), *a.shape[3:])
    return a.transpose(_BATCH_ORDERS[name])


def from_batch_layout(a: ArrayLike, layout: str) -> Array:
    """The inverse of `to_batch_layout`. NORMAL gives `[batch, 1, 1, S, D]`."""
    return _from_batch_layout(_elements("a", a), one_of("layout", layout, _LAYOUTS))


@entry_point(static=1)
def _from_batch_layout(a: Array, name: str) -> Array:
    _check_rank(a, name, 3 if name == "NORMAL" else 5)
    if name == "NORMAL":
        return a[:, None, None]
    return a.transpose(*map(_BATCH_ORDERS[name].index, range(5)))


def _check_rank(a: Array, name: str, rank: int) -> None:
    if a.ndim != rank:
        raise ValueError(f"a must have {rank} axes for {name}, got shape {a.shape}")


def _elements(name: str, a: ArrayLike) -> Any:
    array = as_array(name, a)
    if (dtype := array.dtype).itemsize > 4 or dtype.kind == "b":
        raise TypeError(f"{name} must hold numbers of 4 to 32 bits, got {array.dtype}")
    return array


def _fractal_width(a: Array, name: str, role: Role, packed: bool) -> int:
    if role not in (None, "input", "result"):
        raise ValueError(f"role must be 'input' or 'result', got {role!r}")
    dtype = INT4 if packed and with_dtype("packed data", a, PACKED).ndim else a.dtype
    if (name, bit_width(dtype)) != ("NZ", 32):
        return c0(dtype)
    if role is None:
        raise ValueError(
            f"NZ of {a.dtype} needs role='input' (16 x 8 fractals) or role='result' (16 x 16)"
        )
    return FRACTAL if role == "result" else c0(dtype)
