"""Turns a declared input into its values: drawn, given, made by a function, or the user's file."""

import copy
import dataclasses
import inspect
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from jaxcube.core.dtypes import parse_dtype
from jaxcube.core.host import to_numpy
from jaxcube.golden.declaring._calling import users_code
from jaxcube.golden.declaring._tensors import In
from jaxcube.golden.writing._inputs import Drawn, Given, Made, Supply, given_input
from jaxcube.golden.writing._job import Input
from jaxcube.golden.writing._sizes import Sizes
from jaxcube.golden.writing.data import _declared


def make_input(
    name: str, inputs: Mapping[str, In], sizes: Sizes, stream: Collection[str], supply: Supply
) -> Input:
    declared, number = inputs[name], list(inputs).index(name)
    values = declared.values
    if values is None or isinstance(values, Drawn):
        tensor = declared.tensor(name, sizes)
        if supply.folder:
            return supply.users_own(tensor)
        drawn = values or _from_range(name, inputs, sizes, stream, supply)
        return supply.draw(number, tensor, drawn)
    made = (
        values
        if isinstance(values, Made)
        else Made(_computed(number, name, declared, sizes, supply))
    )
    if callable(made.values):
        return Input(
            declared.tensor(name, sizes), made.values, basis=made.basis, struct=made.struct
        )
    array, struct = made.values, made.struct
    if array.dtype.names:
        struct = array.reshape(-1)[0] if array.size else None
        array = np.frombuffer(array.tobytes(), declared.dtype or np.uint8)
    shape = array.shape if declared.shape is ... else declared.shape
    dtype = declared.dtype or parse_dtype(array.dtype, f"the dtype of {name}")
    tensor = copy.replace(declared, shape=shape, dtype=dtype).tensor(name, sizes)
    if not isinstance(values, Made | Given) and supply.find(name, tensor.path):
        return supply.users_own(tensor)
    given = made.origin is not None or (isinstance(values, Given) and not values.listed)
    sources: dict[str, Any] = {
        "origin": made.origin,
        "basis": made.basis,
        "given": given,
        "struct": struct,
    }
    return dataclasses.replace(given_input(tensor, array), **sources)


def _computed(number: int, name: str, declared: In, sizes: Sizes, supply: Supply) -> np.ndarray:
    values: Any = declared.values
    if isinstance(values, Given):
        values = values.values
    elif callable(values):
        rng = np.random.Generator(np.random.Philox(key=supply.seed, counter=number << 192))
        shape = None if declared.shape is ... else declared.tensor(name, sizes).shape
        known = {**sizes, "shape": shape, "dtype": declared.dtype, "seed": supply.seed, "rng": rng}
        with users_code(f"the function that makes {name}"):
            values = values(
                **{n: known[n] for n in inspect.signature(values).parameters if n in known}
            )
    if hasattr(values, "to_dict") and hasattr(values, "to_bytes"):
        return cube_struct(values)
    if isinstance(values, bytes | bytearray):
        return np.frombuffer(values, declared.dtype or np.uint8)
    array = to_numpy(values, name)
    if array.dtype.kind in "OSUc":
        raise TypeError(f"the values of {name} must be real numbers, got {values!r:.60}")
    return array


def cube_struct(tiling: Any) -> np.ndarray:
    """A `CubeTiling` as one record, with the names that its fields have in Ascend C."""
    return np.frombuffer(tiling.to_bytes(), [(name, "<i4") for name in tiling.to_dict()])


def _from_range(
    name: str, inputs: Mapping[str, In], sizes: Sizes, stream: Collection[str], supply: Supply
) -> Drawn:
    declared, number = inputs[name], list(inputs).index(name)
    layout, tiny = declared.tensor(name, sizes).plain, supply.allow_subnormal
    # A NaN in an input that every row uses, such as a weight, would spoil every result.
    first = next(each for each in inputs.values() if each.values is None and each.shape is not None)
    leads = first.tensor(name, sizes).plain.shape == layout.shape
    if stream:
        leads = any(next(iter(stream)) in size.names for size in declared.axes)
    try:
        edge = supply.data == "edge" and layout.size > 0
        return Drawn(
            _declared.distribution(layout.dtype, declared.range, tiny),
            edges=_declared.edges(layout, declared.range, number, leads, tiny) if edge else None,
            always=_declared.included(layout, declared.range, declared.include, number),
        )
    except ValueError as error:
        raise ValueError(f"the input {name}: {error}") from None
