"""Seeded operands for the benchmarks."""

import math

import jax.numpy as jnp
import numpy as np

_PERIOD = 1_000_003  # values repeat after this many, since drawing more takes longer than the runs


def normal(shape, dtype, scale=1.0):
    values = np.random.default_rng(0).standard_normal(min(math.prod(shape), _PERIOD)) * scale
    return jnp.asarray(np.resize(values.astype(jnp.dtype(dtype)), shape))


def integers(shape, bits, dtype="int8"):
    limit, count = 2 ** (bits - 1), min(math.prod(shape), _PERIOD)
    values = np.random.default_rng(0).integers(-limit, limit, count)
    return jnp.asarray(np.resize(values.astype(jnp.dtype(dtype)), shape))


def tokens_and_factors(shape, dtype):
    return normal(shape, dtype), *(normal((n, n), dtype, n**-0.5) for n in shape[1:])


def described(shape, *words):
    return " ".join(["x".join(map(str, shape)), *filter(None, words)])
