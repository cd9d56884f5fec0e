"""`golden.op`: makes an op of a user's function, from a declaration of its inputs and outputs."""

import copy
import dataclasses
import functools
import inspect
import math
import os
import re
import shlex
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any

import numpy as np

from jaxcube.core.arguments import one_of
from jaxcube.core.dtypes import parse_dtype
from jaxcube.core.host import to_numpy
from jaxcube.golden._arguments import whole
from jaxcube.golden.declaring._calling import Reference, require_independent, users_code
from jaxcube.golden.declaring._op import (
    REQUIRED,
    AllowNonFinite,
    AllowSubnormal,
    InputFolder,
    Op,
    Option,
    Seed,
    options_of,
)
from jaxcube.golden.declaring._tensors import In, Out
from jaxcube.golden.files._storage import is_float
from jaxcube.golden.writing._blocks import Blocks, even_step, grain
from jaxcube.golden.writing._case import Case, Input, Results, flags
from jaxcube.golden.writing._inputs import Inputs, given_input
from jaxcube.golden.writing._tensor import Tensor
from jaxcube.golden.writing.data import _declared as data

KINDS = ("random", "edge")
_PIECE = 1 << 20  # elements of the largest tensor in one call of the function
_LONGEST_LISTED = 256  # given values that a manifest's command spells out
_TAKEN = ("self", "folder", "chunk_size", "force", "progress", "dtypes")
_FIELDS = {In: ("dtype", "format", "range"), Out: ("dtype", "format")}


def op(
    *,
    inputs: Mapping[str, In],
    outputs: Mapping[str, Out],
    stream: str | Sequence[str] | None = None,
    name: str | None = None,
    command: str | None = None,
) -> Callable[[Callable[..., Any]], Op]:
    """Decorates a reference function, so that `function.write(folder, ...)` writes a case of it.

    The function gets one NumPy array for each input, and returns one NumPy, JAX or torch array for
    each output. Its other parameters are options of `write`, as are the names in the shapes.

    Args:
        stream: the size, or sizes, along which the function is independent. It is then called on
            one piece after another, from several threads. An input without that size comes whole.
        name: for the manifest and for errors; by default `file.py:function`.
        command: for the manifest, where `jaxcube golden NAME --set ...` would not make the case.
    """
    streamed = tuple(re.findall(r"[^\s,]+", stream) if isinstance(stream, str) else stream or ())

    def decorate(function: Callable[..., Any]) -> Op:
        function = function.function if isinstance(function, Op) and function.function else function
        title = name or name_of(function)
        declared = _Declaration(title, function, dict(inputs), dict(outputs), streamed, command)
        takes_any = any(p.kind is p.VAR_KEYWORD for p in _parameters(function).values())
        return Op(title, declared.case, declared.options, KINDS, function, takes_any=takes_any)

    return decorate


def name_of(function: Callable[..., Any]) -> str:
    plain = inspect.unwrap(getattr(function, "func", function))
    code = getattr(plain, "__code__", None)
    place = _short(code.co_filename) if code else getattr(plain, "__module__", "")
    return f"{place}:{getattr(plain, '__name__', type(plain).__name__)}"


def _short(path: str) -> str:
    return os.path.relpath(path) if Path(path).absolute().is_relative_to(Path.cwd()) else path


def _parameters(function: Callable[..., Any]) -> Mapping[str, inspect.Parameter]:
    try:
        return inspect.signature(function).parameters
    except ValueError:  # one written in C may have no signature
        return inspect.signature(lambda *operands, **options: None).parameters


@dataclasses.dataclass(frozen=True)
class _Declaration:
    name: str
    function: Callable[..., Any]
    inputs: dict[str, In]
    outputs: dict[str, Out]
    stream: tuple[str, ...]
    command: str | None

    def __post_init__(self) -> None:
        for kind, tensors in ((In, self.inputs), (Out, self.outputs)):
            for name, each in tensors.items():
                if not (isinstance(name, str) and name.isidentifier() and isinstance(each, kind)):
                    raise TypeError(
                        f"{self.name}: each {kind.__name__.lower()}put must be a plain name with "
                        f"an {kind.__name__}, got {name!r}: {each!r}"
                    )
        if not self.outputs:
            raise ValueError(f"{self.name} needs an output")
        if taken := {*self.size_names} & {*_TAKEN, *options_of(self.case), *self.inputs}:
            raise ValueError(f"{self.name}: {taken.pop()} cannot name a size, as it is an option")
        for axis in self.stream:
            for name, each in self.outputs.items():
                if each.shape is not None and not any(axis in size.names for size in each.axes):
                    raise ValueError(
                        f"{self.name} cannot be streamed along {axis}, since its output {name} "
                        "has no such size: every piece would need all of the inputs"
                    )

    @functools.cached_property
    def size_names(self) -> list[str]:
        tensors = [*self.inputs.values(), *self.outputs.values()]
        return list(dict.fromkeys(n for each in tensors for size in each.axes for n in size.names))

    @functools.cached_property
    def passed(self) -> list[str]:
        """The inputs that the function gets. It need not name one with values, as a tiling."""
        parameters = _parameters(self.function)
        by_name = parameters.keys() & self.inputs.keys()
        takes_all = not by_name or any(p.kind is p.VAR_POSITIONAL for p in parameters.values())
        return [
            n for n, each in self.inputs.items() if takes_all or n in by_name or each.values is None
        ]

    @functools.cached_property
    def by_keyword(self) -> bool:
        named = {n for n, p in _parameters(self.function).items() if p.kind in _BY_NAME}
        return named >= {*self.passed}

    @functools.cached_property
    def keywords(self) -> dict[str, Any]:
        """The function's parameters that are no inputs, with their defaults."""
        parameters = list(_parameters(self.function).values())
        positional = [p.name for p in parameters if p.kind < p.VAR_POSITIONAL]
        filled = self.passed if self.by_keyword else positional[: len(self.passed)]
        return {
            p.name: p.default for p in parameters if p.kind in _BY_NAME and p.name not in filled
        }

    @functools.cached_property
    def options(self) -> dict[str, Option]:
        shared = options_of(self.case)
        options = {name: Option("A size.", type=int) for name in self.size_names}
        for name, default in self.keywords.items():
            if name not in (*_TAKEN, *shared):
                kind = type(default) if type(default) in (bool, str) else None
                kind = int if name in self.size_names else kind
                default = None if default is REQUIRED and name in options else default
                options[name] = Option("An option of the function.", type=kind, default=default)
        for each in self.inputs.values():
            for name, parameter in (
                _parameters(each.values).items() if callable(each.values) else ()
            ):
                if name not in ("shape", "dtype", "rng", *shared) and parameter.kind in _BY_NAME:
                    option = Option(
                        "For the values of an input.", type=None, default=parameter.default
                    )
                    options.setdefault(name, option)
        options.setdefault("dtype", Option("Of the first input, and all that share its dtype."))
        for name in self.inputs.keys() - {*_TAKEN, *shared}:
            options.setdefault(name, Option("Its values, or none to leave it out.", type=None))
        for name, tensor in [*self.inputs.items(), *self.outputs.items()]:
            options |= {f"{name}.{field}": Option() for field in _FIELDS[type(tensor)]}
        return options | {"dtypes": Option("By the names of tensors.", type=None)} | shared

    def case(
        self,
        /,
        *,
        seed: Seed = 0,
        data: Annotated[
            str, Option("random, or edge, which plants NaN, infinities, both zeros and ties.")
        ] = "random",
        inputs: InputFolder = None,
        allow_non_finite: AllowNonFinite = False,
        allow_subnormal: AllowSubnormal = False,
        **options: Any,
    ) -> Callable[[int], Case]:
        allowed = {"allow_non_finite": allow_non_finite, "allow_subnormal": allow_subnormal}
        if isinstance(inputs, Mapping):
            options |= {one_of("inputs", n, self.inputs): v for n, v in inputs.items()}
            inputs = None
        supply = Inputs.of(seed, one_of("data", data, KINDS), inputs, **allowed)
        for name, dtype in dict(options.pop("dtypes", None) or {}).items():
            options[f"{one_of('dtypes', name, self.inputs | self.outputs)}.dtype"] = dtype
        ins, outs = self._changed(options)
        values = self._values(options, ins, supply)
        settings = self._settings(options, ins, supply)
        made = []
        for number, name in enumerate(self.inputs):
            if name in ins:
                try:
                    made.append(self._input(number, name, ins, settings, supply))
                except ValueError as error:
                    raise ValueError(f"the input {name} of {self.name}: {error}") from error
        goldens: dict[str, Tensor | None] = dict.fromkeys(outs)
        for name, out in outs.items():
            if out.shape is not None and (golden := out.tensor(name, settings)).plain.size:
                goldens[name] = golden
        if not (results := [each for each in goldens.values() if each]):
            raise ValueError(f"every output of {self.name} is empty, so there is nothing to check")
        operands = [each.tensor for each in made if each.tensor and each.tensor.name in self.passed]
        wide = any(each.dtype.itemsize == 8 for each in (*operands, *results))
        reference = Reference(self.name, self._bound(operands, settings, supply), goldens, wide)
        ends = {axis: settings[axis] for axis in self.stream}
        blocks = Blocks(reference, operands, results, ends, _steps(ends, [*operands, *results]))
        recorded = {name: _plain(value) for name, value in (settings | options | values).items()}
        given = {
            name: text
            for name, text in recorded.items()
            if name in options or name in self.size_names
        }
        sets = [
            word for name, value in given.items() for word in ("--set", f"{name}={_text(value)}")
        ]
        command = ["jaxcube", "golden", self.name, *sets, *flags(supply.options)]
        case = Case(
            self.name,
            recorded | supply.options,
            made,
            {each.path: each.layout for each in results},
            tuple(outs[each.name].output(each) for each in results),
            len(blocks),
            blocks.run,
            results=Results(results[0].plain.size, "use a narrower range")
            if is_float(results[0].dtype)
            else None,
            check=functools.partial(require_independent, blocks, name=self.name),
            own_command=self.command or shlex.join(command),
        )
        return lambda _: case

    def _changed(self, options: dict[str, Any]) -> tuple[dict[str, In], dict[str, Out]]:
        """The declarations, with what this case changes in them."""
        first = next(
            (e.dtype for e in (*self.inputs.values(), *self.outputs.values()) if e.dtype), None
        )
        every = None if "dtype" in self.keywords else options.get("dtype")

        def changed(name: str, each: Any) -> Any:
            fields = {"dtype": parse_dtype(every)} if every and each.dtype == first else {}
            for field in _FIELDS[type(each)]:
                if (value := options.get(f"{name}.{field}")) is not None:
                    fields[field] = value
            return copy.replace(each, **fields) if fields else each

        ins = {n: changed(n, each) for n, each in self.inputs.items() if each.shape is not None}
        return ins, {name: changed(name, each) for name, each in self.outputs.items()}

    def _values(
        self, options: dict[str, Any], ins: dict[str, In], supply: Inputs
    ) -> dict[str, Any]:
        """Drops the inputs that this case leaves out, and sets the values that it gives."""
        recorded: dict[str, Any] = {}
        for name, each in list(ins.items()):
            parameter = _parameters(self.function).get(name)
            optional = each.optional or (parameter and parameter.default is None)
            if name not in options:
                path = each.path(name)
                if optional and supply.folder and not supply.find(name, path):
                    del ins[name]
            elif options[name] is not None:
                array = to_numpy(options[name], name)
                ins[name] = copy.replace(each, values=array, range=None, include=())
                recorded[name] = array.tolist() if array.size <= _LONGEST_LISTED else "given"
            elif optional:
                del ins[name]
            else:
                raise ValueError(f"the input {name} of {self.name} is not optional")
        return recorded

    def _settings(
        self, options: dict[str, Any], ins: dict[str, In], supply: Inputs
    ) -> dict[str, Any]:
        """The sizes and the function's options: as given, as the given inputs show, or defaults."""
        skipped = (
            *self.inputs,
            *options_of(self.case),
            "dtypes",
            *["dtype"] * ("dtype" not in self.keywords),
        )
        settings = {
            name: options.get(name, self.options.get(name, Option()).default)
            for name in (*self.options, *options)
            if name not in skipped and "." not in name
        }
        for name, each in ins.items():
            shape = None
            if isinstance(each.values, np.ndarray):
                shape = each.values.shape
            elif each.dtype and not each.packed and supply.find(name, path := each.path(name)):
                shape = supply.shape_of(name, path, each.dtype)
            if shape and len(shape) == len(each.axes):
                for size, length in zip(each.axes, shape, strict=True):
                    if settings.get(str(size), 0) is None:
                        settings[str(size)] = length
        for name in self.size_names:
            settings[name] = supply.earlier(name) if settings[name] is None else settings[name]
        used = [*ins.values(), *self.outputs.values()]
        names = dict.fromkeys(n for each in used for size in each.axes for n in size.names)
        if missing := [name for name in names if settings[name] is None]:
            raise ValueError(
                f"{self.name} needs the size{'s' * (len(missing) > 1)} {', '.join(missing)}: "
                f"set {'each' if missing[1:] else 'it'}, as in --set {missing[0]}=64"
            )
        unset = {*self.size_names} - {*names} - {*self.keywords}
        settings = {
            name: value
            for name, value in settings.items()
            if name not in unset or value is not None
        }
        return settings | {name: whole(name, settings[name], 0) for name in names}

    def _input(
        self, number: int, name: str, ins: dict[str, In], settings: dict[str, Any], supply: Inputs
    ) -> Input:
        each = ins[name]
        found = supply.find(name, each.path(name))
        if each.values is not None and not (found and each.shape is not ... and each.dtype):
            array = _made(number, name, each, settings, supply)
            shape = array.shape if each.shape is ... else each.shape
            each = copy.replace(each, shape=shape, dtype=each.dtype or array.dtype)
            if not found:
                return given_input(each.tensor(name, settings), array)
        tensor = each.tensor(name, settings)
        if supply.folder:
            return supply.users_tensor(tensor)
        # A NaN in an input that every row uses, such as a weight, would spoil every result.
        first = next(e for e in ins.values() if e.values is None)
        leads = first is each or first.tensor(name, settings).shape == tensor.shape
        if self.stream:
            leads = any(self.stream[0] in size.names for size in each.axes)
        layout, tiny = tensor.plain, supply.allow_subnormal
        plants = [data.included(layout, each.range, each.include, number)]
        if supply.data == "edge" and layout.size:
            plants.insert(0, data.edges(layout, each.range, number, leads, tiny))
        values = data.distribution(each.dtype, each.range, tiny)
        return supply.drawn(number, tensor, values, [plant for plant in plants if plant])

    def _bound(
        self, operands: list[Tensor], settings: dict[str, Any], supply: Inputs
    ) -> Callable[..., Any]:
        """The function, as one of the inputs that are present."""
        known = settings | {"seed": supply.seed}
        keywords = {n: v for n, v in known.items() if n in self.keywords or n not in self.options}

        def call(*arrays: np.ndarray) -> Any:
            present = {tensor.name: array for tensor, array in zip(operands, arrays, strict=True)}
            named = {name: present.get(name) for name in self.passed}
            if self.by_keyword:
                return self.function(**named, **keywords)
            return self.function(*named.values(), **keywords)

        return call


_BY_NAME = (inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.KEYWORD_ONLY)


def _made(number: int, name: str, each: In, settings: dict[str, Any], supply: Inputs) -> np.ndarray:
    values = each.values
    if callable(values):
        rng = np.random.Generator(np.random.Philox(key=supply.seed, counter=number << 192))
        shape = None if each.shape is ... else tuple(size(settings) for size in each.axes)
        known = settings | {"shape": shape, "dtype": each.dtype, "seed": supply.seed, "rng": rng}
        with users_code("the function that makes its values"):
            values = values(**{n: known[n] for n in _parameters(values) if n in known})
    if hasattr(values, "to_bytes") and not isinstance(values, int):  # a tiling
        values = values.to_bytes()
    if isinstance(values, bytes | bytearray) or (values := to_numpy(values, name)).dtype.names:
        return np.frombuffer(
            bytes(values.data if isinstance(values, np.ndarray) else values), each.dtype or np.uint8
        )
    return values


def _steps(ends: Mapping[str, int], tensors: list[Tensor]) -> dict[str, int]:
    """Pieces that follow from the shapes alone, since a library's sums may differ by their size.

    An input that comes whole is read for every piece, so the pieces may be as large as it is.
    """

    def largest(steps: Mapping[str, int]) -> int:
        block = {axis: range(step) for axis, step in steps.items()}
        return max(math.prod(map(len, tensor.box(block))) for tensor in tensors)

    grains = {axis: grain(axis, tensors) for axis in ends}
    steps = {axis: max(end, 1) for axis, end in ends.items()}
    most = max(_PIECE, largest({axis: min(grains[axis], steps[axis]) for axis in ends}))
    while largest(steps) > most:
        axis = max((each for each in steps if steps[each] > grains[each]), key=steps.__getitem__)
        steps[axis] = even_step(steps[axis], -(-steps[axis] // 2), grains[axis])
    return steps


def _plain(value: Any) -> Any:
    """`value` as a manifest can hold it."""
    if isinstance(value, np.generic | np.ndarray):
        value = value.tolist()
    if isinstance(value, tuple | list):
        return [_plain(each) for each in value]
    if isinstance(value, type | np.dtype):
        return np.dtype(value).name
    finite = isinstance(value, float) and math.isfinite(value)
    return value if finite or isinstance(value, int | str | None) else repr(value)


def _text(value: Any) -> str:
    return f"[{','.join(map(_text, value))}]" if isinstance(value, list) else str(value)
