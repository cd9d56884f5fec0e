"""The quantizers as users would write them, and as qwix and torchao offer them."""

import importlib.util
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

import jaxcube
from benchmarks.peers import over_tokens, unpacked

TOPS = {"int8": 127, "int4": 7, "fp8": 448, "mxfp4": 6, "mxfp8": 448}
JAX_TYPES = {"int8": jnp.int8, "int4": jnp.int8, "mxfp4": jnp.float4_e2m1fn}


def _codes_and_scale(row, q):
    v, top = row.astype(jnp.float32).reshape(-1, q.block or len(row)), TOPS[q.name]
    largest = jnp.abs(v).max(1, keepdims=True)
    if q.is_mx:
        scale = (jnp.maximum((largest.view("int32") >> 23) - int(np.log2(top)), 1) << 23).view("f4")
    else:
        scale = largest * np.float32(1 / top)
    z = jnp.clip(v / scale, -top - q.is_integer, top)
    return (z.round() if q.is_integer else z).astype(JAX_TYPES.get(q.name, "float8_e4m3fn")), scale


@partial(jax.jit, static_argnames=("q", "batch"))
def plain_quantize(x, q, batch=None):
    def one_row(row):
        codes, scale = _codes_and_scale(row, q)
        if q.per_byte == 2:
            codes = (codes.view(jnp.uint4) if q.is_mx else codes).astype(jnp.uint8).ravel()
            codes = codes[0::2] & 15 | codes[1::2] << 4
        return codes.ravel(), scale

    return over_tokens(one_row, x, batch)


@partial(jax.jit, static_argnames=("q", "batch"))
def plain_fake_quantize(x, q, batch=None):
    def one_row(row):
        codes, scale = _codes_and_scale(row, q)
        return (codes.astype(jnp.float32) * scale).astype(x.dtype).ravel()

    return over_tokens(one_row, x, batch)


QUANTIZER_PEERS = {jaxcube.quantize: plain_quantize, jaxcube.fake_quantize: plain_fake_quantize}


def plain_dequantize(quantized):
    values, scale, q = *quantized, quantized.quantizer
    if q.name == "mxfp4":
        sizes = [0, 0.5, 1, 1.5, 2, 3, 4, 6]
        values = jnp.asarray([*sizes, *(-size for size in sizes)])[unpacked(jnp, values) & 15]
    elif q.name == "int4":
        values = unpacked(jnp, values)
    scale = scale.astype(jnp.float32).reshape(len(values), -1, 1)
    units = values.astype(jnp.float32).reshape(*scale.shape[:2], -1)
    return (units * scale).reshape(len(values), -1)


@partial(jax.jit, static_argnames="dtype")
def dequantize_then_multiply(x, w, dtype):
    a = plain_dequantize(x) if isinstance(x, tuple) else x
    a, b = a.astype(dtype), plain_dequantize(w).astype(dtype)
    return jnp.einsum("mk,nk->mn", a, b, preferred_element_type=jnp.float32)


def _torch_plain(x, q, fake):
    import torch

    v, top = x.float().view(len(x), -1, q.block or x.shape[1]), TOPS[q.name]
    scale = v.abs().amax(-1, keepdim=True) * (1 / top)
    z = (v / scale).clamp(-top - q.is_integer, top)
    codes = z.round() if q.is_integer else z.to(torch.float8_e4m3fn)
    if fake:
        return (codes.float() * scale).to(x.dtype).view(x.shape)
    codes = (codes.to(torch.int8) if q.is_integer else codes).view(x.shape)
    return codes[:, 0::2] & 15 | codes[:, 1::2] << 4 if q.per_byte == 2 else codes, scale


def _torchao(x, q, fake):
    """It leaves int4 unpacked, which is less work."""
    import torch
    from torchao.prototype.mx_formats.mx_tensor import to_dtype, to_mx
    from torchao.quantization import quant_primitives as ao

    if q.is_mx:
        element = torch.float4_e2m1fn_x2 if q.per_byte == 2 else torch.float8_e4m3fn
        scale, codes = to_mx(x, element, 32)
        return to_dtype(codes, scale, element, 32, x.dtype) if fake else (codes, scale)
    block, ends = (1, q.block or x.shape[1]), (-TOPS[q.name] - 1, TOPS[q.name])
    scale, zero = ao.choose_qparams_affine(x, ao.MappingType.SYMMETRIC, block, torch.int8, *ends)
    codes = ao.quantize_affine(x, block, scale, zero, torch.int8, *ends)
    if fake:
        return ao.dequantize_affine(
            codes, block, scale, zero, torch.int8, *ends, output_dtype=x.dtype
        )
    return codes, scale


def _qwix(x, q, fake):
    # Flax 0.12.12, which qwix imports, looks for a private name that jax 0.12.2 has dropped.
    vars(jax._src.tree_util).setdefault("_registry", {})
    import qwix

    kind = {"int8": jnp.int8, "int4": jnp.int4, "fp8": jnp.float8_e4m3fn}.get(q.name, q.name)
    tiles = {1: q.block} if q.block else None
    quantized = qwix.quantize(x, kind, channelwise_axes=(0,), tiled_axes=tiles)
    return qwix.dequantize(quantized) if fake else jax.tree.leaves(quantized)


def of_libraries(x, q, fake):
    """Each installed library's quantizer, compiled."""
    peers = {}
    if importlib.util.find_spec("qwix"):
        peers["qwix"] = partial(jax.jit(partial(_qwix, q=q, fake=fake)), x)
    if importlib.util.find_spec("torch"):
        import torch

        torch.compiler.reset()
        tensor = torch.tensor(np.asarray(x, np.float32)).to(getattr(torch, x.dtype.name))
        forms = {} if q.is_mx else {"torch.compile": _torch_plain}
        if importlib.util.find_spec("torchao") and q.name != "fp8":
            forms["torchao, compiled"] = _torchao
        for name, form in forms.items():
            peers[name] = partial(torch.compile(form, dynamic=False), tensor, q, fake)
    return peers
