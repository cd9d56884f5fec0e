"""What the cases of the quantizers and of their products share: options, codes and scales."""

import dataclasses
import functools
from typing import Annotated, Any

import ml_dtypes
import numpy as np

from jaxcube.core.arguments import flag
from jaxcube.core.dtypes import INT4
from jaxcube.core.quantizer import E8M0, Quantizer, as_quantizer
from jaxcube.golden._arguments import whole
from jaxcube.golden.declaring._op import Option

Group = Annotated[int | None, Option("Values that share a scale; by default a row, or 32 in MX.")]
Asymmetric = Annotated[bool, Option("An offset beside each scale.")]


def with_options(given: Any, group: int | None, asymmetric: bool, **more: str | None) -> Quantizer:
    """A `Quantizer` or its name, changed by those options that were given."""
    changes: dict[str, Any] = {name: value for name, value in more.items() if value is not None}
    changes |= {} if group is None else {"group": whole("group", group)}
    changes |= {"symmetric": False} if flag("asymmetric", asymmetric) else {}
    return dataclasses.replace(as_quantizer(given), **changes)


def likely_chips(quantizer: Quantizer) -> tuple[str, ...]:
    return ("910B2", "950") if quantizer.is_integer else ("950",)


def code_dtype(quantizer: Quantizer) -> np.dtype:
    if quantizer.per_byte == 1:
        return quantizer.dtype
    return INT4 if quantizer.is_integer else np.dtype(ml_dtypes.float4_e2m1fn)


def scale_dtype(quantizer: Quantizer) -> np.dtype:
    return E8M0 if quantizer.is_mx else np.dtype(np.float32)


@functools.cache
def levels(quantizer: Quantizer) -> np.ndarray:
    """Every value that a code stands for, in rising order."""
    values = np.arange(2**quantizer.element.bits, dtype=np.uint8).view(code_dtype(quantizer))
    with np.errstate(invalid="ignore"):
        values = values.astype(np.float64)
    return np.unique(values[np.isfinite(values)] + 0.0)
