"""The name and the figures of each chip.

Sizes, counts and clocks are those of the `platform_config/*.ini` files of CANN 8.1.RC1. The cube
rates, and the L1 to L0 rates of the 910B family, are from the Ascend C documentation.
"""

import re
from typing import Any

KIB, MIB = 2**10, 2**20

# Multiply-adds per cycle and core. The keys are the input types that the family's cube takes.
# The float32 rate of the 310B is unpublished; the 910B's stands in for it.
_HALF_AND_INT8 = {"float16": 4096, "int8": 8192}
CUBE_RATES = {
    "910": _HALF_AND_INT8,
    "310P": _HALF_AND_INT8,
    "310B": _HALF_AND_INT8 | {"bfloat16": 4096, "float32": 1024},
    "910B": _HALF_AND_INT8 | {"bfloat16": 4096, "float32": 1024, "int4": 16384},
    "950": _HALF_AND_INT8
    | {"bfloat16": 4096, "float32": 256, "float8_e4m3fn": 8192, "float8_e5m2": 8192},
}
HF32_RATE = 2048
HF32_MANTISSA_BITS = {"910B": 11, "950": 10}

OLDEST_FAMILIES = ("910", "310P")  # with no fixpipe, no bias table and no bfloat16
CONVERTS_IN_UB = (*OLDEST_FAMILIES, "310B")  # between ND and the cube's formats

_COLUMNS = (
    *("family", "l1_size", "l0c_size", "ub_size", "bt_size", "fixpipe_size", "reserved_size"),
    *("l1_to_l0a_rate", "l1_to_l0b_rate", "l2_read_rate", "l2_write_rate", "ddr_rate"),
)
_FAMILY_ROWS = (
    ("910", 1024 * KIB, 256 * KIB, 256 * KIB, 0, 0, 0, 512, 256, 110, 86, 32),
    ("310P", 1024 * KIB, 256 * KIB, 256 * KIB, 0, 0, 0, 512, 256, 114, 114, 17),
    ("310B", 1024 * KIB, 128 * KIB, 248 * KIB, 1 * KIB, 2 * KIB, 0, 512, 256, 256, 128, 17),
    ("910B", 512 * KIB, 128 * KIB, 192 * KIB, 1 * KIB, 2 * KIB, 256, 256, 128, 110, 86, 32),
    ("950", 512 * KIB, 256 * KIB, 248 * KIB, 4 * KIB, 4 * KIB, 0, 256, 256, 100, 100, 31),
)
_FAMILIES = {row[0]: dict(zip(_COLUMNS, row, strict=True)) for row in _FAMILY_ROWS}


def _chip(family: str, cube: int, vector: int, mhz: int, l2_mib: int) -> dict[str, Any]:
    own = {"cube_cores": cube, "vector_cores": vector, "clock_mhz": mhz, "l2_size": l2_mib * MIB}
    return _FAMILIES[family] | own | {"l0a_size": 64 * KIB, "l0b_size": 64 * KIB}


CHIPS = {
    "Ascend910A": _chip("910", 32, 32, 1000, 32),
    "Ascend910B-gen1": _chip("910", 30, 30, 900, 32),  # the vendor's plain "Ascend910B"
    "Ascend910ProA": _chip("910", 32, 32, 1100, 32),
    "Ascend910ProB": _chip("910", 30, 30, 1150, 32),
    "Ascend910PremiumA": _chip("910", 32, 32, 1220, 32),
    "Ascend310P1": _chip("310P", 10, 10, 1060, 16),
    "Ascend310P3": _chip("310P", 8, 8, 1060, 16),
    "Ascend310P5": _chip("310P", 8, 8, 800, 16),
    "Ascend310P7": _chip("310P", 8, 8, 550, 16),
    "Ascend310B1": _chip("310B", 1, 1, 1224, 4),
    "Ascend310B2": _chip("310B", 1, 1, 1224, 4),
    "Ascend310B3": _chip("310B", 1, 1, 1224, 4),
    "Ascend310B4": _chip("310B", 1, 1, 500, 4) | {"ddr_rate": 8},
    "Ascend910B1": _chip("910B", 24, 48, 1850, 192),
    "Ascend910B2": _chip("910B", 24, 48, 1800, 192),
    "Ascend910B2C": _chip("910B", 24, 48, 1800, 192),
    "Ascend910B3": _chip("910B", 20, 40, 1800, 192),
    "Ascend910B4": _chip("910B", 20, 40, 1500, 96),
    "Ascend910B4-1": _chip("910B", 20, 40, 1500, 168),
    "Ascend910_9362": _chip("910B", 20, 40, 1500, 168),
    "Ascend910_9372": _chip("910B", 20, 40, 1800, 192),
    "Ascend910_9381": _chip("910B", 24, 48, 1800, 192),
    "Ascend910_9382": _chip("910B", 24, 48, 1800, 192),
    "Ascend910_9391": _chip("910B", 24, 48, 1850, 192),
    "Ascend910_9392": _chip("910B", 24, 48, 1850, 192),
    "Ascend950": _chip("950", 32, 64, 1650, 128),
}

# The chip whose figures stand in for those that a hand-made platform leaves out.
TYPICAL_CHIP = {
    "910": "Ascend910A",
    "310P": "Ascend310P3",
    "310B": "Ascend310B1",
    "910B": "Ascend910B2",
    "950": "Ascend950",
}


def _spelling(name: str) -> str:
    return re.sub(r"[\s_-]", "", name.lower()).removeprefix("ascend")


_SPELLINGS = {_spelling(name): name for name in CHIPS} | {"91095": "Ascend950"}
# The values of Short_SoC_version. "910" is no prefix of a family: the 910_55 is another chip.
_SHORT_NAMES = {_spelling(family): family for family in TYPICAL_CHIP}
_SHORT_NAMES |= {"91093": "910B", "91095": "950"}


def find_chip(name: str) -> str | None:
    """The key of CHIPS that `name` spells, in any case, with or without "Ascend"."""
    return _SPELLINGS.get(_spelling(name))


def known_chip(name: str) -> str:
    """Like `find_chip`, but a name that is not found is an error that lists the likely ones."""
    if chip := find_chip(name):
        return chip
    start = _spelling(name)
    alike = [chip for chip in CHIPS if start and _spelling(chip).startswith(start)]
    fault = f"the chip name {name!r} is ambiguous" if alike else f"unknown chip {name!r}"
    choices = ", ".join(chip.removeprefix("Ascend") for chip in alike or CHIPS)
    raise ValueError(f"{fault}: say one of {choices}")


def family_of(name: str) -> str | None:
    """The family of a chip's name, or of a short name, in which plain "910B" is the family."""
    chip = find_chip(name)
    return CHIPS[chip]["family"] if chip else _SHORT_NAMES.get(_spelling(name))


def likely_family(name: str) -> str:
    """The family of a hand-made chip: that of the name which its own extends, or else the 910B."""
    spelling = _spelling(name)
    starts = (start for start in (*_SPELLINGS, *_SHORT_NAMES) if start != "910")
    family = family_of(next(filter(spelling.startswith, starts), name))
    if family is None and spelling.startswith("910"):
        raise ValueError(f"{name!r} is of no family that jaxcube models; give `family` to pick one")
    return family or "910B"
