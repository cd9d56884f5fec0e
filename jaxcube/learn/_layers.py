"""A quantized linear as it is deployed, and its differentiable twin."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from jaxcube.core.arrays import as_array, entry_point
from jaxcube.core.integers import integer
from jaxcube.core.rounding import keep_mantissa, narrow
from jaxcube.learn import _arguments as check
from jaxcube.learn._schemes import MXFP4, SCHEMES, W4A4, as_scheme, mx_quantizer
from jaxcube.learn._transform import LEAST_CLIP, Transform, single, undone, with_clip_in_range
from jaxcube.ops import Quantized, dequantize, fake_quantize, quant_matmul, quantize, unpack_int4

_OWN: Any = sentinel("the scheme's")


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class QuantLinear:
    """`x @ w.T + bias` through its scheme's quantizer and `quant_matmul`, in the dtype of `x`.

    Attributes:
        transform: what is done to `x`.
        weight: the rows of `w` under the inverse transform, as `quantize` gives them. For "w4a4"
            they are uint8 `[out, size/2]` with scales `[out]`.
        bias: `[out]` or None. It is added last, in the dtype of `x`.
    """

    transform: Transform
    weight: Quantized
    bias: Array | None = None

    def __post_init__(self) -> None:
        # However this layer was made, its clip ratio is one for four bits.
        if isinstance(self.transform, Transform) and self.transform.clip_bits != 4:
            object.__setattr__(self, "transform", self.transform.replace(clip_bits=4))

    @property
    def scheme(self) -> str:
        return self.transform.scheme

    def __call__(self, x: ArrayLike) -> Array:
        return _integer_forward(self, check.floats("x", x))

    def replace(self, **changes: Any) -> QuantLinear:
        return dataclasses.replace(self, **changes)

    def twin(
        self, dtype: DTypeLike = jnp.float32, *, activation_bits: int | None = _OWN
    ) -> FakeQuantLinear:
        """A `FakeQuantLinear` with this layer's codes, for activations of `dtype`.

        With more than four bits, activations are no longer clipped: it would cost more than the
        rounding does.
        """
        dtype = check.float_dtype(dtype)
        transform = single(self.transform, dtype)
        weight, clip = _float_weight(transform, self.weight, dtype)
        bits = SCHEMES[transform.scheme].bits
        activation_bits = bits if activation_bits is _OWN else activation_bits
        _bits("activation_bits", activation_bits)  # refused here, and not at the first call
        return FakeQuantLinear(transform, weight, self.bias, clip, activation_bits, bits)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class FakeQuantLinear:
    """The arithmetic of `QuantLinear` in floats, with a gradient for `x` and for every array here.

    An optimiser may train those arrays as they are: a clip ratio that it moves out of range is read
    as its reflection into the range.

    Attributes:
        transform: what is done to `x`.
        weight: `[out, in]`, not transformed.
        bias: `[out]` or None.
        weight_clip: the clip ratio of the weight's rows, one number or `[out]`, under "w4a4".
        activation_bits, weight_bits: 2 to 8, or in MX 4 or 8; None or 16 turns that quantizer off.
    """

    transform: Transform
    weight: Array
    bias: Array | None = None
    weight_clip: Any = 1.0
    activation_bits: int | None = dataclasses.field(default=4, metadata={"static": True})
    weight_bits: int | None = dataclasses.field(default=4, metadata={"static": True})

    def __call__(self, x: ArrayLike) -> Array:
        x = check.floats("x", x)
        return _float_forward(self._checked(x.dtype), x)

    def replace(self, **changes: Any) -> FakeQuantLinear:
        """A changed copy. A side that gets more bits loses its clip, unless a new one is given."""
        new = dataclasses.replace(self, **changes)
        if "weight_clip" not in changes and (new.weight_bits or 16) > (self.weight_bits or 16):
            new = new.replace(weight_clip=np.ones(np.shape(self.weight_clip), np.float32))
        wider = (new.activation_bits or 16) > (self.activation_bits or 16)
        if "transform" not in changes and wider and not self.transform.clip_bits:
            new = new.replace(transform=self.transform.replace(clip_bits=self.activation_bits))
        return new

    def pack(self, dtype: DTypeLike) -> QuantLinear:
        """The `QuantLinear` with the codes that this layer uses for activations of `dtype`."""
        own = as_scheme(self.transform.scheme).bits
        if (bits := (self.weight_bits, self.activation_bits)) != (own, own):
            raise ValueError(f"only {own}-bit weights and activations can be packed, got {bits}")
        dtype = check.float_dtype(dtype)
        return _pack(self._checked(dtype), dtype)

    def _checked(self, dtype: np.dtype) -> FakeQuantLinear:
        if isinstance(self.weight_clip, float | int | np.number) and not self.weight_clip > 0:
            raise ValueError(f"weight_clip must be positive, got {self.weight_clip}")
        return FakeQuantLinear(
            single(with_clip_in_range(self.transform), dtype),
            check.floats("weight", self.weight),
            None if self.bias is None else check.floats("bias", self.bias),
            as_array("weight_clip", self.weight_clip),
            _bits("activation_bits", self.activation_bits),
            _bits("weight_bits", self.weight_bits),
        )


Layer = QuantLinear | FakeQuantLinear


def _bits(name: str, bits: int | None) -> int | None:
    return None if bits in (None, 16) else integer(name, bits, 2, 8)


@entry_point()
def _integer_forward(layer: QuantLinear, x: Array) -> Array:
    y = quant_matmul(layer.transform.quantize(x), layer.weight, out_dtype=x.dtype)
    return _biased(y, layer.bias, x.dtype)


@entry_point()
def _float_forward(layer: FakeQuantLinear, x: Array) -> Array:
    z = layer.transform(x, bits=layer.activation_bits).astype(jnp.float32)
    inverse, w = _weight_side(layer, x.dtype)
    if inverse.scheme == MXFP4.name and layer.weight_bits:
        w = fake_quantize(_mx_rows(inverse, w), mx_quantizer(layer.weight_bits), device="xla")
    else:
        w = inverse(w, bits=layer.weight_bits, device="xla")
    return _biased(jnp.einsum("...i,oi->...o", z, w, precision="highest"), layer.bias, x.dtype)


@entry_point(static=1)
def _pack(layer: FakeQuantLinear, dtype: np.dtype) -> QuantLinear:
    inverse, w = _weight_side(layer, dtype)
    if inverse.scheme == MXFP4.name:
        weight = quantize(_mx_rows(inverse, w), MXFP4.quantizer, device="xla")
    else:
        weight = inverse.quantize(w, device="xla")
    return QuantLinear(layer.transform, weight, layer.bias)


def _mx_rows(inverse: Transform, w: Array) -> Array:
    """Rounded to bfloat16, or a 4 that the transform leaves as 3.9999 would halve its scale."""
    return keep_mantissa(inverse(w, device="xla"), 7)


def _weight_side(layer: FakeQuantLinear, dtype: np.dtype) -> tuple[Transform, Array]:
    """The transform of the weight's rows, and those rows."""
    transform, w = layer.transform, layer.weight.astype(jnp.float32)
    # The twin of a padded layer has weight columns for the padding too.
    padding = 0 if w.shape[1:] == (transform.size,) else transform.padding
    check.weight_shape("weight", w.shape, transform.size - padding)
    # Above 1 is allowed: the twin of a row that never reaches the top code needs it.
    clip = jnp.maximum(jnp.abs(layer.weight_clip), LEAST_CLIP)
    clip = clip if transform.scheme == W4A4.name else jnp.float32(1)
    return transform.for_weights(dtype).replace(clip_ratio=clip, padding=padding), w


@entry_point(static=2)
def _float_weight(transform: Transform, weight: Quantized, dtype: np.dtype) -> tuple[Array, Array]:
    """The weight before its transform, and the clip ratios that give its codes again."""
    rows = undone(transform, dequantize(weight), dtype)
    if transform.scheme != W4A4.name:
        return rows, jnp.float32(1)
    largest = jnp.abs(unpack_int4(weight.values)).max(-1).astype(jnp.float32)
    return rows, W4A4.quantizer.element.top / jnp.maximum(largest, 1)


def _biased(y: Array, bias: Array | None, dtype: DTypeLike) -> Array:
    if bias is None:
        return y.astype(dtype)
    if bias.shape != y.shape[-1:]:
        raise ValueError(f"bias must have shape {y.shape[-1:]}, got {bias.shape}")
    return narrow(y, dtype) + jnp.broadcast_to(narrow(bias, dtype), y.shape)
