"""A chip's figures, from one of the `platform_config/*.ini` files that CANN installs."""

import configparser
import textwrap
from typing import Any

from jaxcube.tiling._chips import CHIPS, TYPICAL_CHIP, family_of, find_chip


def platform_fields(raw: bytes) -> dict[str, Any]:
    """The arguments of a PlatformInfo. What the file leaves out is None."""
    ini = _parse(raw)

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
        "l1_size": number("AICoreSpec", "l1_size", required=True),
        "l0a_size": number("AICoreSpec", "l0_a_size", required=True),
        "l0b_size": number("AICoreSpec", "l0_b_size", required=True),
        "l0c_size": number("AICoreSpec", "l0_c_size", required=True),
        "ub_size": number("AICoreSpec", "ub_size", required=True),
        "bt_size": number("AICoreSpec", "bt_size"),
        "fixpipe_size": number("AICoreSpec", "fb0_size"),
        "clock_mhz": number("AICoreSpec", "cube_freq"),
        "l2_read_rate": number("AICoreMemoryRates", "l2_read_rate"),
        "l2_write_rate": number("AICoreMemoryRates", "l2_write_rate"),
        "ddr_rate": number("AICoreMemoryRates", "ddr_rate"),
    }
    if family != "910B":  # whose files give twice the rates that its documentation and timings show
        fields["l1_to_l0a_rate"] = number("AICoreMemoryRates", "l1_to_l0_a_rate")
        fields["l1_to_l0b_rate"] = number("AICoreMemoryRates", "l1_to_l0_b_rate")
    return fields


def _parse(raw: bytes) -> configparser.ConfigParser:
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
