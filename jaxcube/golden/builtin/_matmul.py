"""The files of Ascend C's matmul examples."""

import re
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import numpy as np
lazy import jax

from jaxcube.core.arguments import either, flag, one_of
from jaxcube.core.dtypes import INT32, parse_dtype
from jaxcube.golden._arguments import parse_bounds, real, whole
from jaxcube.golden.builtin._epilogue import Epilogue
from jaxcube.golden.builtin._options import (
    GOLDEN,
    OUTPUT,
    TILING,
    Dtype,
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
from jaxcube.golden.declaring._tensors import In, Out, parse_format
from jaxcube.golden.declaring._values import cube_struct
from jaxcube.golden.files._storage import is_float
from jaxcube.golden.writing._brought import was_planned
from jaxcube.golden.writing._inputs import Made, Supply
from jaxcube.golden.writing._tensor import Block
from jaxcube.tiling import CubeTiling, load, plan, require_legal
lazy from jaxcube import ops
lazy from jaxcube.devices import Ascend, Xla

Format = Annotated[str, Option("ND, or NZ for the cube's fractals.")]

_DTYPES = ("float16", "bfloat16", "float32", "int8", "int4")
_PATHS = {
    "a": "input/x1_gm.bin",
    "b": "input/x2_gm.bin",
    "bias": "input/bias_gm.bin",
    "column_scale": "input/column_scale_gm.bin",
    "row_scale": "input/row_scale_gm.bin",
    "tiling": TILING,
    "golden": GOLDEN,
    "output": OUTPUT,
}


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
    bias_dtype: Annotated[Any, Option("Of the bias, if it is float16 or bfloat16.")] = None,
    column_scale: Annotated[bool, Option("A scale for each column, of up to --scale.")] = False,
    scale_words: Annotated[bool, Option("Store those scales as the cube's uint64 words.")] = False,
    row_scale: Annotated[bool, Option("A float32 scale for each row.")] = False,
    activation: Annotated[str | None, Option("relu, leaky-relu, gelu, gelu-tanh or silu.")] = None,
    alpha: Annotated[float | None, Option("The slope of leaky-relu; 0.01 by default.")] = None,
    batch: Annotated[int | None, Option("That many products, each with its own A and B.")] = None,
    a_format: Format = "ND",
    b_format: Format = "ND",
    out_format: Format = "ND",
    files: Annotated[
        Any, Option("Other paths, as in a=input/a.bin,golden=c.bin.", "NAME=PATH,...")
    ] = None,
    tiling: Annotated[
        Any, Option("Your tiling, as .bin or .json, in place of the planner's.", "FILE")
    ] = None,
    range: Range = None,
    seed: Seed = 0,
    data: Data = "random",
    inputs: InputFolder = None,
    allow_non_finite: AllowNonFinite = False,
    allow_subnormal: AllowSubnormal = False,
    soc: Soc = None,
) -> Case:
    """Matmul on the cube: A, B, a tiling and the result.

    The options are those of `jaxcube.matmul`. The result is
    `activation((A @ B + bias) * scale * row_scale)`. `tiling` may be a `CubeTiling`, and
    `files` a dict.
    `full_scale` is for a kernel that scales on the vector core, since the cube keeps only 10
    mantissa bits of the scale.
    """
    supply = Supply.of(seed, data, inputs, allow_non_finite, allow_subnormal, [range])
    bounds = parse_bounds("range", range)
    if (dtype := parse_dtype(dtype)).name not in _DTYPES:
        raise TypeError(f"dtype must be one of {', '.join(_DTYPES)}; got {dtype}")
    scale = None if scale is None else checked_scale(scale)
    offset = None if offset is None else real("offset", offset)
    sizes = checked_sizes(m, n, k)
    m, n, k = sizes.values()
    lead = {} if batch is None else {"batch": whole("batch", batch, 1, 2**31 - 1)}
    flags: dict[str, Any] = {"transpose_a": transpose_a, "transpose_b": transpose_b, "hf32": hf32}
    flags = {name: flag(name, value) for name, value in flags.items()}
    formats = {"a_format": a_format, "b_format": b_format, "out_format": out_format}
    formats = {key: one_of(key, parse_format(key, v), ("ND", "NZ")) for key, v in formats.items()}
    biases, renamed = _bias_dtype(dtype, flag("bias", bias), bias_dtype), _renamed(files)
    after = Epilogue.of(scale, offset, activation, alpha, column_scale, scale_words, row_scale)
    scaling = {"full_scale": True} if flag("full_scale", full_scale) else {}
    if full_scale and scale is None and not column_scale:
        raise ValueError("full_scale says how a scale is applied, so it needs a scale")
    if column_scale and scale is not None and supply.folder:
        raise ValueError("the column scales come from inputs, so leave out scale")
    a, b = (
        Operand("a", dtype, m, k, flags["transpose_a"]),
        Operand("b", dtype, n, k, not transpose_b),
    )
    if out_dtype is None and (scale, offset) == (supply.earlier("scale"), supply.earlier("offset")):
        out_dtype = supply.earlier("out_dtype")
    asked = None if out_dtype is None else parse_dtype(out_dtype, "out_dtype")
    accumulator = np.dtype("f4" if is_float(dtype) else "i4")
    # With an epilogue the cube gives its bare sums, and the chip has no say in the rest.
    bare: dict[str, Any] = (
        {"scale": None, "offset": None, "out_dtype": accumulator} if after.options else {}
    )

    def cube(device: Xla, a: Any, b: Any, bias: Any = None, **changed: Any) -> jax.Array:
        options = {"scale": scale, "offset": offset, "out_dtype": asked, **flags, **changed}
        return ops.matmul(a, b, bias=bias, device=device, **options)

    def result_on(device: Xla, **changed: Any) -> np.dtype:
        least = sizes | padding
        shapes = [(tuple(least[axis] for axis in each.axes), dtype) for each in (a, b)]
        shapes += [((least["n"],), biases)] if biases else []
        operands = (jax.ShapeDtypeStruct(*each) for each in shapes)
        return jax.eval_shape(partial(cube, device, **changed), *operands).dtype

    def compute(_: Block, a: Any, b: Any, *more: Any) -> list[jax.Array]:
        named = dict(zip(list(values)[2:], more, strict=True))
        result = cube(device, a, b, named.pop("bias", None), **bare)
        return [after.finish(result, out, cuts_scale, **named) if bare else result]

    # The order of a float sum follows the shape, so padding could change its last bit.
    padding = {} if is_float(dtype) and supply.data != "exact" else buckets(sizes)
    paths = _PATHS | renamed
    chip = choose_chip(soc, partial(result_on, **bare), ("910B2", "950"))
    # Integers give floats once they have a scale, even one of 1.
    out = result_on(Xla(), scale=1.0) if column_scale or after.in_float32 else result_on(Xla())
    on_cube = after.suits_cube(dtype, out)
    cuts_scale = on_cube and not full_scale
    device = scaling_device(chip, None if column_scale else scale, not cuts_scale)
    drawn = ProductData(supply, a, b, out, scale, bounds, biases)
    values = drawn.values
    if column_scale:
        values["column_scale"] = after.column_values(out)
    if after.row_scale:
        values["row_scale"] = after.row_values(supply.data == "exact")

    def declared(name: str, shape: Any, dtype: Any, format: str = "ND") -> In:
        if name not in values:
            return In(None)
        return In(shape, dtype, file=paths[name], format=format, values=values[name])

    problem: dict[str, Any] = {
        "out_dtype": out if on_cube else None,
        "bias": bool(biases),
        "bias_dtype": biases,
    }
    problem |= {"per_column_scale": bool(column_scale) and cuts_scale, **flags, **formats}
    record, made = _tiling(supply, paths["tiling"], tiling, (m, n, k), dtype, chip, problem)
    blocks: dict[str, Any] = {
        "tile": (record.base_m, record.base_n),
        "core": (record.single_core_m, record.single_core_n),
    }
    is_exact = not is_float(dtype) and not after.in_float32
    is_exact |= supply.data == "exact" and after.activation in (None, "relu")
    options = {**sizes, "dtype": dtype.name, "out_dtype": out.name, **flags, "bias": bool(biases)}
    options |= {
        "scale": scale,
        **scaling,
        "offset": offset,
        "range": bounds,
        **after.options,
        **lead,
    }
    options |= {key: value for key, value in formats.items() if value != "ND"}
    rare = {
        "bias_dtype": biases and biases.itemsize < 4 and biases.name,
        "files": ",".join(f"{name}={path}" for name, path in renamed.items()),
        "tiling": tiling is not None and (str(made.origin) if made.origin else paths["tiling"]),
    }
    return Case(
        options=options
        | {k: v for k, v in rare.items() if v}
        | supply.options
        | soc_option(soc, chip),
        sizes=sizes | lead,
        inputs={
            "a": declared("a", (*lead, *a.axes), dtype, formats["a_format"]),
            "b": declared("b", (*lead, *b.axes), dtype, formats["b_format"]),
            "bias": declared("bias", "n", biases),
            "column_scale": declared("column_scale", "n", after.column_scale),
            "row_scale": declared("row_scale", (*lead, "m"), "float32"),
            "tiling": In(50, "int32", file=paths["tiling"], values=made),
        },
        outputs={
            "output": Out(
                (*lead, "m", "n"),
                out,
                file=paths["output"],
                golden=paths["golden"],
                format=formats["out_format"],
                rule="exact" if is_exact else "matmul" if is_float(out) else "codes",
                **({} if lead or formats["out_format"] != "ND" else blocks),
            )
        },
        compute=compute,
        supply=supply,
        stream={**lead, "m": m, "n": n},
        steps=partial(product_steps, sizes | lead),
        padding=padding,
        launch={"block_dim": record.used_core_num},
        computed={"output": lead.get("batch", 1) * m * n},
        remedy=drawn.remedy,
    )


def _bias_dtype(dtype: np.dtype, bias: bool, asked: Any) -> np.dtype | None:
    usual = np.dtype("f4" if is_float(dtype) else "i4")
    if asked is None:
        return usual if bias else None
    if not bias:
        raise ValueError("bias_dtype says what the bias is, so it needs a bias")
    allowed = dict.fromkeys([usual, dtype if is_float(dtype) else usual])
    if (asked := parse_dtype(asked, "bias_dtype")) not in allowed:
        raise TypeError(f"bias_dtype must be {either(allowed)} with {dtype} inputs, got {asked}")
    return asked


def _renamed(files: Any) -> dict[str, str]:
    if isinstance(files, str):
        pairs = [each.partition("=")[::2] for each in re.split(r",(?=\s*[\w-]+\s*=)", files)]
    else:
        pairs = list(dict(files or {}).items())
    renamed = {one_of("a name in files", name, _PATHS): str(path).strip() for name, path in pairs}
    if len(renamed) < len(pairs) or not all(renamed.values()):
        raise ValueError(f"files must give each name one path, as in a=input/a.bin; got {files!r}")
    return renamed


def _tiling(
    supply: Supply,
    path: str,
    given: Any,
    shape: tuple[int, int, int],
    dtype: np.dtype,
    chip: Ascend,
    problem: dict[str, Any],
) -> tuple[CubeTiling, Made]:
    """The user's own tiling, if there is one. That of an earlier case is planned anew."""
    found = supply.find("tiling", path)
    basis = found if found and was_planned(found) else None
    if given is None and found == basis:
        record = plan(*shape, dtype, chip.platform, **problem)
        return record, Made(cube_struct(record), basis=basis)
    origin = found if given is None else None if isinstance(given, CubeTiling) else Path(given)
    if given is None:
        record = CubeTiling.from_bytes(supply.read("tiling", path, INT32, 50).tobytes())
    else:
        record = given if origin is None else load(origin)[0]
    try:
        require_legal(record, dtype, chip.platform, shape=shape, **problem)
    except ValueError as error:
        raise ValueError(f"{origin or 'the tiling'} does not suit this product: {error}") from None
    return record, Made(cube_struct(record), origin=origin, basis=basis)
