"""The operators in plain NumPy, step by step. Nothing here comes from the product."""

import ml_dtypes
import numpy as np

F32, F16, BF16 = np.float32, np.float16, ml_dtypes.bfloat16


def exact_inputs(shape, dtype, seed=0):
    """Every float32 sum of these is exact, yet U and Y need rounding. No factor is symmetric."""
    rng, (m, n) = np.random.default_rng(seed), shape[-2:]
    x, p2 = (rng.integers(-63, 64, s) / 64 for s in (shape, (n, n)))
    p1 = rng.integers(-1, 2, (m, m)) if m > 1 else np.array([[-0.75]])
    return x.astype(dtype), p1.astype(dtype), p2.astype(dtype)


def random_inputs(shape, dtype, seed=0):
    rng, (m, n) = np.random.default_rng(seed), shape[-2:]
    p1, p2 = (rng.standard_normal((size, size)) / size**0.5 for size in (m, n))
    return rng.standard_normal(shape, F32).astype(dtype), p1.astype(dtype), p2.astype(dtype)


def pack(codes):
    nibbles = np.asarray(codes).astype(np.int16) % 16
    if nibbles.shape[-1] % 2:
        nibbles = np.concatenate([nibbles, np.zeros_like(nibbles[..., :1])], -1)
    return (nibbles[..., 0::2] + 16 * nibbles[..., 1::2]).astype(np.uint8)


def unpack(packed):
    packed = np.asarray(packed).astype(np.int64)
    nibbles = np.stack([packed % 16, packed // 16], -1)
    nibbles = nibbles.reshape(*packed.shape[:-1], 2 * packed.shape[-1])
    return np.where(nibbles < 8, nibbles, nibbles - 16)


def transform(x, p1, p2):
    u = x if p2 is None else (x.astype(float) @ p2.astype(float)).astype(F32).astype(x.dtype)
    return (p1.astype(float) @ u.astype(float)).astype(F32)


def keep_bits(x, bits, rounding=np.rint):
    """With `bits` mantissa bits, after the leading one."""
    fraction, exponent = np.frexp(np.asarray(x, F32))
    return np.ldexp(rounding(fraction * 2.0 ** (bits + 1)), exponent - bits - 1).astype(F32)


def eleven_bits(y):
    return keep_bits(y, 10)


def half(y):
    return y.astype(F16).astype(F32)


@np.errstate(all="ignore")
def flat_quant(x, p1, p2, clip_ratio=1.0, *, chip=False, key_5=False, bits=4):
    """Codes and scales. `chip` gives Y the range of float16."""
    narrow = (lambda y: y) if x.dtype == F32 else half if chip else eleven_bits
    y, top = narrow(transform(x, p1, p2)), F32(2 ** (bits - 1) - 1)
    largest = np.abs(y).max(axis=(-2, -1), keepdims=True)
    ratio = np.asarray(clip_ratio, F32)[..., None, None]
    if key_5:
        scale = largest * (ratio / top)
        z = y / scale
    else:
        scale = (largest * ratio) / top
        z = y * np.where(largest == 0, top, (top / ratio) / largest)
    codes = np.clip(np.rint(z if x.dtype == F32 else half(z)), -top - 1, top)
    return np.nan_to_num(codes, nan=0).astype(np.int64), scale[..., 0, 0]


FP4 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6])


def mx_exponent(largest, dst_type_max):
    fraction, exponent = np.frexp(largest)
    if largest == 0:
        return 0
    if dst_type_max in (0, 6, 7):
        above = dst_type_max != 0 and 2 * fraction > dst_type_max / 4
        return max(int(exponent) + 126 + int(above), 2) - 2
    fraction, exponent = np.frexp(F32(largest) * (F32(1) / F32(dst_type_max)))
    return int(exponent) + 126 + int(fraction > 0.5)


def flat_quant_mx(x, p1, p2, dst_type_max=0):
    """Codes `[K, M*N]` and scale bytes `[K, blocks/2, 2]`."""
    size = x.shape[1] * x.shape[2]
    y = transform(x, p1, p2).reshape(len(x), size)
    y = y if x.dtype == F32 else y.astype(BF16).astype(F32)
    pairs = -(-size // 64)
    blocks = np.pad(y, ((0, 0), (0, -size % 64))).reshape(len(x), 2 * pairs, 32)
    finite = np.isfinite(blocks).all(-1)
    blocks = np.where(finite[..., None], blocks, 0)
    exponents = np.vectorize(mx_exponent, [int])(np.abs(blocks).max(-1), dst_type_max)
    z = blocks.astype(float) * 2.0 ** (127 - exponents[..., None])
    # Among equally near magnitudes, the first in this order is the one with an even code.
    order = np.array([0, 2, 4, 6, 1, 3, 5, 7])
    nearest = order[np.abs(np.abs(z)[..., None] - FP4[order]).argmin(-1)]
    codes = (nearest + 8 * np.signbit(z)).reshape(len(x), 64 * pairs)[:, :size]
    return codes, np.where(finite, exponents, 255).reshape(len(x), pairs, 2).astype(np.uint8)


def philox_block(key, counter, rounds):
    """Four words, from a key and a counter that are Python integers."""
    word = 2**32
    k = [key % word, key // word]
    c = [counter // word**i % word for i in range(4)]
    for _ in range(rounds):
        p, q = divmod(0xD2511F53 * c[0], word), divmod(0xCD9E8D57 * c[2], word)
        c = [q[0] ^ c[1] ^ k[0], q[1], p[0] ^ c[3] ^ k[1], p[1]]
        k = [(k[0] + 0x9E3779B9) % word, (k[1] + 0xBB67AE85) % word]
    return c


def philox_words(key, counter, positions, rounds=10):
    words = [
        philox_block(key, counter + int(i) // 4, rounds)[int(i) % 4] for i in np.ravel(positions)
    ]
    return np.array(words, np.uint32).reshape(np.shape(positions))


def dequantize_mx(codes, exponents):
    """From E2M1 codes `[K, size]`, 0 to 15, and scale bytes `[K, blocks/2, 2]`."""
    values = np.where(codes < 8, 1, -1) * FP4[codes % 8]
    powers = np.where(exponents == 255, np.nan, 2.0 ** (exponents.astype(int) - 127))
    powers = powers.reshape(len(codes), 2 * exponents.shape[1]).repeat(32, 1)
    return (values * powers[:, : codes.shape[1]]).astype(F32)


def write_out(sums, dtype, scale=None, offset=None):
    """The result of a product, from its exact sums."""
    if dtype == np.int32:
        return sums.astype(np.int32)
    y = sums.astype(F32) * F32(1 if scale is None else scale)
    if dtype in (np.int8, np.uint8):
        y = np.rint(np.nan_to_num(y).clip(-256, 255)) + np.rint(0 if offset is None else offset)
        y = y.clip(np.iinfo(dtype).min, np.iinfo(dtype).max)
    return y.astype(dtype)


def clamp(x, low, high):
    def above(a, b):
        if x.dtype.kind in "iu":
            return a > b
        a, b = a.astype(float), b.astype(float)
        return (a > b) | ((a == b) & np.signbit(b) & ~np.signbit(a))

    y = np.where(above(low, x), low, x)
    y = np.where(above(y, high), high, y)
    return np.where(x != x, x, np.where(high != high, high, np.where(low != low, low, y)))


def to_fractals(a, name, c0):
    """Element by element. The first letter orders the fractals, and the second their elements."""
    height, width = (16, c0) if name[1] == "Z" else (c0, 16)
    row, column = np.indices(a.shape[-2:])
    grid = -(-a.shape[-2] // height), -(-a.shape[-1] // width)
    outer, inner = (row // height, column // width), (row % height, column % width)
    if name[0] == "N":
        grid, outer = grid[::-1], outer[::-1]
    z = np.zeros((*a.shape[:-2], *grid, 16, c0), a.dtype)
    z[(..., *outer, *(inner if name[1] == "Z" else inner[::-1]))] = a
    return z
