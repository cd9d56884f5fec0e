"""Packing, the cube's formats, batch layouts and scale words. No device changes them."""

from functools import partial

import jax.numpy as jnp
import numpy as np

import jaxcube
from benchmarks import peers
from benchmarks.cases import Case
from benchmarks.inputs import described, integers

TINY, USUAL, TEN_TIMES, ODD = (16, 64), (2048, 4096), (20480, 4096), (1013, 3001)


def row(function, work, line, array, *arguments, **options):
    def call(array):
        return getattr(jaxcube, function)(array, *arguments, **options)

    return Case(function, work, call, (array,), peers.in_both(line, array), "any")


def padded(xp, a, *multiples):
    widths = [(0, -size % multiple) for size, multiple in zip(a.shape, multiples, strict=True)]
    return xp.pad(a, widths) if any(after for _, after in widths) else a


def packed(xp, codes, word):
    codes = padded(xp, codes, 1, 2).astype("uint8")
    return ((codes[:, 0::2] & 15) | (codes[:, 1::2] << 4)).view(word)


def packing():
    sizes = [(shape, "int8", "uint8") for shape in (TINY, USUAL, TEN_TIMES, ODD)]
    for shape, dtype, word in [*sizes, (USUAL, "int32", "int32")]:
        codes, line = integers(shape, 4, dtype), partial(packed, word=word)
        yield row("pack_int4", described(shape, dtype, "to", word), line, codes, dtype=word)
        yield row("unpack_int4", described(shape, "from", word), peers.unpacked, line(jnp, codes))


def to_nz(xp, a):
    c0 = 32 // a.itemsize
    a = padded(xp, a, 16, c0)
    return a.reshape(len(a) // 16, 16, -1, c0).transpose(2, 0, 1, 3).copy()


def from_nz(xp, z, shape):
    return z.transpose(1, 2, 0, 3).reshape(16 * z.shape[1], -1)[: shape[0], : shape[1]]


def to_zn(xp, a):
    c0 = 32 // a.itemsize
    return a.reshape(len(a) // c0, c0, -1, 16).transpose(0, 2, 3, 1).copy()


def from_zn(xp, z, shape):
    return z.transpose(0, 3, 1, 2).reshape(shape)


def formats():
    sizes = [("NZ", shape, "float16") for shape in (TINY, USUAL, TEN_TIMES, ODD)]
    sizes += [("NZ", USUAL, dtype) for dtype in ("int8", "bfloat16", "float32")]
    for name, shape, dtype in [*sizes, ("ZN", USUAL, "float16")]:
        there, back = (to_nz, from_nz) if name == "NZ" else (to_zn, from_zn)
        a, work = integers(shape, 8, dtype), described(shape, dtype, name)
        yield row("to_format", work, there, a, name, role="input")
        back = partial(back, shape=shape)
        yield row("from_format", work, back, there(jnp, a), name, shape, role="input")


def batch_layouts():
    orders = {"to_batch_layout": (0, 3, 1, 2, 4), "from_batch_layout": (0, 2, 3, 1, 4)}
    for shape in ((1, 2, 2, 4, 16), (4, 8, 4, 512, 128), (3, 5, 7, 333, 77)):
        for function, order in orders.items():
            line = partial(lambda xp, a, order: a.transpose(order).copy(), order=order)
            a = integers(shape, 8, "float16")
            yield row(function, described(shape, "float16"), line, a, "BSNGD")


def scale_words():
    def word(scale):
        return (scale.view("u4") & 0xFFFFE000).astype("u8") | 1 << 46

    def parts(words):
        return (words.astype("u4") & 0xFFFFE000).view("f4"), (words.view("i8") << 18 >> 55).astype(
            "i4"
        )

    for size in (16, 4096, 40960):
        scale = np.linspace(0.01, 2, size, dtype=np.float32)
        for function, line, a in (
            ("pack_scale", word, scale),
            ("unpack_scale", parts, word(scale)),
        ):
            call = partial(getattr(jaxcube, function), a)
            yield Case(function, str(size), call, peers={"NumPy": partial(line, a)})


def cases():
    for some in (packing, formats, batch_layouts, scale_words):
        yield from some()
