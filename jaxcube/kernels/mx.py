"""Microscaled FP4: E2M1 codes that share a power of two, in E8M0, in blocks of 32."""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import DTypeLike

from jaxcube.core.fusion import folded_max, unfused
from jaxcube.core.packing import decode_fp4, encode_fp4, pack, unpack
from jaxcube.core.padding import pad_to_multiple
from jaxcube.core.rounding import from_bits, magnitude_bits, nan_unless, round_to, to_bits

BLOCK = 32
_NAN_EXPONENT = 255
# With these values of dst_type_max, a significand above 1.5 or 1.75 raises the exponent.
_CARRIES = {0: 0, 6: 0x3FFFFF, 7: 0x1FFFFF}


def quantize(y: Array, dtype: DTypeLike, dst_type_max: float) -> tuple[Array, Array]:
    """Packed codes `[size / 2]` and scale bytes `[ceil(size / 64), 2]` of one transformed token."""

    def encode(blocks: Array, multiplier: Array, finite: Array) -> Array:
        return jnp.where(finite, encode_fp4(blocks * multiplier), 0).astype(jnp.uint8)

    def block_maxima(y: Array) -> Array:
        return folded_max(magnitude_bits, in_blocks(y), 4, axis=1)[:, None]

    def in_blocks(y: Array) -> Array:
        return pad_to_multiple(y.reshape(-1), 2 * BLOCK).reshape(-1, BLOCK)

    y = y if dtype == jnp.float32 else round_to(y, jnp.bfloat16)
    largest = unfused(block_maxima, y)
    finite = largest >> 23 < _NAN_EXPONENT
    exponent = _shared_exponent(largest, dst_type_max)
    multiplier = jnp.where(largest >> 23 > 0, from_bits((254 - exponent) << 23), 0)
    codes = unfused(lambda y, *rest: encode(in_blocks(y), *rest), y, multiplier, finite)
    scales = jnp.where(finite, exponent, _NAN_EXPONENT).astype(jnp.uint8)
    return pack(codes.reshape(-1)[: y.size]), scales[:, 0].reshape(-1, 2)


def dequantize(packed: Array, scales: Array) -> Array:
    """Float32 from bytes `[..., size/2]` and their E8M0 scales."""

    def decode(codes: Array, exponent: Array) -> Array:
        # 2^-127 is subnormal in float32, so the values take the last halving.
        values = decode_fp4(codes) * jnp.where(exponent == 0, np.float32(0.5), 1)
        power = from_bits(jnp.maximum(exponent, 1).astype(jnp.int32) << 23)
        return values * nan_unless(exponent != _NAN_EXPONENT, power)

    exponents = lax.bitcast_convert_type(scales, jnp.uint8)[..., None]
    each_byte = jnp.broadcast_to(exponents, (*scales.shape, BLOCK // 2))
    each_byte = each_byte.reshape(*packed.shape[:-1], scales.shape[-2] * BLOCK)
    return unpack(packed, decode, each_byte[..., : packed.shape[-1], None])


def _shared_exponent(largest: Array, dst_type_max: float) -> Array:
    if dst_type_max in _CARRIES:
        return jnp.maximum((largest + _CARRIES[int(dst_type_max)]) >> 23, 2) - 2
    scale = to_bits(from_bits(largest) * (np.float32(1) / np.float32(dst_type_max)))
    return jnp.where(scale >> 23 > 0, (scale + 0x7FFFFF) >> 23, 0)
