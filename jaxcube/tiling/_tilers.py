"""Ascend C's three host tilers."""

from typing import Any

from jaxcube.tiling._builder import UNSET, MatmulApiTilingBase, choices, int32s, or_else
from jaxcube.tiling._platform import PlatformInfo
from jaxcube.tiling._record import CubeTiling
from jaxcube.tiling._rules import core_grid


class MatmulApiTiling(MatmulApiTilingBase):
    """Tiles the product that one core computes."""


class BatchMatmulTiling(MatmulApiTilingBase):
    """Tiles one product of a batch. The layout setters say how the batch is stored."""


class MultiCoreMatmulTiling(MatmulApiTilingBase):
    """Shares a product among the cores that `set_dim` allows, and tiles one share."""

    def __init__(self, platform: PlatformInfo | str | None = None) -> None:
        super().__init__(platform)
        self._dim = 1
        self._single: tuple[int, ...] = (UNSET,) * 3
        self._alignment: tuple[int, ...] = (UNSET,) * 3
        self._single_range: tuple[int, ...] = (UNSET,) * 6
        self._split_k = False
        self._grid: tuple[int, ...] = ()

    def set_dim(self, dim: int) -> None:
        """The most cores to use. More than the chip has cubes means a launch from vector cores."""
        (self._dim,) = int32s(dim=dim)

    def set_single_shape(
        self, single_m: int = UNSET, single_n: int = UNSET, single_k: int = UNSET
    ) -> None:
        """Fix a core's share; an axis of -1 stays whole.

        All `dim` cores then take part, and the kernel's own loop must deal the shares out to them.
        """
        self._single = int32s(single_m=single_m, single_n=single_n, single_k=single_k)

    def set_single_range(
        self,
        max_m: int = UNSET,
        max_n: int = UNSET,
        max_k: int = UNSET,
        min_m: int = UNSET,
        min_n: int = UNSET,
        min_k: int = UNSET,
    ) -> None:
        """Bound a core's share."""
        self._single_range = int32s(
            max_m=max_m, max_n=max_n, max_k=max_k, min_m=min_m, min_n=min_n, min_k=min_k
        )

    def set_align_split(self, align_m: int, align_n: int, align_k: int) -> None:
        """Make each side of a core's share a multiple of these."""
        self._alignment = int32s(align_m=align_m, align_n=align_n, align_k=align_k)

    def enable_multi_core_split_k(self, flag: bool) -> None:
        """Let cores share K; see `plan` for when they still do not."""
        self._split_k = flag

    set_split_k = enable_multi_core_split_k  # its name in earlier releases of CANN

    def get_tiling(self) -> CubeTiling:
        tiling = super().get_tiling()
        self._grid = core_grid(tiling, self._extents())
        return tiling

    def get_single_shape(self) -> tuple[int, int, int]:
        """singleCoreM, singleCoreN and singleCoreK of the last `get_tiling`."""
        t = self._planned()
        return t.single_core_m, t.single_core_n, t.single_core_k

    def get_core_num(self) -> tuple[int, int, int]:
        """The cores that the last `get_tiling` used, and its shares along M and along N."""
        return self._planned().used_core_num, self._grid[0], self._grid[1]

    def options(self) -> dict[str, Any]:
        own = {"cores": self._dim, "split_k": self._split_k, "caller_loops": self._caller_loops}
        return super().options() | own

    @property
    def _caller_loops(self) -> bool:
        return any(size != UNSET for size in self._single)

    def _choices(self) -> dict[str, Any]:
        single = self._single
        if self._caller_loops:
            single = or_else(single, self._extents())
        return super()._choices() | choices("single", single, self._single_range, self._alignment)

    def _fields_set_by_hand(self) -> dict[str, int]:
        all_cores = {"used_core_num": self._dim} if self._caller_loops else {}
        return super()._fields_set_by_hand() | all_cores

    def _planned(self) -> CubeTiling:
        if self._last is None:
            raise ValueError("there is no tiling yet: call get_tiling first")
        return self._last
