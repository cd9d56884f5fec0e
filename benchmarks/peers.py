"""FlatQuant as its users would write it without jaxcube, with the same rounding points."""

import jax
import jax.numpy as jnp


@jax.jit
def plain_flat_quant(x, p1, p2):
    def one_token(token):
        u = jnp.dot(token, p2, preferred_element_type=jnp.float32).astype(x.dtype)
        y = jnp.dot(p1, u, preferred_element_type=jnp.float32).astype(jnp.float16)
        largest = jnp.abs(y).max().astype(jnp.float32)
        z = (y.astype(jnp.float32) * (7 / largest)).astype(jnp.float16).astype(jnp.float32)
        codes = jnp.clip(jnp.round(z), -8, 7).astype(jnp.int8).astype(jnp.uint8)
        return (codes[:, 0::2] & 15) | (codes[:, 1::2] << 4), largest / 7

    return jax.vmap(one_token)(x)


def torch_flat_quant(x, p1, p2):
    import torch

    # Without hardware for them, 16-bit products are many times slower than float32 ones.
    wide = x.dtype if x.is_cuda else torch.float32
    y = p1.to(wide) @ (x.to(wide) @ p2.to(wide)).to(x.dtype).to(wide)
    y = y.half().float()
    largest = y.abs().amax(dim=(1, 2), keepdim=True)
    codes = (y * (7 / largest)).half().float().round_().clamp_(-8, 7).to(torch.int8)
    packed = (codes[..., 0::2] & 15) | (codes[..., 1::2] << 4)
    return packed.view(torch.uint8), largest.flatten() / 7
