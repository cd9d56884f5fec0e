"""The cube's products."""

import importlib.util
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

import jaxcube
from benchmarks import peers
from benchmarks.cases import Case
from benchmarks.inputs import described, integers, normal

# Shapes are m x n x k.
TINY, USUAL, TEN_TIMES, ODD = (16, 16, 16), (1024, 1024, 1024), (2048, 2560, 2048), (333, 1021, 777)
PACKED = [(4, 64, 64), (1, 4096, 4096), (16, 4096, 4096), (7, 3000, 11008), (860, 4535, 5712)]
DTYPES = ("float32", "float16", "bfloat16", "int8", "int4")


def int_dot(a, b, transposed=False):
    """Several times faster than `jnp.dot(a, b.T)`, which transposes in memory."""
    inner = ((1,), (int(transposed),))
    return jax.lax.dot_general(a, b, (inner, ((), ())), preferred_element_type=jnp.int32)


def through_blas(a, b, dtype):
    product = a.astype(np.float32, copy=False) @ b.astype(np.float32, copy=False)
    return product.astype(dtype, copy=False)


def matmul():
    sizes = [(USUAL, dtype) for dtype in DTYPES]
    sizes += [(shape, dtype) for shape in (TINY, TEN_TIMES, ODD) for dtype in ("float16", "int8")]
    sizes += [((1, 4096, 4096), dtype) for dtype in DTYPES[:4]]
    chip = [(TINY, "float16"), (USUAL, "float16"), (USUAL, "float32"), (ODD, "int8")]
    for device, ((m, n, k), dtype) in [("xla", s) for s in sizes] + [("910B2", s) for s in chip]:
        a, b = integers((m, k), 4, dtype), integers((k, n), 4, dtype)
        whole = "int" in dtype
        plain = jax.jit(lambda a, b: int_dot(a.astype("int8"), b.astype("int8")))
        others = {
            "JAX": partial(plain if whole else jnp.matmul, a, b),
            "NumPy": partial(through_blas, np.array(a), np.array(b), "int32" if whole else a.dtype),
        }
        call = partial(jaxcube.matmul, device=device)
        yield Case("matmul", described((m, n, k), dtype), call, (a, b), others, device)
    for m, dtype in ((1, "float32"), (1, "float16"), (1, "bfloat16"), (16, "bfloat16")):
        a, w = normal((m, 4096), dtype), normal((11008, 4096), dtype)
        others = {
            "JAX": partial(jax.jit(partial(jnp.einsum, "mk,nk->mn")), a, w),
            "NumPy": partial(through_blas, np.array(a), np.array(w).T, a.dtype),
        }
        call, work = partial(jaxcube.matmul, transpose_b=True), described((m, *w.shape), dtype)
        yield Case("matmul", f"{work}, B transposed", call, (a, w), others, "xla")
    a, b = normal((64, 128, 64), "float32"), normal((64, 64, 128), "float32")
    others = peers.in_both(lambda xp, a, b: a @ b, a, b)
    yield Case("matmul", "64 of 128x128x64 float32", jaxcube.matmul, (a, b), others, "xla")


@partial(jax.jit, static_argnums=(2, 3))
def plain_w4a8(a, packed, n, transposed):
    return (int_dot(a, peers.unpacked(jnp, packed), transposed)[:, :n] * 1.5).astype(jnp.float16)


@partial(jax.jit, static_argnums=(2, 3))
def w4a8_by_nibbles(a, packed, n, transposed):
    """One product for the low nibbles and one for the high, so that B is never interleaved."""
    signed = packed.view("int8")
    low, high = signed << 4 >> 4, signed >> 4
    if transposed:
        sums = int_dot(a[:, 0::2], low, True) + int_dot(a[:, 1::2], high, True)
    else:
        sums = jnp.stack([int_dot(a, low), int_dot(a, high)], -1).reshape(len(a), -1)[:, :n]
    return (sums * 1.5).astype(jnp.float16)


def torch_int8(a, b):
    """Torch has no int4 product, so it gets B as int8, which takes twice the memory."""
    if not importlib.util.find_spec("torch"):
        return {}
    import torch

    a, w = torch.tensor(np.array(a)), torch.tensor(np.array(b.T, order="C"))
    return {"torch._int_mm": partial(torch._int_mm, a, w.T)}


@jax.jit
def plain_w4a4(x, w):
    sums = int_dot(peers.unpacked(jnp, x.values), peers.unpacked(jnp, w.values), True)
    return sums * w.scale * x.scale[:, None]


def packed_products():
    """NumPy and torch are given both operands unpacked, and leave the scales out."""
    for device, shapes in (("xla", PACKED), ("910B2", PACKED[2:3])):
        for m, n, k in shapes:
            a, b, work = integers((m, k), 8), integers((k, n), 4), described((m, n, k))
            blas = {"NumPy": partial(through_blas, np.array(a), np.array(b), np.float32)}
            blas |= torch_int8(a, b)
            for transposed in (False, True):
                arrays = a, jaxcube.pack_int4(b.T if transposed else b)
                options = {"scale": 1.5, "n": n, "transpose_b": transposed, "device": device}
                others = {"JAX": partial(plain_w4a8, *arrays, n, transposed), **blas}
                others["JAX by nibbles"] = partial(w4a8_by_nibbles, *arrays, n, transposed)
                call, label = partial(jaxcube.w4a8_matmul, **options), ", B transposed" * transposed
                yield Case("w4a8_matmul", work + label, call, arrays, others, device)
            x = jaxcube.Quantized(jaxcube.pack_int4(a >> 4), jnp.ones(m))
            w = jaxcube.Quantized(arrays[1], jnp.ones(n))
            others = {"JAX": partial(plain_w4a4, x, w), **blas}
            call = partial(jaxcube.quant_matmul, device=device)
            yield Case("quant_matmul", work, call, (x, w), others, device)


def cases():
    yield from matmul()
    yield from packed_products()
