"""NumPy scripts that do the work of upstream's `gen_data.py` and `verify_result.py`, as peers.

`python golden_peers.py NAME ARGUMENT...` runs one as a script, with nothing imported but NumPy.
They hold everything in memory, and write no tiling, manifest or checksum.
"""

import sys

import numpy as np


def _uniform(shape, dtype):
    if dtype.startswith("int"):
        return np.random.default_rng().integers(-8, 8, shape, dtype)
    return (np.random.default_rng().random(shape, "f4") * 2 - 1).astype(dtype, copy=False)


def _save(folder, **arrays):
    for name, array in arrays.items():
        array.tofile(f"{folder}/{name}.bin")


def flat_quant(folder, k, m, n, dtype="float16"):
    """Float32 products, and scales alone: upstream's script makes no codes."""
    x, p1, p2 = (_uniform(shape, dtype) for shape in ((k, m, n), (m, m), (n, n)))
    y = p1.astype("f4") @ (x.astype("f4") @ p2.astype("f4"))
    _save(folder, x=x, p1=p1, p2=p2, scale=y.max(axis=(1, 2)) / 7)


def w4a8(folder, m, n, k):
    """Without the imports of torch and pandas, which upstream's script makes and never uses."""
    a, b = _uniform((m, k), "int8"), _uniform((k, n), "int8")
    even = np.pad(b, ((0, 0), (0, n % 2)))
    c = np.float32(1.5) * (a.astype("f4") @ b.astype("f4"))
    _save(folder, a=a, b=even[:, 0::2] & 15 | even[:, 1::2] << 4, c=c.astype("f2"), expected=c)


def matmul(folder, m, n, k, dtype="float16"):
    """Through float32 for integers too: NumPy's own integer product is far slower."""
    a, b = _uniform((m, k), dtype), _uniform((k, n), dtype)
    c = a.astype("f4", copy=False) @ b.astype("f4", copy=False)
    _save(folder, a=a, b=b, golden=c.astype("int32" if dtype == "int8" else dtype, copy=False))


def philox(folder, count):
    """Whole arrays at a time, where upstream's script loops over Python integers."""
    a = np.arange(-(-count // 4), dtype="u8")
    b = c = d = np.zeros_like(a)
    for turn in range(10):
        p, q, low = 0xD2511F53 * a, 0xCD9E8D57 * c, 0xFFFFFFFF
        keys = turn * 0x9E3779B9 & low, turn * 0xBB67AE85 & low
        a, b, c, d = q >> 32 ^ b ^ keys[0], q & low, p >> 32 ^ d ^ keys[1], p & low
    words = np.stack([a, b, c, d], axis=1, dtype="u4").reshape(-1)[:count]
    _save(folder, golden=np.pad((words & 0x7FFFFF | 0x3F800000).view("f4") - 1, (0, 256)))


def clamp(folder, count, dtype="float32"):
    x, low, high = (_uniform(count, dtype) for _ in range(3))
    _save(folder, x=x, low=low, high=high, golden=np.minimum(np.maximum(x, low), high))


def compare(output, golden, dtype):
    """The first mismatches, and their count."""
    actual, expected = np.fromfile(output, dtype), np.fromfile(golden, dtype)
    if dtype == "uint8":
        wrong = np.flatnonzero(actual != expected)
    else:
        wrong = np.flatnonzero(~np.isclose(actual, expected, 2e-3, 1e-4, equal_nan=True))
    return wrong[:10], wrong.size


if __name__ == "__main__":
    globals()[sys.argv[1]](*(int(word) if word.isdecimal() else word for word in sys.argv[2:]))
