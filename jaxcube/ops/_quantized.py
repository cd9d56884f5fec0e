"""Codes with their scales, as every quantizer returns them and every product takes them."""

import dataclasses
import json
import math
import weakref
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxcube.core import packing
from jaxcube.core.arrays import as_array
from jaxcube.core.quantizer import E8M0, FP8, Quantizer, as_quantizer
from jaxcube.kernels.quantizers.rows import Rows
from jaxcube.ops._arguments import as_packed
from jaxcube.ops._axes.mesh import gathered

# FlatQuant's two kinds are told apart by their scales. So they share one tree structure, which
# `Quantized(values=P(...), scale=P(...))` matches too.
_UNNAMED = as_quantizer("int4"), as_quantizer("mxfp4")
# Packed int4 may be stored as int8 too. So int8 codes are remembered, by `id` and while they live,
# in order to refuse them when they come back without their quantizer.
_INT8_CODES: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()


class _Pair(NamedTuple):
    values: Array
    scale: Array


class Quantized(_Pair):
    """Codes and their scales: a pytree that unpacks as `values, scale`.

    It also carries its `quantizer`, and an `offset` if that is asymmetric. So pass it on whole: a
    bare pair of integer values and float scales always means packed int4, as `flat_quant` gives.

    Attributes:
        values: uint8 with two codes a byte for four bits, or else int8 or float8_e4m3fn.
        scale: float32, `[...]` with one for each token, or `[..., groups]`. In MX it is
            float8_e8m0fnu, `[..., ceil(K/64), 2]`.
        offset: in the shape of `scale`, or None. A value is `(code - offset) * scale`.
    """

    offset: Array | None
    _named: Quantizer | None

    def __new__(
        cls, values: Any, scale: Any, offset: Any = None, quantizer: Quantizer | str | None = None
    ) -> Self:
        named = None if quantizer is None else as_quantizer(quantizer)
        if named is None and id(values) in _INT8_CODES:
            raise TypeError(
                "these values are int8 codes, and a bare pair means packed int4: pass the whole "
                "Quantized, or make one with Quantized(values, scale, quantizer='int8')"
            )
        self = cls._assemble(None if named in _UNNAMED else named, (values, scale, offset))
        if named in _UNNAMED and hasattr(scale, "dtype") and self.quantizer != named:
            kinds = getattr(values, "dtype", None), scale.dtype
            raise TypeError(f"{named} has no values of {kinds[0]} with scales of {kinds[1]}")
        return self

    @classmethod
    def _assemble(cls, named: Quantizer | None, parts: Any) -> Self:
        values, scale, offset = (*parts, None)[:3]
        self = tuple.__new__(cls, (values, scale))
        vars(self).update(offset=offset, _named=named)
        if named and named.name == "int8" and isinstance(values, (Array, np.ndarray)):
            _INT8_CODES[id(values)] = values
        return self

    @property
    def quantizer(self) -> Quantizer:
        if self._named:
            return self._named
        is_mx = _has_dtype(self.scale, E8M0)
        names = ("fp8", "mxfp8") if _has_dtype(self.values, FP8) else ("int4", "mxfp4")
        plain = as_quantizer(names[is_mx])
        return plain if self.offset is None else dataclasses.replace(plain, symmetric=False)

    @classmethod
    def _make(cls, parts: Any) -> Self:  # type: ignore[override]
        return cls(*parts)

    def _replace(self, **parts: Any) -> Self:
        own: Any = self._asdict() | {"offset": self.offset, "quantizer": self._named}
        return type(self)(**own | parts)

    __replace__ = _replace

    def __getnewargs__(self) -> tuple[Any, ...]:
        return *self, self.offset, self._named

    def __setattr__(self, name: str, value: Any) -> None:
        raise AttributeError(f"a Quantized cannot be changed: use _replace({name}=...)")

    def __repr__(self) -> str:
        offset = "" if self.offset is None else f", offset={self.offset!r}"
        named = f", quantizer={self._named!r}" if self._named else ""
        return f"Quantized(values={self.values!r}, scale={self.scale!r}{offset}{named})"


def _has_dtype(array: Any, dtype: Any) -> bool:
    own = getattr(array, "dtype", None)
    return own == dtype if isinstance(own, np.dtype) else str(own) == f"torch.{dtype}"


def _flatten(q: Quantized) -> tuple[list[tuple[Any, Any]], Quantizer | None]:
    names = ["values", "scale"] + ["offset"] * (q.offset is not None)
    return [(jax.tree_util.GetAttrKey(name), getattr(q, name)) for name in names], q._named


jax.tree_util.register_pytree_with_keys(
    Quantized,
    _flatten,
    Quantized._assemble,
    lambda q: (tuple(q) if q.offset is None else (*q, q.offset), q._named),
)
jax.export.register_pytree_node_serialization(
    Quantized,
    serialized_name="jaxcube.Quantized",
    serialize_auxdata=lambda named: json.dumps(vars(named)).encode() if named else b"",
    deserialize_auxdata=lambda text: Quantizer(**json.loads(text)) if text else None,
    from_children=lambda aux_data, children: Quantized._assemble(aux_data, children),
)


def as_quantized(name: str, given: Any) -> Quantized:
    """`given` with arrays of the types that its quantizer stores."""
    if not isinstance(given, tuple | list) or len(given) != 2:
        raise TypeError(
            f"{name} must be a Quantized or a pair (values, scale), got {type(given).__name__}"
        )
    given = given if isinstance(given, Quantized) else Quantized(*given)
    quantizer, scale = given.quantizer, as_array(f"{name}.scale", given.scale)
    if quantizer.per_byte == 2:
        values = as_packed(f"{name}.values", given.values)
    elif (values := as_array(f"{name}.values", given.values)).dtype != quantizer.dtype:
        raise TypeError(
            f"{name}.values must be {quantizer.dtype} for {quantizer}, got {values.dtype}"
        )
    if quantizer.symmetric != (given.offset is None):
        state = "has an" if quantizer.symmetric else "lacks the"
        raise ValueError(f"{name} {state} offset, which does not suit {quantizer}")
    offset = None if given.offset is None else as_array(f"{name}.offset", given.offset)
    return Quantized._assemble(given._named, (values, scale, offset))


def checked(name: str, given: Quantized) -> Rows:
    """Its bytes, and its scales and offsets with one last axis of units, if the shapes all fit.

    With one scale for each token, the bytes keep all the axes that a token has.
    """
    quantizer, values = given.quantizer, given.values
    if values.ndim == 0:
        raise ValueError(f"{name}values must have at least one axis, got a scalar")
    values = packing.to_bytes(values)
    lead, width = values.shape[:-1], values.shape[-1] * quantizer.per_byte
    quantizer.check_packing(width)

    def fitted(part: str, a: Array) -> Array:
        if quantizer.is_mx != (a.dtype == E8M0) or not jnp.issubdtype(a.dtype, jnp.floating):
            wanted = E8M0 if quantizer.is_mx else "floating point"
            raise TypeError(f"{name}{part} must be {wanted} for {quantizer}, got {a.dtype}")
        if quantizer.block:
            if a.shape != (expected := lead + (own := quantizer.scale_shape(width))):
                raise ValueError(
                    f"{name}{part} must have shape {expected} for {quantizer} values "
                    f"{values.shape}, got {a.shape}"
                )
            a = gathered(a, len(lead) + 1).reshape(*lead, math.prod(own))
        else:
            a = a[..., 0] if a.shape == (*lead, 1) else a  # as checkpoints keep it
            if a.ndim >= values.ndim or a.shape != values.shape[: a.ndim]:
                raise ValueError(
                    f"{name}{part} must have the leading axes of its values {values.shape}, "
                    f"got {a.shape}"
                )
            a = a[..., None]
        return lax.bitcast_convert_type(a, jnp.uint8) if quantizer.is_mx else a.astype(jnp.float32)

    scale = fitted("scale", given.scale)
    offset = None if given.offset is None else fitted("offset", given.offset)
    if offset is not None and offset.shape != scale.shape:
        raise ValueError(f"{name}offset must have the shape of the scales, got {offset.shape[:-1]}")
    return Rows(values, scale, offset)


def assembled(rows: Rows, quantizer: Quantizer, width: int) -> Quantized:
    """The public form of a kernel's result, for rows of `width` values."""
    shape = rows.scale.shape[:-1] + quantizer.scale_shape(width)
    scale, offset = jax.tree.map(lambda a: a.reshape(shape), rows[1:])
    scale = lax.bitcast_convert_type(scale, E8M0) if quantizer.is_mx else scale
    return Quantized(
        lax.bitcast_convert_type(rows.values, quantizer.dtype), scale, offset, quantizer
    )
