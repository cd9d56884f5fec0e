"""The cube's products on the CPU against their peers: `python -m benchmarks.matmul`."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

import jaxcube
from benchmarks.timing import print_row, race

SHAPES = [(1, 4096, 4096), (4, 4096, 4096), (16, 4096, 4096), (7, 3000, 11008), (860, 4535, 5712)]


def unpacked(packed):
    signed = packed.view(jnp.int8)
    return jnp.stack([signed << 4 >> 4, signed >> 4], -1).reshape(len(packed), -1)


def int_dot(a, b, transposed):
    """Several times faster than `jnp.dot(a, b.T)`, which transposes in memory."""
    inner = ((1,), (int(transposed),))
    return jax.lax.dot_general(a, b, (inner, ((), ())), preferred_element_type=jnp.int32)


def numpy_product(a, b):
    return a.astype(np.float32, copy=False) @ b.astype(np.float32, copy=False)


@partial(jax.jit, static_argnums=(2, 3))
def plain_w4a8(a, packed, n, transposed):
    return (int_dot(a, unpacked(packed), transposed)[:, :n] * 1.5).astype(jnp.float16)


@jax.jit
def plain_w4a4(x, w):
    return int_dot(unpacked(x.values), unpacked(w.values), True) * w.scale * x.scale[:, None]


def packed_products(shapes=SHAPES):
    """NumPy starts from unpacked int8. The last column keeps a float32 B, of 8 times the size."""
    rng = np.random.default_rng(0)
    peers = ("plain JAX", "NumPy float32", "ratio", "NumPy, B kept in float32")
    print_row("op", "m x n x k", "jaxcube", *peers, header=True)
    for m, n, k in shapes:
        a, b = rng.integers(-128, 128, (m, k), np.int8), rng.integers(-8, 8, (k, n), np.int8)
        numpy = {t: partial(numpy_product, a, b.astype(t)) for t in (np.int8, np.float32)}
        a, rows, columns = jnp.asarray(a), jaxcube.pack_int4(b), jaxcube.pack_int4(b.T)
        x = jaxcube.Quantized(jaxcube.pack_int4(a >> 4), jnp.ones(m))
        w = jaxcube.Quantized(columns, jnp.ones(n))
        cases = {
            "w4a8_matmul": (
                partial(jaxcube.w4a8_matmul, a, rows, 1.5, n=n),
                partial(plain_w4a8, a, rows, n, False),
            ),
            "w4a8_matmul, B transposed": (
                partial(jaxcube.w4a8_matmul, a, columns, 1.5, transpose_b=True),
                partial(plain_w4a8, a, columns, n, True),
            ),
            "quant_matmul": (partial(jaxcube.quant_matmul, x, w), partial(plain_w4a4, x, w)),
        }
        # Apart from the others, since its idle threads spin for a while after each product.
        times = [race(dict(enumerate(runs)), 0.4).values() for runs in cases.values()]
        blas, kept = race(numpy, 0.3).values()
        for name, (ours, plain) in zip(cases, times, strict=True):
            ratio = f"{min(plain, blas) / ours:.2f}x"
            print_row(name, f"{m}x{n}x{k}", ours, plain, blas, ratio, kept)


def plain_products(size=2048):
    rng = np.random.default_rng(0)
    print_row(f"matmul, {size}^3", "Xla", "jnp.matmul", "Ascend", "Ascend / Xla", header=True)
    for dtype in ("float32", "float16", "bfloat16", "int8"):
        a, b = (jnp.asarray(rng.integers(-9, 9, (size, size)), dtype) for _ in range(2))
        sums = jnp.int32 if dtype == "int8" else None
        runs = {
            "xla": partial(jaxcube.matmul, a, b),
            "jnp": partial(jnp.matmul, a, b, preferred_element_type=sums),
            "ascend": partial(jaxcube.matmul, a, b, device="910B2"),
        }
        ms = race(runs)
        print_row(dtype, *ms.values(), f"{ms['ascend'] / ms['xla']:.2f}x")


if __name__ == "__main__":
    packed_products()
    print()
    plain_products()
