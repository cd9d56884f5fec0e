"""Philox, Clamp and packing on the CPU against their peers: `python -m benchmarks.elementwise`."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import randomgen

import jaxcube
from benchmarks.timing import print_row, race


@partial(jax.jit, static_argnums=1)
def xla_philox(state, words):
    algorithm = jax.lax.RandomAlgorithm.RNG_PHILOX
    return jax.lax.rng_bit_generator(state, (words,), algorithm=algorithm)[1]


def philox():
    print_row("Philox words", "jaxcube", "randomgen", "XLA's Philox", "ratio", header=True)
    generator = randomgen.Philox(0, number=4, width=32)
    for words in (1000, 100_003, 2**21, 2_000_000, 2**21 + 5, 5_000_001, 2**25, 2**25 + 3):
        runs = {
            "jaxcube": partial(jaxcube.philox, 1, 2, words),
            # Its quickest ways to 32-bit words: one a call, or two to a 64-bit draw.
            "raw": partial(generator.random_raw, words),
            "pairs": partial(
                np.random.Generator(generator).integers, 2**64, size=words // 2, dtype="u8"
            ),
            "xla": partial(xla_philox, jnp.zeros(4, jnp.uint32), words),
        }
        ours, raw, pairs, xla = race(runs, 0.4).values()
        print_row(words, ours, min(raw, pairs), xla, f"{min(raw, pairs, xla) / ours:.2f}x")


def clamp():
    sizes = (2**20, 2**22, 2**26)
    print_row("clamp / copy", *(f"{size} elements" for size in sizes), header=True)
    copy = jax.jit(jnp.copy)
    with jax.enable_x64(True):
        integers = [f"{sign}int{bits}" for bits in (8, 16, 32, 64) for sign in ("", "u")]
        for dtype in (*integers, "float16", "bfloat16", "float32"):
            ratios = []
            for size in sizes:
                x = jnp.tile(jnp.arange(128, dtype=dtype), size // 128)
                runs = {"clamp": partial(jaxcube.clamp, x, 3, 90), "copy": partial(copy, x)}
                ms = race(runs, 0.15)
                ratios.append(f"{ms['clamp'] / ms['copy']:.2f}")
            print_row(dtype, *ratios)


def packing():
    codes = np.random.default_rng(0).integers(-8, 8, (2048, 4096), np.int8)
    on_device, packed = jnp.asarray(codes), jaxcube.pack_int4(codes)
    signed = np.asarray(packed).view(np.int8)
    cases = {
        "pack_int4": (
            partial(jaxcube.pack_int4, on_device),
            lambda: (codes[:, 0::2] & 15) | (codes[:, 1::2] << 4),
        ),
        "unpack_int4": (
            partial(jaxcube.unpack_int4, packed),
            lambda: np.stack([signed << 4 >> 4, signed >> 4], -1),
        ),
    }
    print_row("2048x4096 codes", "jaxcube", "NumPy", "ratio", header=True)
    for name, runs in cases.items():
        ours, numpy = race(dict(enumerate(runs)), 0.2).values()
        print_row(name, ours, numpy, f"{numpy / ours:.2f}x")


if __name__ == "__main__":
    for table in (philox, clamp, packing):
        table()
        print()
