"""Rotary positions: the frequencies that a config asks for, and the rotation."""

import math
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxcube.core.arguments import either

_ORIGINAL = "original_max_position_embeddings"
_OPTIONS = {
    "default": (),
    "linear": ("factor",),
    # This one changes nothing up to max_position_embeddings, and we refuse longer sequences.
    "dynamic": ("factor",),
    "llama3": ("factor", "low_freq_factor", "high_freq_factor"),
    "yarn": (
        *("factor", "attention_factor", "mscale", "mscale_all_dim"),
        *("beta_fast", "beta_slow", "truncate"),
    ),
}


class Rope(NamedTuple):
    frequencies: tuple[float, ...]
    gain: float = 1.0

    def rotate(self, x: Array, positions: Array) -> Array:
        """`x` is `[batch, tokens, heads, head_dim]`, and `positions` is `[tokens]`."""
        frequencies = np.array(self.frequencies, np.float32).reshape(1, 1, 1, -1)
        angle = positions.astype(jnp.float32).reshape(1, -1, 1, 1) * frequencies
        cos, sin = jnp.cos(angle) * self.gain, jnp.sin(angle) * self.gain
        a, b = jnp.split(x, 2, -1)
        return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], -1)


def read_rope(config: dict[str, Any], dim: int) -> Rope:
    key = "rope_scaling" if config.get("rope_scaling") else "rope_parameters"
    given = {
        name: value for name, value in dict(config.get(key) or {}).items() if value is not None
    }
    kind = given.pop("rope_type", given.pop("type", "default"))
    if kind not in _OPTIONS:
        raise ValueError(f"the rope_type in {key} must be {either(_OPTIONS)}, got {kind!r}")
    theta = given.pop("rope_theta", config.get("rope_theta", 1e4))
    original = given.pop(_ORIGINAL, config["max_position_embeddings"])
    original = config.get(_ORIGINAL) or original
    for name, value in given.items():
        if name not in _OPTIONS[kind] and (name, value) != ("partial_rotary_factor", 1):
            raise ValueError(f"the option {name} = {value!r} in {key} is not supported for {kind}")
    for name, value in {"rope_theta": theta, "factor": given.get("factor", 1)}.items():
        if not isinstance(value, int | float) or not 0 < value < math.inf:
            raise ValueError(f"{name} must be a positive number, got {value!r}")

    frequencies, gain = float(theta) ** (-np.arange(0, dim, 2) / dim), 1.0
    if kind == "linear":
        frequencies /= given["factor"]
    elif kind == "llama3":
        band = given["low_freq_factor"], given["high_freq_factor"]
        frequencies *= np.interp(frequencies * original / math.tau, band, (1 / given["factor"], 1))
    elif kind == "yarn":
        given.setdefault("factor", config["max_position_embeddings"] / original)
        frequencies *= _yarn_shares(given, theta, original, dim)
        gain = given.get("attention_factor", _yarn_gain(given))
    return Rope(tuple(frequencies.tolist()), float(gain))


def _yarn_shares(given: dict[str, Any], theta: float, original: int, dim: int) -> np.ndarray:
    """YaRN (arXiv:2309.00071) keeps fast pairs, slows slow ones, and blends those between."""
    turns = np.array([given.get("beta_fast") or 32, given.get("beta_slow") or 1])
    low, high = dim / 2 * np.log(original / (math.tau * turns)) / math.log(theta)
    if given.get("truncate", True):
        low, high = math.floor(low), math.ceil(high)
    low, high = max(low, 0), min(high, dim - 1)
    slowed = np.clip((np.arange(dim // 2) - low) / (high - low or 1e-3), 0, 1)
    return 1 + slowed * (1 / given["factor"] - 1)


def _yarn_gain(given: dict[str, Any]) -> float:
    growth = 0.1 * math.log(max(given["factor"], 1))
    if given.get("mscale") and given.get("mscale_all_dim"):
        return (1 + growth * given["mscale"]) / (1 + growth * given["mscale_all_dim"])
    return 1 + growth
