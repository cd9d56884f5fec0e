"""DynamicQuant, DynamicMxQuant and their products in plain NumPy, from the operators' formulas."""

import ml_dtypes
import numpy as np

from tests.oracle import BF16, F16, F32

FP8, FP4, E8M0 = ml_dtypes.float8_e4m3fn, ml_dtypes.float4_e2m1fn, ml_dtypes.float8_e8m0fnu


def grid(name):
    """Every value of a format, in order."""
    if name.startswith("int"):
        half = 2 ** (int(name[3:]) - 1)
        return np.arange(-half, half, dtype=F32)
    codes = np.arange(16 if "4" in name else 256, dtype=np.uint8)
    values = codes.view(FP4 if "4" in name else FP8).astype(F32)
    return np.unique(values[~np.isnan(values)])


def cast(z, name, rounding="even"):
    values = grid(name)
    z = np.clip(np.where(np.isnan(z), 0, z), values[0], values[-1]).astype(F32)
    if name.startswith("int"):
        return (
            np.rint(z) if rounding == "even" else np.trunc(z + np.copysign(0.5, z, dtype=float))
        ) + 0
    if rounding == "even":
        return z.astype(FP4 if "4" in name else FP8).astype(F32)
    sizes = abs(values[values >= 0])
    return np.copysign(sizes[np.searchsorted((sizes[1:] + sizes[:-1]) / 2, abs(z), "right")], z)


def linear(x, q, a2=False):
    """Levels in the shape of `x`, and scales and offsets `[..., units, 1]`."""
    v, values = F32(x).reshape(*x.shape[:-1], -1, q.group or x.shape[-1]), grid(q.name)
    top, span, offset = values[-1], values[-1] - values[0], None
    if q.symmetric:
        a = abs(v).max(-1, keepdims=True)
        scale = a * (F32(1) / top)
        z = v * (top / a) if a2 else v / scale
        if a2 and v.shape[-1] > (15040 if v.shape[-1] % 8 else 16320):
            scale = F32(1) / (top / a)
        z = np.where(np.isfinite(a), z, 0)
    else:
        high, low = v.max(-1, keepdims=True), v.min(-1, keepdims=True)
        scale = (
            np.maximum((high - low) / span, F32(1e-12)) if a2 else (high - low) * (F32(1) / span)
        )
        offset = top - high / scale
        z = (v * (F32(1) / scale) if a2 else v / scale) + offset
    return F32(cast(z, q.name, q.rounding)).reshape(x.shape), scale, offset


def microscaled(x, q):
    """Levels in the shape of `x`, and scale bytes `[..., blocks, 1]`."""
    size, width, top = q.group or 32, x.shape[-1], grid(q.name)[-1]
    v = np.pad(F32(x), [(0, 0)] * (x.ndim - 1) + [(0, -width % (2 * size))])
    v = v.reshape(*x.shape[:-1], -1, size)
    a = abs(v).max(-1, keepdims=True)
    if q.scale_rule == "down":
        e = np.maximum((a.view(np.int32) >> 23) - int(np.log2(top)), 0)
        multiplier = np.where(e == 0, 0, 2.0 ** (127 - e))
    else:
        s = np.float64(a * (F32(1) / top))
        e = np.nan_to_num(np.maximum(np.ceil(np.log2(s)) + 127, 0), posinf=0).astype(int)
        multiplier = 2.0 ** (127 - e)
    z = np.where(np.isfinite(a), v * multiplier, 0)
    levels = cast(F32(z), q.name, q.rounding).reshape(*x.shape[:-1], -1)[..., :width]
    return levels, np.where(np.isfinite(a), e, 255).astype(np.uint8), None


def quantize(x, q, a2=False):
    with np.errstate(all="ignore"):
        return microscaled(x, q) if q.name.startswith("mx") else linear(x, q, a2)


def stored(levels, name):
    """The bytes that hold these levels."""
    codes = levels.astype("int8" if "int" in name else FP4 if "4" in name else FP8).view(np.uint8)
    return codes[..., 0::2] & 15 | codes[..., 1::2] << 4 if "4" in name else codes


def spread(part, q, width):
    """A scale or an offset for each value."""
    part = part.view(E8M0).astype(F32) if part.dtype == np.uint8 else part
    size = q.group or (32 if q.name.startswith("mx") else width)
    return np.repeat(part[..., 0], size, -1)[..., :width]


def restore(levels, scale, offset, q):
    width = levels.shape[-1]
    with np.errstate(all="ignore"):
        centred = levels if offset is None else levels - spread(offset, q, width)
        return centred * spread(scale, q, width)


def widened_weights(levels, scale, offset, q, dtype, once=False):
    """What WeightQuantBatchMatmul multiplies."""
    width = levels.shape[-1]
    if offset is not None:
        levels = levels + F32(-spread(offset, q, width).astype(dtype))
        levels = levels if once else F32(levels.astype(dtype))
    return F32((levels * F32(spread(scale, q, width).astype(dtype))).astype(dtype))


def w4a8_in_halves(x, p, w, scale):
    """The 910B's W4A8, for scales `[n, groups]`."""
    cut = (scale.view(np.uint32) & 0xFFFFE000).view(F32)

    def terms(u):
        parts = zip(*(np.split(a, cut.shape[1], 1) for a in (u, w, cut)), strict=True)
        return [F32(a @ b.T) * s.T for a, b, s in parts]

    def in_float16(u):
        total = F16(0)
        for term in terms(u):
            total = total + F16(term)
        return F32(total)

    x, w = x.astype(int), w.astype(int)
    constant = sum(terms(np.full_like(x, 8)), F32(0))
    return (16 * in_float16(x >> 4) + in_float16((x & 15) - 8) + constant) * p


def edge_rows(dtype, width, seed=0):
    """Rows of every size that the type holds, and rows with ties, zeros and non-finite values."""
    rng, info = np.random.default_rng(seed), ml_dtypes.finfo(dtype)
    least = int(np.log2(float(info.smallest_subnormal)))
    powers = [*range(least, info.minexp + 14), *rng.integers(info.minexp, info.maxexp - 2, 12)]
    with np.errstate(all="ignore"):
        x = rng.normal(size=(len(powers) + 12, width)) * 2.0 ** np.array([0] * 12 + powers)[:, None]
        x[0], x[1], x[2] = 0, -0.0, 3
        x[3, 1], x[4, 2], x[5, -1], x[6, 0] = np.inf, -np.inf, np.nan, -np.nan
        for row, top in zip(x[7:11], (127, 7, 448, 6), strict=True):
            row[:] = np.clip(rng.integers(-30, 30, width) / (4 if top < 100 else 2), -top, top)
            row[::16] = top
        x[11, :2] = info.max, -info.max
        return x.astype(dtype)


DTYPES = F16, BF16, F32
