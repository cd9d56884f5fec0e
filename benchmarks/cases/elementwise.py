"""Philox and Clamp."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import randomgen

import jaxcube
from benchmarks import peers
from benchmarks.cases import Case
from benchmarks.inputs import described, integers

TINY, USUAL, TEN_TIMES, ODD = 1000, 2**22, 10 * 2**22, 5_000_001
DTYPES = ("int8", "uint8", "int16", "uint16", "int32", "uint32", "float16", "bfloat16")


@partial(jax.jit, static_argnums=1)
def xla_philox(state, words):
    algorithm = jax.lax.RandomAlgorithm.RNG_PHILOX
    return jax.lax.rng_bit_generator(state, (words,), algorithm=algorithm)[1]


def other_generators(words, dtype):
    bits = randomgen.Philox(0, number=4, width=32)
    generator = np.random.Generator(bits)
    if dtype == "float32":
        return {"randomgen": partial(generator.random, words, np.float32)}
    return {
        "randomgen": partial(bits.random_raw, words),
        "randomgen in pairs": partial(generator.integers, 2**64, size=words // 2, dtype="u8"),
        "JAX": partial(xla_philox, jnp.zeros(4, jnp.uint32), words),
    }


def philox():
    sizes = [(words, "uint32") for words in (TINY, USUAL, TEN_TIMES, ODD, TEN_TIMES + 3)]
    sizes += [(USUAL, "int32"), (USUAL, "float32")]
    arrays = jnp.uint32([1, 0]), jnp.uint32([2, 0, 0, 0])
    for device, (words, dtype) in [("xla", s) for s in sizes] + [("950", (65535, "uint32"))]:
        call = partial(jaxcube.philox, shape=words, dtype=dtype, device=device)
        yield Case(
            "philox", f"{words} {dtype}", call, arrays, other_generators(words, dtype), device
        )
    call, others = partial(jaxcube.philox, 1, 2, TINY), other_generators(TINY, "uint32")
    yield Case("philox", f"{TINY} uint32, integer key", call, (), others, "xla")
    call = partial(jaxcube.philox, shape=(2048, 2044), stride=4096)
    others = other_generators(2048 * 2044, "uint32")
    yield Case("philox", "2048x2044 uint32, strided", call, arrays, others, "xla")


def clamp_case(size, dtype, device):
    x = integers((size,), 8, dtype)
    # NumPy is quickest with bounds of the array's own type.
    low, high = x.dtype.type(3), x.dtype.type(90)
    others = peers.in_both(lambda xp, x: xp.clip(x, low, high), x)
    call = partial(jaxcube.clamp, min=3, max=90, device=device)
    return Case("clamp", described((size,), dtype), call, (x,), others, device)


def clamp():
    for size in (TINY, USUAL, TEN_TIMES, ODD):
        yield clamp_case(size, "float32", "xla")
    for dtype in DTYPES:
        yield clamp_case(USUAL, dtype, "xla")
    with jax.enable_x64(True):
        for dtype in ("int64", "uint64", "float64"):
            yield clamp_case(USUAL, dtype, "xla")
    for size, dtype in ((TINY, "float32"), (USUAL, "float32"), (ODD, "int8")):
        yield clamp_case(size, dtype, "950")


def cases():
    yield from philox()
    yield from clamp()
