"""What a device is."""

import difflib
import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
from jax import Array, lax

from jaxcube.core.packing import merge_last
from jaxcube.core.quantizer import Quantizer
from jaxcube.kernels import clamp, matmul, philox, tokens
from jaxcube.kernels.cpu import rows, thin
from jaxcube.kernels.flat_quant import Arithmetic
from jaxcube.kernels.matmul import Columns, Matmul
from jaxcube.kernels.philox import Stream
from jaxcube.kernels.quantizers import blocks, products
from jaxcube.kernels.quantizers.products import QuantMatmul
from jaxcube.kernels.quantizers.rows import Method, Rows
from jaxcube.kernels.quantizers.scales import Formula
from jaxcube.kernels.schedule import auto_shards, batchable, with_gradient_of

# Elements in a block. On a CPU its float32 intermediates stay in the last cache and still keep
# every core busy. On a GPU each block is a chain of launches, so blocks only bound memory.
_CPU_BLOCK = 2**20
_GPU_BLOCK = 2**28


@dataclass(frozen=True)
class Device:
    """Accepts or refuses a call, and chooses its schedule.

    While it is traced, an op first calls an `accept_` method, which raises `UnsupportedError` or
    picks the variant of the arithmetic. Then it calls the method that computes, which by default
    uses the shared kernel. So overriding that method never skips the limits. Arguments are
    validated by then: tokens come as `[tokens, M, N]`, and a clip ratio as float32, one or one per
    token. A device is a static argument of `jit`, so a subclass is a frozen dataclass too.
    """

    def __init_subclass__(cls, **options: Any) -> None:
        """Refuse a misspelt override, which would silently never be called."""
        super().__init_subclass__(**options)
        known = [name for name in vars(Device) if not name.startswith("_")]
        for name in dir(cls):
            if name not in known and callable(getattr(cls, name, None)) and name[0] != "_":
                nearest = difflib.get_close_matches(name.lower(), known, 1, cutoff=0)[0]
                if name.startswith("accept_") or _is_misspelling(name, nearest):
                    raise TypeError(
                        f"{cls.__name__}.{name} would never be called: did you mean {nearest}? "
                        "A helper needs another name, or a leading underscore"
                    )

    def accept_flat_quant(self, x: Array, p1: Array, p2: Array, bits: int) -> Arithmetic:
        return Arithmetic(x.dtype, bits=bits)

    def accept_flat_quant_mx(self, x: Array, p1: Array, p2: Array | None) -> None:
        pass

    def accept_group_list(self, groups: int, total: Any) -> Any:
        """How many leading tokens to process. `total` is an integer, which may be traced."""
        return total

    def accept_matmul(self, call: Matmul, columns: Columns) -> Matmul:
        """`call`, with the device's own choices filled in."""
        return call

    def accept_quantize(self, x: Array, quantizer: Quantizer) -> Formula:
        return Formula()

    def accept_quant_matmul(self, call: QuantMatmul) -> QuantMatmul:
        """`call`, with the device's own choices filled in. Its products are accepted in turn."""
        return call

    def accept_philox(self, stream: Stream) -> None:
        pass

    def accept_clamp(self, x: Array, low: Array | None, high: Array | None) -> None:
        self.accept_elementwise("clamp", _clamp_operands(x, low, high))

    def accept_elementwise(self, op: str, operands: dict[str, Array]) -> None:
        """Asked for every elementwise op, with its name and its arrays by theirs."""

    def flat_quant(
        self, x: Array, p1: Array, p2: Array, clip_ratio: Array, active: Array | None
    ) -> tuple[Array, Array]:
        """Packed codes, `M*N/2` bytes a token, and scales. `active` marks the tokens to process."""
        how = self.accept_flat_quant(x, p1, p2, 4)
        return batchable(partial(_in_blocks, tokens.flat_quant, how))(x, p1, p2, clip_ratio, active)

    def flat_quant_mx(
        self, x: Array, p1: Array, p2: Array | None, dst_type_max: float
    ) -> tuple[Array, Array]:
        """Packed codes `[tokens, M*N/2]`, and scales as uint8 `[tokens, ceil(M*N/64), 2]`."""
        return batchable(partial(_in_blocks, tokens.flat_quant_mx, dst_type_max))(x, p1, p2)

    def fake_flat_quant(
        self, x: Array, p1: Array, p2: Array, clip_ratio: Array, bits: int | Quantizer | None
    ) -> Array:
        how: Any = None
        if isinstance(bits, Quantizer):
            how = Method(bits, self.accept_quantize(merge_last(x), bits))
        elif bits:
            how = self.accept_flat_quant(x, p1, p2, bits)
        return _in_blocks(tokens.fake_flat_quant, how, x, p1, p2, clip_ratio)

    def quantize(self, x: Array, clip_ratio: Array, how: Method) -> Rows:
        """The bytes, scales and offsets of `[rows, K]`."""
        return batchable(partial(_in_blocks, blocks.quantize, how), 0)(x, clip_ratio)

    def fake_quantize(
        self, x: Array, clip_ratio: Array, key: Array | None, index: Array | None, how: Method
    ) -> Array:
        """With the two words of a `key`, each row draws the noise that its `index` chooses."""

        def run(x: Array, key: Array | None, clip_ratio: Array, index: Array | None) -> Array:
            return _in_blocks(blocks.fake_quantize, how, x, clip_ratio, key, index)

        return with_gradient_of(run, batchable(run, 1))(x, key, clip_ratio, index)

    def scaled_matmul(
        self, x: Rows | Array, w: Rows, bias: Array | None, call: QuantMatmul
    ) -> Array:
        """`quant_matmul` of any pair that is more than one integer product."""

        def sums(a: Array, b: Array, cube: Matmul) -> Array:
            return self.matmul(a, b, Columns(), self.accept_matmul(cube, Columns()))

        def run(block: int | None, x: Any, w: Rows, bias: Array | None) -> Array:
            on = products.Units(sums, self.elementwise, self.write_out)
            return products.product(x, w, bias, call, on, block)

        def in_blocks(*operands: Any) -> Array:
            size = max(call.m, call.n) * call.k
            return _by_platform(size, 1, lambda block: run(block, *operands))

        # XLA would gather an operand that it has split, in order to slice it.
        if 0 in (call.m, call.n, call.k) or max(map(auto_shards, jax.tree.leaves((x, w)))) > 1:
            return run(None, x, w, bias)
        return with_gradient_of(partial(run, None), in_blocks)(x, w, bias)

    def matmul(self, a: Array, b: Array, columns: Columns, call: Matmul) -> Array:
        """The product `[m, n]` of two matrices, stored as `call` describes."""
        run = partial(matmul.sums, call=call)
        if thin.suits(a, b, call):
            run = partial(lax.platform_dependent, cpu=partial(thin.sums, call=call), default=run)
        return self.write_out(run(a, b, columns.bias), columns, call)

    def write_out(self, sums: Array, columns: Columns, call: Matmul) -> Array:
        """A product's result from its accumulators: scaled, and converted."""
        return matmul.write_out(sums, columns, call)

    def philox(self, key: Array, counter: Array, stream: Stream) -> Array:
        """The words `[rows, columns]`, from uint32 `key[2]` and `counter[4]`."""
        size = stream.rows * stream.columns
        generate = partial(philox.generate, key, counter, stream)
        return _by_platform(size, 1, generate) if stream.ragged else generate(size)

    def clamp(self, x: Array, low: Array | None, high: Array | None, count: Array | None) -> Array:
        """The bounds have the dtype and the rank of `x`, or are scalars."""
        return clamp.clamp(self.elementwise, _clamp_operands(x, low, high), count)

    def elementwise(self, compute: Callable[..., Array], operands: dict[str, Array]) -> Array:
        """`compute(**operands)`. Each has the rank of the first and broadcasts, or is a scalar."""
        return rows.elementwise(compute, operands)


def _is_misspelling(name: str, right: str) -> bool:
    """A slip of a letter or two. A longer name, such as `matmul_count`, is the subclass's own."""
    a, b = (text.lower().replace("_", "") for text in (name, right))
    return difflib.SequenceMatcher(None, a, b).ratio() >= (0.8 if abs(len(a) - len(b)) < 2 else 0.9)


def _clamp_operands(x: Array, low: Array | None, high: Array | None) -> dict[str, Array]:
    return {name: a for name, a in {"x": x, "min": low, "max": high}.items() if a is not None}


def _in_blocks(kernel: Callable[..., Any], variant: Any, x: Array, *more: Any) -> Any:
    return _by_platform(len(x), math.prod(x.shape[1:]), partial(kernel, x, *more, variant))


def _by_platform(count: int, row_size: int, run: Callable[[int], Any]) -> Any:
    """`run(rows in a block)`, for whichever platform the call is lowered for."""
    cpu, gpu = (max(block // max(row_size, 1), 1) for block in (_CPU_BLOCK, _GPU_BLOCK))
    if count <= cpu:
        return run(gpu)
    return lax.platform_dependent(cpu=lambda: run(cpu), default=lambda: run(gpu))
