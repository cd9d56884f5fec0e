"""Rows for `jaxcube.learn`, on synthetic activations with outlier channels."""

import os
import tempfile
from functools import cache, partial
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from safetensors.numpy import load_file, save_file

from benchmarks.cases import Case
from benchmarks.peers import dequantized, unpacked
from jaxcube import learn

# Inputs, outputs and calibration tokens.
TINY, ODD, USUAL, LARGE = (64, 32, 128), (509, 251, 300), (1024, 1024, 1024), (3072, 3072, 1024)


@cache
def data(width, outputs, tokens):
    rng = np.random.default_rng(0)
    x = rng.standard_normal((tokens, width), "f") * np.float32(rng.lognormal(size=width))
    return x, rng.standard_normal((outputs, width), "f") / np.float32(width**0.5)


@cache
def rotated(size):
    """A layer that takes no time to make."""
    start = learn.Transform.hadamard(size[0])
    start = start.replace(channel_scale=jnp.ones(start.size), clip_ratio=jnp.float32(0.9))
    return learn.FakeQuantLinear(start, data(*size)[1]).pack("float32")


def work(size, tokens=None, dtype="float32"):
    return f"{tokens or size[2]} x {size[0]} to {size[1]}, {dtype}"


def jitted(function, *arguments):
    return {"JAX": partial(jax.jit(function), *jax.device_put(arguments))}


# The obvious lines, for `xp` NumPy or jax.numpy. They round less often than the operators do.


def transformed(t, x, xp=jnp):
    x = xp.pad(x.astype("float32"), ((0, 0), (0, t.padding))) if t.padding else x.astype("float32")
    x = x if t.channel_scale is None else x * t.channel_scale
    return (t.p1 @ (x.reshape(-1, len(t.p2)) @ t.p2).reshape(len(x), len(t.p1), -1)).reshape(
        x.shape
    )


def in_codes(z, clip, xp=jnp):
    scale = xp.abs(z).max(1, keepdims=True) * clip / 7
    return xp.clip(xp.round(z / scale), -8, 7), scale


def rounded(z, clip):
    """With the straight-through gradient."""
    scale = jnp.abs(z).max(1, keepdims=True) * clip / 7
    u = z / scale
    return jnp.clip(u + jax.lax.stop_gradient(jnp.round(u) - u), -8, 7) * scale


def packed(z, clip):
    codes, scale = in_codes(z, clip)
    codes = codes.astype("int8")
    return (codes[:, ::2] & 15 | codes[:, 1::2] << 4).astype("uint8"), scale[:, 0]


def inverse(t, xp=jnp):
    p1, p2 = xp.linalg.inv(t.p1).T, xp.linalg.inv(t.p2).T
    return t.replace(p1=p1, p2=p2, channel_scale=1 / t.channel_scale)


def integer_layer(layer, x):
    codes, scale = in_codes(transformed(layer.transform, x), layer.transform.clip_ratio)
    weight = unpacked(jnp, layer.weight.values)
    sums = jnp.einsum("ti,oi->to", codes.astype("int8"), weight, preferred_element_type="int32")
    return (sums * scale * layer.weight.scale).astype(x.dtype)


def float_layer(twin, x):
    t = twin.transform
    w = rounded(transformed(inverse(t), twin.weight), twin.weight_clip)
    return rounded(transformed(t, x), t.clip_ratio) @ w.T


def float_weight(layer):
    t, rows = layer.transform, dequantized(jnp, *layer.weight)
    return transformed(learn.Transform(t.p1.T, t.p2.T), rows) * t.channel_scale


def moved(parameters, t):
    def move(rotation, stretch):
        eye, skew = jnp.eye(len(rotation)), (rotation - rotation.T) / 4
        return (eye + (stretch + stretch.T) / 2) @ jnp.linalg.solve(eye - skew, eye + skew)

    left, right = map(move, parameters.rotation, parameters.stretch, strict=True)
    return left @ t.p1, t.p2 @ right, t.channel_scale * jnp.exp(parameters.log_scale)


def numpy_gptq(t, x, w):
    """GPTQ under a given rotation: no transform is learned, and no clip is searched."""
    z, rows = transformed(t, x, np), transformed(t, w, np)
    hessian = z.T @ z
    hessian[np.diag_indices(t.size)] += 0.01 * hessian.diagonal().mean()
    lower = np.asarray(jnp.linalg.cholesky(hessian))  # NumPy's own works in float64
    shares = (lower / lower.diagonal()).T
    columns = np.ascontiguousarray((rows / in_codes(rows, 0.8, np)[1]).T)
    errors = np.empty_like(columns)
    for end in range(t.size, 0, -128):
        start = max(end - 128, 0)
        shifted = columns[start:end] + shares[start:end, end:] @ errors[end:]
        for i in reversed(range(start, end)):
            column = shifted[i - start] + shares[i, i + 1 : end] @ errors[i + 1 : end]
            errors[i] = columns[i] - np.rint(column).clip(-8, 7)
    return (columns - errors).T


def sylvester(n):
    h = np.full((1, 1), n**-0.5, np.float32)
    while len(h) < n:
        h = np.block([[h, h], [h, -h]])
    return h


def plain_report(layer, rotation, x, w):
    wanted, outputs = x @ w.T, [integer_layer(layer, x)]
    for z, rows in (transformed(rotation, x), transformed(rotation, w)), (x, w):
        outputs.append(rounded(z, 1) @ rounded(rows, 1).T)
    signal, noise = jnp.square(wanted).sum(1), jnp.square(jnp.stack(outputs) - wanted).sum(2)
    return jnp.log10(signal.sum() / noise.sum(1)), jnp.log10(jnp.median(signal / noise, 1))


def on_host(tree):
    return jax.tree.map(np.asarray, tree)


def layers():
    calls = [(TINY, 1, "float32"), (ODD, 16, "float32"), (LARGE, 1, "bfloat16")]
    calls += [(LARGE, 16, "float16"), (LARGE, 1024, "float32")]
    calls += [(USUAL, 1, "float32"), (USUAL, 16, "bfloat16"), (USUAL, 1024, "bfloat16")]
    for size, tokens, dtype in calls:
        arrays = rotated(size), jnp.asarray(data(*size)[0][:tokens], dtype)
        label, peers = work(size, tokens, dtype), jitted(integer_layer, *arrays)
        yield Case("learn.QuantLinear", label, learn.QuantLinear.__call__, arrays, peers)

    for size in TINY, USUAL:
        (x, w), layer = jax.device_put(data(*size)), rotated(size)
        twin, label = learn.FakeQuantLinear(layer.transform, w), work(size)
        peers = jitted(float_layer, twin, x)
        yield Case("learn.FakeQuantLinear", label, lambda twin, x: twin(x), (twin, x), peers)
        peers = jitted(lambda t, w: packed(transformed(inverse(t), w), 1), layer.transform, w)
        yield Case("learn.FakeQuantLinear.pack", label, partial(twin.pack, x.dtype), (), peers)
        yield Case("learn.QuantLinear.twin", label, layer.twin, (), jitted(float_weight, layer))

    def gradient(layer):
        return jax.grad(lambda twin, x: jnp.square(layer(twin, x)).sum())

    ours = partial(jax.jit(gradient(learn.FakeQuantLinear.__call__)), *jax.device_put((twin, x)))
    peers = jitted(gradient(float_layer), twin, x)
    yield Case("learn.FakeQuantLinear", f"{label}, gradient", ours, (), peers)


def transforms():
    for size, dtype in (TINY, "float32"), (ODD, "float16"), (LARGE, "bfloat16"):
        arrays = t, _ = rotated(size).transform, jnp.asarray(data(*size)[0], dtype)
        label = f"{size[2]} x {size[0]}, {dtype}"
        peers = jitted(lambda t, x: transformed(t, x).astype(x.dtype), *arrays)
        yield Case("learn.Transform", label, learn.Transform.__call__, arrays, peers)
        peers = jitted(lambda t, x: packed(transformed(t, x), t.clip_ratio), *arrays)
        yield Case("learn.Transform.quantize", label, learn.Transform.quantize, arrays, peers)

    label, zeros = f"width {t.width}", learn.Parameters.zeros(t)
    peers = jitted(inverse, t) | {"NumPy": partial(inverse, on_host(t), np)}
    yield Case("learn.Transform.for_weights", label, t.for_weights, (), peers)
    yield Case("learn.Transform.hadamard", label, partial(learn.Transform.hadamard, t.width))
    peers = jitted(partial(jax.tree.map, jnp.zeros_like), zeros)
    yield Case("learn.Parameters.zeros", label, partial(learn.Parameters.zeros, t), (), peers)
    peers = jitted(moved, zeros, t)
    yield Case("learn.Parameters.move", label, learn.Parameters.move, (zeros, t), peers)
    errors = jnp.arange(1.0, 2049)
    peers = jitted(lambda e: jnp.log(e.sum()) + jnp.log(e).mean(), errors)
    yield Case("learn.log_noise", "2048 tokens", learn.log_noise, (errors,), peers)
    yield Case("learn.factorize", "14336", partial(learn.factorize, 14336))
    for n in 64, 2048:
        peers = {"NumPy": partial(sylvester, n)}
        yield Case("learn.hadamard", str(n), partial(learn.hadamard, n), (), peers)

    layer, w = rotated(USUAL), jnp.asarray(data(*USUAL)[1])
    peers = jitted(lambda w, scale: w * scale[:, None], w, layer.transform.channel_scale)
    yield Case("learn.fold", "into 1024 x 1024", partial(learn.fold, w, layer), (), peers)


def calibration():
    for size, dtype in (TINY, "float32"), (ODD, "bfloat16"), (USUAL, "float32"), (LARGE, "float32"):
        x, w = (a.astype(dtype) for a in data(*size))
        label, rotation = work(size, None, dtype), learn.Transform.hadamard(size[0])
        peers = {"NumPy, GPTQ alone": partial(numpy_gptq, on_host(rotation), x, w)}
        yield Case("learn.calibrate", label, partial(learn.calibrate, x, w), (), peers)
        if size in (TINY, USUAL):
            peers = jitted(plain_report, rotated(size), rotation, x, w)
            yield Case("learn.report", label, partial(learn.report, rotated(size), x, w), (), peers)
        if size != ODD:
            so_far, label = learn.Statistics.of(x), f"{size[2]} x {size[0]}, {dtype}"
            gram = np.asarray(so_far.gram)
            peers = {"NumPy, moments alone": lambda x=x, gram=gram: gram + x.T @ x}
            yield Case("learn.Statistics.add", label, partial(so_far.add, x), (), peers)

    x, w = data(*USUAL)
    statistics, layer = learn.Statistics.empty(len(x.T)).add(x, error=x @ w.T), rotated(USUAL)
    gram, cross = x.T @ x + np.eye(len(x.T), dtype="f"), x.T @ (x @ w.T)
    peers = {"NumPy, plain ridge": partial(np.linalg.solve, gram, cross)}
    yield Case("learn.Statistics.correction", work(USUAL), statistics.correction, (), peers)
    yield Case("learn.plot", work(USUAL), partial(learn.plot, layer, x, w))


def checkpoints():
    def save_and_sync(tensors, path):
        save_file(tensors, path)
        with open(path, "rb+") as file:
            os.fsync(file.fileno())

    formats = {learn.save: learn.load, learn.export_vllm_ascend: learn.import_vllm_ascend}
    for size, count in (TINY, 1), (USUAL, 32), (LARGE, 32):
        layer = learn.fold(np.ones(size[0], "f"), rotated(size))[1]
        label = f"{count} layers of {size[0]} to {size[1]}"
        for write, read in list(formats.items())[: 2 if size == USUAL else 1]:
            with tempfile.TemporaryDirectory() as name:
                ours, theirs = Path(name, "ours"), Path(name, "theirs.safetensors")
                entries = {str(i): jax.tree.map(jnp.copy, layer) for i in range(count)}
                write(ours, entries)
                tensors = load_file(path := next(ours.glob("*.safetensors")))
                peers = {"safetensors, synced": partial(save_and_sync, tensors, theirs)}
                yield Case(
                    f"learn.{write.__name__}", label, partial(write, ours, entries), (), peers
                )
                peers = {"safetensors, to JAX": lambda path=path: jax.device_put(load_file(path))}
                yield Case(f"learn.{read.__name__}", label, partial(read, ours), (), peers)


def cases():
    for group in layers, transforms, calibration, checkpoints:
        yield from group()
