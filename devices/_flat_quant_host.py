"""The choices that the chip's host code makes for FlatQuant (hicann/ops-nn, quant/flat_quant)."""

import dataclasses
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxcube import tiling
from jaxcube.core.integers import FRACTAL, ceil_div, round_up
from jaxcube.kernels.ascend.cube_core import Blocks
from jaxcube.kernels.ascend.tokens import Schedule
from jaxcube.tiling import CubeTiling, PlatformInfo

# The host takes these sizes for granted, whatever the chip has.
_L1_BYTES, _KEY_6_L0C_BYTES = 512 * 1024, 256 * 1024
_MAX_BASE, _KEY_6_BASE_K = 128, 64
_KEY_4_GROUP = 4


@dataclass(frozen=True)
class FlatQuantPlan:
    """What the host would choose for one launch."""

    key: int  # the tiling key, 1 to 6, which names the kernel
    block_dim: int
    workspace: int  # bytes, the fixed part included
    iter_batch: int  # tokens in a step of key 6
    tokens_per_core: tuple[int, ...]  # for each cube core, or with key 4 each vector core
    right: CubeTiling | None  # the two products of key 4
    left: CubeTiling | None
    buffers: Mapping[str, int] = dataclasses.field(hash=False)  # bytes that one core holds


@dataclass(frozen=True)
class Host:
    """The host's rules for `k` tokens of `m` by `n`; `mx` asks for FP4."""

    platform: PlatformInfo
    k: int
    m: int
    n: int
    dtype: np.dtype
    mx: bool = False

    @property
    def padded(self) -> tuple[int, int]:
        return round_up(self.m, FRACTAL), round_up(self.n, FRACTAL)

    @property
    def key(self) -> int:
        ma, na = self.padded
        if self.mx or self.platform.family == "950":
            return 6 if self.mx and (ma, na) == (self.m, self.n) else 4
        if self.m == 1 and self.n % 8 == 0:
            return 5
        if ma <= 64 and na <= 128 and self.k > 1:
            return 2
        if 2 * (ma * ma + na * na + 4 * ma * na) > _L1_BYTES:
            return 4
        return 3 if max(ma, na) > _MAX_BASE else 1

    @property
    def cores(self) -> int:
        """The cores that share out the tokens: with key 4 the vector cores lead."""
        return self.platform.cube_cores * (2 if self.key == 4 else 1)

    @property
    def workspace(self) -> int:
        k, m, n, (ma, na) = self.k, self.m, self.n, self.padded
        staged = min(ceil_div(k, 4), 2 * self.platform.cube_cores) * (8 * m * n + 32 * ma * n)
        own = {2: 2 * (round_up(k, 2) * ma * n + ma * ma), 4: staged, 5: 32 * k * na, 6: staged}
        return (48 if self.mx else 16) * 2**20 + own.get(self.key, 2 * k * ma * n)

    @property
    def iter_batch(self) -> int:
        ma, na = self.padded
        in_l1 = (_L1_BYTES - 2 * ma * ma - 2 * na * na) // (4 * ma * na)
        per_core = ceil_div(self.k, self.platform.cube_cores)
        return max(1, min(in_l1, 256 // max(ma, na), 32768 // (ma * na), per_core))

    @property
    def group(self) -> int:
        """Tokens in one step."""
        slab = min(_MAX_BASE, round_up(ceil_div(self.k, self.cores), FRACTAL))
        return {2: 2, 4: _KEY_4_GROUP, 5: slab, 6: self.iter_batch}.get(self.key, 1)

    def span(self, count: Any) -> Any:
        """Consecutive tokens that a core takes, of `count`. Key 6 deals them out instead."""
        if self.key == 4:
            return round_up(ceil_div(count, self.cores), _KEY_4_GROUP)
        unit = self.group if self.key == 5 else 1
        units = ceil_div(count, unit)
        batch = round_up(ceil_div(units, 16 * self.cores), 4)
        return unit * round_up(ceil_div(units, self.cores), batch)

    def tokens_of(self, core: Any, count: Any, xp: Any = np) -> Any:
        if self.key == 6:
            rounds, rest = divmod(count, self.group * self.cores)
            return rounds * self.group + ceil_div(rest - core, self.cores)
        span = self.span(xp.maximum(count, 1))
        return xp.clip(count - core * span, 0, span)

    def share(self, core: Any, count: Any) -> tuple[Any, Callable[[Any], Any]]:
        def first_token(step: Any) -> Any:
            if self.key != 6:
                return core * self.span(count) + step * self.group
            rounds, rest = divmod(count, self.group * self.cores)
            each, extra = divmod(rest, self.cores)
            last = count - rest + core * each + jnp.minimum(core, extra)
            return jnp.where(step < rounds, (step * self.cores + core) * self.group, last)

        return ceil_div(self.tokens_of(core, count, jnp), self.group), first_token

    def tilings(self) -> tuple[CubeTiling, CubeTiling]:
        """The right and the left product of key 4, each for one core."""
        k, m, n = self.k, self.m, self.n
        rows, options = _KEY_4_GROUP * m, (self.dtype, self.platform, 1)
        right = tiling.plan(
            rows, n, n, *options, out_dtype=self.dtype, org_shape=(max(k * m, rows), n, n, n)
        )
        return right, tiling.plan(m, n, m, *options, out_dtype="float32")

    def schedule(self) -> Schedule:
        key, group, (ma, na) = self.key, self.group, self.padded
        m, n = min(ma, _MAX_BASE), min(na, _MAX_BASE)
        left: Blocks | None
        if key == 4:
            right, left = map(Blocks.of, self.tilings())
        elif key == 6:
            slots = (2, 2, 2 if 8 * group * ma * na <= _KEY_6_L0C_BYTES else 1)
            right = Blocks(group * ma, na, _KEY_6_BASE_K, slots)
            left = Blocks(ma, na, _KEY_6_BASE_K, slots)
        elif key == 5:
            right, left = Blocks(group, n, n), None
        else:
            right, left = Blocks(group * m, n, n), Blocks(m, group * n, m)
        return Schedule(self.cores, group, self.share, right, left, {4: 0, 6: 1}.get(key, 2))

    def plan(self, buffers: Mapping[str, int]) -> FlatQuantPlan:
        split = tuple(self.tokens_of(np.arange(self.cores), self.k).tolist())
        right, left = self.tilings() if self.key == 4 else (None, None)
        choices = (self.key, self.platform.cube_cores, self.workspace, self.iter_batch)
        return FlatQuantPlan(*choices, split, right, left, buffers)
