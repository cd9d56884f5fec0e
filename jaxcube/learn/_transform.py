"""What is done to a token ahead of its product with the weights, and the inverse for those."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike, DTypeLike

from jaxcube.core.packing import pad_to_multiple
from jaxcube.core.rounding import narrow, round_to
from jaxcube.devices import Device
from jaxcube.learn._arguments import count, floats, is_traced
from jaxcube.learn._factors import factorize, hadamard
from jaxcube.ops import Quantized, fake_flat_quant, flat_quant

_WORST_CONDITION = 1e6  # beyond it, a float32 inverse has no correct digit to spare


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Transform:
    """`x * channel_scale`, then `p1 @ token @ p2` on each token read as `[M, N]`.

    Attributes:
        p1: `[M, M]`, the transpose of the paper's left factor.
        p2: `[N, N]`.
        channel_scale: `[M * N]`, or None once it is folded into what comes before.
        clip_ratio: the share of a token's largest magnitude that the top code stands for.
        padding: zero channels appended to each token. An odd width needs one, since codes are
            packed in twos.
    """

    p1: Array
    p2: Array
    channel_scale: Array | None = None
    clip_ratio: Any = 1.0
    padding: int = dataclasses.field(default=0, metadata={"static": True})

    @classmethod
    def hadamard(cls, width: int, *, seed: int = 0) -> "Transform":
        """A rotation that knows nothing of the data."""
        padding = count("width", width, 1) % 2
        m, n = factorize(width + padding)
        p1, p2 = jnp.asarray(hadamard(m, seed=seed).T), jnp.asarray(hadamard(n, seed=seed + 1))
        return cls(p1, p2, None, jnp.float32(1), padding)

    @property
    def size(self) -> int:
        """The channels of a transformed token."""
        return self.p1.shape[-1] * self.p2.shape[-1]

    @property
    def width(self) -> int:
        """The channels of the input."""
        return self.size - self.padding

    def replace(self, **changes: Any) -> "Transform":
        return dataclasses.replace(self, **changes)

    def __call__(
        self, x: ArrayLike, *, bits: int | None = None, device: Device | str | None = None
    ) -> Array:
        """The transformed tokens in the dtype of `x`; with `bits`, rounded but differentiable."""
        return fake_flat_quant(
            *self._operands(x), clip_ratio=self.clip_ratio, bits=bits, device=device
        )

    def quantize(self, x: ArrayLike, *, device: Device | str | None = None) -> Quantized:
        """Packed int4 codes `[..., size/2]` and scales `[...]`."""
        values, scale = flat_quant(*self._operands(x), clip_ratio=self.clip_ratio, device=device)
        return Quantized(values, scale.reshape(values.shape[:-1]))

    def for_weights(self, dtype: DTypeLike = jnp.float32) -> "Transform":
        """The transform of a weight's rows that cancels this one on activations of `dtype`.

        `t(x) @ t.for_weights(x.dtype)(w).T` is `x @ w.T`, for float32 `w`. The factors are rounded
        to `dtype` first, as they are when they meet `x`. A singular factor is an error, or if it
        is traced, gives non-finite values.
        """
        check_invertible(self, dtype)
        p1, p2 = (jnp.linalg.inv(_rounded(p, dtype)).T for p in (self.p1, self.p2))
        scale = self.channel_scale
        scale = None if scale is None else 1 / jnp.asarray(scale, jnp.float32)
        return Transform(p1, p2, scale, 1.0, self.padding)

    def _operands(self, x: ArrayLike) -> tuple[Array, Array, Array]:
        x = floats("x", x)
        if x.shape[-1:] != (self.width,):
            raise ValueError(f"x must be [..., {self.width}] to match the transform, got {x.shape}")
        x = pad_to_multiple(x, self.size)
        if self.channel_scale is not None:
            _check_scale_shape(self)
            scale = jnp.broadcast_to(jnp.asarray(self.channel_scale, jnp.float32), x.shape)
            x = narrow(x.astype(jnp.float32) * scale, x.dtype)
        return x, narrow(jnp.asarray(self.p1), x.dtype), narrow(jnp.asarray(self.p2), x.dtype)


def deployable(transform: Transform) -> Transform:
    """With factors that float16 and bfloat16 both hold, so that one inverse serves every dtype."""
    p1, p2 = (
        _rounded(_rounded(p, jnp.bfloat16), jnp.float16) for p in (transform.p1, transform.p2)
    )
    return transform.replace(p1=p1, p2=p2)


def same(a: Transform, b: Transform) -> bool:
    (leaves_a, layout_a), (leaves_b, layout_b) = jax.tree.flatten(a), jax.tree.flatten(b)
    return layout_a == layout_b and all(map(np.array_equal, leaves_a, leaves_b))  # type: ignore[operator]


def check_invertible(transform: Transform, dtype: DTypeLike = jnp.float32) -> None:
    """Refuse known values that have no inverse. Leading axes, as of experts, are allowed."""
    for name, factor in {"p1": transform.p1, "p2": transform.p2}.items():
        if factor.ndim < 2 or factor.shape[-1] != factor.shape[-2] or not factor.size:
            raise ValueError(f"{name} must be a square matrix, got shape {factor.shape}")
        if is_traced(factor):
            continue
        values = np.asarray(factor).astype(dtype).astype(np.float64)
        if not np.isfinite(values).all():
            raise ValueError(
                f"{name} must be finite in {np.dtype(dtype)}; it holds NaN or infinity"
            )
        if (condition := np.linalg.cond(values).max()) > _WORST_CONDITION:
            raise ValueError(
                f"{name} is singular in {np.dtype(dtype)}: its condition number is "
                f"{condition:.3g}, and at most {_WORST_CONDITION:g} can be inverted"
            )
    if (scale := transform.channel_scale) is not None:
        _check_scale_shape(transform)
        values = np.ones(()) if is_traced(scale) else np.asarray(scale)
        if not (np.isfinite(values) & (values != 0)).all():
            raise ValueError("channel_scale is singular: it must be finite and nowhere zero")


def _check_scale_shape(transform: Transform) -> None:
    expected = (*transform.p1.shape[:-2], transform.size)
    if (shape := np.shape(transform.channel_scale)) != expected:  # type: ignore[arg-type]
        raise ValueError(f"channel_scale must be {expected} to match p1 and p2, got {shape}")


def _rounded(factor: Array, dtype: DTypeLike) -> Array:
    factor = jnp.asarray(factor, jnp.float32)
    return factor + lax.stop_gradient(round_to(factor, jnp.dtype(dtype)) - factor)
