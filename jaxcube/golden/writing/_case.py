"""A job for `write`: the files of one op, and the steps that fill them."""

import dataclasses
import logging
import os
import shlex
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from jaxcube.core.errors import UnsupportedError
from jaxcube.core.integers import ceil_div
from jaxcube.devices import Ascend, PlatformInfo, Xla
from jaxcube.golden.files._manifest import Output
from jaxcube.golden.files._storage import Layout, RawFile
from jaxcube.golden.writing._tensor import Tensor

Source = Callable[[int, int], np.ndarray]  # the stored units from start to stop
Files = Mapping[str, RawFile]
Chip = str | os.PathLike[str] | PlatformInfo | None  # a name, an .ini file, or the figures

GOLDEN = "output/golden.bin"
OUTPUT = "output/output.bin"
TILING = "input/input_tiling.bin"

remarks = logging.getLogger("jaxcube.golden")  # what the user should know about a case


@dataclasses.dataclass(frozen=True)
class Input:
    path: str
    layout: Layout
    source: Source
    origin: Path | None = None  # the user's file, if it comes from one
    basis: Path | None = None  # the user's tiling file, if this one is made anew from it
    tensor: Tensor | None = None
    in_c_order: bool = False  # whether `source` gives the tensor before it is cut into fractals


def constant(path: str, array: np.ndarray, **sources: Any) -> Input:
    flat = array.reshape(-1)
    layout = Layout(array.dtype, array.shape)
    return Input(path, layout, lambda start, stop: flat[start:stop], **sources)


class Results(NamedTuple):
    """How many elements of the first golden are computed, and what to try if all overflow."""

    size: int
    remedy: str


@dataclasses.dataclass(frozen=True)
class Case:
    """`step(files, number)` reads its part of the inputs, and writes its part of the goldens.

    Steps are independent, and depend on no count of devices or processes. Files start as zeros.
    """

    op: str
    options: dict[str, Any]
    inputs: list[Input]
    goldens: dict[str, Layout]
    outputs: tuple[Output, ...]
    steps: int
    step: Callable[[Files, int], None]
    launch: dict[str, int] = dataclasses.field(default_factory=dict)
    results: Results | None = None  # for the ops that can overflow or underflow
    check: Callable[[Files], None] | None = None  # runs once the inputs are written
    own_command: str | None = None

    def __post_init__(self) -> None:
        for name, value in self.options.items():
            if isinstance(value, np.generic):  # which JSON cannot hold
                self.options[name] = value.item()
        if self.options.get("data") == "exact":
            exact = (dataclasses.replace(each, rule="exact", rtol=0.0) for each in self.outputs)
            object.__setattr__(self, "outputs", tuple(exact))

    @property
    def command(self) -> str:
        return self.own_command or shlex.join(["jaxcube", "golden", self.op, *flags(self.options)])


def flags(options: Mapping[str, Any]) -> list[str]:
    words = []
    for name, value in options.items():
        if value is not None and value is not False:
            words.append("--" + name.replace("_", "-"))
            if value is not True:
                words.append(",".join(map(str, value)) if isinstance(value, tuple) else str(value))
    return words


def choose_chip(soc: Chip, check: Callable[[Xla], object], defaults: tuple[str, ...]) -> Ascend:
    """`soc`, or the first default, whose refusals let `check` trace the op."""
    refusals = []
    given: Any = PlatformInfo.from_ini(path) if (path := _ini_file(soc)) else soc
    for each in defaults if soc is None else [given]:
        chip = Ascend(each)
        try:
            check(Xla(like=chip))
        except UnsupportedError as refusal:
            refusals.append(refusal)
        else:
            return chip
    raise refusals[0]


def soc_option(soc: Chip, chip: Ascend) -> dict[str, str]:
    """What the manifest's command needs to find the same chip again."""
    return {"soc": _ini_file(soc) or chip.platform.soc_version}


def _ini_file(soc: Chip) -> str | None:
    return str(soc) if str(soc).lower().endswith(".ini") else None


def even_step(total: int, most: int) -> int:
    """The size of equal pieces of `total`, so that little is wasted in padding the last."""
    return ceil_div(total, ceil_div(total, max(most, 1)))


def padded(array: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """`array` with zeros up to `shape`: with one shape for all steps, one compilation serves."""
    if array.shape == shape:
        return array
    whole = np.zeros(shape, array.dtype)
    whole[tuple(map(slice, array.shape))] = array
    return whole
