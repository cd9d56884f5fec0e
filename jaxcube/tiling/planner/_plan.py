"""Choose a tiling."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

from jaxcube.core.arguments import flag
from jaxcube.core.integers import ceil_div, integer
from jaxcube.tiling._buffers import derive
from jaxcube.tiling._platform import Chip
from jaxcube.tiling._problem import DEFAULT_CHIP, describe, sizes
from jaxcube.tiling._record import CubeTiling
from jaxcube.tiling._rules import overflows, refuse, violations
from jaxcube.tiling.planner._request import Request, Size, base_bounds, buffer_copies, share_bounds
from jaxcube.tiling.planner._search import search


def plan(
    m: int,
    n: int,
    k: int,
    dtype: Any = "float16",
    platform: Chip = DEFAULT_CHIP,
    cores: int | None = None,
    *,
    split_k: bool = False,
    caller_loops: bool = False,
    org_shape: Sequence[int] | None = None,
    base_m: Size = None,
    base_n: Size = None,
    base_k: Size = None,
    single_m: Size = None,
    single_n: Size = None,
    single_k: Size = None,
    iterate_order: int | None = None,
    double_buffer: bool | Sequence[bool | None] | None = None,
    **options: Any,
) -> CubeTiling:
    """A legal tiling of A[m, k] @ B[k, n], the fastest found under the model of `estimate`.

    `check`, `estimate`, `buffer_use` and `with_derived_sizes` take the same description of the
    problem. Give them the one that you planned with, since the record does not hold it.

    Args:
      dtype: of A and B; a dtype or a name such as "fp16".
      platform: a chip's name, the path of its .ini file, or a PlatformInfo.
      cores: the most cores to use; by default all cube cores. More than that, up to the count of
        vector cores, means a launch from the vector cores, of which two share a cube.
      split_k: lets cores share K, and sum by atomic adds into a zeroed result. K stays whole
        with a bias or a result narrower than the accumulator, which a split would spoil.
      caller_loops: the kernel loops over the shares, so there may be more of them than cores.
      transpose_a, transpose_b: A is stored as [k, m]; B is stored as [n, k].
      bias, bias_dtype: whether there is a bias, and its dtype (by default the accumulator's).
      out_dtype: of the result; by default the accumulator's, float32 or int32.
      b_dtype: of B, where it differs from A's: only the 310P has such a pair.
      per_column_scale: the result is scaled by one 64-bit word for each column.
      hf32: float32 inputs are rounded to HF32, which the cube multiplies faster.
      a_format, b_format, out_format: "ND" or "NZ"; also "VECTOR" for A, "ND_ALIGN" for the result.
      a_in_l1, b_in_l1, out_in_ub: the operand is already in L1 (TSCM); the result stays in UB.
      template: the kernel's, "MDL" (one transfer for an L1 tile) or "Norm" (one for a block).
      intrinsics_check: False if the kernel lacks that option, which rows above 65535 need.

    These pin down choices, and belong to `plan` alone:
      org_shape: the stored (M, N, Ka, Kb), where the product is a part of larger matrices.
      base_m, base_n, base_k: the base block; each an integer or Bounds.
      single_m, single_n, single_k: a core's share; each an integer or Bounds.
      iterate_order: 0 to advance along M first, 1 along N.
      double_buffer: True or False, or one of True, False and None for each of A, B and C.

    Raises:
      ValueError: naming the rule, if no legal tiling meets the request. It is a
        BufferOverflowError if a buffer is too small, an UnsupportedError if the chip lacks a dtype.
    """
    if "shape" in options:
        raise TypeError("plan's shape is m, n and k; the stored sizes are `org_shape`")
    extents = sizes("the shape", (m, n, k), ("m", "n", "k"))
    problem = describe(
        dtype,
        platform,
        cores=cores,
        split_k=flag("split_k", split_k),
        caller_loops=flag("caller_loops", caller_loops),
        shape=extents,
        **options,
    )
    stored = (m, n, k, k) if org_shape is None else org_shape
    bases = base_bounds(problem, (base_m, base_n, base_k))
    request = Request(
        problem,
        extents,
        stored=sizes("org_shape", stored, ("M", "N", "Ka", "Kb")),
        shares=share_bounds(problem, extents, (single_m, single_n, single_k), bases),
        bases=bases,
        order=None if iterate_order is None else integer("iterate_order", iterate_order, 0, 1),
        copies=buffer_copies(double_buffer),
    )
    tiling = _humblest(request)
    # If the least block overflows L0, all do. This also keeps the search's products within int64.
    hopeless = any(v.buffer in ("L0A", "L0B", "L0C") for v in overflows(tiling, problem))
    if not hopeless and (found := search(request)):
        tiling = dataclasses.replace(tiling, **found)
    refuse(violations(tiling, problem), "no legal tiling meets the request")
    return derive(tiling, problem)


def _humblest(request: Request) -> CubeTiling:
    """The tiling that asks least of the chip: what it still breaks is why there is no plan."""
    shares = request.widest_shares
    used = min(math.prod(map(ceil_div, request.extents, shares)), request.problem.cores)
    a, b, c = (copies or 1 for copies in request.copies)
    fields = {"used_core_num": used, "depth_a1": a, "depth_b1": b}
    fields |= {"db_l0a": a, "db_l0b": b, "db_l0c": c, "iterate_order": request.order or 0}
    for axis, share, base in zip("mnk", shares, request.bases, strict=True):
        fields |= {f"single_core_{axis}": share, f"base_{axis}": base.low}
    return CubeTiling(**request.given_fields, **fields)
