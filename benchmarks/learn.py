"""`learn.calibrate` against the FlatQuant paper's training, on six linears of SmolLM2-135M.

Each linear gets 2048 tokens to calibrate on and 1024 others to be scored on, stored as float16.
The peer is our own rewrite of that training in torch, for one linear, and not the authors' code:
factors as two Cayley rotations round a diagonal, a channel scale, learned clips, and 200 AdamW
steps of 512 tokens. It rounds its weights to nearest, so `calibrate` runs with `gptq=False`. Both
are timed once, after a run that warms them up. Our first call, which compiles, is timed too.
Options for `calibrate` can be scored without the peer: python -m benchmarks.learn '{"steps": 30}'
"""

import json
import sys
import time

import jax
import numpy as np

from benchmarks import texts
from benchmarks.timing import once, print_row
from jaxcube import learn
from jaxcube.models._config import BRANCHES
from jaxcube.models._folder import open_model
from jaxcube.models._forward import mixed, normed, run_block
from jaxcube.models._text import Tokenizer

LINEARS = [
    (3, "self_attn.q_proj"),
    (3, "mlp.down_proj"),
    (15, "self_attn.q_proj"),
    (15, "mlp.up_proj"),
    (28, "mlp.up_proj"),
    (28, "mlp.down_proj"),
]
OFFSETS = [200_000, 1_200_000, 2_200_000, 3_200_000, 900_000, 2_700_000]  # four, then two held out


def input_of(name, block, h):
    for branch in BRANCHES:
        x = normed(block, branch, h)
        if name in branch.first:
            return x[0]
        x = mixed(block, branch, x)
        if name == branch.last:
            return x[0]
        h += block[branch.last](x)


def linears():
    model, words = open_model(texts.SMALL), texts.bible()
    encode = Tokenizer(model).encode
    stream = model.embed(np.array([encode(words[i : i + 8000])[:512] for i in OFFSETS]))
    for i in range(model.config.depth):
        block = model.block(i)
        for name in (name for index, name in LINEARS if index == i):
            x = np.concatenate([input_of(name, block, h) for h in stream])
            x, w = (np.float32(np.float16(a)) for a in (x, block[name].weight))
            yield f"{i} {name}", x[:2048], x[2048:], w
        stream = [run_block(block, h) for h in stream]


def trained_in_torch(x, w, steps=200):
    import torch

    torch.manual_seed(0)
    x, w, sizes = torch.tensor(x), torch.tensor(w), learn.factorize(x.shape[1])
    free = [torch.linalg.qr(torch.randn(2, n, n))[0].contiguous() for n in sizes]
    diagonals = [torch.ones(n) for n in sizes]
    scale = (w.abs().amax(0) ** 0.7 / x.abs().amax(0) ** 0.3).clamp(min=1e-5)
    clips = [torch.full((2, rows, 1), 4.0) for rows in (1, len(w))]

    def rounded(z, clip):
        high, low = clip.sigmoid()
        step = torch.maximum(high * z.amax(1, True), -low * z.amin(1, True)) / 7
        u = z / step
        return (u + (u.round() - u).detach()).clamp(-8, 7) * step

    def factor(free, diagonal):
        half = (free.tril() - free.tril().mT) / 2
        u, v = torch.linalg.solve(torch.eye(len(diagonal)) - half, torch.eye(len(diagonal)) + half)
        return u * diagonal @ v.T, u / diagonal @ v.T

    def layer(x):
        (left, left_w), (right, right_w) = map(factor, free, diagonals, strict=True)
        z = left.T @ ((x * scale).view(-1, *sizes) @ right)
        rows = left_w.T @ ((w / scale).view(-1, *sizes) @ right_w)
        return rounded(z.flatten(1), clips[0]) @ rounded(rows.flatten(1), clips[1]).T

    groups = {5e-3: [*free, *diagonals, scale], 5e-2: clips}
    optimiser = torch.optim.AdamW(
        [{"params": [p.requires_grad_() for p in ps], "lr": rate} for rate, ps in groups.items()]
    )
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, steps, 5e-6)
    batches = list(zip(x.split(512), (x @ w.T).split(512), strict=True))
    for step in range(steps):
        batch, wanted = batches[step % len(batches)]
        loss = (layer(batch) - wanted).square().mean()
        optimiser.zero_grad()
        (loss / loss.detach()).backward()
        optimiser.step()
        schedule.step()
    return lambda x: layer(torch.tensor(x)).detach().numpy()


def sqnr(layer, x, w):
    wanted = x @ w.T
    return 10 * float(np.log10(np.square(wanted).sum() / np.square(layer(x) - wanted).sum()))


def against_training(x, held_out, w):
    def calibrate():
        return learn.calibrate(x, w, gptq=False)

    jax.clear_caches()
    first, ours = once(calibrate) / 1e3, once(calibrate) / 1e3
    trained_in_torch(x, w, steps=5)
    start = time.perf_counter()
    peer = trained_in_torch(x, w)
    theirs = time.perf_counter() - start
    return {
        "dB": sqnr(calibrate(), held_out, w),
        "training, dB": sqnr(peer, held_out, w),
        "s": ours,
        "training, s": theirs,
        "speed-up": theirs / ours,
        "our first call, s": first,
    }


def score(x, held_out, w, options):
    pooled, median = learn.report(learn.calibrate(x, w, **options), held_out, w).layer
    return {"dB": pooled, "median token, dB": median}


def main():
    cases = list(linears())
    for options in [json.loads(word) for word in sys.argv[1:]] or [None]:
        rows = []
        for name, *data in cases:
            row = against_training(*data) if options is None else score(*data, options)
            if not rows:
                print_row("linear" if options is None else options, *row, header=True)
            rows.append(list(row.values()))
            print_row(name, *rows[-1])
        print_row("mean", *(f"{mean:.2f}" for mean in np.mean(rows, 0)))


if __name__ == "__main__":
    main()
