"""A chip as the tiling functions see it: by name, from the vendor's .ini file, or by hand."""

import configparser
import dataclasses
import os
import re
from pathlib import Path
from typing import Any, Self

import numpy as np

from jaxcube.core.dtypes import parse_dtype
from jaxcube.core.integers import INT32_MAX, integer
from jaxcube.tiling._chips import CHIPS, CUBE_RATES, HF32_MANTISSA_BITS, TYPICAL_CHIP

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
        if not isinstance(name, str) or not name.strip():
            raise TypeError(f"soc_version must be a name such as 'Ascend910B2', got {name!r}")
        family = self.family or _family_of(name) or "910B"
        if family not in TYPICAL_CHIP:
            raise ValueError(f"family must be one of {', '.join(TYPICAL_CHIP)}; got {family!r}")
        chip = CHIPS[_SPELLINGS.get(_spelling(name), TYPICAL_CHIP[family])]
        object.__setattr__(self, "soc_version", name)
        object.__setattr__(self, "family", family)
        for field in sorted(chip.keys() - {"family"}):
            value = getattr(self, field)
            if value is None and hasattr(PlatformInfo, field):  # one with a default
                value = chip[field]
            low = 0 if field in _MAY_BE_ZERO else 1
            high = _MOST_CORES if field.endswith("cores") else INT32_MAX
            object.__setattr__(self, field, integer(field, value, low, high))

    @staticmethod
    def names() -> tuple[str, ...]:
        """The chips that `named` knows."""
        return tuple(CHIPS)

    @classmethod
    def named(cls, name: str) -> Self:
        """The chip called `name`, in any case, with or without "Ascend": "910B2", "ascend950"."""
        if not isinstance(name, str):
            raise TypeError(f"a chip's name must be a string such as '910B2', got {name!r}")
        spelling = _spelling(name)
        if spelling in _SPELLINGS:
            return cls(_SPELLINGS[spelling], **CHIPS[_SPELLINGS[spelling]])
        if alike := [chip for chip in CHIPS if spelling and _spelling(chip).startswith(spelling)]:
            raise ValueError(f"the chip name {name!r} is ambiguous: say {_listed(alike)}")
        raise ValueError(f"unknown chip {name!r}: say {_listed(list(CHIPS))}")

    @classmethod
    def from_ini(cls, path: str | os.PathLike[str]) -> Self:
        """Read one of the `platform_config/*.ini` files that CANN installs."""
        ini = configparser.ConfigParser(
            interpolation=None, strict=False, allow_no_value=True, inline_comment_prefixes="#;"
        )
        try:
            ini.read_string(Path(path).read_text(encoding="utf-8-sig"), source=str(path))
            return cls(**_read_fields(ini))
        except (configparser.Error, ValueError) as error:
            raise ValueError(f"{path}: {' '.join(str(error).split())}") from None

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


def _spelling(name: str) -> str:
    return re.sub(r"[\s_-]", "", name.lower()).removeprefix("ascend")


_SPELLINGS = {_spelling(name): name for name in CHIPS} | {"91095": "Ascend950"}


def _listed(chips: list[str]) -> str:
    return "one of " + ", ".join(chip.removeprefix("Ascend") for chip in chips)


def _family_of(name: str) -> str | None:
    """The family of a chip's name, or of a short name, in which plain "910B" is the family."""
    spelling = _spelling(name)
    if spelling in _SPELLINGS:
        return CHIPS[_SPELLINGS[spelling]]["family"]
    prefixes = {"91095": "950", "91093": "910B"} | {
        family.lower(): family for family in ("950", "910B", "910", "310P", "310B")
    }
    return next((family for text, family in prefixes.items() if spelling.startswith(text)), None)


def _read_fields(ini: configparser.ConfigParser) -> dict[str, Any]:
    def text(section: str, key: str, required: bool = True) -> str:
        value = ini.get(section, key, fallback="") or ""
        if required and not value:
            raise ValueError(f"the key {key} is missing from the section [{section}]")
        return value

    def number(section: str, key: str, required: bool = True) -> int | None:
        value = text(section, key, required)
        if value and not value.isdecimal():
            raise ValueError(f"{key} in [{section}] must be a whole number, got {value!r}")
        return int(value) if value else None

    name = text("version", "SoC_version")
    # The short name settles the family: the full name "Ascend910B" is a first-generation chip.
    short_name = text("version", "Short_SoC_version", required=_spelling(name) not in _SPELLINGS)
    family = _family_of(short_name or name)
    if family is None:
        raise ValueError(f"Short_SoC_version {short_name!r} is not in {', '.join(TYPICAL_CHIP)}")
    core_types = text("SoCInfo", "core_type_list", required=False).replace(" ", "")
    split = core_types == "CubeCore,VectorCore"
    # The 910B files give twice the L1 to L0 rates that the documentation and timings show.
    trusted_rates = ("l2_read_rate", "l2_write_rate", "ddr_rate") + (
        () if family == "910B" else ("l1_to_l0_a_rate", "l1_to_l0_b_rate")
    )
    return {
        "soc_version": name,
        "family": family,
        "cube_cores": number("SoCInfo", "cube_core_cnt" if split else "ai_core_cnt"),
        "vector_cores": number("SoCInfo", "vector_core_cnt" if split else "ai_core_cnt"),
        "l2_size": number("SoCInfo", "l2_size", required=False),
        "clock_mhz": number("AICoreSpec", "cube_freq", required=False),
        "bt_size": number("AICoreSpec", "bt_size", required=False),
        "fixpipe_size": number("AICoreSpec", "fb0_size", required=False),
        "reserved_size": CHIPS[TYPICAL_CHIP[family]]["reserved_size"],
        **{
            key.replace("l0_", "l0"): number("AICoreSpec", key)
            for key in ("l1_size", "l0_a_size", "l0_b_size", "l0_c_size", "ub_size")
        },
        **{
            key.replace("l0_", "l0"): number("AICoreMemoryRates", key, required=False)
            for key in trusted_rates
        },
    }
