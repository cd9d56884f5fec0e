"""What the batch fields of a record must satisfy. Only the builders set them."""

from jaxcube.core.errors import BufferOverflowError, UnsupportedError
from jaxcube.core.integers import integer
from jaxcube.tiling._problem import Problem
from jaxcube.tiling._record import C_NAMES, CubeTiling

_FIELDS = [field for field in C_NAMES if "layout" in field or field == "batch_num"]


def require_batch(t: CubeTiling, problem: Problem, normal_layout: bool) -> None:
    """`normal_layout` says that the operands are plain [batch, rows, columns] arrays."""
    values = [integer(C_NAMES[field], getattr(t, field), low=0) for field in _FIELDS]
    if not any(values):
        return
    bits, result = problem.a.bits, problem.out_dtype
    if bits == 4 or result.itemsize == 1 or (bits == 8 and result.itemsize < 4):
        raise UnsupportedError(
            f"batches take neither int4 nor a quantized result; got {problem.a.dtype} to {result}"
        )
    if normal_layout:
        a, b = t.a_layout_info_b, t.b_layout_info_b
    else:
        a, b = t.a_layout_info_g, t.b_layout_info_g
    if a and b and a % b and b % a:
        raise ValueError(f"A's {a} matrices and B's {b} cannot broadcast: neither divides")
    m, n, k = t.single_core_m, t.single_core_n, t.single_core_k
    needed = t.batch_num * (m * k + n * k + t.is_bias * n) * bits // 8
    if needed > problem.platform.usable_l1_size and not normal_layout:
        detail = f"the operands of BatchNum {t.batch_num} products of {m} x {n} x {k}"
        raise BufferOverflowError("L1", needed, problem.platform.usable_l1_size, detail)
