"""Declares an op for one row of upstream's test kit, around a bare reference function."""

import inspect
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import ml_dtypes
import numpy as np

from jaxcube.golden.declaring._function import op
from jaxcube.golden.declaring._op import Op
from jaxcube.golden.declaring._tensors import In, Out
from jaxcube.golden.files._storage import is_float
from jaxcube.golden.suite._kit_row import Entry, Operand

_RANGE = (-2, 2)
_ATOL = 1e-8


def kit_op(
    reference: Op,
    inputs: list[Operand],
    outputs: list[Operand],
    attributes: dict[str, Any],
    command: str,
) -> tuple[Op, dict[str, Any]]:
    """The op, and the options that put the attributes into its manifest for the kernel to read."""
    function = reference.function
    assert function is not None
    names, keywords = _binding(function, len(inputs), attributes)
    results = ["output"] if len(outputs) == 1 else [f"output{n}" for n in range(len(outputs))]
    outs = {name: _output(entry) for name, entry in _flattened(results, outputs, taken=())}
    ins = {
        name: _input(entry, attributes.get(name))
        for name, entry in _flattened(names, inputs, taken=[*outs, *keywords])
    }

    def call(*arrays: np.ndarray, **_: Any) -> list[Any]:
        rest = iter(arrays)
        operands = [
            [next(rest) for _ in each] if isinstance(each, list) else each and next(rest)
            for each in inputs
        ]
        return _results(function(*operands, **keywords), outputs)

    declared = op(inputs=ins, outputs=outs, name=reference.name, command=command)(call)
    taken = {*declared.options, *inspect.signature(Op.write).parameters}
    return declared, {
        f"attribute_{name}" if name in taken else name: value
        for name, value in attributes.items()
        if name.isidentifier() and name not in names
    }


def _binding(
    function: Callable[..., Any], count: int, attributes: Mapping[str, Any]
) -> tuple[list[str], dict[str, Any]]:
    """The names of the inputs, which are the function's own, and its keyword arguments."""
    try:
        parameters = list(inspect.signature(function).parameters.values())
    except ValueError:  # a function written in C may have no signature
        parameters = []
    names = [each.name for each in parameters if each.kind < each.VAR_POSITIONAL][:count]
    names += [f"x{n}" for n in range(len(names), count)]
    # A key such as '#enable_pad' steers the test kit. No function can have it as a parameter.
    keys = [name for name in attributes if name.isidentifier() and name not in names]
    return names, {name: attributes[name] for name in keys}


def _flattened(
    names: Sequence[str], operands: list[Operand], taken: Sequence[str]
) -> Iterator[tuple[str, Entry]]:
    """The tensors that are present. Those of a list `x` are called `x_0`, `x_1` and so on."""
    used = set(taken)
    for name, operand in zip(names, operands, strict=True):
        members = enumerate(operand) if isinstance(operand, list) else [(None, operand)]
        for number, entry in members:
            own = name if number is None else f"{name}_{number}"
            while own in used:
                own += "_"
            if entry:
                used.add(own)
                yield own, entry


def _input(entry: Entry, constant: Any) -> In:
    format = "NZ" if entry.nz else "ND"
    if constant is not None:  # the test kit gives a constant input as an attribute of its name
        values = np.array(constant)
        if values.size not in (1, math.prod(entry.shape)):
            raise ValueError(f"the attribute {constant!r:.80} does not fill {entry.shape}")
        return In(entry.shape, entry.dtype, values=np.resize(values, entry.shape), format=format)
    given = entry.numbers * 2 if len(entry.numbers) == 1 else entry.numbers or _RANGE
    low, high = (usual if end is None else end for end, usual in zip(given, _RANGE, strict=False))
    if not is_float(entry.dtype) and 0 <= high - low < 1 and math.ceil(low) > high:
        low = high = math.trunc(low)  # no integer lies between, and the test kit casts
    include = [each for each in given[2:] if each is not None]
    return In(entry.shape, entry.dtype, range=(low, high), include=include, format=format)


def _output(entry: Entry) -> Out:
    format = "NZ" if entry.nz else "ND"
    if len(entry.numbers) not in (0, 2):
        raise ValueError(f"precision_tolerances must hold (rtol, share), got {entry.numbers}")
    rtol, share = entry.numbers or (None, None)
    if rtol is None:
        if not is_float(entry.dtype) or (entry.atol or 0) <= _ATOL:
            return Out(entry.shape, entry.dtype, format=format)
        rtol = 2 * float(ml_dtypes.finfo(entry.dtype).eps)
    atol = _ATOL if entry.atol is None else entry.atol
    return Out(entry.shape, entry.dtype, rtol=rtol, atol=atol, share=share, format=format)


def _results(returned: Any, outputs: list[Operand]) -> list[Any]:
    """What the function returned, flattened as the outputs are. It may leave out absent ones."""
    values = list(returned) if isinstance(returned, tuple | list) else [returned]
    present = [each for each in outputs if each is not None]
    if len(values) == len(outputs):
        values = [value for value, each in zip(values, outputs, strict=True) if each is not None]
    # Any other count or nesting is left for the check of counts and shapes to name.
    return [
        member
        for value in values
        for member in (value if _is_list(value, present) else [value])
        if member is not None
    ]


def _is_list(value: Any, outputs: list[Any]) -> bool:
    return isinstance(value, tuple | list) and any(isinstance(each, list) for each in outputs)
