"""The model of an Ascend chip."""

import dataclasses
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxcube import tiling
from jaxcube.core.arguments import flag
from jaxcube.core.dtypes import INT8, INT32, SECTOR, c0, parse_dtype
from jaxcube.core.quantizer import Quantizer
from jaxcube.devices import _limits
from jaxcube.devices._base import Device
from jaxcube.devices._flat_quant_host import FlatQuantPlan, Host
from jaxcube.kernels import philox
from jaxcube.kernels.ascend import cube, quantize, tokens, vector
from jaxcube.kernels.ascend.buffers import Buffers, budget, capacities
from jaxcube.kernels.flat_quant import Arithmetic
from jaxcube.kernels.matmul import Columns, Matmul
from jaxcube.kernels.philox import Stream
from jaxcube.kernels.quantizers.products import QuantMatmul
from jaxcube.kernels.quantizers.rows import Method, Rows
from jaxcube.kernels.quantizers.scales import Formula
from jaxcube.tiling import PlatformInfo

# Above this width, DynamicQuant on the 910B family takes its kernel for long rows. The second
# figure holds for widths that are no multiple of 8. Both are for a UB of 192 KiB.
_LONG_ROW = 16320, 15040


@dataclasses.dataclass(frozen=True, init=False)
class Ascend(Device):
    """A model of one chip: what it would accept and return, computed in its own tiles.

    `platform` is a `PlatformInfo`, a chip's name or its `.ini` file. While tracing, every tile that
    a loop holds is charged to the chip's buffers, and too much raises
    `BufferOverflowError`.
    """

    platform: PlatformInfo

    def __init__(self, platform: PlatformInfo | str = "910B2") -> None:
        object.__setattr__(self, "platform", PlatformInfo.of(platform))

    def plan_flat_quant(
        self,
        shape: Sequence[int],
        dtype: Any = "float16",
        *,
        mx: bool = False,
        buffers: bool = True,
    ) -> FlatQuantPlan:
        """What the host would choose for an `x` of `shape`, `(K, M, N)`. `mx` asks for FP4.

        Counting the bytes in each buffer means tracing the loops, which `buffers=False` spares.
        """
        if np.shape(shape) != (3,) or np.asarray(shape).dtype.kind not in "iu" or min(shape) < 0:
            raise ValueError(f"shape must be three sizes (K, M, N), got {shape!r}")
        (k, m, n), mx = map(int, shape), flag("mx", mx)
        shapes = ((k, m, n), (m, m), (n, n))
        x, p1, p2 = (jax.ShapeDtypeStruct(s, parse_dtype(dtype)) for s in shapes)
        _limits.check_flat_quant(self.platform, x, p1, p2, mx)
        if not flag("buffers", buffers):
            return self._host(x, mx).plan({})
        with budget(self.platform) as held:
            if mx:
                jax.eval_shape(partial(self._flat_quant_mx, held, dst_type_max=0), x, p1, p2)
            else:
                jax.eval_shape(partial(self._flat_quant, held), x, p1, p2, np.float32(1), None)
        return self._host(x, mx).plan({b: held.used(b) for b in capacities(self.platform)})

    def accept_flat_quant(self, x: Array, p1: Array, p2: Array, bits: int) -> Arithmetic:
        _limits.check_flat_quant(self.platform, x, p1, p2, mx=False)
        one_row = self._host(x).key == 5
        return Arithmetic(x.dtype, float16_range=True, divides_by_scale=one_row, bits=bits)

    def accept_flat_quant_mx(self, x: Array, p1: Array, p2: Array | None) -> None:
        _limits.check_flat_quant(self.platform, x, p1, p2, mx=True)

    def accept_group_list(self, groups: int, total: Any) -> Any:
        _limits.check_group_list(self.platform, groups)
        # The kernel takes a total of 0 to mean every token.
        where: Any = jnp.where if isinstance(total, Array) else np.where
        return where(total > 0, total, np.iinfo(np.int32).max)

    def accept_matmul(self, call: Matmul, columns: Columns) -> Matmul:
        chip, shape = self.platform, call.shape
        _limits.check_matmul(chip, call)
        on_cube = _cube_writes(call, columns)
        options: dict[str, Any] = {
            "transpose_a": call.transpose_a,
            "transpose_b": call.transpose_b,
            "out_dtype": call.out_dtype if on_cube else None,
            "bias": columns.bias is not None,
            "bias_dtype": None if columns.bias is None else columns.bias.dtype,
            "per_column_scale": on_cube and _has_words_per_column(columns),
            "hf32": call.hf32_bits is not None,
        }
        if call.tiling is not None:
            # More cores than there are cubes means a launch from the vector cores.
            options["cores"] = max(
                chip.cube_cores, min(call.tiling.used_core_num, chip.vector_cores)
            )
            tiling.require_legal(
                call.tiling, call.dtype, chip, shape=shape, caller_loops=False, **options
            )
        return dataclasses.replace(
            call,
            tiling=call.tiling or tiling.plan(*shape, call.dtype, chip, **options),
            hf32_bits=call.hf32_bits and chip.hf32_mantissa_bits,
            cuts_scale=columns.row_scale is None,
        )

    def accept_quantize(self, x: Array, quantizer: Quantizer) -> Formula:
        _limits.check_quantize(self.platform, x, quantizer)
        if self.platform.family == "950":
            return Formula()
        if not quantizer.symmetric:
            return Formula("quotient", divides=False, least_scale=1e-12)
        width = quantizer.block or x.shape[-1]
        is_long = width > _LONG_ROW[width % 8 != 0]
        return Formula("inverse" if is_long else "product", divides=False)

    def accept_quant_matmul(self, call: QuantMatmul) -> QuantMatmul:
        _limits.check_quant_matmul(self.platform, call)
        return dataclasses.replace(
            call,
            rounds_once=self.platform.family == "910B" and call.x.name == "bfloat16",
            halves_x=(call.x.name, call.w.name) == ("int8", "int4"),
            offset_dtype=np.dtype(np.float16),
        )

    def accept_philox(self, stream: Stream) -> None:
        _limits.check_philox(self.platform, stream)

    def accept_elementwise(self, op: str, operands: dict[str, Array]) -> None:
        _limits.check_elementwise(self.platform, op, operands)

    def flat_quant(
        self, x: Array, p1: Array, p2: Array, clip_ratio: Array, active: Array | None
    ) -> tuple[Array, Array]:
        with budget(self.platform) as buffers:
            return self._flat_quant(buffers, x, p1, p2, clip_ratio, active)

    def flat_quant_mx(
        self, x: Array, p1: Array, p2: Array | None, dst_type_max: float
    ) -> tuple[Array, Array]:
        with budget(self.platform) as buffers:
            return self._flat_quant_mx(buffers, x, p1, p2, dst_type_max)

    def quantize(self, x: Array, clip_ratio: Array, how: Method) -> Rows:
        return quantize.quantize(x, clip_ratio, how, self.platform)

    def matmul(self, a: Array, b: Array, columns: Columns, call: Matmul) -> Array:
        call = call if call.tiling else self.accept_matmul(call, columns)  # another's call has none
        stored = call
        if call.packed_b and call.dtype == INT8:
            b = vector.widen_int4(b, self.platform)
            stored = dataclasses.replace(call, packed_b=False)
        with budget(self.platform) as buffers:
            sums = cube.sums(a, b, columns.bias, stored, buffers)
        return self.write_out(sums, columns, call)

    def write_out(self, sums: Array, columns: Columns, call: Matmul) -> Array:
        if call.out_dtype == INT32 or _cube_writes(call, columns):
            return super().write_out(sums, columns, call)
        return vector.write_out(sums, columns, call, self.platform)

    def philox(self, key: Array, counter: Array, stream: Stream) -> Array:
        words = max(self.platform.usable_ub_size // (2 * SECTOR), 1) * c0(INT32)
        with budget(self.platform) as buffers:
            hold = partial(buffers.hold, "UB", "words", slots=2)
            return philox.generate(key, counter, stream, words, hold)

    def elementwise(self, compute: Callable[..., Array], operands: dict[str, Array]) -> Array:
        return vector.elementwise(compute, operands, self.platform)

    def _host(self, x: Any, mx: bool = False) -> Host:
        count, m, n = x.shape
        return Host(self.platform, count, m, n, x.dtype, mx)

    def _flat_quant(
        self, buffers: Buffers, x: Array, p1: Array, p2: Array, ratio: Array, active: Array | None
    ) -> tuple[Array, Array]:
        how, schedule = self.accept_flat_quant(x, p1, p2, 4), self._host(x).schedule()
        return tokens.flat_quant(x, p1, p2, ratio, active, how, schedule, buffers)

    def _flat_quant_mx(
        self, buffers: Buffers, x: Array, p1: Array, p2: Array | None, dst_type_max: float
    ) -> tuple[Array, Array]:
        schedule = self._host(x, mx=True).schedule()
        return tokens.flat_quant_mx(x, p1, p2, dst_type_max, schedule, buffers)


def _cube_writes(call: Matmul, columns: Columns) -> bool:
    """Scales for each row, and results that the cube cannot write, are the vector core's job."""
    return columns.row_scale is None and (not call.packed_b or call.out_dtype == jnp.float16)


def _has_words_per_column(columns: Columns) -> bool:
    return any(part is not None and part.size > 1 for part in (columns.scale, columns.offset))
