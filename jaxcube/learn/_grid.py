"""The values that a weight's codes can stand for: a scale for each row, or in MX for each group."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jaxcube.core.packing import pack
from jaxcube.core.quantizer import E8M0, Quantizer
from jaxcube.core.rounding import FLOAT32_MANTISSA, from_bits, magnitude_bits, round_to
from jaxcube.kernels.quantizers import codes, scales
from jaxcube.kernels.quantizers.rows import in_units
from jaxcube.ops import Quantized

_FORMULA = scales.Formula("quotient")
# Eight bits gain nothing from a clip. An MX scale is tried a power of two higher and lower.
_RATIOS = {"int4": np.linspace(1, 0.55, 10), "int8": [1], "mxfp4": [1, 2, 0.5]}


class Grid(NamedTuple):
    quantizer: Quantizer
    scale: Array  # [rows, units], as it is stored
    step: Array  # the float32 scale of each value, or `[rows, 1]` if a row has only one

    def in_steps(self, rows: Array) -> Array:
        return jnp.where(self.step > 0, rows / self.step, 0)

    def nearest(self, rows: Array) -> Array:
        return codes.levels(self.in_steps(rows), self.quantizer) * self.step

    def quantized(self, steps: Array) -> Quantized:
        quantizer, values = self.quantizer, codes.encode(steps, self.quantizer)
        values = pack(values) if quantizer.per_byte == 2 else values.view(quantizer.dtype)
        scale = self.scale.reshape(len(steps), *quantizer.scale_shape(steps.shape[1]))
        return Quantized(values, scale, None, quantizer)


def grid_for(rows: Array, quantizer: Quantizer, clip_ratio: ArrayLike | None) -> Grid:
    """With no `clip_ratio`, each scale is the one that leaves the least error once rounded."""
    units = in_units(rows, quantizer)
    largest = jnp.abs(units).max(-1, keepdims=True)

    def at(ratio: Array) -> Grid:
        if quantizer.is_mx:
            byte, _ = scales.shared_exponent(magnitude_bits(largest * ratio), quantizer, _FORMULA)
            byte = jnp.maximum(byte, 1)  # the least scale is subnormal, which XLA reads as zero
            stored = lax.bitcast_convert_type(byte.astype(jnp.uint8), E8M0)
            return Grid(quantizer, stored, from_bits(byte << FLOAT32_MANTISSA))
        scale = scales.linear(largest, None, ratio, quantizer.element, _FORMULA).scale
        # The loader keeps the scales of eight bits in the model's own dtype.
        scale = round_to(scale, jnp.bfloat16) if quantizer.element.bits == 8 else scale
        return Grid(quantizer, scale, scale)

    def error(ratio: Array) -> Array:
        return jnp.square(at(ratio).nearest(units) - units).sum(-1, keepdims=True)

    if clip_ratio is None:
        ratios = jnp.asarray(_RATIOS[quantizer.name], jnp.float32)
        clip_ratio = ratios[lax.map(error, ratios).argmin(0)]
    _, scale, step = at(jnp.asarray(clip_ratio, jnp.float32))
    if quantizer.block:
        step = jnp.repeat(step, quantizer.block, 1)[:, : rows.shape[1]]
    return Grid(quantizer, scale[..., 0], step[..., 0])
