"""The files of catlass's W4A8 example (hicann/catlass, examples/32_w4a8_matmul)."""

from collections.abc import Callable
from functools import partial
from typing import Annotated, Any

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np

from jaxcube import ops
from jaxcube.core.arguments import flag
from jaxcube.devices import Xla
from jaxcube.golden._arguments import parse_bounds
from jaxcube.golden.builtin._options import (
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
from jaxcube.golden.files._storage import Layout
from jaxcube.golden.writing._case import OUTPUT, Case, choose_chip, soc_option
from jaxcube.golden.writing._inputs import Inputs

# Despite its name, inputC.dat is the float16 golden.
_GOLDENS: dict[str, np.dtype] = {
    "data/inputC.dat": np.dtype("f2"),
    "data/expected.dat": np.dtype("f4"),
}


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
) -> Callable[[int], Case]:
    """W4A8 matmul: int8 A, packed int4 B, and the result in float16 and float32.

    `scale` defaults to that of the case in `inputs`, or else to 1.5.
    `saturate` makes a float16 result that overflows 65504, not infinite. `full_scale` is for a
    kernel that scales on the vector core, since the cube keeps only 10 mantissa bits of the scale.
    """
    allowed = {"allow_non_finite": allow_non_finite, "allow_subnormal": allow_subnormal}
    supply = Inputs.of(seed, data, inputs, range, **allowed)
    bounds = parse_bounds("range", range)
    scale = checked_scale(supply.earlier("scale") or 1.5 if scale is None else scale)
    m, n, k = checked_sizes(m, n, k)
    flags = {"transpose_a": transpose_a, "transpose_b": transpose_b, "saturate": saturate}
    flags = {name: flag(name, value) for name, value in flags.items()}
    scaling = {"full_scale": True} if flag("full_scale", full_scale) else {}
    a = Operand("a", "data/inputA.dat", np.dtype("i1"), m, k, flags["transpose_a"])
    b = Operand("b", "data/inputB.dat", np.dtype(ml_dtypes.int4), n, k, not transpose_b)
    values = ProductData(supply, a, b, np.dtype("f2"), scale, bounds)
    product = partial(_product, scale=np.float32(scale), **flags)

    def check(device: Xla) -> None:
        jax.eval_shape(partial(product, n=n, device=device), a.abstract, b.abstract)

    def build(chunk_size: int) -> Case:
        chip = choose_chip(soc, check, ("910B2",))
        device, blocks = scaling_device(chip, scale, full_scale), Blocks(a, b, chunk_size)
        options = {"m": m, "n": n, "k": k, "scale": scale, **scaling, **flags, "range": bounds}
        return Case(
            "w4a8",
            options | supply.options | soc_option(soc, chip),
            values.inputs,
            {path: Layout(dtype, (m, n)) for path, dtype in _GOLDENS.items()},
            outputs=(Output("output", OUTPUT, next(iter(_GOLDENS)), "exact"),),
            steps=blocks.count,
            step=blocks.step(list(_GOLDENS), partial(product, n=blocks.columns, device=device)),
            results=values.results,
        )

    return build


@partial(jax.jit, static_argnames=("n", "transpose_a", "transpose_b", "saturate", "device"))
def _product(
    a: jax.Array, b: jax.Array, scale: jax.Array, *, saturate: bool, **options: Any
) -> tuple[jax.Array, jax.Array]:
    wide = ops.w4a8_matmul(a, b, scale, out_dtype=jnp.float32, **options)
    return (jnp.clip(wide, -65504, 65504) if saturate else wide).astype(jnp.float16), wide
