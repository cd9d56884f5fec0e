"""Scripts that do the work of upstream's `gen_data.py` files in the same way, as peers.

Run as a file, so that nothing else is imported: `python golden_peers.py NAME SIZE...`. Each writes
into the working directory.
"""

import struct
import sys

import numpy as np


def philox(rows: int, columns: int) -> None:
    """Python integers, one block at a time, and then one float at a time."""
    words = []
    for block in range(rows * columns // 4):
        state, key = (block, 0, 0, 0), (0, 0)
        for _ in range(10):
            state, key = _round(state, key)
        words += state
    unit = (struct.pack("I", word & 0x7FFFFF | 0x3F800000) for word in np.array(words, np.uint32))
    floats = [struct.unpack("f", raw)[0] - 1 for raw in unit]
    np.array(floats + [0] * 256, np.float32).tofile("golden.bin")


def _round(state: tuple[int, ...], key: tuple[int, ...]) -> tuple[tuple[int, ...], ...]:
    p, q, low = 0xD2511F53 * state[0], 0xCD9E8D57 * state[2], 0xFFFFFFFF
    mixed = q >> 32 ^ state[1] ^ key[0], q & low, p >> 32 ^ state[3] ^ key[1], p & low
    return mixed, (key[0] + 0x9E3779B9 & low, key[1] + 0xBB67AE85 & low)


def flat_quant(k: int, m: int, n: int) -> None:
    """Everything in memory; float32 products; scales alone, and no codes."""
    shapes = {"x": (k, m, n), "p1": (m, m), "p2": (n, n)}
    inputs = {name: np.random.uniform(size=size).astype("f2") for name, size in shapes.items()}
    x, p1, p2 = (array.astype("f4") for array in inputs.values())
    ((p1 @ (x @ p2)).max(axis=(1, 2)) / 7).tofile("scale.bin")
    for name, array in inputs.items():
        array.tofile(f"{name}.bin")


def w4a8_numpy(m: int, n: int, k: int) -> None:
    """A float32 product of int8 arrays, without the imports that upstream makes and never uses."""
    a, b = (np.random.randint(-8, 8, size, np.int8) for size in ((m, k), (k, n)))
    even = np.pad(b, ((0, 0), (0, n % 2)))
    (even[:, 0::2] & 15 | even[:, 1::2] << 4).tofile("inputB.dat")
    a.tofile("inputA.dat")
    c = np.float32(1.5) * (a.astype("f4") @ b.astype("f4"))
    c.astype("f2").tofile("inputC.dat")
    c.tofile("expected.dat")


def w4a8(m: int, n: int, k: int) -> None:
    """As upstream runs it: after importing torch. It imports pandas too, which is left out."""
    import torch  # noqa: F401

    w4a8_numpy(m, n, k)


if __name__ == "__main__":
    globals()[sys.argv[1]](*map(int, sys.argv[2:]))
