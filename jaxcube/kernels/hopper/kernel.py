"""FlatQuant as one Mosaic GPU kernel: `x` is read once, and only codes and scales are written.

One block stays on each multiprocessor and holds both factors. Its warpgroups take tokens of their
own and never wait for each other, so one multiplies while the others quantize and later tokens
arrive. Pallas puts a warpgroup barrier before and after each store, and before each copy.
"""

from functools import partial, reduce
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxcube.core.rounding import from_bits, magnitude_bits
from jaxcube.kernels.flat_quant import Arithmetic, skip_unless
from jaxcube.kernels.hopper import arithmetic
from jaxcube.kernels.hopper.layout import WGMMA_ROWS, Layout
from jaxcube.kernels.schedule import Kernel, batchable

Ref = Any

# Pallas's annotations make these two look abstract.
_tiled: Any = plgpu.TilingTransform
_swizzled: Any = plgpu.SwizzleTransform


class _Shared(NamedTuple):
    """A block's shared memory. All but the factors have a part for each warpgroup."""

    p1: Ref
    p2: Ref
    x: Ref
    u: Ref
    codes: Ref
    maxima: Ref
    factors_ready: Ref
    x_ready: Ref


def compiled(m: int, n: int, multiprocessors: int) -> Kernel:
    """The kernel for tokens of `m` by `n`, to call like `Device.flat_quant`."""
    return batchable(partial(launch, Layout(m, n), multiprocessors, None))


def interpreted(m: int, n: int) -> Kernel:
    """The same, simulated on the host."""
    if jax.__version_info__ < (0, 12, 2):
        raise ValueError(f"interpret=True needs jax 0.12.2 or later, got {jax.__version__}")
    # Simulated warpgroups that wait at a barrier can use up the CPU's threads, and then hang.
    layout = Layout(m, n, max_warpgroups=1)
    interpreter = plgpu.InterpretGPUParams()  # type: ignore[attr-defined, unused-ignore]
    return batchable(partial(launch, layout, 1, interpreter))


def launch(
    layout: Layout,
    max_blocks: int,
    interpreter: Any,
    x: Array,
    p1: Array,
    p2: Array,
    clip_ratio: Array,
    active: Array | None,
) -> tuple[Array, Array]:
    """Packed codes `[tokens, M*N/2]` and scales."""
    tokens, m, n = x.shape
    blocks = min(max_blocks, tokens)
    # The copy engine writes rows of whole 16 bytes, so other codes leave as longer rows. The
    # interpreter has no such rule, and cannot reshape memory.
    row = n if layout.swizzles_codes or interpreter else 256
    kernel = plgpu.kernel(
        partial(_block, layout, blocks),
        out_type=(
            jax.ShapeDtypeStruct((tokens, m * n // row, row), jnp.int4),
            jax.ShapeDtypeStruct((tokens,), jnp.float32),
        ),
        scratch_types=[_shared(layout, x.dtype)],
        grid=(blocks,),
        grid_names=("block",),
        num_threads=layout.warpgroups,
        thread_name="warpgroup",
        kernel_name="flat_quant",
        compiler_params=plgpu.CompilerParams(lowering_semantics=plgpu.LoweringSemantics.Lane),
        interpret=interpreter,
    )
    # Padding rows repeat the last one: zeros would turn an infinite maximum into NaN.
    padding = layout.rows - m
    p1 = jnp.pad(p1.astype(x.dtype), ((0, 0), (0, padding)))
    p1 = jnp.pad(p1, ((0, padding), (0, 0)), "edge")
    flags = () if active is None else (active.astype(jnp.int32),)
    with jax.enable_x64(False):
        codes, scales = kernel(x, p1, p2.astype(x.dtype), clip_ratio.reshape(-1), flags)
    packed = lax.bitcast_convert_type(codes.reshape(tokens, -1, 2), jnp.uint8)
    return _varying_like((x, p1, p2, clip_ratio, flags), (packed, scales))


def _varying_like(arguments: Any, results: Any) -> Any:
    """Under `shard_map`, Pallas does not say that its results differ from shard to shard."""
    varying = (jax.typeof(a).manual_axis_type.varying for a in jax.tree.leaves(arguments))
    return lax.pcast(results, tuple(frozenset().union(*varying)), to="varying")


def _shared(layout: Layout, dtype: Any) -> _Shared:
    def operand(shape: tuple[int, ...], swizzle: int) -> Ref:
        return plgpu.SMEM(shape, dtype, transforms=(_tiled((8, swizzle // 2)), _swizzled(swizzle)))

    groups, rows, n = layout.warpgroups, layout.rows, layout.n
    swizzled = (_swizzled(n // 2),) if layout.swizzles_codes else ()
    return _Shared(
        p1=operand((rows, rows), layout.left_swizzle),
        p2=operand((n, n), layout.right_swizzle),
        x=plgpu.SMEM((groups * layout.stages, rows, layout.pitch), dtype),
        u=operand((groups, rows, n), layout.left_swizzle),
        codes=plgpu.SMEM((groups, rows, n), jnp.int4, transforms=swizzled),
        maxima=plgpu.SMEM((groups, WGMMA_ROWS), jnp.int32),
        factors_ready=plgpu.Barrier(num_arrivals=2),
        x_ready=plgpu.Barrier(num_barriers=groups * layout.stages),
    )


def _block(
    layout: Layout,
    blocks: int,
    x: Ref,
    p1: Ref,
    p2: Ref,
    clip_ratio: Ref,
    flags: tuple[Ref, ...],
    codes: Ref,
    scales: Ref,
    shared: _Shared,
) -> None:
    group = lax.axis_index("warpgroup")
    first, stride = group * blocks + lax.axis_index("block"), layout.warpgroups * blocks
    steps = lax.div(x.shape[0] + stride - 1 - first, stride)
    u, own_codes = shared.u.at[group], shared.codes.at[group]
    # Read once, a common ratio takes a division out of the loop.
    per_token = clip_ratio.shape != (1,)
    held_ratio = None if per_token else clip_ratio[0]

    def slot(step: Any) -> Array:
        return group * layout.stages + lax.rem(step, layout.stages)

    def fetch(step: Any) -> None:
        @pl.when(step < steps)
        def _() -> None:
            # The copy engine fills with zeros past a token's edges. Pallas lets a slice pass them
            # only if its start is traced.
            window = pl.ds(group * 0, layout.rows), pl.ds(group * 0, layout.pitch)
            source = x.at[first + step * stride, *window]
            plgpu.copy_gmem_to_smem(source, shared.x.at[slot(step)], shared.x_ready.at[slot(step)])

    def one_token(step: Array, _: None) -> None:
        token = first + step * stride
        # Read early, so that the products hide the latency.
        ratio = clip_ratio[token if per_token else 0] if held_ratio is None else held_ratio
        active = flags[0][token] != 0 if flags else None

        plgpu.barrier_wait(shared.x_ready.at[slot(step)])
        for tile in layout.tiles:
            rows = plgpu.layout_cast(shared.x[slot(step), tile, : layout.n], plgpu.Layout.WGMMA)
            u[tile] = _product(rows, shared.p2).astype(x.dtype)
        plgpu.commit_smem()  # wgmma may now read U, and the copy engine overwrite x
        fetch(step + layout.stages)

        y = [_product(shared.p1.at[tile], u) for tile in layout.tiles]
        largest = _largest_magnitude(y, shared.maxima.at[group])
        scaling = arithmetic.token_scaling(largest, ratio, Arithmetic(x.dtype))
        scale, factor = skip_unless(active, *scaling)
        _write_codes(layout, y, factor, own_codes, codes.at[token])
        scales[token] = scale  # last, or the fence before the copy would wait for it

    @pl.when(group == 0)
    def _() -> None:
        plgpu.copy_gmem_to_smem(p2, shared.p2, shared.factors_ready)
        plgpu.copy_gmem_to_smem(p1, shared.p1, shared.factors_ready)

    for step in range(layout.stages):
        fetch(step)
    plgpu.barrier_wait(shared.factors_ready)
    lax.fori_loop(0, steps, one_token, None)
    plgpu.wait_smem_to_gmem(0)


def _product(a: Ref | Array, b: Ref) -> Array:
    def multiply(total: Ref) -> Array:
        plgpu.wgmma(total, a, b)
        return total[...]  # waits for it

    return pl.run_scoped(multiply, plgpu.ACC((a.shape[0], b.shape[1]), jnp.float32))


def _largest_magnitude(tiles: list[Array], maxima: Ref) -> Array:
    """max(abs(y)), or NaN. Mosaic's reduction across warps has one scratch for all warpgroups."""
    maxima[...] = magnitude_bits(reduce(jnp.maximum, (jnp.abs(y).max(axis=1) for y in tiles)))
    in_every_warp = plgpu.Layout.TILED(
        plgpu.Tiling(((WGMMA_ROWS,), (2,))),
        warp_dims=(plgpu.Replicated(4),),
        lane_dims=(-2,),
        vector_dim=-1,
    )
    return from_bits(plgpu.layout_cast(maxima[...], in_every_warp).max())


def _write_codes(layout: Layout, tiles: list[Array], factor: Array, staged: Ref, out: Ref) -> None:
    """Through shared memory, since a thread holds only single bytes of each row."""
    plgpu.wait_smem_to_gmem(0, wait_read_only=True)  # the token before has left `staged`

    def quantize() -> None:
        for rows, y in zip(layout.tiles, tiles, strict=True):
            staged[rows] = arithmetic.codes(y, factor)

    def clear() -> None:
        for rows in layout.tiles:
            zeros = jnp.zeros((WGMMA_ROWS, layout.n), jnp.int16)
            staged[rows] = plgpu.layout_cast(zeros, plgpu.Layout.WGMMA).astype(jnp.int4)

    lax.cond(factor > 0, quantize, clear)
    plgpu.commit_smem()
    token = staged.at[: layout.m]
    plgpu.copy_smem_to_gmem(token if token.shape == out.shape else token.reshape(out.shape), out)
