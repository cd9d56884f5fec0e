"""FlatQuant in its three forms, and `dequantize`."""

import importlib.util
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

import jaxcube
from benchmarks import peers
from benchmarks.cases import Case
from benchmarks.inputs import described, integers, normal, tokens_and_factors
from jaxcube.devices import Ascend, Xla

HAS_TORCH = importlib.util.find_spec("torch") is not None
TINY, USUAL, TEN_TIMES, ODD = (1, 64, 64), (4096, 64, 64), (40960, 64, 64), (3001, 37, 58)
SIZES = [
    *[(shape, "float16") for shape in (TINY, (16, 64, 64), USUAL, TEN_TIMES, ODD)],
    *[(USUAL, dtype) for dtype in ("bfloat16", "float32")],
]
# The factor sizes of other real models.
MODELS = [
    ((1, 112, 128), "bfloat16"),
    ((4096, 24, 24), "float16"),
    ((4096, 24, 32), "bfloat16"),
    ((4096, 32, 48), "float16"),
    ((4096, 56, 64), "bfloat16"),
    ((1024, 64, 80), "float16"),
    ((1024, 86, 128), "bfloat16"),
    ((1024, 112, 128), "float16"),
    ((1000, 128, 148), "bfloat16"),
    ((1000, 128, 224), "float16"),
]
CHIP_SIZES = [(TINY, "float16"), (USUAL, "float16"), (ODD, "bfloat16")]


def as_torch(a):
    import torch

    return torch.tensor(np.asarray(a, np.float32)).to(getattr(torch, a.dtype.name))


def torch_peers(arrays):
    import torch

    x, p1, p2 = map(as_torch, arrays)
    torch.compiler.reset()
    compiled = torch.compile(peers.torch_flat_quant, dynamic=False)

    def in_chunks(run, elements):
        parts = [run(part, p1, p2) for part in x.split(elements // x[0].numel())]
        return [torch.cat(results) for results in zip(*parts, strict=True)]

    # A CPU with BF16 instructions multiplies that type faster as it is.
    native = partial(in_chunks, partial(compiled, native=True), 2**19)
    return ({"torch.compile on bfloat16 chunks": native} if x.dtype == torch.bfloat16 else {}) | {
        "torch.compile": partial(compiled, x, p1, p2),
        "torch.compile on chunks": partial(in_chunks, compiled, 2**19),
        "torch on chunks": partial(in_chunks, peers.torch_flat_quant, 2**18),
    }


def int4():
    for shape, dtype in SIZES + MODELS:
        arrays = tokens_and_factors(shape, dtype)
        others = peers.in_both_schedules(peers.plain_flat_quant, *arrays)
        others |= torch_peers(arrays) if HAS_TORCH else {}
        yield Case("flat_quant", described(shape, dtype), jaxcube.flat_quant, arrays, others, "xla")
    variants = {
        "under vmap": jax.jit(jax.vmap(jaxcube.flat_quant, (0, None, None))),
        "ratios, groups": partial(
            jaxcube.flat_quant, clip_ratio=jnp.ones(4096), group_list=[96, 4096]
        ),
    }
    arrays = tokens_and_factors(USUAL, "float16")
    plain = peers.in_both_schedules(peers.plain_flat_quant, *arrays)
    for name, call in variants.items():
        yield Case("flat_quant", described(USUAL, "float16,", name), call, arrays, plain, "xla")
    others = [("hopper", "hopper", USUAL, "float16")]
    others += [("xla like 910B2", Xla(like=Ascend("910B2")), USUAL, "float16")]
    others += [(chip, chip, *size) for chip in ("910B2", "950") for size in CHIP_SIZES]
    for name, device, shape, dtype in others:
        arrays = tokens_and_factors(shape, dtype)
        call, plain = partial(jaxcube.flat_quant, device=device), peers.plain_flat_quant
        yield Case(
            "flat_quant",
            described(shape, dtype),
            call,
            arrays,
            peers.in_both_schedules(plain, *arrays),
            name,
        )


def fp4():
    for device, sizes in (("xla", SIZES[:1] + SIZES[2:]), ("950", CHIP_SIZES)):
        for shape, dtype in sizes:
            arrays = tokens_and_factors(shape, dtype)
            call = partial(jaxcube.flat_quant_mx, device=device)
            plain = peers.in_both_schedules(peers.plain_flat_quant_mx, *arrays)
            yield Case("flat_quant_mx", described(shape, dtype), call, arrays, plain, device)


def with_gradients(forward):
    @jax.jit
    def both_passes(cotangent, *arrays):
        y, backward = jax.vjp(forward, *arrays)
        return y, backward(cotangent)

    return both_passes


def fake():
    for device, sizes in (("xla", SIZES[:1] + SIZES[2:]), ("910B2", CHIP_SIZES[1:2])):
        for shape, dtype in sizes:
            arrays = tokens_and_factors(shape, dtype)
            call = partial(jaxcube.fake_flat_quant, device=device)
            plain = peers.in_both_schedules(peers.plain_fake_flat_quant, *arrays, 1.0)
            yield Case("fake_flat_quant", described(shape, dtype), call, arrays, plain, device)
    ours = with_gradients(lambda *a: jaxcube.fake_flat_quant(*a[:3], clip_ratio=a[3]))
    for shape in ((16, 64, 64), (2048, 64, 64), ODD):
        x, p1, p2 = tokens_and_factors(shape, "float32")
        arrays = jnp.flip(x), x, p1, p2, jnp.float32(0.9)
        others = {"JAX": partial(with_gradients(peers.plain_fake_flat_quant), *arrays)}
        if HAS_TORCH:
            tensors = [as_torch(a).requires_grad_(i > 0) for i, a in enumerate(arrays)]
            others["torch"] = partial(peers.torch_fake_flat_quant_gradients, *tensors)
        work = described(shape, "float32, with gradients")
        yield Case("fake_flat_quant", work, ours, arrays, others, "xla")


def dequantize():
    for tokens, size in ((1, 4096), (4096, 4096), (40960, 4096), (3001, 2146)):
        codes = integers((tokens, size // 2), 8, "uint8")
        kinds = {"int4": (normal((tokens,), "float32"), peers.dequantized)}
        if tokens < 40960:
            scales = jnp.ones((tokens, -(-size // 64), 2), jnp.float8_e8m0fnu)
            kinds["FP4"] = scales, peers.dequantized_fp4
        for kind, (scale, line) in kinds.items():
            pair = jaxcube.Quantized(codes, scale)
            others = peers.in_both(line, *pair)
            work = described((tokens, size), kind)
            yield Case("dequantize", work, jaxcube.dequantize, (pair,), others, "any")


def cases():
    for some in (int4, fp4, fake, dequantize):
        yield from some()
