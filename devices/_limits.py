"""What the chip's operators refuse."""

from typing import Any

import jax.numpy as jnp

from jaxcube.core.dtypes import INT4
from jaxcube.core.errors import UnsupportedError
from jaxcube.core.quantizer import MX_BLOCK, Quantizer
from jaxcube.kernels.matmul import Matmul
from jaxcube.kernels.philox import Stream
from jaxcube.kernels.quantizers.products import QuantMatmul
from jaxcube.tiling import PlatformInfo

MAX_TOKENS = 262144
MAX_FACTOR = 256
MAX_GROUPS = 1024
MAX_PHILOX_COUNT = 65535
_MAX_K, _MAX_W4A8_K = 65535, 29575  # on the 910B family
_CUBE_GROUP = 256

# The families that have each op. One that is not listed runs on every chip.
_FAMILIES = {
    "flat_quant": ("910B", "950"),
    "group_list": ("910B",),
    "flat_quant_mx": ("950",),
    "quantize": ("910B", "950"),
    "quant_matmul": ("910B", "950"),
    "fp8": ("950",),
    "mxfp4": ("950",),
    "mxfp8": ("950",),
    "W4A8 in quant_matmul": ("910B",),
    "philox": ("950",),
    "clamp": ("950",),
}


def require_op(chip: PlatformInfo, op: str) -> None:
    if op in _FAMILIES and chip.family not in _FAMILIES[op]:
        chips = [n for n in chip.names() if PlatformInfo.named(n).family in _FAMILIES[op]]
        raise UnsupportedError(f"{chip.soc_version} has no {op}; these do: {', '.join(chips)}")


def _require(condition: bool, chip: PlatformInfo, accepted: str, seen: object) -> None:
    if not condition:
        raise UnsupportedError(f"{chip.soc_version} takes {accepted}, got {seen}")


def check_flat_quant(chip: PlatformInfo, x: Any, p1: Any, p2: Any, mx: bool) -> None:
    require_op(chip, "flat_quant_mx" if mx else "flat_quant")
    tokens, m, n = x.shape
    _require(x.dtype in (jnp.float16, jnp.bfloat16), chip, "x in float16 or bfloat16", x.dtype)
    for name, p in (("p1", p1), ("p2", x if p2 is None else p2)):
        _require(p.dtype == x.dtype, chip, f"{name} in the dtype of x, {x.dtype}", p.dtype)
    _require(1 <= tokens <= MAX_TOKENS, chip, f"x of 1 to {MAX_TOKENS} tokens a launch", tokens)
    accepted = f"x with M and N from 1 to {MAX_FACTOR}, N even"
    _require(1 <= min(m, n) <= max(m, n) <= MAX_FACTOR and n % 2 == 0, chip, accepted, f"{m} x {n}")
    if chip.family == "950":
        accepted = "FlatQuant only with two vector cores for each cube core"
        counts = f"{chip.vector_cores} for {chip.cube_cores}"
        _require(chip.vector_cores == 2 * chip.cube_cores, chip, accepted, counts)


def check_group_list(chip: PlatformInfo, groups: int) -> None:
    require_op(chip, "group_list")
    _require(groups <= MAX_GROUPS, chip, f"a group_list of at most {MAX_GROUPS} groups", groups)


def check_matmul(chip: PlatformInfo, call: Matmul) -> None:
    _require(min(call.shape) >= 1, chip, "a product with M, N and K of 1 or more", call.shape)


def check_quantize(chip: PlatformInfo, x: Any, quantizer: Quantizer) -> None:
    require_op(chip, "quantize")
    require_op(chip, quantizer.name)
    _require(quantizer.element.bits in (4, 8), chip, "codes of 4 or 8 bits", quantizer.name)
    _require(x.size > 0, chip, "an x of 1 row or more", x.shape)
    is_mxfp4 = quantizer.name == "mxfp4"
    _require(quantizer.rounding == "even" or is_mxfp4, chip, "ties away only in mxfp4", quantizer)
    accepted = "a scale that is rounded up only in mxfp8"
    _require(quantizer.scale_rule == "down" or not is_mxfp4, chip, accepted, quantizer)
    accepted = "x in float16 or bfloat16, or in float32 for MX with whole blocks of 32"
    takes_float32 = quantizer.is_mx and quantizer.block == MX_BLOCK <= x.shape[-1]
    _require(x.dtype != jnp.float32 or takes_float32, chip, accepted, x.dtype)


def check_quant_matmul(chip: PlatformInfo, call: QuantMatmul) -> None:
    x, w, k = call.x, call.w, call.k
    require_op(chip, "quant_matmul")
    require_op(chip, w.name)
    pair, is_w4a4 = f"{x} by {w}", call.integer_dtype == INT4
    _require(chip.family != "910B" or is_w4a4 or k <= _MAX_K, chip, f"K up to {_MAX_K}", k)
    if not isinstance(x, Quantizer):
        accepted = "16-bit float tokens with integer weights, in groups that are multiples of 32"
        _require(x != jnp.float32 and w.is_integer and w.block % 32 == 0, chip, accepted, pair)
    elif w.is_mx:
        accepted = "MX in blocks of 32, with no FP4 tokens for FP8 weights"
        _require(w.block == MX_BLOCK and x.per_byte <= w.per_byte, chip, accepted, pair)
        accepted = "K above 2 for FP4, and a multiple of 8 for FP8 by FP4"
        _require(k % 8 == 0 if x.name != w.name else k > 2 or w.per_byte == 1, chip, accepted, k)
    elif (x.name, w.name) == ("int8", "int4"):
        require_op(chip, "W4A8 in quant_matmul")
        accepted = f"W4A8 with no offset, and a scale for each row or each {_CUBE_GROUP} weights"
        is_plain = x.symmetric and w.symmetric and not x.block
        _require(is_plain and w.block in (0, _CUBE_GROUP), chip, accepted, pair)
        _require(k <= _MAX_W4A8_K, chip, f"W4A8 with K up to {_MAX_W4A8_K}", k)
    elif is_w4a4 and x.symmetric and not x.block and w.block == _CUBE_GROUP:
        accepted = "grouped int4 with K a multiple of 1024 and N of 256"
        _require(k % 1024 == call.n % 256 == 0, chip, accepted, f"K = {k} and N = {call.n}")
    else:
        accepted = (
            "operands of one type with a scale for each row and no offset, or int4 weights in "
            f"groups of {_CUBE_GROUP}"
        )
        _require(call.scales_last and x.name == w.name, chip, accepted, pair)


def check_philox(chip: PlatformInfo, stream: Stream) -> None:
    require_op(chip, "philox")
    rows, columns, stride = stream.rows, stream.columns, stream.stride
    if rows == 1:
        accepted = f"a shape of 1 to {MAX_PHILOX_COUNT} consecutive words a launch"
        _require(1 <= columns <= MAX_PHILOX_COUNT, chip, accepted, columns)
        return
    accepted = "a stride and rows of shape that are multiples of 4"
    _require(stride % 4 == columns % 4 == 0, chip, accepted, f"{stride} and {columns}")
    _require(rows * stride < 2**32, chip, "rows * stride below 2**32", rows * stride)


def check_elementwise(chip: PlatformInfo, op: str, operands: dict[str, Any]) -> None:
    require_op(chip, op)
    (first, x), *others = operands.items()
    _require(x.dtype != jnp.float64, chip, f"{first} in no float wider than float32", x.dtype)
    _require(1 <= x.size < 2**31, chip, f"{first} of 1 to 2**31 - 1 elements", x.size)
    for name, a in others:
        accepted = f"{name} as a scalar or in shape {x.shape}"
        _require(a.shape in ((), x.shape), chip, accepted, a.shape)
