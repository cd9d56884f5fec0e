"""One FlatQuant job: its options, its results, and the op that computes them."""

import dataclasses
import functools
from typing import Any

import jax
import ml_dtypes
import numpy as np

from jaxcube import ops
from jaxcube.core.integers import ceil_div
from jaxcube.devices import Xla
from jaxcube.golden.files._manifest import Output
from jaxcube.golden.files._storage import Layout

_INT4, _FP4 = np.dtype(ml_dtypes.int4), np.dtype(ml_dtypes.float4_e2m1fn)
SCALE_RTOL = {"float16": 2**-8, "bfloat16": 2**-6}


def file_name(dtype: np.dtype, what: str) -> str:
    return f"{dtype.name}_{what}_flat_quant.bin"


@dataclasses.dataclass(frozen=True)
class Op:
    k: int
    m: int
    n: int
    dtype: np.dtype
    codes: np.dtype
    clip_ratio: float
    dst_type_max: float
    has_p2: bool

    def __post_init__(self) -> None:
        if self.codes not in (_INT4, _FP4):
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

    @property
    def goldens(self) -> dict[str, Layout]:
        scales, values = Layout(np.dtype("f4"), (self.k,)), Layout(_INT4, (self.k, self.m, self.n))
        if self.mx:
            size = self.m * self.n
            scales = Layout(np.dtype(ml_dtypes.float8_e8m0fnu), (self.k, ceil_div(size, 64), 2))
            values = Layout(_FP4, (self.k, size))
        return {
            file_name(self.dtype, "golden_quant_scale"): scales,
            file_name(self.dtype, "golden_out"): values,
        }

    def outputs(self, tokens_per_core: int | None) -> tuple[Output, Output]:
        def output(name: str, what: str, rule: str, **more: Any) -> Output:
            golden = file_name(self.dtype, f"golden_{what}")
            rows, columns = self.goldens[golden].matrix
            token = rows // self.k
            core = (tokens_per_core * token, columns) if tokens_per_core else None
            path = file_name(self.dtype, f"output_{what}")
            return Output(name, path, golden, rule, tile=(token, columns), core=core, **more)

        scales = output("scales", "quant_scale", "tolerance", rtol=SCALE_RTOL[self.dtype.name])
        codes = output("codes", "out", "codes", scales="scales" if self.mx else None)
        return (output("scales", "quant_scale", "codes") if self.mx else scales), codes

    def run(self, device: Xla, x: Any, p1: Any, p2: Any = None) -> ops.Quantized:
        if self.mx:
            return ops.flat_quant_mx(x, p1, p2, dst_type_max=self.dst_type_max, device=device)
        return ops.flat_quant(x, p1, p2, clip_ratio=self.clip_ratio, device=device)

    def check(self, device: Xla, tokens: int) -> None:
        shapes = [(tokens, self.m, self.n), (self.m, self.m), (self.n, self.n)][: 2 + self.has_p2]
        operands = [jax.ShapeDtypeStruct(shape, self.dtype) for shape in shapes]
        jax.eval_shape(functools.partial(self.run, device), *operands)
