"""A chip as the tiling functions see it: by name, from the vendor's .ini file, or by hand."""

import configparser
import dataclasses
import functools
import os
import textwrap
from typing import Any, Self

import numpy as np

from jaxcube.core.arguments import one_of
from jaxcube.core.dtypes import parse_dtype
from jaxcube.core.integers import INT32_MAX, integer
from jaxcube.tiling._chips import (
    CHIPS,
    CUBE_RATES,
    HF32_MANTISSA_BITS,
    TYPICAL_CHIP,
    family_of,
    find_chip,
    known_chip,
    likely_family,
)
from jaxcube.tiling._disk import reading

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
        family = one_of("family", self.family or likely_family(name), TYPICAL_CHIP)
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
    def of(chip: "Chip") -> "PlatformInfo":
        """The chip that a name, the path of an `.ini` file or a PlatformInfo stands for."""
        if isinstance(chip, PlatformInfo):
            return chip
        if isinstance(chip, str) and not chip.lower().endswith(".ini"):
            return _named(chip)
        if isinstance(chip, str | os.PathLike):
            return PlatformInfo.from_ini(chip)
        raise TypeError(f"platform must be a name, an .ini file or a PlatformInfo, got {chip!r}")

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
            return cls(**_ini_fields(raw))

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


Chip = str | os.PathLike[str] | PlatformInfo


@functools.cache
def _named(name: str) -> PlatformInfo:
    chip = known_chip(name)
    return PlatformInfo(chip, **CHIPS[chip])


def _ini_fields(raw: bytes) -> dict[str, Any]:
    """The arguments of a PlatformInfo. What the file leaves out is None."""
    ini = _parse_ini(raw)

    def text(section: str, key: str, required: bool = False) -> str:
        value = (ini.get(section, key, fallback="") or "").strip("\"'")
        if required and not value:
            raise ValueError(f"the key {key} is missing from the section [{section}]")
        return value

    def number(section: str, key: str, required: bool = False) -> int | None:
        value = text(section, key, required)
        if value and not value.isdecimal():
            raise ValueError(f"{key} in [{section}] must be a whole number, got {value!r}")
        return int(value) if value else None

    name = text("version", "SoC_version", required=True)
    # The short name settles the family: the full name "Ascend910B" is a first-generation chip.
    short_name = text("version", "Short_SoC_version", required=not find_chip(name))
    family = family_of(short_name or name)
    if family is None:
        raise ValueError(
            f"Short_SoC_version {short_name!r} is not a family that jaxcube models: "
            "910, 910B, 910_93, 310P, 310B or 950"
        )
    split = text("SoCInfo", "core_type_list").replace(" ", "") == "CubeCore,VectorCore"
    cubes, vectors = ("cube_core_cnt", "vector_core_cnt") if split else ("ai_core_cnt",) * 2
    fields = {
        "soc_version": name,
        "family": family,
        "reserved_size": CHIPS[TYPICAL_CHIP[family]]["reserved_size"],
        "cube_cores": number("SoCInfo", cubes, required=True),
        "vector_cores": number("SoCInfo", vectors, required=True),
        "l2_size": number("SoCInfo", "l2_size"),
        "clock_mhz": number("AICoreSpec", "cube_freq"),
        "bt_size": number("AICoreSpec", "bt_size"),
        "fixpipe_size": number("AICoreSpec", "fb0_size"),
    }
    for key in ("l1_size", "l0_a_size", "l0_b_size", "l0_c_size", "ub_size"):
        fields[key.replace("l0_", "l0")] = number("AICoreSpec", key, required=True)
    # The 910B's files give twice the L1 to L0 rates that its documentation and timings show.
    to_l0 = () if family == "910B" else ("l1_to_l0_a_rate", "l1_to_l0_b_rate")
    for key in ("l2_read_rate", "l2_write_rate", "ddr_rate", *to_l0):
        fields[key.replace("l0_", "l0")] = number("AICoreMemoryRates", key)
    return fields


def _parse_ini(raw: bytes) -> configparser.ConfigParser:
    ini = configparser.ConfigParser(
        interpolation=None, strict=False, allow_no_value=True, inline_comment_prefixes=("#", ";")
    )
    # Keys and values are ASCII, whatever the comments are in. An indented line is one of its own,
    # where the parser would add it to the value above.
    lines = raw.decode("utf-8-sig", errors="replace").splitlines()
    try:
        ini.read_file((" ".join(line.split()) for line in lines), source=".ini")
    except configparser.Error as error:
        raise ValueError(textwrap.shorten(str(error), 200)) from None
    return ini
