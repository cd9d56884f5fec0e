"""For each op, a call on drawn data and the result that the oracle expects.

A trial's keyword arguments fix the program that is compiled; `draw` picks only data. Sums of that
data are exact in float32, so results are compared exactly. With `finite`, no input or result holds
a NaN or an infinity.
"""

import math
import os
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from hypothesis import Phase, settings
from hypothesis import strategies as st

import jaxcube
from jaxcube.devices import Ascend, Hopper, Xla
from tests import oracle
from tests.oracle import F16, F32

# JAXCUBE_STRESS=200 runs that many examples of each test, and draws shapes and options too.
LONG = int(os.environ.get("JAXCUBE_STRESS", "0"))
DEVICES = {
    "xla": Xla(),
    "hopper": Hopper(),
    "910b2": Ascend("910B2"),
    "950": Ascend("950"),
    "like-910b2": Xla(like=Ascend("910B2")),
    "like-950": Xla(like=Ascend("950")),
}
INT4 = np.dtype(jnp.int4)


def examples(quick):
    # Every step of shrinking a drawn shape would be a compile.
    return settings(max_examples=LONG or quick, phases=[Phase.generate])


class Trial(NamedTuple):
    run: Callable[..., Any]
    arrays: tuple[np.ndarray, ...]
    expected: Any
    to_the_bit: bool = False  # or else zeros are alike, and so are NaNs

    def check(self, results):
        pairs = zip(jax.tree.leaves(results), jax.tree.leaves(self.expected), strict=True)
        for result, expected in pairs:
            result = np.asarray(result)
            assert (result.shape, result.dtype) == (expected.shape, expected.dtype)
            if result.tobytes() != expected.tobytes():
                np.testing.assert_array_equal(result.astype(float), expected.astype(float))
                assert not self.to_the_bit


def _rng(draw):
    return np.random.default_rng(draw(st.integers(0, 2**32)))


def _is_chip(device):
    return device not in ("xla", "hopper")


def _spoil(draw, a, values):
    """Put some of `values` into `a`: anywhere, or at its far end."""
    for value in draw(st.lists(st.sampled_from(values), max_size=3 * bool(a.size))):
        a.flat[draw(st.integers(-1, a.size - 1))] = value


def _mapped(run, times, shared):
    """`run` under `vmap`, over the first axes of all but its last `shared` arguments."""

    def mapped(*arrays):
        axes = (0,) * (len(arrays) - shared) + (None,) * shared
        return jax.vmap(_mapped(run, times - 1, shared), axes)(*arrays)

    return mapped if times else run


def _tokens(draw, shape, dtype, finite):
    """Tokens of very different sizes, among them zeros, lone peaks and spoilt ones."""
    rng = _rng(draw)
    x, p1, p2 = oracle.exact_inputs(shape, F32, rng.integers(2**32))
    least, most = (-8, 0) if finite else (-24, 15) if dtype == F16 else (-100, 100)
    exponents = rng.integers(least, most + 1, shape[:-2]) * draw(st.integers(0, 1))
    x *= np.exp2(exponents, dtype=F32)[..., None, None]
    x *= rng.choice([0, 0.02, 1, 1], (*shape[:-2], 1, 1)) > rng.random(shape, F32)
    if not finite:
        _spoil(draw, x, [np.nan, np.inf, -np.inf])
    return x.astype(dtype), p1.astype(dtype), p2.astype(dtype)


def _ratios(draw, lead, own):
    return (1 - _rng(draw).random(lead if own else ()) * draw(st.integers(0, 1)) * 0.9).astype(F32)


def _quantized(device, x, p1, p2, ratio, bits=4):
    """Codes and scales, with NaN for every scale that is not finite."""
    key_5 = "910b2" in device and len(p1) == 1 and len(p2) % 8 == 0
    codes, scale = oracle.flat_quant(
        x, p1, p2, ratio, chip=_is_chip(device), key_5=key_5, bits=bits
    )
    usable = np.isfinite(scale)
    return codes * usable[..., None, None], np.where(usable, scale, F32("nan"))


def _nan_unless_finite(a):
    a = np.asarray(a)
    return np.where(np.isfinite(a), a, a.dtype.type("nan"))


def flat_quant(draw, finite, *, device, shape, dtype, flat=False, own=False, groups=False, vmaps=0):
    x, p1, p2 = _tokens(draw, shape, dtype, finite)
    lead = shape[:-2]
    ratio = _ratios(draw, lead, own or vmaps)
    codes, scale = _quantized(device, x, p1, p2, ratio)
    options = {}
    if groups:
        total = draw(st.integers(0, math.prod(lead)))
        options = {"group_list": [total // 3, total - total // 3], "group_list_type": 1}
        if total or not _is_chip(device):
            active = np.arange(math.prod(lead)).reshape(lead) < total
            codes, scale = codes * active[..., None, None], np.where(active, scale, F32(0))
    if flat:
        x, codes = (a.reshape(*lead, len(p1) * len(p2)) for a in (x, codes))

    def call(x, ratio, p1, p2):
        return jaxcube.flat_quant(x, p1, p2, clip_ratio=ratio, device=DEVICES[device], **options)

    def run(*arrays):
        values, scale = _mapped(call, vmaps, 2)(*arrays)
        return values, _nan_unless_finite(scale)

    return Trial(run, (x, ratio, p1, p2), (oracle.pack(codes), scale))


def fake_flat_quant(draw, finite, *, device, shape, dtype, bits=4, vmaps=0):
    x, p1, p2 = _tokens(draw, shape, dtype, finite)
    ratio = _ratios(draw, shape[:-2], True)
    if bits is None:
        expected = oracle.transform(x, p1, p2)
    else:
        codes, scale = _quantized(device, x, p1, p2, ratio, bits)
        expected = codes.astype(F32) * scale[..., None, None]

    def call(x, ratio, p1, p2):
        on = DEVICES[device]
        return jaxcube.fake_flat_quant(x, p1, p2, clip_ratio=ratio, bits=bits, device=on)

    def run(*arrays):
        return _nan_unless_finite(_mapped(call, vmaps, 2)(*arrays))

    return Trial(run, (x, ratio, p1, p2), _nan_unless_finite(expected.astype(dtype)))


def flat_quant_mx(draw, finite, *, device, shape, dtype, top=0, right=True, vmaps=0):
    x, p1, p2 = _tokens(draw, shape, dtype, finite)
    p2 = p2 if right else None
    codes, exponents = oracle.flat_quant_mx(x, p1, p2, top)

    def run(x, p1, p2):
        call = partial(jaxcube.flat_quant_mx, dst_type_max=top, device=DEVICES[device])
        quantized = _mapped(call, vmaps, 2)(x, p1, p2)
        values = np.asarray(quantized.values)
        # The sign of a sum that is exactly zero depends on its order.
        values = np.where(values & 0x70, values, values & 0x0F)
        values = np.where(values & 0x07, values, values & 0xF0)
        return values, np.asarray(quantized.scale).view(np.uint8)

    return Trial(run, (x, p1, p2), (oracle.pack(np.where(codes == 8, 0, codes)), exponents))


def dequantize(draw, finite, *, shape, rank=1, fp4=False):
    rng = _rng(draw)
    values = rng.integers(0, 256, shape, np.uint8)
    if fp4:
        exponents = rng.integers(2, 253, (shape[0], -(-shape[1] // 32), 2), np.uint8)
        _spoil(draw, exponents, [2] if finite else [253, 254, 255])
        scale = exponents.view(jnp.float8_e8m0fnu)
        expected = oracle.dequantize_mx(oracle.unpack(values) % 16, exponents)
    else:
        scale = np.array(rng.random(shape[:rank]), F32)
        _spoil(draw, scale, [0] if finite else [0, np.nan, np.inf, 3e38])
        expected = oracle.unpack(values).astype(F32) * scale[(..., *[None] * (len(shape) - rank))]
    return Trial(lambda *pair: jaxcube.dequantize(pair), (values, scale), expected)


def packing(draw, finite, *, shape, dtype="int8", axis=-1, word="uint8"):
    least = 0 if np.dtype(dtype).kind == "u" else -8
    codes = _rng(draw).integers(least, 8, shape, np.int8)
    packed = np.ascontiguousarray(oracle.pack(np.moveaxis(codes, axis, -1))).view(word)
    packed = np.moveaxis(packed, -1, axis)

    def run(codes, packed):
        unpacked = jaxcube.unpack_int4(packed, axis=axis, size=shape[axis])
        return jaxcube.pack_int4(codes, axis=axis, dtype=word), unpacked

    return Trial(run, (codes.astype(dtype), packed), (packed, codes))


def _scales(draw, shape):
    return np.array(_rng(draw).uniform(0.5, 1, shape) * 2.0 ** draw(st.integers(-14, -8)), F32)


def _as_the_cube_reads(device, scale):
    return oracle.keep_bits(scale, 10, np.trunc) if _is_chip(device) else scale


def _stored(a, transposed):
    return a.swapaxes(-1, -2) if transposed else a


def matmul(
    draw, finite, *, device, mnk, dtype, out, batches=((), ()), flips=(False, False), extras=""
):
    """`extras` names any of bias, scale, offset and hf32."""
    (m, n, k), rng, extras = mnk, _rng(draw), extras.split()
    whole = dtype in (np.int8, INT4)
    top = 128 if dtype == np.int8 else 8
    a = rng.integers(-top, top, (*batches[0], m, k), np.int8).astype(F32)
    b = rng.integers(-top, top, (*batches[1], k, n), np.int8).astype(F32)
    seen = a
    if "hf32" in extras:
        a, b = rng.integers(-(2**13), 2**13, a.shape).astype(F32), np.sign(b)
        seen = oracle.keep_bits(a, 10 if "950" in device else 11)
    if not (whole or finite):
        _spoil(draw, b, [np.nan, np.inf, -np.inf])
    columns = {
        "bias": rng.integers(-999, 999, n).astype(np.int32 if whole else F32),
        "scale": _scales(draw, n),
        "offset": rng.uniform(-100, 100, n).astype(F32),
    }
    columns = {name: column for name, column in columns.items() if name in extras}
    sums = seen.astype(float) @ b.astype(float) + columns.get("bias", 0)
    scale = _as_the_cube_reads(device, columns.get("scale", 1))

    def run(a, b, *values):
        options = {"transpose_a": flips[0], "transpose_b": flips[1], "hf32": "hf32" in extras}
        options |= dict(zip(columns, values, strict=True))
        return jaxcube.matmul(a, b, out_dtype=out, device=DEVICES[device], **options)

    arrays = _stored(a, flips[0]).astype(dtype), _stored(b, flips[1]).astype(dtype)
    expected = oracle.write_out(sums, out, scale, columns.get("offset"))
    return Trial(run, (*arrays, *columns.values()), expected)


def w4a8_matmul(draw, finite, *, device, mnk, out=F16, batch=(), flips=(False, False), vmaps=0):
    (m, n, k), rng = mnk, _rng(draw)
    a, b = rng.integers(-128, 128, (*batch, m, k), np.int8), rng.integers(-8, 8, (k, n), np.int8)
    if draw(st.booleans()):  # the largest sums, past what float32 holds exactly if K is long
        a[..., -1:, :], b[:, -1:] = -127, -7
    scale = _scales(draw, n)
    options = {"transpose_a": flips[0], "transpose_b": flips[1], "out_dtype": out}
    call = partial(jaxcube.w4a8_matmul, n=n, device=DEVICES[device], **options)
    arrays = _stored(a, flips[0]), oracle.pack(_stored(b, flips[1])), scale
    sums = a.astype(float) @ b.astype(float)
    expected = oracle.write_out(sums, out, _as_the_cube_reads(device, scale))
    return Trial(_mapped(call, vmaps, 2), arrays, expected)


def quant_matmul(draw, finite, *, device, lead, n, k, out=F32, bias=None, vmaps=0):
    rng = _rng(draw)
    x, w = rng.integers(-8, 8, (*lead, k), np.int8), rng.integers(-8, 8, (n, k), np.int8)
    x_scale, w_scale = _scales(draw, lead), _scales(draw, n)
    _spoil(draw, x_scale, [0] if finite else [0, np.nan, np.inf])
    added = None if bias is None else (rng.normal(size=n) * 99).astype(bias)
    sums = x.astype(float) @ w.T.astype(float) + (added if bias == np.int32 else 0)
    expected = sums.astype(F32) * w_scale * x_scale[..., None] + (added if bias == F32 else F32(0))

    def call(x, x_scale, w, w_scale, added):
        options = {"bias": added, "out_dtype": out, "device": DEVICES[device]}
        return jaxcube.quant_matmul((x, x_scale), (w, w_scale), **options)

    arrays = oracle.pack(x), x_scale, oracle.pack(w), w_scale, added
    return Trial(_mapped(call, vmaps, 3), arrays, expected.astype(out))


def philox(draw, finite, *, device, shape, stride=None, rounds=10, dtype=np.uint32):
    word = st.one_of(st.integers(2**32 - 9, 2**32 - 1), st.integers(0, 2**32 - 1))
    key, counter = (np.array(draw(st.tuples(*[word] * size)), np.uint32) for size in (2, 4))
    size, columns = math.prod(shape), max(shape[-1], 1) if shape else 1
    # The oracle is slow, so it is asked for both ends and for some words between.
    picked = np.r_[:9, size - 9 : size, _rng(draw).integers(size + 1, size=50)]
    picked = picked[(picked >= 0) & (picked < size)]
    numbers = (int.from_bytes(words.tobytes(), "little") for words in (key, counter))
    positions = picked // columns * (stride or columns) + picked % columns
    words = oracle.philox_words(*numbers, positions, rounds)
    expected = (words % 2**23 / 2**23).astype(F32) if dtype == F32 else words.view(dtype)

    def run(key, counter):
        options = {"stride": stride, "rounds": rounds, "dtype": dtype, "device": DEVICES[device]}
        result = np.asarray(jaxcube.philox(key, counter, shape, **options))
        assert result.shape == shape
        return result.ravel()[picked]

    return Trial(run, (key, counter), expected)


def _any_bits(draw, shape, dtype, finite):
    dtype = np.dtype(dtype)
    raw = _rng(draw).integers(0, 256, math.prod(shape) * dtype.itemsize, np.uint8)
    a = raw.view(dtype).reshape(shape)
    if dtype.kind not in "iu":
        special = [0.0, -0.0, jnp.finfo(dtype).smallest_subnormal, np.inf, -np.inf, np.nan]
        _spoil(draw, a, special)
        a = np.where(np.isfinite(a) | (not finite), a, np.zeros_like(a))
    return a


def clamp(draw, finite, *, device, shape, dtype, bounds=((), ()), counted=False):
    x, low, high = (_any_bits(draw, s, dtype, finite) for s in (shape, *bounds))
    if (high != high).any():  # of two NaN bounds, either may pass
        low = np.where(low != low, np.zeros_like(low), low)
    count = draw(st.integers(0, x.size)) if counted else None
    expected = np.array(oracle.clamp(x, low, high), order="C")
    expected.reshape(-1)[x.size if count is None else count :] = 0
    run = partial(jaxcube.clamp, count=count, device=DEVICES[device])
    return Trial(run, (x, low, high), expected, to_the_bit=True)


def formats(draw, finite, *, name, shape, dtype, role="input"):
    """With int4 for `dtype`, the arrays are packed."""
    packed = dtype == INT4
    if packed:
        a, c0 = _rng(draw).integers(-8, 8, shape), 64
    else:
        a, c0 = _any_bits(draw, shape, dtype, finite), 32 // np.dtype(dtype).itemsize
    if name in ("ND", "ND_ALIGN"):
        z = np.zeros((*shape[:-1], shape[-1] + -shape[-1] % c0 * (name != "ND")), a.dtype)
        z[..., : shape[-1]] = a
    else:
        z = oracle.to_fractals(a, name, 16 if (name, c0, role) == ("NZ", 8, "result") else c0)
    a, z = (oracle.pack(a), oracle.pack(z)) if packed else (a, z)

    def run(a, z):
        back = jaxcube.from_format(z, name, shape, role=role, packed=packed)
        return jaxcube.to_format(a, name, role=role, packed=packed), back

    return Trial(run, (a, z), (z, a), to_the_bit=True)


def batch_layouts(draw, finite, *, name, shape, dtype):
    a = _any_bits(draw, shape, dtype, finite)
    z = np.einsum(f"BNGSD->{name}", a)

    def run(a, z):
        return jaxcube.to_batch_layout(a, name), jaxcube.from_batch_layout(z, name)

    return Trial(run, (a, z), (z, a), to_the_bit=True)


def scale_words(draw, finite, *, shape):
    scale = _any_bits(draw, shape, F32, True)
    scale = np.where(abs(scale) < 2.0**-126, F32(0), scale)
    offset = np.array(_rng(draw).uniform(-300, 300, shape), F32)
    read = oracle.keep_bits(scale, 10, np.trunc), np.rint(offset).clip(-256, 255).astype(np.int32)
    return Trial(
        lambda *pair: jaxcube.unpack_scale(jaxcube.pack_scale(*pair)), (scale, offset), read
    )


def _every_other(a):
    return np.stack([a, np.zeros_like(a)], -1)[..., 0]


def _swapped(a):
    return a.astype(a.dtype.newbyteorder()) if a.dtype.kind in "iuf" and a.itemsize > 1 else a


def _unaligned(a):
    return np.frombuffer(b"\0" + a.tobytes(), a.dtype, a.size, 1).reshape(a.shape)  # read-only too


LAYOUTS = {
    "plain": np.ascontiguousarray,
    "jax": jnp.asarray,
    "fortran": lambda a: a.copy("F"),
    "reversed": lambda a: np.flip(np.flip(a).copy()),
    "strided": _every_other,
    "swapped": _swapped,
    "unaligned": _unaligned,
}


def attempt(draw, make, finite=False):
    """Run a trial on arrays as users hold them, and check it."""
    # `vmap` itself refuses the other byte order.
    names = [name for name in LAYOUTS if name != "swapped" or not make.keywords.get("vmaps")]
    with np.errstate(all="ignore"):
        trial, layout = make(draw, finite), LAYOUTS[draw(st.sampled_from(names))]
        trial.check(trial.run(*(a if np.ndim(a) == 0 else layout(a) for a in trial.arrays)))
