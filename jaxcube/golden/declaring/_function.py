"""`golden.op`: makes an op of a user's function, from a declaration of its inputs and outputs."""

import copy
import dataclasses
import functools
import inspect
import math
import os
import re
import shlex
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any

import numpy as np

from jaxcube.core.arguments import one_of
from jaxcube.core.dtypes import bit_width
from jaxcube.core.host import to_numpy
from jaxcube.golden._arguments import whole
from jaxcube.golden.declaring._calling import Reference, require_independent
from jaxcube.golden.declaring._case import Case, flags, pieces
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
from jaxcube.golden.declaring._signature import Signature
from jaxcube.golden.declaring._tensors import In, Out
from jaxcube.golden.files._storage import is_float
from jaxcube.golden.writing._inputs import Given, Supply
from jaxcube.golden.writing._tensor import Tensor

KINDS = ("random", "edge")
_PIECE = 1 << 20  # elements of the largest tensor in one call of the function
_LONGEST_LISTED = 256  # given values that a manifest's command spells out
_OF_WRITE = ("self", "folder", "chunk_size", "force", "progress", "dtypes")
_FIELDS = {In: ("dtype", "format", "file", "range"), Out: ("dtype", "format", "file")}
_Data = Annotated[str, Option("random, or edge, which plants NaN, infinities, zeros and ties.")]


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
        own = _Declaration(title, function, dict(inputs), dict(outputs), streamed, command)
        return Op(title, own.case, own.options, KINDS, function, takes_any=own.signature.takes_any)

    return decorate


def name_of(function: Callable[..., Any]) -> str:
    plain = inspect.unwrap(getattr(function, "func", function))
    place = getattr(plain, "__module__", "")
    if code := getattr(plain, "__code__", None):
        is_near = Path(code.co_filename).absolute().is_relative_to(Path.cwd())
        place = os.path.relpath(code.co_filename) if is_near else code.co_filename
    return f"{place}:{getattr(plain, '__name__', type(plain).__name__)}"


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
        if taken := {*self.sizes} & {*self.reserved, *self.inputs}:
            raise ValueError(f"{self.name}: {taken.pop()} cannot name a size, as it is an option")
        for name, each in self.outputs.items():
            if each.shape is not None and (lacking := {*self.stream} - {*_names([each])}):
                raise ValueError(
                    f"{self.name} cannot be streamed along {lacking.pop()}, since its output "
                    f"{name} has no such size: every piece would need all of the inputs"
                )

    @functools.cached_property
    def signature(self) -> Signature:
        return Signature.of(self.function, self.inputs)

    @functools.cached_property
    def reserved(self) -> set[str]:
        return {*_OF_WRITE, *options_of(self.case)}

    @functools.cached_property
    def sizes(self) -> list[str]:
        return _names([*self.inputs.values(), *self.outputs.values()])

    @functools.cached_property
    def settings(self) -> dict[str, Option]:
        """The sizes, and the options of the function and of those that make inputs."""
        defaults = dict(self.signature.keywords)
        for each in self.inputs.values():
            if callable(each.values):
                own = Signature.of(each.values, {}).keywords
                defaults = {n: own[n] for n in own if n not in ("shape", "dtype", "rng")} | defaults
        settings = {}
        for name in self.sizes:
            default = defaults.pop(name, None)
            settings[name] = Option(
                "A size.", type=int, default=None if default is REQUIRED else default
            )
        for name, default in defaults.items():
            if name not in self.reserved:
                kind = type(default) if type(default) in (bool, str) else None
                settings[name] = Option("An option of the function.", type=kind, default=default)
        return settings

    @functools.cached_property
    def options(self) -> dict[str, Option]:
        options = dict(self.settings)
        options.setdefault("dtype", Option("Of the first input, and all that share its dtype."))
        for name in self.inputs:
            if name not in self.reserved:
                options.setdefault(name, Option("Its values, or none to leave it out.", type=None))
        for name, tensor in [*self.inputs.items(), *self.outputs.items()]:
            options |= {f"{name}.{field}": Option() for field in _FIELDS[type(tensor)]}
        return options | {"dtypes": Option("By tensor.", type=None)} | options_of(self.case)

    def case(
        self,
        /,
        *,
        seed: Seed = 0,
        data: _Data = "random",
        inputs: InputFolder = None,
        allow_non_finite: AllowNonFinite = False,
        allow_subnormal: AllowSubnormal = False,
        **options: Any,
    ) -> Case:
        if isinstance(inputs, Mapping):
            options |= {_among("inputs", n, self.inputs): values for n, values in inputs.items()}
            inputs = None
        supply = Supply.of(
            seed, one_of("data", data, KINDS), inputs, allow_non_finite, allow_subnormal
        )
        for name, dtype in dict(options.pop("dtypes", None) or {}).items():
            options[f"{_among('dtypes', name, self.inputs | self.outputs)}.dtype"] = dtype
        ins = {
            n: self._input(n, self._changed(n, e, options), options, supply)
            for n, e in self.inputs.items()
        }
        outs = {name: self._changed(name, each, options) for name, each in self.outputs.items()}
        settings = self._settings(options, ins, supply)
        goldens: dict[str, Tensor | None] = dict.fromkeys(outs)
        for name, out in outs.items():
            if out.shape is not None and (golden := out.tensor(name, settings)).plain.size:
                goldens[name] = golden
        if not (results := [each for each in goldens.values() if each]):
            raise ValueError(f"every output of {self.name} is empty, so there is nothing to check")
        operands = {n: ins[n] for n in self.signature.operands if ins[n].shape is not None}
        tensors = [
            e.tensor(n, settings) for n, e in operands.items() if e.shape is not ... and e.dtype
        ]
        known = {n: v for n, v in settings.items() if n not in self.options}
        for name, value in (settings | {"seed": supply.seed}).items():
            if name in self.signature.keywords and name in (*options, *self.sizes, "seed"):
                known[name] = value

        def call(*arrays: np.ndarray) -> Any:
            return self.signature.call(dict(zip(operands, arrays, strict=True)), known)

        ends = {axis: settings[axis] for axis in self.stream}
        # The pieces follow from the shapes alone, since a library's sums may differ by their size.
        steps = pieces(ends, [*tensors, *results], _PIECE, lambda _: 1)
        brought = {n: e.values for n, e in ins.items() if isinstance(e.values, Given)}
        given = {name: each.values if each.listed else "given" for name, each in brought.items()}
        recorded = {name: _plain(value) for name, value in (settings | options | given).items()}
        return Case(
            options=recorded | supply.options,
            sizes=settings,
            inputs=ins,
            outputs={each.name: outs[each.name] for each in results},
            compute=Reference(self.name, call, goldens),
            supply=supply,
            operands=list(operands),
            stream=ends,
            steps=lambda _: steps,
            padding=None,
            computed={
                e.name: e.plain.size for e in results if is_float(e.dtype) or _are_codes(outs)
            },
            remedy="use a narrower range",
            check=functools.partial(require_independent, name=self.name),
            command=self.command or self._command(recorded, [*self.sizes, *options], supply),
        )

    def _changed[T: (In, Out)](self, name: str, declared: T, options: dict[str, Any]) -> T:
        """The declaration of a tensor, with what this case changes in it."""
        dtypes = [
            each.dtype for each in (*self.inputs.values(), *self.outputs.values()) if each.dtype
        ]
        fields: dict[str, Any] = {
            field: options.get(f"{name}.{field}") for field in _FIELDS[type(declared)]
        }
        if (
            fields["dtype"] is None
            and "dtype" not in self.settings
            and [declared.dtype] == dtypes[:1]
        ):
            fields["dtype"] = options.get("dtype")
        fields = {field: value for field, value in fields.items() if value is not None}
        return copy.replace(declared, **fields) if fields else declared

    def _input(self, name: str, declared: In, options: dict[str, Any], supply: Supply) -> In:
        """The input, unless this case leaves it out or gives it values."""
        optional = declared.optional or self.signature.defaults.get(name, REQUIRED) is None
        if name not in options:
            absent = optional and supply.folder and not supply.find(name, declared.path(name))
            return In(None) if absent and declared.values is None else declared
        if options[name] is None:
            if not optional:
                raise ValueError(f"the input {name} of {self.name} is not optional")
            return In(None)
        if declared.shape is None:
            raise ValueError(f"the input {name} of {self.name} is declared absent")
        values = to_numpy(options[name], name)
        given = Given(values, listed=values.size <= _LONGEST_LISTED)
        return copy.replace(declared, values=given, range=None, include=())

    def _settings(
        self, options: dict[str, Any], ins: dict[str, In], supply: Supply
    ) -> dict[str, Any]:
        """As given; or as the given inputs show; or else the defaults."""
        settings = {name: each.default for name, each in self.settings.items()}
        settings |= {n: earlier for n in self.sizes if (earlier := supply.earlier(n)) is not None}
        for name, each in ins.items():
            if len(shape := _shape_brought(name, each, supply)) == len(each.axes):
                lengths = zip(map(str, each.axes), shape, strict=True)
                settings |= {size: length for size, length in lengths if size in self.sizes}
        settings |= {n: v for n, v in options.items() if n in settings or n not in self.options}
        used = _names([*ins.values(), *self.outputs.values()])
        if missing := [name for name in used if settings[name] is None]:
            raise ValueError(
                f"{self.name} needs the size{'s' * (len(missing) > 1)} {', '.join(missing)}: "
                f"set {'each' if missing[1:] else 'it'}, as in --set {missing[0]}=64"
            )
        for name in self.settings.keys() - {*options, *self.sizes}:
            if (was := supply.earlier(name, now := _plain(settings[name]))) != now:
                raise ValueError(
                    f"the case in {supply.folder} has {name} = {was}, and the default is {now}: "
                    f"choose one with --set {name}=..."
                )
        return settings | {name: whole(name, settings[name], 0) for name in used}

    def _command(self, recorded: dict[str, Any], names: list[str], supply: Supply) -> str:
        words = ["jaxcube", "golden", self.name]
        for name in dict.fromkeys(names):
            if recorded[name] is not None or name not in self.sizes:
                words += ["--set", f"{name}={_text(recorded[name])}"]
        return shlex.join([*words, *flags(supply.options)])


def _names(tensors: Iterable[In | Out]) -> list[str]:
    return list(dict.fromkeys(n for each in tensors for size in each.axes for n in size.names))


def _among(argument: str, name: str, tensors: Mapping[str, Any]) -> str:
    return name if name in tensors else one_of(f"each name in {argument}", name, tensors)


def _shape_brought(name: str, declared: In, supply: Supply) -> tuple[int, ...]:
    """That of the user's array, or of the user's file; a raw one is flat."""
    if isinstance(declared.values, Given):
        return declared.values.values.shape
    found = supply.find(name, path := declared.path(name))
    if not (found and declared.dtype) or bit_width(declared.dtype) == 4:
        return ()
    return supply.shape_of(name, path, declared.dtype) or ()


def _are_codes(outputs: Mapping[str, Out]) -> bool:
    """Codes that all saturate test nothing, unless a scale beside them does."""
    return all(each.rule in ("codes", "within-one") for each in outputs.values())


def _plain(value: Any) -> Any:
    """`value` as a manifest can hold it."""
    if isinstance(value, np.generic | np.ndarray):
        value = value.tolist()
    if isinstance(value, tuple | list):
        return [_plain(each) for each in value]
    if isinstance(value, type | np.dtype):
        return np.dtype(value).name
    finite = isinstance(value, float) and math.isfinite(value)
    if finite or isinstance(value, int | str | None):
        return value
    return re.sub(r" at 0x\w+", "", repr(value))  # an address differs from run to run


def _text(value: Any) -> str:
    return f"[{','.join(map(_text, value))}]" if isinstance(value, list) else str(value)
