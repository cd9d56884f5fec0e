"""FlatQuant on the CPU against its peers: `python -m benchmarks.flat_quant`.

Without torch, only the JAX peer runs.
"""

import importlib.util
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

import jaxcube
from benchmarks.peers import plain_flat_quant, torch_flat_quant
from benchmarks.timing import print_row, race

HAS_TORCH = importlib.util.find_spec("torch") is not None
# The factor sizes of real models, and then two that nothing was tuned on.
LARGE = [
    *[(4096, m, n) for m, n in [(24, 24), (24, 32), (32, 48), (48, 64), (56, 64), (64, 64)]],
    *[(1024, m, n) for m, n in [(64, 80), (64, 112), (64, 128), (86, 128), (112, 128)]],
    *[(1000, 128, 148), (1000, 128, 224), (3001, 37, 58), (1013, 100, 90)],
]
SMALL = [(1, 64, 64), (4, 64, 64), (16, 64, 64), (1, 112, 128), (16, 112, 128)]
TORCH_PEERS = ("torch eager", "torch.compile", "torch in chunks")


def inputs(shape, dtype):
    rng, (_, m, n) = np.random.default_rng(0), shape
    p1, p2 = (rng.standard_normal((size, size)) / size**0.5 for size in (m, n))
    return [jnp.asarray(a, dtype) for a in (rng.standard_normal(shape, np.float32), p1, p2)]


def as_torch(a):
    import torch

    return torch.tensor(np.asarray(a, np.float32)).to(getattr(torch, a.dtype.name))


def torch_peers(arrays):
    import torch

    x, p1, p2 = map(as_torch, arrays)
    torch.compiler.reset()
    compiled = torch.compile(torch_flat_quant, dynamic=False)

    def in_chunks():
        parts = [torch_flat_quant(part, p1, p2) for part in x.split(2**18 // x[0].numel())]
        return [torch.cat(results) for results in zip(*parts, strict=True)]

    runs = (partial(torch_flat_quant, x, p1, p2), partial(compiled, x, p1, p2), in_chunks)
    return dict(zip(TORCH_PEERS, runs, strict=True))


def large(shapes=LARGE):
    square, sgemm = jnp.ones((1024, 1024)), jax.jit(jnp.matmul)
    torch_names = TORCH_PEERS * HAS_TORCH
    ratios = ("ratio", *["ratio to chunks"] * HAS_TORCH, "share of sgemm")
    print_row("x", "dtype", "jaxcube", "jit(vmap)", *torch_names, *ratios, header=True)
    for index, (k, m, n) in enumerate(shapes):
        # The two dtypes take turns, and the most common shape gets both.
        for dtype in (
            ("float16", "bfloat16") if m == n == 64 else [("float16", "bfloat16")[index % 2]]
        ):
            arrays = inputs((k, m, n), dtype)
            runs = {
                "jaxcube": partial(jaxcube.flat_quant, *arrays),
                "plain": partial(plain_flat_quant, *arrays),
                **(torch_peers(arrays) if HAS_TORCH else {}),
                "sgemm": partial(sgemm, square, square),
            }
            ms = race(runs, 2.0)
            ideal = ms.pop("sgemm") * k * m * n * (m + n) / 1024**3
            peers = [min(ms[name] for name in ("plain", *torch_names[:2]))]
            peers += [ms[name] for name in torch_names[2:]]
            ratios = [f"{peer / ms['jaxcube']:.2f}x" for peer in peers]
            print_row(f"{k}x{m}x{n}", dtype, *ms.values(), *ratios, f"{ideal / ms['jaxcube']:.0%}")


def small():
    print_row("x", "dtype", "jaxcube", "jit(vmap)", "ratio", header=True)
    for shape in SMALL:
        for dtype in ("float16", "bfloat16"):
            arrays = inputs(shape, dtype)
            runs = {op: partial(op, *arrays) for op in (jaxcube.flat_quant, plain_flat_quant)}
            ours, plain = race(runs, 0.2).values()
            print_row("x".join(map(str, shape)), dtype, ours, plain, f"{plain / ours:.2f}x")


def gradient():
    """A forward and a backward pass of `fake_flat_quant`, against torch's autograd."""
    import torch

    x, p1, p2 = inputs((2048, 64, 64), "float32")
    cotangent, arrays = jnp.flip(x), (x, p1, p2, jnp.float32(0.9))

    @jax.jit
    def ours(arrays, cotangent):
        y, backward = jax.vjp(lambda *a: jaxcube.fake_flat_quant(*a[:3], clip_ratio=a[3]), *arrays)
        return y, backward(cotangent)

    def theirs(x, p1, p2, ratio, cotangent):
        y = p1 @ (x @ p2)
        scale = y.abs().amax(dim=(1, 2), keepdim=True) * ratio / 7
        z = y / scale
        out = (z + (z.round() - z).detach()).clamp(-8, 7) * scale
        return out, torch.autograd.grad(out, (x, p1, p2, ratio), cotangent)

    tensors = [as_torch(a).requires_grad_() for a in arrays]
    runs = [partial(ours, arrays, cotangent), partial(theirs, *tensors, as_torch(cotangent))]
    own, peer = race(dict(enumerate(runs))).values()
    print_row("forward and backward", "jaxcube", "torch autograd", "ratio", header=True)
    print_row("2048x64x64 float32", own, peer, f"{peer / own:.2f}x")


if __name__ == "__main__":
    for table in (large, small, *[gradient] * HAS_TORCH):
        table()
        print()
