"""Kernels in NumPy, right and wrong, which share no code with the product.

Each takes a case's inputs and options and returns its outputs. Its keyword arguments plant faults.
"""

import ml_dtypes
import numpy as np

from tests import oracle

F32, BF16 = np.float32, ml_dtypes.bfloat16


def _terms(a, b):
    return a.astype(F32)[..., None] * b.astype(F32)[..., None, :, :]


def _in_order(terms):
    return np.cumsum(terms, axis=-2)[..., -1, :]


def sequential(a, b):
    return _in_order(_terms(a, b))


def backwards(a, b):
    return _in_order(_terms(a, b)[..., ::-1, :])


def pairwise(a, b):
    def halved(terms):
        if (half := terms.shape[-2] // 2) == 0:
            return terms[..., 0, :]
        return halved(terms[..., :half, :]) + halved(terms[..., half:, :])

    return halved(_terms(a, b))


def split_k(a, b):
    parts = np.array_split(_terms(a, b), min(3, a.shape[-1]), axis=-2)
    return _in_order(np.stack([_in_order(part) for part in parts], axis=-2))


def interleaved(a, b):
    terms = _terms(a, b)
    lanes = [_in_order(terms[..., lane::4, :]) for lane in range(min(4, a.shape[-1]))]
    return _in_order(np.stack(lanes, axis=-2))


def float64(a, b):
    return a.astype(float) @ b.astype(float)


ORDERS = (sequential, backwards, pairwise, split_k, interleaved, float64)


def nearest(values, dtype):
    return np.rint(values) if dtype is int else values.astype(dtype)


def truncated(values, dtype):
    if dtype is int:
        return np.trunc(values)
    rounded = values.astype(dtype)
    too_far = np.abs(rounded.astype(float)) > np.abs(values)
    return (rounded.view(f"u{rounded.itemsize}") - too_far).view(dtype)


def ties_away(values, dtype):
    if dtype is int:
        return np.rint(values.astype(float) * (1 + 2**-40))
    low = truncated(values, dtype)
    high = (low.view(f"u{low.itemsize}") + 1).view(dtype)
    tie = low.astype(float) + high.astype(float) == 2 * values.astype(float)
    return np.where(tie, high, values.astype(dtype))


def same(values):
    return values


def narrowed(bits):
    return lambda values: oracle.keep_bits(values, bits)


def matmul(
    inputs, options, sums=float64, rounding=nearest, operand=same, bias=same, total=same, k=None
):
    a, b, *biases = inputs
    whole, out = a.dtype.kind == "i", np.dtype(options.get("out_dtype", "float16"))
    if options.get("hf32"):
        a, b = oracle.keep_bits(a, 11), oracle.keep_bits(b, 11)
    a, b = operand(a)[:, :k], operand(b)[:k]
    y = a.astype(int) @ b.astype(int) if whole else sums(a, b)
    y = total(y + bias(biases[0]) if biases else y)
    if out == np.int32:
        return [y.astype(out)]
    if options["scale"] is not None:
        y = y.astype(F32) * oracle.keep_bits(options["scale"], 10, np.trunc)
    if out.kind not in "iu":
        return [rounding(y, out)]
    y = rounding(np.nan_to_num(y).clip(-256, 255), int) + (options["offset"] or 0)
    return [y.clip(np.iinfo(out).min, np.iinfo(out).max).astype(out)]


def flat_quant(inputs, options, sums=float64, rounding=nearest, operand=same, u=nearest, gain=1):
    """Scales, and codes as integers. Those of FP4 are its bit patterns."""
    x, p1, p2 = inputs
    y = sums(p1, u(sums(operand(x), p2).astype(F32), x.dtype)).astype(F32)
    if options["out_dtype"] == "fp4":
        return _fp4(y.astype(BF16).astype(F32), options["dst_type_max"], rounding, gain)
    y, ratio = y.astype(np.float16).astype(F32), F32(options["clip_ratio"] * gain)
    peak = np.abs(y).max(axis=(1, 2), keepdims=True)
    if len(p1) == 1:  # the vendor's kernel for M = 1 divides
        scales = peak * (ratio / F32(7))
        z = y / scales
    else:
        scales, z = peak * ratio / F32(7), y * np.where(peak == 0, 7, F32(7) / ratio / peak)
    codes = np.nan_to_num(rounding(z.astype(np.float16), int).clip(-8, 7))
    return [scales.ravel(), codes.astype(np.int8)]


def _fp4(y, dst_type_max, rounding, gain):
    blocks = y.reshape(len(y), -1, 32)
    finite = np.isfinite(blocks).all(axis=-1, keepdims=True)
    blocks = np.where(finite, blocks, 0)
    largest = np.abs(blocks).max(axis=-1, keepdims=True)
    exponents = np.vectorize(oracle.mx_exponent, [int])(largest, dst_type_max)
    z = np.where(largest < 2.0**-126, 0, np.abs(blocks)) * 2.0 ** (127 - exponents) / gain
    codes = rounding(np.interp(z, oracle.FP4, range(8)), int) + 8 * np.signbit(blocks)
    scales = np.where(finite, exponents, 255).astype(np.uint8)
    return [scales, codes.astype(np.int8).reshape(len(y), -1)]


def clamp(inputs, options, upper=True):
    x, low, high = inputs
    return [oracle.clamp(x, low, high if upper else oracle.clamp(high, x, x))]


def philox(inputs, options, rounds=10, skip=0, mask=0x7FFFFF):
    words = oracle.philox_words(options["key"], skip, np.arange(options["count"]), rounds)
    values = ((words & mask) * 2.0**-23).astype(F32)
    return [np.pad(values if options["dtype"] == "float32" else words, (0, options["guard"]))]
