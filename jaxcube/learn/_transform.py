"""What is done to a token ahead of its product with the weights, and the inverse for those."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike, DTypeLike

from jaxcube.core.arrays import as_array, entry_point, is_traced
from jaxcube.core.integers import integer
from jaxcube.core.padding import pad_to_multiple
from jaxcube.core.rounding import narrow, round_to
from jaxcube.devices import Device, resolve
from jaxcube.learn._arguments import float_dtype, floats, on_host
from jaxcube.learn._factors import hadamard, padded_sizes
from jaxcube.learn._schemes import MXFP4, W4A4, W8A8, as_scheme, mx_quantizer
from jaxcube.ops import (
    Quantized,
    fake_flat_quant,
    fake_quantize,
    flat_quant,
    flat_quant_mx,
    quantize,
)

LEAST_CLIP = 2.0**-10  # that training can reach
_WORST_CONDITION = 1e6  # beyond it, a float32 inverse has no correct digit to spare


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Transform:
    """`x * channel_scale`, then `p1 @ token @ p2` on each token read as `[M, N]`.

    Attributes:
        p1: `[M, M]`, the transpose of the paper's left factor. Under "w8a8", both are None.
        p2: `[N, N]`.
        channel_scale: `[M * N]`, or None once it is folded into what comes before.
        clip_ratio: the share of a token's largest magnitude that the top code stands for.
        padding: zero channels appended to each token. Codes are packed in twos, and a width with
            a large prime factor does not split well.
        clip_bits: the bit width that `clip_ratio` was chosen for, or None if it serves any. Wider
            codes are not clipped, since that would cost more than their rounding does.
        scheme: how the transformed tokens are quantized. Only "w4a4" takes a clip ratio.
        channels: the width of a transform that has no factors to tell it.
    """

    p1: Any
    p2: Any
    channel_scale: Array | None = None
    clip_ratio: Any = 1.0
    padding: int = dataclasses.field(default=0, metadata={"static": True})
    clip_bits: int | None = dataclasses.field(default=None, metadata={"static": True})
    scheme: str = dataclasses.field(default=W4A4.name, metadata={"static": True})
    channels: int | None = dataclasses.field(default=None, metadata={"static": True})

    @classmethod
    def hadamard(cls, width: int, *, seed: int = 0, scheme: str = W4A4.name) -> Transform:
        """A rotation that knows nothing of the data. Under "w8a8" it is the identity."""
        (m, n), seed = padded_sizes(width), integer("seed", seed, 0, 2**63)
        if not (kind := as_scheme(scheme)).has_factors:
            return cls(None, None, None, jnp.float32(1), scheme=kind.name, channels=int(width))
        p1, p2 = hadamard(m, seed=seed).T, hadamard(n, seed=seed + 1)
        rotation = cls(p1, p2, None, np.float32(1), m * n - int(width), scheme=kind.name)
        return jax.device_put(rotation)

    @classmethod
    def identity(cls, width: int, *, scheme: str = W4A4.name) -> Transform:
        """No change, so that tokens are only rounded."""
        rotation = cls.hadamard(width, scheme=scheme)
        return _with_factors(rotation, lambda p: jnp.eye(len(p), dtype=jnp.float32))

    @property
    def size(self) -> int:
        """The channels of a transformed token."""
        return self.channels or self.p1.shape[-1] * self.p2.shape[-1]

    @property
    def stack(self) -> tuple[int, ...]:
        """The leading axes of a stack of transforms, which one transform does not have."""
        return np.shape(self.clip_ratio) if self.p1 is None else self.p1.shape[:-2]

    @property
    def width(self) -> int:
        """The channels of the input."""
        return self.size - self.padding

    def replace(self, **changes: Any) -> Transform:
        """A changed copy. A new `clip_ratio` serves any bit width, unless `clip_bits` is given."""
        defaults: dict[str, Any] = {"clip_bits": None} if "clip_ratio" in changes else {}
        return dataclasses.replace(self, **defaults | changes)

    def __call__(
        self, x: ArrayLike, *, bits: int | None = None, device: Device | str | None = None
    ) -> Array:
        """The transformed tokens in the dtype of `x`; with `bits`, rounded but differentiable."""
        return _apply(checked(self), floats("x", x), bits, resolve(device))

    def quantize(self, x: ArrayLike, *, device: Device | str | None = None) -> Quantized:
        """The scheme's codes and scales. For "w4a4" they are `[..., size/2]` and `[...]`."""
        return _quantize(checked(self), floats("x", x), resolve(device))

    def for_weights(self, dtype: DTypeLike = jnp.float32) -> Transform:
        """The transform of a weight's rows that cancels this one on activations of `dtype`.

        `t(x) @ t.for_weights(x.dtype)(w).T` is `x @ w.T`, for float32 `w`. The factors are rounded
        to `dtype` first, as they are when they meet `x`. A singular factor is an error, or if it
        is traced, gives non-finite values.
        """
        dtype = float_dtype(dtype)
        return _inverse(checked(self, dtype), dtype)

    @functools.cached_property
    def _passed(self) -> set[DTypeLike | None]:
        """The checks made so far, which would cost more than a small call."""
        return set()


def checked(transform: Transform, invertible_in: DTypeLike | None = None) -> Transform:
    """The transform, or a stack of them, with arrays that `jit` takes, if its known values fit."""
    if not isinstance(transform, Transform):
        raise TypeError(f"a Transform is needed, got {type(transform).__name__}")
    if invertible_in in transform._passed:
        return transform
    converted = _with_arrays(transform)
    if invertible_in is not None:
        _check_invertible(converted, invertible_in)
    if all(isinstance(leaf, Array | float) for leaf in jax.tree.leaves(transform)):  # immutable
        transform._passed.add(invertible_in)
        return transform
    return converted


def single(transform: Transform, invertible_in: DTypeLike | None = jnp.float32) -> Transform:
    """As `checked`, but not a stack."""
    transform = checked(transform, invertible_in)
    if transform.stack:
        raise ValueError(
            f"this is a stack of layers or transforms, of shape {transform.stack}: "
            "take them one at a time, or through jax.vmap or jax.lax.scan"
        )
    return transform


def with_clip_in_range(transform: Transform) -> Transform:
    """With a clip ratio that an optimiser has moved out of (0, 1] reflected back into it.

    A clamp would lose the gradient for good. A Python number was typed, and is left to `checked`.
    """
    clip = getattr(transform, "clip_ratio", None)
    if not isinstance(clip, Array | np.ndarray):
        return transform
    if not is_traced(clip) and ((known := on_host(clip)) > 0).all() and (known <= 1).all():
        return transform
    clip = jnp.abs(jnp.array(clip, jnp.float32)) % 2
    clip = jnp.maximum(jnp.where(clip > 1, 2 - clip, clip), LEAST_CLIP)
    return dataclasses.replace(transform, clip_ratio=clip)


@jax.jit
def deployable(transform: Transform) -> Transform:
    """With factors that float16 and bfloat16 both hold, so that one inverse serves every dtype."""
    transform = jax.tree.map(lambda leaf: leaf.astype(jnp.float32), transform)
    return _with_factors(transform, lambda p: round_to(round_to(p, jnp.bfloat16), jnp.float16))


def undone(transform: Transform, rows: Array, dtype: np.dtype) -> Array:
    """The weight whose rows `transform.for_weights(dtype)` turns into `rows`, padding included."""
    if transform.p1 is not None:
        p1, p2 = (narrow(p, dtype).astype(jnp.float32).T for p in (transform.p1, transform.p2))
        rows = Transform(p1, p2)(rows, device="xla")
    scale = transform.channel_scale
    return rows if scale is None else rows * scale.astype(jnp.float32)[None]


def _with_factors(transform: Transform, change: Callable[[Array], Array]) -> Transform:
    p1, p2 = jax.tree.map(change, (transform.p1, transform.p2))
    return transform.replace(p1=p1, p2=p2)


def _checked_factors(transform: Transform) -> Transform:
    if not (scheme := as_scheme(transform.scheme)).has_factors:
        if transform.p1 is not None or transform.p2 is not None or transform.padding:
            raise ValueError(f"a transform for {scheme.name} has neither factors nor padding")
        return transform.replace(
            scheme=scheme.name, channels=integer("channels", transform.channels)
        )
    p1, p2 = floats("p1", transform.p1), floats("p2", transform.p2)
    for name, factor in ("p1", p1), ("p2", p2):
        if factor.ndim < 2 or factor.shape[-1] != factor.shape[-2] or not factor.size:
            raise ValueError(f"{name} must be a square matrix, got shape {factor.shape}")
    if p1.shape[:-2] != p2.shape[:-2]:
        raise ValueError(f"p1 and p2 must be stacked alike, got shapes {p1.shape} and {p2.shape}")
    return transform.replace(p1=p1, p2=p2, scheme=scheme.name, channels=None)


def _with_arrays(transform: Transform) -> Transform:
    transform = _checked_factors(transform)
    size, scale, clip = transform.size, transform.channel_scale, transform.clip_ratio
    if scale is not None:
        scale, expected = floats("channel_scale", scale), (*transform.stack, size)
        if scale.shape != expected:
            raise ValueError(
                f"channel_scale must be {expected} to match p1 and p2, got {scale.shape}"
            )
    if not is_traced(clip):
        clip = on_host(as_array("clip_ratio", clip)).astype(np.float32)
        if not ((clip > 0) & (clip <= 1)).all():
            raise ValueError(f"clip_ratio must be in (0, 1], got {clip}")
    padding, bits = integer("padding", transform.padding, 0, size - 1), transform.clip_bits
    bits = bits and integer("clip_bits", bits, 2, 8)
    return transform.replace(channel_scale=scale, clip_ratio=clip, padding=padding, clip_bits=bits)


def _check_invertible(transform: Transform, dtype: DTypeLike) -> None:
    for name, factor in ("p1", transform.p1), ("p2", transform.p2):
        if factor is not None and not is_traced(factor):
            _check_condition(name, on_host(factor).astype(dtype))
    if (scale := transform.channel_scale) is not None and not is_traced(scale):
        values = on_host(scale)
        if not (np.isfinite(values) & (values != 0)).all():
            raise ValueError("channel_scale is singular: it must be finite and nowhere zero")


def _check_condition(name: str, factor: np.ndarray) -> None:
    values = factor.astype(np.float64)
    if not np.isfinite(values).all():
        raise ValueError(f"{name} must be finite in {factor.dtype}; it holds NaN or infinity")
    if np.linalg.cond(values, "fro").max() <= _WORST_CONDITION:  # a bound that needs no SVD
        return
    if not (condition := np.linalg.cond(values).max()) <= _WORST_CONDITION:
        raise ValueError(
            f"{name} is singular in {factor.dtype}: its condition number is "
            f"{condition:.3g}, and at most {_WORST_CONDITION:g} can be inverted"
        )


@entry_point(static=(2, 3))
def _apply(transform: Transform, x: Array, bits: int | None, device: Device) -> Array:
    x, p1, p2 = _operands(transform, x)
    if transform.scheme == W8A8.name:
        return x if bits is None else fake_quantize(x, f"int{bits}", device=device)
    if transform.scheme == MXFP4.name and bits is not None:
        return fake_flat_quant(x, p1, p2, quantizer=mx_quantizer(bits), device=device)
    wider = bits and transform.clip_bits and bits > transform.clip_bits
    clip = 1.0 if wider else transform.clip_ratio
    return fake_flat_quant(x, p1, p2, clip_ratio=clip, bits=bits, device=device)


@entry_point(static=2)
def _quantize(transform: Transform, x: Array, device: Device) -> Quantized:
    x, p1, p2 = _operands(transform, x)
    if transform.scheme == W8A8.name:
        return quantize(x, W8A8.quantizer, device=device)
    if transform.scheme == MXFP4.name:
        return flat_quant_mx(x.reshape(*x.shape[:-1], len(p1), len(p2)), p1, p2, device=device)
    values, scale = flat_quant(x, p1, p2, clip_ratio=transform.clip_ratio, device=device)
    return Quantized(values, scale.reshape(values.shape[:-1]))


def _operands(transform: Transform, x: Array) -> tuple[Array, Array, Array]:
    if x.shape[-1:] != (width := single(transform, None).width,):
        raise ValueError(f"x must be [..., {width}] to match the transform, got {x.shape}")
    x = pad_to_multiple(x, transform.size)
    if transform.channel_scale is not None:
        scale = jnp.broadcast_to(transform.channel_scale.astype(jnp.float32), x.shape)
        x = narrow(x.astype(jnp.float32) * scale, x.dtype)
    p1, p2 = jax.tree.map(lambda p: narrow(p, x.dtype), (transform.p1, transform.p2))
    return x, p1, p2


@entry_point(static=1)
def _inverse(transform: Transform, dtype: np.dtype) -> Transform:
    inverse = _with_factors(transform, lambda p: jnp.linalg.inv(_rounded(p, dtype)).mT)
    scale = transform.channel_scale
    scale = None if scale is None else 1 / scale.astype(jnp.float32)
    return inverse.replace(channel_scale=scale, clip_ratio=jnp.ones(transform.stack, jnp.float32))


def _rounded(factor: Array, dtype: DTypeLike) -> Array:
    """In float32. The gradient passes straight through."""
    factor = factor.astype(jnp.float32)
    return factor + lax.stop_gradient(round_to(factor, jnp.dtype(dtype)) - factor)
