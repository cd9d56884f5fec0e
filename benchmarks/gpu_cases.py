"""What the GPU benchmark measures: each op, its arguments and its peers."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp

import jaxcube
from benchmarks.cases.products import plain_w4a4, plain_w4a8
from benchmarks.cases.quantizers import PAIRS, QUANTIZERS
from benchmarks.gpu_runs import in_jax, in_torch
from benchmarks.peers import plain_flat_quant, torch_flat_quant, unpacked
from benchmarks.quantizer_peers import QUANTIZER_PEERS, dequantize_then_multiply
from jaxcube.devices import Hopper

FLAT_QUANT = [
    (16384, 64, 64, "float16"),
    (16384, 86, 128, "float16"),
    (2048, 64, 64, "float16"),
    (65536, 112, 128, "bfloat16"),
    (65536, 64, 64, "float16"),
    (2048, 112, 128, "bfloat16"),
    (16384, 64, 128, "bfloat16"),
    (16384, 56, 64, "bfloat16"),
    (16384, 64, 80, "float16"),
    (16384, 64, 112, "bfloat16"),
]


class Case(NamedTuple):
    """A contender makes a run from sets of arguments and a number of rounds; ours is the first."""

    name: str
    arguments: Callable[[], tuple]
    contenders: dict[str, Callable]
    same_results: bool = True


def jitted(function):
    return partial(in_jax, function)


def eager(function):
    return partial(in_torch, function)


def inductor(function):
    def make_run(sets, rounds):
        import torch

        torch.compiler.reset()  # after eight shapes it would silently stop compiling
        backend = "inductor" if torch.cuda.is_available() else "eager"  # toy sizes need no C++
        return in_torch(torch.compile(function, dynamic=False, backend=backend), sets, rounds)

    return make_run


def triton(warps):
    def make_run(sets, rounds):
        from benchmarks import gpu_triton

        return in_torch(partial(gpu_triton.flat_quant, warps=warps), sets, rounds)

    return make_run


def _normal(shape, dtype, deviation=1.0):
    return jax.random.normal(jax.random.key(len(shape)), shape, dtype) * deviation


def _small_integers(shape, dtype):
    """Their sums of products are exact, so that every contender should give the same result."""
    return jax.random.randint(jax.random.key(0), shape, -8, 8, jnp.int8).astype(dtype)


def _tokens(count, m, n, dtype):
    return _normal((count, m, n), dtype), *(_normal((s, s), dtype, s**-0.5) for s in (m, n))


def copy(words):
    """The yardstick. XLA may leave out a plain copy, so there it flips the bits."""
    contenders = {"XLA": jitted(jnp.invert), "torch": eager(lambda x: x.clone())}
    return Case(f"copy {words}", lambda: (jnp.arange(words),), contenders, same_results=False)


def flat_quant(count, m, n, dtype):
    path = "fused" if Hopper().flat_quant_path((count, m, n), dtype).fused else "not fused"
    contenders = {
        f"Hopper(), {path}": jitted(partial(jaxcube.flat_quant, device=Hopper())),
        "Xla()": jitted(jaxcube.flat_quant),
        "jit(vmap(...))": jitted(plain_flat_quant),
        "torch eager": eager(torch_flat_quant),
        "torch.compile": inductor(torch_flat_quant),
        "Triton, 4 warps": triton(4),
        "Triton, 8 warps": triton(8),
    }
    name = f"flat_quant {count}x{m}x{n} {dtype}"
    return Case(name, partial(_tokens, count, m, n, dtype), contenders)


def other_token_ops(count):
    """These have no peer but the copy."""
    tokens = partial(_tokens, count, 64, 64, "bfloat16")
    for op, arguments in {
        jaxcube.flat_quant_mx: tokens,
        jaxcube.fake_flat_quant: tokens,
        jaxcube.dequantize: lambda: (jaxcube.flat_quant(*tokens(), device=Hopper()),),
    }.items():
        yield Case(f"{op.__name__} {count}x64x64", arguments, {"Xla()": jitted(op)})


def philox(words):
    def uniform(key):
        import torch

        return torch.rand(words, device=key.device)

    def bits(key):
        return jax.random.bits(jax.random.wrap_key_data(key.astype(jnp.uint32)), (words,))

    contenders = {
        "Xla()": jitted(lambda key: jaxcube.philox(key.astype(jnp.uint32), 0, (words,))),
        "jax.random.bits": jitted(bits),
        "cuRAND, through torch.rand": eager(uniform),
    }
    return Case(f"philox {words}", lambda: (jnp.arange(2),), contenders, same_results=False)


def elementwise(size):
    shape = (size, size)
    values, codes = partial(_normal, shape, "float16"), partial(_small_integers, shape, "int8")
    clamps = {
        "Xla()": jitted(lambda x: jaxcube.clamp(x, -1, 1)),
        "jnp.clip": jitted(lambda x: jnp.clip(x, -1, 1)),
        "torch eager": eager(lambda x: x.clamp(-1, 1)),
    }
    packs = {
        "Xla()": jitted(jaxcube.pack_int4),
        "plain JAX": jitted(lambda a: (a[:, 0::2] & 15 | a[:, 1::2] << 4).view(jnp.uint8)),
    }
    unpacks = {"Xla()": jitted(jaxcube.unpack_int4), "plain JAX": jitted(partial(unpacked, jnp))}
    to_nz = {"Xla()": jitted(lambda a: jaxcube.to_format(a, "NZ"))}
    yield Case(f"clamp {size}x{size}", lambda: (values(),), clamps)
    yield Case(f"pack_int4 {size}x{size}", lambda: (codes(),), packs)
    yield Case(f"unpack_int4 {size}x{size}", lambda: (jaxcube.pack_int4(codes()),), unpacks)
    yield Case(f"to_format NZ {size}x{size}", lambda: (values(),), to_nz)


def matmul(size, dtype):
    def in_torch(a, b):
        import torch

        return torch._int_mm(a, b) if dtype == "int8" else a @ b

    sums = jnp.int32 if dtype == "int8" else None
    contenders = {
        "Xla()": jitted(jaxcube.matmul),
        "jnp.matmul": jitted(partial(jnp.matmul, precision="highest", preferred_element_type=sums)),
        "torch eager": eager(in_torch),
    }
    name = f"matmul {size}^3 {dtype}"
    return Case(name, lambda: (_small_integers((size, size), dtype),) * 2, contenders)


def packed_matmuls(m, size):
    def int8_and_packed():
        a, b = (_small_integers((rows, size), "int8") for rows in (m, size))
        return a, jaxcube.pack_int4(b)

    def both_quantized():
        a, b = int8_and_packed()
        return tuple(jaxcube.Quantized(v, jnp.ones(len(v))) for v in (jaxcube.pack_int4(a), b))

    w4a8 = {
        "Xla()": jitted(lambda a, b: jaxcube.w4a8_matmul(a, b, 1.5)),
        "plain JAX": jitted(lambda a, b: plain_w4a8(a, b, size, False)),
    }
    w4a4 = {"Xla()": jitted(jaxcube.quant_matmul), "plain JAX": jitted(plain_w4a4)}
    yield Case(f"w4a8_matmul {m}x{size}x{size}", int8_and_packed, w4a8)
    yield Case(f"quant_matmul {m}x{size}x{size}", both_quantized, w4a4)


def quantizers(size, toy):
    def values():
        return _normal((size, size), "bfloat16")

    for q in QUANTIZERS[2:3] if toy else QUANTIZERS:
        for op, plain in QUANTIZER_PEERS.items():
            contenders = {"Xla()": partial(op, quantizer=q), "plain JAX": partial(plain, q=q)}
            name, runs = (
                f"{op.__name__} {size}x{size} {q}",
                {k: jitted(f) for k, f in contenders.items()},
            )
            yield Case(name, lambda: (values(),), runs)
    for x_kind, w_kind in PAIRS[:1] if toy else PAIRS:

        def operands(x_kind=x_kind, w_kind=w_kind):
            x = values()[:16]
            return jaxcube.quantize(x, x_kind) if x_kind else x, jaxcube.quantize(values(), w_kind)

        plain = jitted(partial(dequantize_then_multiply, dtype="bfloat16"))
        contenders = {"Xla()": jitted(jaxcube.quant_matmul), "dequantize, multiply": plain}
        name = f"quant_matmul 16x{size}x{size} {x_kind or 'bfloat16'} by {w_kind}"
        yield Case(name, operands, contenders, same_results=False)


def cases(toy):
    """The copy, and then the others, those that matter most first."""
    words, tokens, size = (4096, 2, 32) if toy else (2**28, 16384, 8192)
    shapes = [(2, 56, 80, "float16")] if toy else FLAT_QUANT
    fused = [flat_quant(*shape) for shape in shapes]
    return [
        copy(words),
        *fused[:4],
        philox(words),
        *elementwise(size),
        *(matmul(size, dtype) for dtype in ("float16", "int8", "float32")),
        *packed_matmuls(size // 16, size),
        *other_token_ops(tokens),
        *quantizers(max(size, 64), toy),
        *fused[4:],
    ]
