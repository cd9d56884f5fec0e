"""A matrix as host code describes it to a builder, and where each may lie."""

from typing import Any, NamedTuple, Self

from jaxcube.core.errors import UnsupportedError
from jaxcube.tiling._chips import OLDEST_FAMILIES
from jaxcube.tiling._enums import CubeFormat, DataType, TPosition, member
from jaxcube.tiling._options import flag
from jaxcube.tiling._platform import PlatformInfo

IN_L1 = (TPosition.TSCM, TPosition.A1, TPosition.B1, TPosition.SPM)
IN_UB = (TPosition.VECIN, TPosition.VECOUT, TPosition.VECCALC)
_OUTSIDE_L1 = (TPosition.GM, *IN_UB)
_ANYWHERE = _OUTSIDE_L1 + IN_L1


class Matrix(NamedTuple):
    pos: TPosition = TPosition.GM
    format: CubeFormat = CubeFormat.ND
    dtype: DataType = DataType.DT_FLOAT
    transposed: bool = False

    @classmethod
    def of(cls, pos: Any, format: Any, dtype: Any, is_trans: Any = False) -> Self:
        enums = member(TPosition, pos), member(CubeFormat, format), member(DataType, dtype)
        return cls(*enums, flag("is_trans", is_trans))


def require_positions(
    a: Matrix, b: Matrix, c: Matrix, bias: Matrix | None, chip: PlatformInfo
) -> None:
    places: list[tuple[str, Matrix, tuple[TPosition, ...]]]
    places = [("A", a, _ANYWHERE), ("B", b, _ANYWHERE), ("C", c, (*_OUTSIDE_L1, TPosition.TSCM))]
    if bias is not None:
        if bias.format != CubeFormat.ND:
            raise ValueError(f"the bias must be ND, got {bias.format.name}")
        old_chip = chip.family in OLDEST_FAMILIES
        places.append(("the bias", bias, _OUTSIDE_L1 if old_chip else _ANYWHERE))
    for name, matrix, allowed in places:
        if matrix.pos not in allowed:
            raise UnsupportedError(
                f"{name} cannot be at {matrix.pos.name} on {chip.soc_version}; "
                f"it can be at {', '.join(pos.name for pos in allowed)}"
            )
