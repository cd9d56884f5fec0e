"""Chips, tiling records, their legality and cost, and a planner. Nothing here needs JAX."""

from jaxcube.tiling._platform import PlatformInfo

__all__ = ["PlatformInfo"]
