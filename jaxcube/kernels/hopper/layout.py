"""How the fused FlatQuant kernel shares out one multiprocessor of an H100 or H200."""

import math
from dataclasses import dataclass

from jaxcube.core.integers import round_up

# The (M, N) that the kernel is compiled and tested at. It needs 48 < M <= 128, and an N of 64 or
# 128; another multiple of 16 between them will do if M * N is a multiple of 256.
SHAPES = ((56, 64), (64, 64), (64, 80), (64, 112), (64, 128), (86, 128), (108, 128), (112, 128))

WGMMA_ROWS = 64
_WGMMA_DEPTH = 16

# Of a block's 227 KiB, one is left for barriers and Mosaic's own scratch.
_SHARED_BYTES = 226 * 1024
_ALIGNMENT = 1024
_MAX_STAGES = 3


@dataclass(frozen=True)
class Layout:
    """Sizes for tokens of `m` by `n` 16-bit elements. Each warpgroup has a token of its own."""

    m: int
    n: int
    max_warpgroups: int = 4

    @property
    def rows(self) -> int:
        """`m`, padded to what the left product can sum over."""
        return round_up(self.m, _WGMMA_DEPTH)

    @property
    def tiles(self) -> list[slice]:
        """The rows of each wgmma. A second tile overlaps the first, so that it needs no padding."""
        return [slice(row, row + WGMMA_ROWS) for row in sorted({0, self.rows - WGMMA_ROWS})]

    @property
    def pitch(self) -> int:
        """Elements in a stored row of `x`: an odd number of 16 bytes, so that no banks conflict."""
        return self.n + 8

    @property
    def right_swizzle(self) -> int:
        return 2 * math.gcd(self.n, 64)

    @property
    def left_swizzle(self) -> int:
        return 2 * math.gcd(self.n, self.rows, 64)

    @property
    def swizzles_codes(self) -> bool:
        """Whether a row of codes is as wide as a swizzle. The others need none."""
        return self.n in (64, 128)

    @property
    def warpgroups(self) -> int:
        """As many as there is room for: the tensor cores serve one while the others quantize."""
        # Three warpgroups get 168 registers a thread, and two tiles spill out of those.
        by_registers = min(4 if len(self.tiles) == 1 else 2, self.max_warpgroups)
        return max(w for w in range(1, by_registers + 1) if self._fits(w, 1))

    @property
    def stages(self) -> int:
        """Tokens that each warpgroup has on their way in."""
        return max(s for s in range(1, _MAX_STAGES + 1) if self._fits(self.warpgroups, s))

    def _fits(self, warpgroups: int, stages: int) -> bool:
        u = 2 * self.rows * self.n
        own = (2 * stages * self.rows * self.pitch, u, u // 4, 4 * WGMMA_ROWS)
        buffers = (2 * self.rows**2, 2 * self.n**2, *(warpgroups * size for size in own))
        return sum(round_up(size, _ALIGNMENT) for size in buffers) <= _SHARED_BYTES
