"""What the chip's operators refuse."""

from typing import Any

import jax.numpy as jnp

from jaxcube.core.errors import UnsupportedError
from jaxcube.kernels.matmul import Matmul
from jaxcube.kernels.philox import Stream
from jaxcube.tiling import PlatformInfo

MAX_TOKENS = 262144
MAX_FACTOR = 256
MAX_GROUPS = 1024
MAX_PHILOX_COUNT = 65535

# The families that have each op. One that is not listed runs on every chip.
_FAMILIES = {
    "flat_quant": ("910B", "950"),
    "group_list": ("910B",),
    "flat_quant_mx": ("950",),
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
