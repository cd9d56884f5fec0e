"""The files of catlass's W4A8 example (hicann/catlass, examples/32_w4a8_matmul)."""

from functools import partial
from typing import Annotated, Any

import numpy as np
lazy import jax
lazy import jax.numpy as jnp

from jaxcube.core.arguments import flag
from jaxcube.core.dtypes import INT4, INT8
from jaxcube.golden._arguments import parse_bounds
from jaxcube.golden.builtin._options import (
    OUTPUT,
    FullScale,
    K,
    M,
    N,
    Range,
    Soc,
    TransposeA,
    TransposeB,
    choose_chip,
    soc_option,
)
from jaxcube.golden.builtin._product import (
    Operand,
    buckets,
    checked_scale,
    checked_sizes,
    product_steps,
    scaling_device,
)
from jaxcube.golden.builtin._product_data import ProductData
from jaxcube.golden.declaring._case import Case
from jaxcube.golden.declaring._op import (
    AllowNonFinite,
    AllowSubnormal,
    Data,
    InputFolder,
    Option,
    Seed,
    builtin,
)
from jaxcube.golden.declaring._tensors import In, Out
from jaxcube.golden.writing._inputs import Supply
lazy from jaxcube import ops
lazy from jaxcube.devices import Xla


@builtin
def w4a8(
    *,
    m: M,
    n: N,
    k: K,
    scale: Annotated[float | None, Option("Multiplies the sums; 1.5 by default.")] = None,
    transpose_a: TransposeA = False,
    transpose_b: TransposeB = False,
    saturate: Annotated[bool, Option("A float16 result that overflows is 65504, not inf.")] = False,
    full_scale: FullScale = False,
    range: Range = None,
    seed: Seed = 0,
    data: Data = "random",
    inputs: InputFolder = None,
    allow_non_finite: AllowNonFinite = False,
    allow_subnormal: AllowSubnormal = False,
    soc: Soc = None,
) -> Case:
    """W4A8 matmul: int8 A, packed int4 B, and the result in float16 and float32.

    `scale` defaults to that of the case in `inputs`, or else to 1.5.
    `saturate` makes a float16 result that overflows 65504, not infinite. `full_scale` is for a
    kernel that scales on the vector core, since the cube keeps only 10 mantissa bits of the scale.
    """
    supply = Supply.of(seed, data, inputs, allow_non_finite, allow_subnormal, [range])
    bounds = parse_bounds("range", range)
    scale = checked_scale(supply.earlier("scale") or 1.5 if scale is None else scale)
    sizes = checked_sizes(m, n, k)
    m, n, k = sizes.values()
    flags = {"transpose_a": transpose_a, "transpose_b": transpose_b, "saturate": saturate}
    flags = {name: flag(name, value) for name, value in flags.items()}
    scaling = {"full_scale": True} if flag("full_scale", full_scale) else {}
    a, b = Operand("a", INT8, m, k, flags["transpose_a"]), Operand("b", INT4, n, k, not transpose_b)
    drawn = ProductData(supply, a, b, np.dtype("f2"), scale, bounds)

    def product(device: Xla, a: Any, b: Any) -> tuple[jax.Array, jax.Array]:
        stored: dict[str, Any] = {"transpose_a": transpose_a, "transpose_b": transpose_b}
        stored["n"] = len(b) if transpose_b else 2 * b.shape[1]  # a spare column is cut off later
        sums = ops.w4a8_matmul(
            a, b, np.float32(scale), out_dtype="float32", device=device, **stored
        )
        return (jnp.clip(sums, -65504, 65504) if saturate else sums).astype(jnp.float16), sums

    def check(device: Xla) -> None:
        stored = [jax.ShapeDtypeStruct(e.layout.stored_shape, e.layout.unit) for e in (a, b)]
        jax.eval_shape(partial(product, device), *stored)

    chip = choose_chip(soc, check, ("910B2",))
    device, values = scaling_device(chip, scale, full_scale), drawn.values
    options = {**sizes, "scale": scale, **scaling, **flags, "range": bounds}
    return Case(
        options=options | supply.options | soc_option(soc, chip),
        sizes=sizes,
        inputs={
            "a": In(a.axes, INT8, file="data/inputA.dat", values=values["a"]),
            "b": In(b.axes, INT4, file="data/inputB.dat", values=values["b"], packed=True),
        },
        outputs={
            # Despite its name, inputC.dat is the float16 golden.
            "output": Out("m n", "float16", file=OUTPUT, golden="data/inputC.dat", rule="exact"),
            "expected": Out("m n", "float32", golden="data/expected.dat", judged=False),
        },
        compute=lambda _, *operands: product(device, *operands),
        supply=supply,
        stream={"m": m, "n": n},
        steps=partial(product_steps, sizes),
        padding=buckets(sizes),
        computed={"output": m * n},
        remedy=drawn.remedy,
    )
