"""The files of Ascend C's matmul examples."""

from collections.abc import Callable
from functools import partial
from typing import Annotated, Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxcube import ops, tiling
from jaxcube.core.arguments import flag
from jaxcube.core.dtypes import parse_dtype
from jaxcube.devices import Ascend, Xla
from jaxcube.golden._arguments import parse_bounds, real
from jaxcube.golden.builtin._options import (
    Dtype,
    FullScale,
    K,
    M,
    N,
    Range,
    Soc,
    TransposeA,
    TransposeB,
)
from jaxcube.golden.builtin._product import (
    Blocks,
    Operand,
    checked_scale,
    checked_sizes,
    scaling_device,
)
from jaxcube.golden.builtin._product_data import ProductData
from jaxcube.golden.declaring._op import (
    AllowNonFinite,
    AllowSubnormal,
    Data,
    InputFolder,
    Option,
    Seed,
    builtin,
)
from jaxcube.golden.files._manifest import Output
from jaxcube.golden.files._storage import Layout, is_float
from jaxcube.golden.writing._brought import was_planned
from jaxcube.golden.writing._case import (
    GOLDEN,
    OUTPUT,
    TILING,
    Case,
    Input,
    choose_chip,
    constant,
    soc_option,
)
from jaxcube.golden.writing._inputs import Inputs

_DTYPES = ("float16", "bfloat16", "float32", "int8", "int4")
_BIAS = "input/bias_gm.bin"


@builtin
def matmul(
    *,
    m: M,
    n: N,
    k: K,
    dtype: Dtype = "float16",
    out_dtype: Annotated[
        Any, Option("By default that of float inputs, and int32 for integers.")
    ] = None,
    transpose_a: TransposeA = False,
    transpose_b: TransposeB = False,
    bias: Annotated[bool, Option("Add a float32 or int32 bias.")] = False,
    scale: Annotated[float | None, Option("Multiplies the sums.")] = None,
    offset: Annotated[float | None, Option("Added to an 8-bit result.")] = None,
    hf32: Annotated[bool, Option("Round float32 inputs to HF32.")] = False,
    full_scale: FullScale = False,
    range: Range = None,
    seed: Seed = 0,
    data: Data = "random",
    inputs: InputFolder = None,
    allow_non_finite: AllowNonFinite = False,
    allow_subnormal: AllowSubnormal = False,
    soc: Soc = None,
) -> Callable[[int], Case]:
    """Matmul on the cube: A, B, a tiling and the result.

    The options are those of `jaxcube.matmul`. The bias is float32, or int32 for integer inputs.
    `full_scale` is for a kernel that scales on the vector core, since the cube keeps only 10
    mantissa bits of the scale.
    """
    allowed = {"allow_non_finite": allow_non_finite, "allow_subnormal": allow_subnormal}
    supply = Inputs.of(seed, data, inputs, range, **allowed)
    bounds = parse_bounds("range", range)
    if (dtype := parse_dtype(dtype)).name not in _DTYPES:
        raise TypeError(f"dtype must be one of {', '.join(_DTYPES)}; got {dtype}")
    scale = None if scale is None else checked_scale(scale)
    offset = None if offset is None else real("offset", offset)
    m, n, k = checked_sizes(m, n, k)
    flags: dict[str, Any] = {"transpose_a": transpose_a, "transpose_b": transpose_b, "hf32": hf32}
    flags, bias = {name: flag(name, value) for name, value in flags.items()}, flag("bias", bias)
    scaling = {"full_scale": True} if flag("full_scale", full_scale) else {}
    if full_scale and scale is None:
        raise ValueError("full_scale says how a scale is applied, so it needs a scale")
    a = Operand("a", "input/x1_gm.bin", dtype, m, k, flags["transpose_a"])
    b = Operand("b", "input/x2_gm.bin", dtype, n, k, not transpose_b)
    biases = Layout(np.dtype("f4" if is_float(dtype) else "i4"), (n,))
    abstract = [a.abstract, b.abstract, *[jax.ShapeDtypeStruct((n,), biases.dtype)] * bias]
    if out_dtype is None and (scale, offset) == (supply.earlier("scale"), supply.earlier("offset")):
        out_dtype = supply.earlier("out_dtype")
    asked = None if out_dtype is None else parse_dtype(out_dtype, "out_dtype")

    def product(rows: int, columns: int, device: Xla) -> Any:
        widths = (
            (a.layout(rows).shape[1], b.layout(columns).shape[1]) if a.layout().packed else None
        )
        options = {"scale": scale, "offset": offset, "out_dtype": asked, "device": device, **flags}
        return partial(_product, widths=widths, **options)

    def result_on(device: Xla) -> np.dtype:
        return jax.eval_shape(product(m, n, device), *abstract)[0].dtype

    def build(chunk_size: int) -> Case:
        chip = choose_chip(soc, result_on, ("910B2", "950"))
        device, blocks = scaling_device(chip, scale, full_scale), Blocks(a, b, chunk_size)
        out = result_on(device)
        values = ProductData(supply, a, b, out, scale, bounds, (_BIAS, biases) if bias else None)
        operands = values.inputs
        problem = {"out_dtype": out, "bias": bias, **flags}
        plan, tiling_file = _tiling(supply, (m, n, k), dtype, chip, problem)
        rule = "exact" if not is_float(dtype) else "matmul" if is_float(out) else "codes"
        tile, core = (plan.base_m, plan.base_n), (plan.single_core_m, plan.single_core_n)
        options = {"m": m, "n": n, "k": k, "dtype": dtype.name, "out_dtype": out.name, **flags}
        options |= {"bias": bias, "scale": scale, **scaling, "offset": offset, "range": bounds}
        return Case(
            "matmul",
            options | supply.options | soc_option(soc, chip),
            [*operands, tiling_file],
            {GOLDEN: Layout(out, (m, n))},
            outputs=(Output("output", OUTPUT, GOLDEN, rule, tile=tile, core=core),),
            steps=blocks.count,
            step=blocks.step([GOLDEN], product(blocks.rows, blocks.columns, device), operands[2:]),
            launch={"block_dim": plan.used_core_num},
            results=values.results,
        )

    return build


def _tiling(
    supply: Inputs, shape: tuple[int, int, int], dtype: np.dtype, chip: Ascend, problem: Any
) -> tuple[tiling.CubeTiling, Input]:
    """The user's own tiling, if there is one. That of an earlier case is planned anew."""
    found = supply.find("tiling", TILING)
    if found is None or was_planned(found):
        plan = tiling.plan(*shape, dtype, chip.platform, **problem)
        return plan, constant(TILING, np.frombuffer(plan.to_bytes(), "<i4"), basis=found)
    given = supply.users_own("tiling", TILING, Layout(np.dtype("i4"), (50,)))
    plan = tiling.CubeTiling.from_bytes(given.source(0, 50).tobytes())
    try:
        tiling.require_legal(plan, dtype, chip.platform, shape=shape, **problem)
    except ValueError as error:
        raise ValueError(f"{found} does not suit this product: {error}") from None
    return plan, given


@partial(
    jax.jit, static_argnames=("widths", "out_dtype", "transpose_a", "transpose_b", "hf32", "device")
)
def _product(
    a: jax.Array, b: jax.Array, bias: Any = None, *, widths: tuple[int, int] | None, **options: Any
) -> tuple[jax.Array]:
    """`widths` are the row lengths of operands that are packed int4."""
    if widths:
        pairs = zip((a, b), widths, strict=True)
        a, b = (ops.unpack_int4(packed, size=width).astype(jnp.int4) for packed, width in pairs)
    return (ops.matmul(a, b, bias=bias, **options),)
