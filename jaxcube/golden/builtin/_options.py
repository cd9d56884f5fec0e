"""The options that several built-in ops share, and the choice of a chip."""

import os
from collections.abc import Callable
from typing import Annotated, Any

from jaxcube.core.errors import UnsupportedError
from jaxcube.golden._arguments import Bounds
from jaxcube.golden.declaring._op import Option
from jaxcube.tiling import PlatformInfo
lazy from jaxcube.devices import Ascend, Xla

GOLDEN = "output/golden.bin"
OUTPUT = "output/output.bin"
TILING = "input/input_tiling.bin"

Chip = str | os.PathLike[str] | PlatformInfo | None  # a name, an .ini file, or the figures

Dtype = Annotated[Any, Option("Of the inputs, in any usual spelling: float16, fp16, half.")]
Range = Annotated[Bounds | None, Option("Bounds of the random inputs.", "LOW,HIGH")]
Soc = Annotated[Chip, Option("A chip such as 910B2, or its .ini file; by default one with the op.")]
FullScale = Annotated[
    bool, Option("Use all of the scale, as the vector core does; the cube keeps 10 mantissa bits.")
]
M = Annotated[int, Option("Rows of the result.", aliases=("-m",))]
N = Annotated[int, Option("Columns of the result.", aliases=("-n",))]
K = Annotated[int, Option("Length of each sum.", aliases=("-k",))]
TransposeA = Annotated[bool, Option("A is stored as K x M.", aliases=("--trans-a",))]
TransposeB = Annotated[bool, Option("B is stored as N x K.", aliases=("--trans-b",))]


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
