"""Chooses a tiling that keeps the rules and is fast under the cost model."""

from jaxcube.tiling.planner._plan import plan
from jaxcube.tiling.planner._request import Bounds

__all__ = ["Bounds", "plan"]
