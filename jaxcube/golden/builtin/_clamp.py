"""The inputs and the golden of Ascend C's Clamp example."""

from functools import partial
from typing import Annotated, Any

import ml_dtypes
import numpy as np
lazy import jax

from jaxcube.core.dtypes import parse_dtype
from jaxcube.golden._arguments import Bounds, parse_bounds, whole
from jaxcube.golden.builtin._options import (
    GOLDEN,
    OUTPUT,
    TILING,
    Dtype,
    Range,
    Soc,
    choose_chip,
    soc_option,
)
from jaxcube.golden.declaring._case import Case
from jaxcube.golden.declaring._op import AllowSubnormal, Data, InputFolder, Option, Seed, builtin
from jaxcube.golden.declaring._tensors import In, Out
from jaxcube.golden.files._storage import Layout, is_float, limits, wide
from jaxcube.golden.writing._blocks import even_step
from jaxcube.golden.writing._inputs import Drawn, Made, Supply
from jaxcube.golden.writing.data._edges import Plant, special_values, sprinkle
from jaxcube.golden.writing.data._magnitudes import require_clear_of_subnormals
from jaxcube.golden.writing.data._random import uniform
lazy from jaxcube import ops
lazy from jaxcube.devices import Xla

_PATHS = {
    "src": "input/input_src.bin",
    "min": "input/input_src_min.bin",
    "max": "input/input_src_max.bin",
}
_RANGES = {"range": (-100, 100), "min_range": (-80, 30), "max_range": (0, 100)}
_TENSOR_BOUNDS = {1: (True, True), 2: (True, False), 3: (False, True), 4: (False, False)}
_EDGE_BOUNDS = (10, 50)  # the scalar bounds of edge data, which other elements then tie with
_TILING = np.dtype([("count", "<u4"), ("dataSize", "<u4"), ("mode", "<u4")])
_SMALL = 1 << 16  # elements; all smaller cases are padded to this, and share one compilation


@builtin
def clamp(
    *,
    count: Annotated[
        int | None, Option("Elements to clamp; by default all, or 128. The rest are zero.")
    ] = None,
    data_size: Annotated[int | None, Option("Elements in a file; by default the count.")] = None,
    mode: Annotated[
        int | None,
        Option("1 tensor bounds, 2 scalar max, 3 scalar min, 4 both scalar (the default)."),
    ] = None,
    dtype: Dtype = "float32",
    range: Range = None,
    min_range: Annotated[Bounds | None, Option("Of the minima.", "LOW,HIGH")] = None,
    max_range: Annotated[Bounds | None, Option("Of the maxima.", "LOW,HIGH")] = None,
    seed: Seed = 0,
    data: Data = "random",
    inputs: InputFolder = None,
    allow_subnormal: AllowSubnormal = False,
    soc: Soc = None,
) -> Case:
    """Clamp: the source, both bounds, the tiling file and the result.

    Each file has `data_size` elements, and the golden is zero from `count` on. Either defaults to
    the other, or both to 128. `mode` is 1 for tensor bounds, 2 for a scalar maximum, 3 for a scalar
    minimum, or 4, the default, for both; a scalar is element 0 of its file. With `inputs`, these
    three default to the tiling file there.
    """
    dtype, given = parse_dtype(dtype), (range, min_range, max_range)
    supply = Supply.of(
        seed, data, inputs, allow_non_finite=False, allow_subnormal=allow_subnormal, ranges=given
    )
    count, data_size, mode = _sizes(supply, dtype, count, data_size, mode)
    ranges = {name: parse_bounds(name, each) for name, each in zip(_RANGES, given, strict=True)}
    tensors = _TENSOR_BOUNDS[mode]

    def run(device: Xla, x: Any, *bounds: Any) -> jax.Array:
        low, high = (each if full else each[0] for each, full in zip(bounds, tensors, strict=True))
        with jax.enable_x64(dtype.itemsize == 8):
            return ops.clamp(x, low, high, device=device)

    def check(device: Xla) -> None:
        with jax.enable_x64(dtype.itemsize == 8):
            jax.eval_shape(partial(run, device), *[jax.ShapeDtypeStruct((_SMALL,), dtype)] * 3)

    chip = choose_chip(soc, check, ("950",))
    # The file of a scalar bound is as long as the others, but is read only up to its element 0.
    shapes = ["size" if full else "bound_size" for full in (True, *tensors)]
    values = _values(supply, dtype, ranges, tensors)
    record = Made(np.array((count, data_size, mode), _TILING), basis=supply.find("tiling", TILING))
    options = {"count": count, "data_size": data_size, "mode": mode, "dtype": dtype.name}
    return Case(
        options=options | ranges | supply.options | soc_option(soc, chip),
        sizes={"size": data_size, "bound_size": data_size},
        inputs={
            name: In(shape, dtype, file=path, values=values[name])
            for (name, path), shape in zip(_PATHS.items(), shapes, strict=True)
        }
        | {"tiling": In(3, "uint32", file=TILING, values=record)},
        outputs={"output": Out("size", dtype, file=OUTPUT, golden=GOLDEN, rule="exact")},
        compute=lambda _, *operands: [run(Xla(like=chip), *operands)],
        supply=supply,
        stream={"size": count, "bound_size": 1},
        steps=lambda chunk: {"size": even_step(count, chunk // dtype.itemsize), "bound_size": 1},
        padding={"size": _SMALL},
    )


def _sizes(supply: Supply, dtype: np.dtype, count: Any, size: Any, mode: Any) -> tuple[int, ...]:
    if size is None and (shape := supply.shape_of("src", _PATHS["src"], dtype)) is not None:
        size = Layout(dtype, shape).size
    if tiling := supply.find("tiling", TILING):
        saved = supply.read("tiling", TILING, np.dtype("u4"), 3)
        if saved[1] != size:
            raise ValueError(f"{tiling} says data_size {saved[1]}, not {size} elements of {dtype}")
        count, mode = saved[0] if count is None else count, saved[2] if mode is None else mode
    if size is None:
        size = 128 if count is None else whole("count", count, 1, 2**32 - 1)
    size = whole("data_size", size, 1, 2**32 - 1)
    count = whole("count", size if count is None else count, 0, size)
    return count, size, whole("mode", 4 if mode is None else mode, 1, 4)


def _values(
    supply: Supply, dtype: np.dtype, ranges: dict[str, Any], tensors: tuple[bool, bool]
) -> dict[str, Drawn]:
    operands = {}
    normal = is_float(dtype) and not supply.allow_subnormal
    for number, (name, option) in enumerate(zip(_PATHS, _RANGES, strict=True)):
        low, high = ranges[option] or (
            max(_RANGES[option][0], limits(dtype)[0]),
            _RANGES[option][1],
        )
        values = uniform(dtype, low, high, option, subnormal=not normal)
        if normal:
            flag, least = "--" + option.replace("_", "-"), ml_dtypes.finfo(dtype).smallest_normal
            require_clear_of_subnormals(name, max(-low, high), float(least), f"use a wider {flag}")
        edges = _edges(dtype, number, tensors if normal else None)
        operands[name] = Drawn(values, edges)
    return operands


def _edges(dtype: np.dtype, number: int, tensors: tuple[bool, bool] | None) -> Plant:
    """Every other element is special, and in a long case every triple of specials meets.

    Given which bounds are `tensors`, a subnormal that would be the result is made normal.
    """
    specials = np.concatenate([special_values(dtype), np.array(_EDGE_BOUNDS).astype(dtype)])
    scatters = [sprinkle(specials, 2, specials.size**each) for each in (0, 1, 2)]

    def plant(values: np.ndarray, index: np.ndarray) -> None:
        scatters[number](values, index)
        if tensors:
            triple = np.zeros((3, index.size), dtype)
            for scatter, row in zip(scatters, triple, strict=True):
                scatter(row, index)
            _lift_subnormal_results(values, wide(triple), tensors)
        if number:
            values[index == 0] = _EDGE_BOUNDS[number - 1]

    return plant


def _lift_subnormal_results(values: np.ndarray, triple: Any, tensors: tuple[bool, bool]) -> None:
    low, high = (triple[1 + each] if tensors[each] else _EDGE_BOUNDS[each] for each in (0, 1))
    result, own = np.minimum(np.maximum(triple[0], low), high), wide(values)
    normal = float(ml_dtypes.finfo(values.dtype).smallest_normal)
    spots = (np.abs(result) < normal) & (result != 0) & (np.abs(own) < normal)
    values[spots & (own != 0)] = np.copysign(normal, own[spots & (own != 0)])
