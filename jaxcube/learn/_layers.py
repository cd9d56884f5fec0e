"""A W4A4 linear as it is deployed, and its differentiable twin."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from jaxcube.core.rounding import narrow
from jaxcube.learn._arguments import floats
from jaxcube.learn._transform import Transform, check_invertible
from jaxcube.ops import Quantized, dequantize, quant_matmul, unpack_int4

TOP = 7  # the largest int4 code


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class QuantLinear:
    """`x @ w.T + bias` through `flat_quant` and `quant_matmul`, in the dtype of `x`.

    Attributes:
        transform: what is done to `x`.
        weight: the rows of `w` under the inverse transform: uint8 `[out, size/2]`, scales `[out]`.
        bias: `[out]` or None. It is added last, in the dtype of `x`.
    """

    transform: Transform
    weight: Quantized
    bias: Array | None = None

    def __call__(self, x: ArrayLike) -> Array:
        return _integer_forward(self, floats("x", x))

    def replace(self, **changes: Any) -> "QuantLinear":
        return dataclasses.replace(self, **changes)

    def twin(
        self, dtype: DTypeLike = jnp.float32, *, activation_bits: int | None = 4
    ) -> "FakeQuantLinear":
        """A `FakeQuantLinear` with this layer's codes, for activations of `dtype`.

        With more than four bits, activations are no longer clipped: it would cost more than the
        rounding does.
        """
        transform = self.transform
        if activation_bits is None or activation_bits > 4:
            transform = transform.replace(clip_ratio=jnp.float32(1))
        forward = transform.for_weights(dtype).for_weights()
        rows = Transform(forward.p1.T, forward.p2.T)(dequantize(self.weight), device="xla")
        if forward.channel_scale is not None:
            rows = rows * forward.channel_scale[None]
        largest = jnp.abs(unpack_int4(self.weight.values)).max(-1).astype(jnp.float32)
        clip = TOP / jnp.maximum(largest, 1)
        return FakeQuantLinear(transform, rows, self.bias, clip, activation_bits)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class FakeQuantLinear:
    """The arithmetic of `QuantLinear` in floats, with a gradient for `x` and for every array here.

    Attributes:
        transform: what is done to `x`.
        weight: `[out, in]`, not transformed.
        bias: `[out]` or None.
        weight_clip: the clip ratio of the weight's rows, one number or `[out]`.
        activation_bits, weight_bits: 2 to 8; None or 16 turns that quantizer off.
    """

    transform: Transform
    weight: Array
    bias: Array | None = None
    weight_clip: Any = 1.0
    activation_bits: int | None = dataclasses.field(default=4, metadata={"static": True})
    weight_bits: int | None = dataclasses.field(default=4, metadata={"static": True})

    def __call__(self, x: ArrayLike) -> Array:
        x = floats("x", x)
        check_invertible(self.transform, x.dtype)
        return _float_forward(self, x)

    def replace(self, **changes: Any) -> "FakeQuantLinear":
        return dataclasses.replace(self, **changes)

    def pack(self, dtype: DTypeLike) -> QuantLinear:
        """The `QuantLinear` with the codes that this layer uses for activations of `dtype`."""
        if (bits := (self.weight_bits, self.activation_bits)) != (4, 4):
            raise ValueError(f"only 4-bit weights and activations can be packed, got {bits}")
        check_invertible(self.transform, dtype)
        return QuantLinear(self.transform, _packed_weight(self, np.dtype(dtype)), self.bias)

    def _on_weight(self, dtype: DTypeLike, method: Callable[..., Any], **options: Any) -> Any:
        w, transform = floats("weight", self.weight).astype(jnp.float32), self.transform
        # The twin of a padded layer has a weight column for the padding too.
        if w.ndim != 2 or w.shape[1] not in (transform.width, transform.size):
            raise ValueError(f"weight must be [out, {transform.width}], got shape {w.shape}")
        inverse = transform.for_weights(dtype)
        inverse = inverse.replace(clip_ratio=self.weight_clip, padding=inverse.size - w.shape[1])
        return method(inverse, w, device="xla", **options)


@jax.jit
def _integer_forward(layer: QuantLinear, x: Array) -> Array:
    y = quant_matmul(layer.transform.quantize(x), layer.weight, out_dtype=x.dtype)
    return _biased(y, layer.bias, x.dtype)


@jax.jit
def _float_forward(layer: FakeQuantLinear, x: Array) -> Array:
    activation_bits, weight_bits = (
        None if bits == 16 else bits for bits in (layer.activation_bits, layer.weight_bits)
    )
    z = layer.transform(x, bits=activation_bits).astype(jnp.float32)
    w = layer._on_weight(x.dtype, Transform.__call__, bits=weight_bits)
    return _biased(jnp.einsum("...i,oi->...o", z, w, precision="highest"), layer.bias, x.dtype)


@jax.jit(static_argnums=1)
def _packed_weight(layer: FakeQuantLinear, dtype: np.dtype) -> Quantized:
    return layer._on_weight(dtype, Transform.quantize)


def _biased(y: Array, bias: Array | None, dtype: DTypeLike) -> Array:
    if bias is None:
        return y.astype(dtype)
    if bias.shape != y.shape[-1:]:
        raise ValueError(f"bias must have shape {y.shape[-1:]}, got {bias.shape}")
    return narrow(y, dtype) + jnp.broadcast_to(narrow(bias, dtype), y.shape)
