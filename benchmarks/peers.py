"""The ops as users would write them without jaxcube, with the same rounding points."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np


def in_both(line, *arrays):
    """`line(xp, *arrays)` as two peers: in NumPy on its own arrays, and jitted."""
    return {
        "NumPy": partial(line, np, *map(np.array, arrays)),
        "JAX": partial(jax.jit(partial(line, jnp)), *arrays),
    }


def unpacked(xp, packed):
    signed = packed.view("int8")
    return xp.stack([signed << 4 >> 4, signed >> 4], -1).reshape(len(packed), -1)


def dequantized(xp, packed, scale):
    return unpacked(xp, packed).astype("float32") * scale[:, None]


def dequantized_fp4(xp, packed, scale):
    sizes = [0, 0.5, 1, 1.5, 2, 3, 4, 6]
    values = xp.asarray([*sizes, *(-size for size in sizes)], "float32")[unpacked(xp, packed) & 15]
    powers = xp.repeat(scale.astype("float32").reshape(len(packed), -1), 32, axis=1)
    return values * powers[:, : values.shape[1]]


def _transformed(token, p1, p2):
    u = jnp.dot(token, p2, preferred_element_type=jnp.float32).astype(token.dtype)
    return jnp.dot(p1, u, preferred_element_type=jnp.float32)


def over_tokens(one_token, x, batch):
    """All tokens at once, or `batch` at a time, which keeps the intermediates in a CPU's cache."""
    return jax.lax.map(one_token, x, batch_size=batch) if batch else jax.vmap(one_token)(x)


def in_both_schedules(plain, x, *more):
    batch = max(2**18 // x[0].size, 1)
    in_batches = {"JAX, lax.map": partial(plain, x, *more, batch=batch)} if len(x) > batch else {}
    return {"JAX": partial(plain, x, *more), **in_batches}


@partial(jax.jit, static_argnames="batch")
def plain_flat_quant(x, p1, p2, batch=None):
    def one_token(token):
        y = _transformed(token, p1, p2).astype(jnp.float16)
        largest = jnp.abs(y).max().astype(jnp.float32)
        z = (y.astype(jnp.float32) * (7 / largest)).astype(jnp.float16).astype(jnp.float32)
        codes = jnp.clip(jnp.round(z), -8, 7).astype(jnp.int8).astype(jnp.uint8)
        return (codes[:, 0::2] & 15) | (codes[:, 1::2] << 4), largest / 7

    return over_tokens(one_token, x, batch)


@partial(jax.jit, static_argnames="batch")
def plain_flat_quant_mx(x, p1, p2, batch=None):
    def one_token(token):
        y = _transformed(token, p1, p2).astype(jnp.bfloat16).astype(jnp.float32).ravel()
        blocks = jnp.pad(y, (0, -len(y) % 64)).reshape(-1, 32)
        exponent = jnp.maximum((jnp.abs(blocks).max(1, keepdims=True).view("int32") >> 23) - 2, 0)
        z = jnp.clip(blocks * ((254 - exponent) << 23).view("float32"), -6, 6)
        codes = z.astype(jnp.float4_e2m1fn).view(jnp.uint4).astype(jnp.uint8).ravel()[: len(y)]
        return codes[0::2] | (codes[1::2] << 4), exponent.astype(jnp.uint8).reshape(-1, 2)

    return over_tokens(one_token, x, batch)


@partial(jax.jit, static_argnames="batch")
def plain_fake_flat_quant(x, p1, p2, ratio, batch=None):
    def one_token(token):
        y = _transformed(token, p1, p2)
        scale = jnp.abs(y).max() * ratio / 7
        z = y / scale
        return (jnp.clip(z + jax.lax.stop_gradient(z.round() - z), -8, 7) * scale).astype(x.dtype)

    return over_tokens(one_token, x, batch)


def torch_fake_flat_quant_gradients(cotangent, x, p1, p2, ratio):
    import torch

    y = p1 @ (x @ p2)
    scale = y.abs().amax(dim=(1, 2), keepdim=True) * ratio / 7
    z = y / scale
    out = (z + (z.round() - z).detach()).clamp(-8, 7) * scale
    return out, torch.autograd.grad(out, (x, p1, p2, ratio), cotangent)


def torch_flat_quant(x, p1, p2, native=False):
    import torch

    # Without hardware for them, 16-bit products are many times slower than float32 ones.
    wide = x.dtype if x.is_cuda or native else torch.float32
    y = p1.to(wide) @ (x.to(wide) @ p2.to(wide)).to(x.dtype).to(wide)
    y = y.half().float()
    largest = y.abs().amax(dim=(1, 2), keepdim=True)
    codes = (y * (7 / largest)).half().float().round_().clamp_(-8, 7).to(torch.int8)
    packed = (codes[..., 0::2] & 15) | (codes[..., 1::2] << 4)
    return packed.view(torch.uint8), largest.flatten() / 7
