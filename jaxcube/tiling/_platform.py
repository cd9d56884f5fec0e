"""A chip as the tiling functions see it: by name, from the vendor's .ini file, or by hand."""

import dataclasses
import functools
import os
from typing import Any, Self

import numpy as np

from jaxcube.core.dtypes import parse_dtype
from jaxcube.core.integers import INT32_MAX, integer
from jaxcube.tiling._chips import (
    CHIPS,
    CUBE_RATES,
    HF32_MANTISSA_BITS,
    TYPICAL_CHIP,
    chips_starting_with,
    find_chip,
    likely_family,
)
from jaxcube.tiling._disk import reading
from jaxcube.tiling._ini import platform_fields

_LIKE_THE_CHIP: Any = None
_MOST_CORES = 1024
_MAY_BE_ZERO = ("bt_size", "fixpipe_size", "reserved_size", "l2_size", "vector_cores")


@dataclasses.dataclass(frozen=True)
class PlatformInfo:
    """One chip. Sizes are physical bytes per core; rates are bytes per cycle and core.

    Only the name and the five sizes are required. The rest default to the figures of the chip of
    that name, or of a typical chip of its family (a 910B2 for a name of your own), except
    `reserved_size`, which defaults to 0 so that hand-made sizes are used as given.

    `family` is "910", "310P", "310B", "910B" (which includes 910_93) or "950". `reserved_size`
    bytes of L1 and of UB are kept back for messages between cores. `bt_size` is the bias table.
    `l2_size` is shared by all cores. Where cube and vector units share a core, the counts agree.
    """

    soc_version: str
    l1_size: int
    l0a_size: int
    l0b_size: int
    l0c_size: int
    ub_size: int
    _: dataclasses.KW_ONLY
    family: str = _LIKE_THE_CHIP
    cube_cores: int = _LIKE_THE_CHIP
    vector_cores: int = _LIKE_THE_CHIP
    bt_size: int = _LIKE_THE_CHIP
    fixpipe_size: int = _LIKE_THE_CHIP
    reserved_size: int = 0
    l2_size: int = _LIKE_THE_CHIP
    clock_mhz: int = _LIKE_THE_CHIP
    l1_to_l0a_rate: int = _LIKE_THE_CHIP
    l1_to_l0b_rate: int = _LIKE_THE_CHIP
    l2_read_rate: int = _LIKE_THE_CHIP
    l2_write_rate: int = _LIKE_THE_CHIP
    ddr_rate: int = _LIKE_THE_CHIP

    def __post_init__(self) -> None:
        name = getattr(self.soc_version, "name", self.soc_version)  # a SocVersion is welcome
        if not isinstance(name, str) or not name.strip() or not name.isprintable():
            raise TypeError(f"soc_version must be a name such as 'Ascend910B2', got {name!r}")
        family = str(self.family or likely_family(name))
        if family not in TYPICAL_CHIP:
            raise ValueError(f"family must be one of {', '.join(TYPICAL_CHIP)}; got {family!r}")
        chip = CHIPS[find_chip(name) or TYPICAL_CHIP[family]]
        object.__setattr__(self, "soc_version", name)
        object.__setattr__(self, "family", family)
        for field in sorted(chip.keys() - {"family"}):
            value = getattr(self, field)
            if value is _LIKE_THE_CHIP and hasattr(PlatformInfo, field):  # one with a default
                value = chip[field]
            low = 0 if field in _MAY_BE_ZERO else 1
            high = _MOST_CORES if field.endswith("cores") else INT32_MAX
            object.__setattr__(self, field, integer(field, value, low, high))

    @staticmethod
    def names() -> tuple[str, ...]:
        """The chips that `named` knows."""
        return tuple(CHIPS)

    @staticmethod
    def named(name: str) -> "PlatformInfo":
        """The chip called `name`, in any case, with or without "Ascend": "910B2", "ascend950"."""
        if not isinstance(name, str):
            raise TypeError(f"a chip's name must be a string such as '910B2', got {name!r}")
        return _named(name)

    @classmethod
    def from_ini(cls, path: str | os.PathLike[str]) -> Self:
        """Read one of the `platform_config/*.ini` files that CANN installs."""
        with reading(path) as raw:
            return cls(**platform_fields(raw))

    @property
    def usable_l1_size(self) -> int:
        return max(self.l1_size - self.reserved_size, 0)

    @property
    def usable_ub_size(self) -> int:
        return max(self.ub_size - self.reserved_size, 0)

    @property
    def matmul_dtypes(self) -> tuple[np.dtype, ...]:
        """The input types of the cube."""
        return tuple(map(parse_dtype, CUBE_RATES[self.family]))

    @property
    def hf32_mantissa_bits(self) -> int | None:
        """Mantissa bits that HF32 keeps of a float32, or None where the chip has no HF32."""
        return HF32_MANTISSA_BITS.get(self.family)


def as_platform(platform: PlatformInfo | str) -> PlatformInfo:
    if isinstance(platform, PlatformInfo):
        return platform
    if isinstance(platform, str):
        return PlatformInfo.named(platform)
    raise TypeError(f"platform must be a PlatformInfo or a chip's name, got {platform!r}")


@functools.cache
def _named(name: str) -> PlatformInfo:
    if chip := find_chip(name):
        return PlatformInfo(chip, **CHIPS[chip])
    alike = chips_starting_with(name)
    fault = f"the chip name {name!r} is ambiguous" if alike else f"unknown chip {name!r}"
    choices = ", ".join(chip.removeprefix("Ascend") for chip in alike or CHIPS)
    raise ValueError(f"{fault}: say one of {choices}")
