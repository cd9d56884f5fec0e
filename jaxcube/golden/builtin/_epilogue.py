"""What a matmul case may do to its sums: scales for each column or row, and an activation."""

import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np
lazy import jax
lazy import jax.numpy as jnp

from jaxcube.core.arguments import flag, one_of
from jaxcube.core.dtypes import INT32
from jaxcube.core.scale_word import SCALE_MANTISSA, pack_scale, unpack_scale
from jaxcube.golden._arguments import real
from jaxcube.golden.files._storage import is_float
from jaxcube.golden.writing._inputs import Drawn
from jaxcube.golden.writing.data._random import choice
lazy from jaxcube.kernels.matmul import Columns, Matmul, write_out

_SIGNED_RESULT = np.uint64(1 << 46)  # the bit of a scale word
ACTIVATIONS: dict[str, Callable[[Any, Any], Any]] = {
    "relu": lambda x, _: jnp.where(x <= 0, 0, x),
    "leaky-relu": lambda x, alpha: jnp.where(x < 0, x * alpha, x),
    "gelu": lambda x, _: jax.nn.gelu(x, approximate=False),
    "gelu-tanh": lambda x, _: jax.nn.gelu(x, approximate=True),
    "silu": lambda x, _: jax.nn.silu(x),
}


@dataclasses.dataclass(frozen=True)
class Epilogue:
    """`column_scale` is the dtype of that file: float32, or uint64 for the cube's own words."""

    scale: float | None
    offset: float | None
    activation: str | None
    alpha: float | None
    column_scale: np.dtype | None
    row_scale: bool

    @classmethod
    def of(
        cls,
        scale: float | None,
        offset: float | None,
        activation: Any,
        alpha: Any,
        column_scale: Any,
        words: Any,
        row_scale: Any,
    ) -> Epilogue:
        activation = None if activation is None else one_of("activation", activation, ACTIVATIONS)
        if activation == "leaky-relu":
            alpha = real("alpha", 0.01 if alpha is None else alpha)
        elif alpha is not None:
            raise ValueError("alpha is the slope of leaky-relu, so it needs that activation")
        if flag("scale_words", words) > flag("column_scale", column_scale):
            raise ValueError("scale_words says how column scales are stored, so it needs them")
        dtype = np.dtype("u8" if words else "f4") if column_scale else None
        return cls(scale, offset, activation, alpha, dtype, flag("row_scale", row_scale))

    @property
    def options(self) -> dict[str, Any]:
        scales = {"column_scale": self.column_scale is not None, "row_scale": self.row_scale}
        options = {"activation": self.activation, "alpha": self.alpha, **scales}
        options["scale_words"] = self.column_scale == np.uint64
        return {name: v for name, v in options.items() if v is not None and v is not False}

    @property
    def in_float32(self) -> bool:
        """Whether it needs the sums as floats. ReLU serves integers too."""
        return self.row_scale or self.activation not in (None, "relu")

    def suits_cube(self, dtype: np.dtype, out: np.dtype) -> bool:
        """Whether the cube can do all of it as it writes out, with no help from the vector core."""
        quantizes = out.itemsize == 1 or (out == np.float16 and not is_float(dtype))
        return not self.in_float32 and (self.column_scale is None or quantizes)

    def column_values(self, out: np.dtype) -> Drawn:
        """From half of `scale` up to it, with no more bits than the cube keeps."""
        steps = np.linspace(0.5, 1, 1 << SCALE_MANTISSA, endpoint=False, dtype=np.float32)
        words = pack_scale(steps * np.float32(self.scale or 1), self.offset or 0)
        if self.column_scale != np.uint64:
            return Drawn(choice(unpack_scale(words)[0]))
        return Drawn(choice(words & ~_SIGNED_RESULT if out == np.uint8 else words))

    def row_values(self, exact: bool) -> Drawn:
        """Exact data has powers of two, so that the order of two scales makes no difference."""
        steps = [1, 0.5, 0.25] if exact else np.linspace(0.5, 1, 1 << 16)
        return Drawn(choice(np.array(steps, np.float32)))

    def finish(
        self,
        sums: jax.Array,
        out: np.dtype,
        cuts_scale: bool,
        column_scale: Any = None,
        row_scale: Any = None,
    ) -> jax.Array:
        """Each step is rounded to float32 on its own. A word holds the offset as well."""
        scale: Any = self.scale if column_scale is None else column_scale
        offset: Any = self.offset
        if self.column_scale == np.uint64:
            scale, offset = unpack_scale(scale)
        elif scale is not None and cuts_scale:
            scale = unpack_scale(pack_scale(scale))[0]
        result = sums if out == INT32 else sums.astype(jnp.float32)
        if scale is not None:
            result *= jnp.broadcast_to(np.float32(scale), result.shape)
        if row_scale is not None:
            result *= row_scale[..., None]
        if self.activation:
            result = ACTIVATIONS[self.activation](result, self.alpha)
        columns = Columns(
            offset=None if offset is None else jnp.broadcast_to(np.float32(offset), result.shape)
        )
        return write_out(result, columns, Matmul(0, 0, 0, sums.dtype, out))
