"""`In` and `Out`: what an op's inputs and outputs are, before any size is known."""

import dataclasses
import functools
from collections.abc import Sequence
from pathlib import PurePosixPath
from typing import Any

import numpy as np

from jaxcube.core.arguments import flag, items, one_of
from jaxcube.core.dtypes import bit_width, parse_dtype
from jaxcube.core.files import STAGING, inside
from jaxcube.golden._arguments import Shape, number, parse_block, parse_range, whole
from jaxcube.golden.comparing._compare import RULES
from jaxcube.golden.files._manifest import FORMATS, MANIFEST, Output, tolerances
from jaxcube.golden.files._storage import is_float
from jaxcube.golden.writing._sizes import Size, Sizes, parse_axes
from jaxcube.golden.writing._tensor import Tensor


@dataclasses.dataclass(frozen=True)
class _Declared:
    shape: Any
    dtype: Any
    _: dataclasses.KW_ONLY
    file: str | None = None
    format: str = "ND"
    packed: bool = False

    def __post_init__(self) -> None:
        _ = self.axes
        self._set(
            dtype=None if self.dtype is None else parse_dtype(self.dtype),
            file=None if self.file is None else _path(self.file),
            format=parse_format("format", self.format),
            packed=flag("packed", self.packed),
        )

    def _set(self, **fields: Any) -> None:
        for name, value in fields.items():
            object.__setattr__(self, name, value)

    @functools.cached_property
    def axes(self) -> tuple[Size, ...]:
        return () if self.shape is None or self.shape is ... else parse_axes(self.shape)

    def _tensor(self, name: str, path: str, sizes: Sizes, guard: int = 0) -> Tensor:
        return Tensor(name, path, self.dtype, self.axes, sizes, self.format, self.packed, guard)


@dataclasses.dataclass(frozen=True)
class In(_Declared):
    """An input of an op.

    Args:
        shape: "T H/2", or a tuple of integers and such sizes. A scalar is `()`, and a size may be
            0. `None` is an absent input: it has no file, and the function gets None for it. It
            may be left out if there are `values`.
        dtype: any of NumPy's and ml_dtypes's but the complex ones, or a name such as "fp16".
        range: `(low, high)`, both included, and narrowed to what the dtype holds. Equal ends give
            a constant, even if infinite or NaN. Otherwise such an end stands for the dtype's
            limit, and appears once itself.
        include: values that must all appear in the data.
        values: the input itself, in place of random data; or a function that makes it. That
            function may name as parameters any sizes and options, `shape`, `dtype`, `seed`, and
            `rng`, a seeded NumPy generator. Bytes, as of a struct, are read as `dtype`.
        optional: a case may leave the input out.
        file: its path in the case's folder, by default `input/NAME.bin`.
        format: "ND", or one of the cube's: "NZ", "ZZ", "ZN" or "NN". The function sees ND.
        packed: the function gets a four-bit type as it is stored, two to a uint8.
    """

    shape: Any = ...
    dtype: Any = None
    _: dataclasses.KW_ONLY
    range: Any = None
    include: Sequence[float] = ()
    values: Any = None
    optional: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        listed = items("include", self.include, r"\s*,\s*", r"\s+")
        self._set(
            range=parse_range("range", self.range),
            include=tuple(number("include", each) for each in listed),
            optional=flag("optional", self.optional) or self.shape is None,
        )
        if self.values is not None and (self.range or self.include):
            raise ValueError("an input with values takes neither range nor include")
        if self.values is None and self.shape is not None and (self.shape is ... or not self.dtype):
            raise ValueError("an input needs a shape and a dtype, or else values")

    def tensor(self, name: str, sizes: Sizes) -> Tensor:
        return self._tensor(name, self.path(name), sizes)

    def path(self, name: str) -> str:
        return self.file or f"input/{name}.bin"


@dataclasses.dataclass(frozen=True)
class Out(_Declared):
    """An output of an op. `shape`, `dtype`, `format` and `packed` are as for `In`.

    An output whose shape is `None`, or has no elements, is not judged and has no files.

    Args:
        rule: how `compare` judges it. The default is "tolerance" if `rtol` or `atol` is given,
            and else "matmul" for floats and "exact" for integers.
        rtol, atol: an element may be off by `atol + rtol * abs(golden)`.
        share: the share of the elements, below 1, that may lie outside that tolerance.
        file: where the kernel writes it, by default `output/NAME.bin`.
        golden: where the golden goes, by default `output/golden_NAME.bin`.
        guard: zeros after the golden, which show up a kernel that writes past its end.
        tile, core: rows and columns of the kernel's tiles and of a core's share, for the diagnosis.
        scales: for FP4 codes, the name of the output that holds their block scales.
        judged: False for a golden that the kernel does not write.
    """

    _: dataclasses.KW_ONLY
    rule: str | None = None
    rtol: float | None = None
    atol: float | None = None
    share: float | None = None
    golden: str | None = None
    guard: int = 0
    tile: Shape | None = None
    core: Shape | None = None
    scales: str | None = None
    judged: bool = True

    def __post_init__(self) -> None:
        super().__post_init__()
        named = {"rtol": self.rtol, "atol": self.atol, "share": self.share}
        given = tolerances(**{k: float(number(k, v)) for k, v in named.items() if v is not None})
        rule = self.rule or ("tolerance" if given else None)
        rule = rule and one_of("rule", rule, RULES)
        if bool(given) != (rule == "tolerance"):
            raise ValueError("the rule tolerance, and no other, takes rtol, atol and share")
        if self.shape is not None and self.dtype is None:
            raise ValueError("an output needs a dtype")
        if whole("guard", self.guard, 0) and (
            self.format != "ND" or self.dtype.kind == "b" or bit_width(self.dtype) == 4
        ):
            raise ValueError("a guard needs the format ND, and numbers of a byte or more")
        self._set(rule=rule, golden=self.golden and _path(self.golden), **given)

    def tensor(self, name: str, sizes: Sizes) -> Tensor:
        """The golden."""
        return self._tensor(name, self.golden or f"output/golden_{name}.bin", sizes, self.guard)

    def output(self, golden: Tensor) -> Output:
        name, rule = golden.name, self.rule or _default_rule(golden.dtype)
        if not RULES[rule].suits(golden.dtype):
            raise ValueError(f"{name}: the rule {rule} does not apply to {golden.dtype}")
        limits = {key: v for key in ("rtol", "atol", "share") if (v := getattr(self, key))}
        path, blocks = self.file or f"output/{name}.bin", {"tile": self.tile, "core": self.core}
        more: dict[str, Any] = {key: parse_block(key, sizes) for key, sizes in blocks.items()}
        return Output(name, path, golden.path, rule, scales=self.scales, **limits, **more)


def parse_format(argument: str, name: Any) -> str:
    plain = str(getattr(name, "name", name)).strip().upper().removeprefix("FRACTAL_")
    return one_of(argument, plain, FORMATS)


def _default_rule(dtype: np.dtype) -> str:
    return "matmul" if is_float(dtype) and RULES["matmul"].suits(dtype) else "exact"


def _path(file: Any) -> str:
    path = PurePosixPath(inside(str(file)).replace("\\", "/"))
    if path.parts[0].lower() in (MANIFEST, STAGING):
        raise ValueError(f"the name {file} is taken: every case has a file of its own there")
    return str(path)
