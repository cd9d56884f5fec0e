"""What a quantizer is: a format of codes, and how their scales are chosen."""

import difflib
from dataclasses import dataclass
from typing import NamedTuple

import ml_dtypes
import numpy as np

from jaxcube.core.arguments import flag, integer, one_of
from jaxcube.core.dtypes import INT8, UINT8

MX_BLOCK = 32
_LARGEST_MX_BLOCK = 1024
FP8, E8M0 = np.dtype(ml_dtypes.float8_e4m3fn), np.dtype(ml_dtypes.float8_e8m0fnu)


class Element(NamedTuple):
    """The values that a code can stand for: integers, or a small float if it has a `mantissa`."""

    bits: int
    lowest: float
    top: float
    mantissa: int | None = None
    least_exponent: int = 0  # of a normal value


_E4M3, _E2M1 = Element(8, -448, 448, 3, -6), Element(4, -6, 6, 1, 0)
_ELEMENTS = {f"int{b}": Element(b, -(2 ** (b - 1)), 2 ** (b - 1) - 1) for b in range(2, 9)}
_ELEMENTS |= {"fp8": _E4M3, "mxfp4": _E2M1, "mxfp8": _E4M3}


@dataclass(frozen=True)
class Quantizer:
    """A way to quantize along the last axis. Wherever one is taken, a name stands for its defaults.

    Args:
        name: "int8", "int4", "fp8" (E4M3), "mxfp4" or "mxfp8". `fake_quantize` also takes "int2"
            to "int7".
        group: how many consecutive values share a scale. By default a whole row does, or in the MX
            formats 32 values. It must divide the row, except in MX, where it is a multiple of 32.
        symmetric: False adds an offset, so that the codes span from the least value to the largest.
        rounding: where a tie goes: to the "even" code, or "away" from zero.
        scale_rule: how an MX scale is rounded to a power of two. "down" lets the largest values
            saturate, and "up" does not.

    >>> Quantizer("INT4", group=128)
    Quantizer(name='int4', group=128, symmetric=True, rounding='even', scale_rule='down')
    """

    name: str
    group: int | None = None
    symmetric: bool = True
    rounding: str = "even"
    scale_rule: str = "down"

    def __post_init__(self) -> None:
        checked = {
            "name": _known(self.name),
            "group": None if self.group is None else integer("group", self.group),
            "symmetric": flag("symmetric", self.symmetric),
            "rounding": one_of("rounding", self.rounding, ("even", "away")),
            "scale_rule": one_of("scale_rule", self.scale_rule, ("down", "up")),
        }
        vars(self).update(checked)
        if self.is_mx:
            if not self.symmetric:
                raise ValueError(f"{self.name} has no offset, so symmetric must be True")
            if self.block % MX_BLOCK or self.block > _LARGEST_MX_BLOCK:
                raise ValueError(
                    f"group must be a multiple of {MX_BLOCK} up to {_LARGEST_MX_BLOCK} for "
                    f"{self.name}, got {self.group}"
                )
            vars(self)["group"] = None if self.group == MX_BLOCK else self.group
        elif self.scale_rule != "down":
            raise ValueError(f"scale_rule is for the MX formats; {self.name} has float32 scales")

    @property
    def element(self) -> Element:
        return _ELEMENTS[self.name]

    @property
    def is_mx(self) -> bool:
        return self.name.startswith("mx")

    @property
    def is_integer(self) -> bool:
        return self.element.mantissa is None

    @property
    def block(self) -> int:
        """How many values share a scale, or 0 if a whole row does."""
        return self.group or MX_BLOCK * self.is_mx

    @property
    def per_byte(self) -> int:
        """How many codes a stored byte holds."""
        return 2 if self.element.bits == 4 else 1

    @property
    def dtype(self) -> np.dtype:
        """The type in which codes are stored."""
        return UINT8 if self.per_byte == 2 else INT8 if self.is_integer else FP8

    def scale_shape(self, width: int) -> tuple[int, ...]:
        """The shape of the scales of one row of `width` values, which the groups must fit."""
        if self.is_mx:
            return -(-width // (2 * self.block)), 2
        if self.group and width % self.group:
            raise ValueError(f"group {self.group} does not divide a row of {width} values")
        return (width // self.group,) if self.group else ()

    def check_packing(self, width: int) -> None:
        if self.element.bits not in (4, 8):
            raise ValueError(f"{self.name} has no stored form: only fake_quantize takes it")
        for what, length in (("the last axis", width), ("group", self.block)):
            if length % self.per_byte:
                raise ValueError(f"{what} must be even to pack two codes a byte, got {length}")

    def __str__(self) -> str:
        plain = vars(Quantizer(self.name))
        options = ", ".join(f"{k}={v!r}" for k, v in vars(self).items() if v != plain[k])
        return f"{self.name} ({options})" if options else self.name


def as_quantizer(quantizer: Quantizer | str) -> Quantizer:
    if isinstance(quantizer, Quantizer):
        return quantizer
    return _NAMED[_known(quantizer)]


def _known(name: str) -> str:
    if not isinstance(name, str):
        raise TypeError(f"quantizer must be a Quantizer or a name such as 'int8', got {name!r}")
    if (plain := name.strip().lower()) in _ELEMENTS:
        return plain
    # The formats that users have come first, so that they win a tie.
    names = ["int8", "int4", "fp8", "mxfp4", "mxfp8"]
    nearest = max(names, key=lambda each: difflib.SequenceMatcher(None, plain, each).ratio())
    nearest = "mxfp4" if plain in ("fp4", "e2m1") else "fp8" if "e4m3" in plain else nearest
    raise ValueError(
        f"unknown quantizer {name!r}: did you mean {nearest!r}? There are {', '.join(names)}, and "
        "for fake_quantize int2 to int7"
    )


_NAMED = {name: Quantizer(name) for name in _ELEMENTS}
