"""One FlatQuant job: its options, its outputs, and the op that computes them."""

import dataclasses
import functools
from functools import partial
from typing import Any

import ml_dtypes
import numpy as np
lazy import jax

from jaxcube.core.dtypes import INT4
from jaxcube.core.integers import ceil_div
from jaxcube.golden.declaring._tensors import Out
from jaxcube.golden.writing._blocks import even_step
lazy from jaxcube import ops
lazy from jaxcube.devices import MAX_TOKENS, Ascend, Xla
lazy from jaxcube.golden.builtin._devices import PaddedTokens

_FP4 = np.dtype(ml_dtypes.float4_e2m1fn)
_BUCKETS = (64, 128, 256)  # of M and of N
_SMALL_CASE, _SMALL_BLOCK = 1 << 23, 1 << 17  # elements, padding included
SCALE_RTOL = {"float16": 2**-8, "bfloat16": 2**-6}


def file_name(dtype: np.dtype, what: str) -> str:
    return f"{dtype.name}_{what}_flat_quant.bin"


@dataclasses.dataclass(frozen=True)
class FlatQuant:
    k: int
    m: int
    n: int
    dtype: np.dtype
    codes: np.dtype
    clip_ratio: float
    dst_type_max: float
    has_p2: bool

    def __post_init__(self) -> None:
        if self.codes not in (INT4, _FP4):
            raise ValueError(f"out_dtype must be int4 or fp4, got {self.codes}")
        if self.mx and self.clip_ratio != 1:
            raise ValueError(
                f"clip_ratio has no effect on fp4, so leave it out; got {self.clip_ratio}"
            )
        if not self.mx and (self.dst_type_max or not self.has_p2):
            raise ValueError("dst_type_max and no_p2 need out_dtype fp4, not int4")

    @property
    def mx(self) -> bool:
        return self.codes == _FP4

    @property
    def options(self) -> dict[str, Any]:
        own = {"clip_ratio": self.clip_ratio}
        if self.mx:
            own = {"dst_type_max": self.dst_type_max, "no_p2": not self.has_p2}
        names = {"dtype": self.dtype.name, "out_dtype": "fp4" if self.mx else "int4"}
        return {"shape": (self.k, self.m, self.n), **names, **own}

    def outputs(self, tokens_per_core: int | None, exact: bool) -> dict[str, Out]:
        def output(what: str, shape: str, dtype: Any, token: tuple[int, int], **more: Any) -> Out:
            golden, path = (
                file_name(self.dtype, f"{role}_{what}") for role in ("golden", "output")
            )
            core = (tokens_per_core * token[0], token[1]) if tokens_per_core else None
            more |= {"rule": "exact", "rtol": None} if exact else {}
            return Out(shape, dtype, file=path, golden=golden, tile=token, core=core, **more)

        if not self.mx:
            return {
                "scales": output(
                    "quant_scale", "K", "float32", (1, 1), rtol=SCALE_RTOL[self.dtype.name]
                ),
                "codes": output("out", "K M N", INT4, (self.m, self.n), rule="codes", packed=True),
            }
        size, codes = self.m * self.n, {"rule": "codes", "packed": True, "scales": "scales"}
        return {
            "scales": output(
                "quant_scale", "K ceil(M*N/64) 2", "e8m0", (ceil_div(size, 64), 2), rule="codes"
            ),
            "codes": output("out", "K M*N", _FP4, (1, size), **codes),
        }

    @functools.cached_property
    def padding(self) -> dict[str, int]:
        """A small case is padded to one of a few shapes, since compiling takes most of its time.

        FP4's blocks run on from row to row, so its tokens keep their shape.
        """
        m, n = (next((b for b in _BUCKETS if b >= size), size) for size in (self.m, self.n))
        if self.mx or self.n % 2:
            m, n = self.m, self.n
        if self.k * m * n > _SMALL_CASE:
            return {}
        return {"K": min(max(_SMALL_BLOCK // (m * n), 1), 1 << 10), "M": m, "N": n}

    def steps(self, chunk_size: int) -> dict[str, int]:
        most = min(chunk_size // (self.m * self.n * self.dtype.itemsize), MAX_TOKENS)
        return {"K": even_step(self.k, min(most, self.padding.get("K", most)))}

    def compute(self, chip: Ascend, x: Any, *factors: Any) -> tuple[jax.Array, jax.Array]:
        m, n = self.m, self.n
        if x.shape[1:] != (m, n) and all(np.isfinite(each).all() for each in factors):
            # Zeros would turn an infinite token's scale into NaN. Copies change no maximum.
            p1, p2 = factors
            p1[m:], p2[:, n:] = p1[:1], p2[:, :1]
        elif not self.mx:
            x, factors = x[:, :m, :n], (factors[0][:m, :m], factors[1][:n, :n])
        values, scale = self._run(self._device(Xla(like=chip)), x, *factors)
        return scale, values

    def check(self, device: Xla) -> None:
        sizes = {"K": min(self.k, 64), "M": self.m, "N": self.n} | self.padding
        jax.eval_shape(partial(self._run, self._device(device)), *self._abstract(*sizes.values()))

    def _device(self, device: Xla) -> Xla:
        if self.mx or self.n % 2:
            return device
        x, p1, p2 = self._abstract(min(self.k, 64), self.m, self.n)
        return PaddedTokens(arithmetic=device.accept_flat_quant(x, p1, p2, 4))

    def _abstract(self, k: int, m: int, n: int) -> Any:
        shapes = [(k, m, n), (m, m), (n, n)][: 2 + self.has_p2]
        return [jax.ShapeDtypeStruct(shape, self.dtype) for shape in shapes]

    def _run(self, device: Xla, x: Any, p1: Any, p2: Any = None) -> ops.Quantized:
        if self.mx:
            return ops.flat_quant_mx(x, p1, p2, dst_type_max=self.dst_type_max, device=device)
        return ops.flat_quant(x, p1, p2, clip_ratio=self.clip_ratio, device=device)
