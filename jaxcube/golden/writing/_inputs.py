"""Where a case's inputs come from: Philox and a seed, or the user's own files."""

import dataclasses
import os
from collections.abc import Callable, Sequence
from pathlib import Path, PurePosixPath
from typing import Any, Self

import numpy as np

from jaxcube.core.arguments import flag
from jaxcube.core.integers import ceil_div
from jaxcube.golden._arguments import one_of, whole
from jaxcube.golden.files._manifest import size_flaw
from jaxcube.golden.files._npy import open_npy
from jaxcube.golden.files._storage import Elements, InMemory, Layout, RawFile, is_float, pack, wide
from jaxcube.golden.writing._brought import earlier_case
from jaxcube.golden.writing._job import Input, Source
from jaxcube.golden.writing._tensor import Tensor
from jaxcube.golden.writing.data._edges import Plant, planted
from jaxcube.golden.writing.data._random import Distribution, drawn

DATA = ("random", "exact", "edge")


@dataclasses.dataclass(frozen=True)
class Drawn:
    """Values from the seed. `edges` and `exact` change them, each for its own kind of data."""

    distribution: Distribution
    edges: Plant | None = None
    exact: Callable[[Source], Source] | None = None
    always: Plant | None = None


@dataclasses.dataclass(frozen=True)
class Made:
    """Values that a built-in op has worked out, perhaps from a file of the user's. See `Input`."""

    values: np.ndarray | Source
    origin: Path | None = None
    basis: Path | None = None
    struct: np.void | None = None


@dataclasses.dataclass(frozen=True)
class Given:
    """Values that the user passed for one case. The manifest's command has those `listed`."""

    values: np.ndarray
    listed: bool


@dataclasses.dataclass(frozen=True)
class Supply:
    seed: int = 0
    data: str = "random"
    folder: Path | None = None
    allow_subnormal: bool = False
    allow_non_finite: bool = False

    @classmethod
    def of(
        cls,
        seed: int,
        data: str,
        folder: str | os.PathLike[str] | None,
        allow_non_finite: bool,
        allow_subnormal: bool,
        ranges: Sequence[Any] = (),
    ) -> Self:
        data = one_of("data", data, DATA)
        ranged = any(each is not None for each in ranges)
        if folder is not None and not Path(folder).is_dir():
            raise ValueError(f"inputs must be a folder, and {folder} is not one")
        if folder is not None and (data != "random" or ranged):
            raise ValueError("inputs are used as they are: leave out data and range")
        if data == "exact" and ranged:
            raise ValueError("exact data has ranges of its own: leave out range")
        return cls(
            whole("seed", seed, 0, 2**64 - 1),
            data,
            None if folder is None else Path(folder),
            flag("allow_subnormal", allow_subnormal),
            flag("allow_non_finite", allow_non_finite),
        )

    @property
    def options(self) -> dict[str, Any]:
        allowed = {n: True for n in ("allow_subnormal", "allow_non_finite") if getattr(self, n)}
        if self.folder:
            return {"inputs": str(self.folder)} | allowed
        return {"data": self.data, "seed": self.seed} | allowed

    def earlier(self, option: str, default: Any = None) -> Any:
        """That option of the case that the user's files belong to, if they have a manifest."""
        case = earlier_case(self.folder) if self.folder else None
        return case.options.get(option, default) if case else default

    def draw(self, number: int, tensor: Tensor, values: Drawn) -> Input:
        """From the Philox stream `number`."""
        source = drawn(tensor.plain, values.distribution, self.seed, number)
        for plant in filter(None, (values.edges if self.data == "edge" else None, values.always)):
            source = planted(source, plant, tensor.plain)
        if values.exact and self.data == "exact":
            source = values.exact(source)
        return Input(tensor, source)

    def users_own(self, tensor: Tensor) -> Input:
        """A raw file is as the kernel reads it, and an .npy file may be in C order instead."""
        origin = self.require(tensor.name, tensor.path)
        plain = self.shape_of(tensor.name, tensor.path, tensor.dtype) == tensor.shape
        source = _users_source(origin, tensor.plain if plain else tensor.layout)
        return Input(tensor, source, as_stored=not plain, origin=origin, given=True)

    def read(self, name: str, path: str, dtype: np.dtype, count: int) -> np.ndarray:
        """A small file of the user's, whole."""
        return _users_source(self.require(name, path), Layout(dtype, (count,)))(0, count)

    def find(self, name: str, path: str) -> Path | None:
        if not self.folder:
            return None
        places = (self.folder / each for each in _file_names(name, path))
        return next((place for place in places if place.is_file()), None)

    def require(self, name: str, path: str) -> Path:
        if found := self.find(name, path):
            return found
        names = ", ".join(_file_names(name, path))
        raise ValueError(f"the input {name} is missing from {self.folder}: looked for {names}")

    def shape_of(self, name: str, path: str, dtype: np.dtype) -> tuple[int, ...] | None:
        """The shape of the user's file, which is flat unless that is an .npy file."""
        if not self.folder:
            return None
        origin = self.require(name, path)
        if origin.suffix == ".npy":
            return open_npy(origin, dtype).layout.shape
        return (origin.stat().st_size // dtype.itemsize,)


def _file_names(name: str, path: str) -> list[str]:
    """In order of preference; the user's own names come before those that a run writes."""
    place = PurePosixPath(path)
    as_npy = (str(place.with_suffix(".npy")), f"{place.stem}.npy")
    return list(dict.fromkeys([f"{name}.npy", f"{name}.bin", *as_npy, path, place.name]))


def _users_source(origin: Path, layout: Layout) -> Source:
    if origin.suffix != ".npy":
        if flaw := size_flaw(origin, layout):
            raise ValueError(flaw)
        return RawFile(origin, layout).read
    return _array_source(origin, open_npy(origin, layout.dtype), layout)


def given_input(tensor: Tensor, values: np.ndarray) -> Input:
    """Values from Python. One value fills the tensor, and floats are rounded to its dtype."""
    if is_float(tensor.dtype) and values.dtype != tensor.dtype and values.dtype != np.uint8:
        rounded = wide(values).astype(tensor.dtype)
        values = rounded if np.array_equal(np.isfinite(rounded), np.isfinite(values)) else values
    held = InMemory(values if values.ndim else np.broadcast_to(values, tensor.plain.shape))
    source = _array_source(f"the value of {tensor.name}", held, tensor.plain)
    return Input(tensor, source)


def _array_source(origin: Path | str, held: Elements, layout: Layout) -> Source:
    own = held.layout
    if layout.packed and own.dtype.kind in "iu" and own.dtype.itemsize == 1:
        unpacked = own.shape == layout.shape and own.dtype != np.uint8  # one column reads both ways
        if own.shape in (layout.stored_shape, (layout.units,)) and not unpacked:
            return lambda start, stop: held.elements(start, stop).view(np.uint8)
    flat = len(own.shape) < 2 or len(layout.shape) < 2
    if own.shape != layout.shape and not (flat and own.size == layout.size):
        raise ValueError(f"{origin} has the shape {list(own.shape)}, expected {list(layout.shape)}")
    if layout.packed:
        return _packing(origin, held, layout)
    return lambda start, stop: _converted(origin, held.elements(start, stop), layout.dtype)


def _packing(origin: Path | str, held: Elements, layout: Layout) -> Source:
    width, pitch = layout.shape[-1], layout.stored_shape[-1]

    def source(start: int, stop: int) -> np.ndarray:
        first, last = start // pitch, ceil_div(stop, pitch)
        codes = _converted(origin, held.elements(first * width, last * width), layout.dtype)
        packed = pack(codes.reshape(-1, width)).reshape(-1)
        return packed[start - first * pitch : stop - first * pitch]

    return source


def _converted(origin: Path | str, values: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """`values` as `dtype`, if that changes none of them."""
    if values.dtype == dtype:
        return values
    cast = (wide(values) if is_float(dtype) or is_float(values.dtype) else values).astype(dtype)
    before, after = wide(values), wide(cast)
    if (changed := (before != after) & ~(np.isnan(before) & np.isnan(after))).any():
        raise ValueError(
            f"{origin} holds the {values.dtype} value {values[changed][0]}, which {dtype} cannot "
            f"hold: save it as {dtype}"
        )
    return cast
