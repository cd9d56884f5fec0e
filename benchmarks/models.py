"""Perplexity and KL divergence of quantized models, on text that calibration never saw.

    python -m benchmarks.models FOLDER [--model NAME] [ROW ...]

Each quantized model is written into FOLDER with the defaults, and is scored from there. A run that
is finished already is not repeated. The two baselines are int4 with no calibration.
"""

import argparse
import dataclasses
from pathlib import Path

import jax
import jax.numpy as jnp

from benchmarks import texts
from benchmarks.timing import print_row
from jaxcube import learn, models
from jaxcube.models._evaluate import final_stream, score
from jaxcube.models._folder import Model, open_model
from jaxcube.models._text import Tokenizer, cut_windows

BASELINES = {
    "nearest": (learn.Transform.identity, 1.0),
    "hadamard": (learn.Transform.hadamard, 0.8),
}
ROWS = "float", *BASELINES, "w4a4", "w4a4+kv", "w4a4+bible", "mxfp4", "w8a8"


@dataclasses.dataclass(frozen=True, eq=False)
class Uncalibrated(Model):
    method: str

    def block(self, index):
        block, (make, clip) = super().block(index), BASELINES[self.method]
        layers = {}
        for name, (_, width) in self.config.linears.items():
            transform, linear = make(width).replace(clip_ratio=clip), block[name]
            twin = learn.FakeQuantLinear(transform, linear.weight, linear.bias, clip)
            layers[name] = twin.pack(jnp.float32)
        return block | layers


def model_of(row, original, folder):
    if row == "float":
        return original
    if row in BASELINES:
        return Uncalibrated(**vars(original), method=row)
    output, text = folder / row.removesuffix("+kv"), None
    if row.endswith("+bible"):
        (text := folder / "bible.txt").write_text(texts.bible_to_calibrate_on(), encoding="utf-8")
    models.quantize(original.folder, output, scheme=row.partition("+")[0], text=text)
    jax.clear_caches()
    return open_model(output)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("rows", nargs="*", choices=ROWS)
    parser.add_argument("--model", default=texts.SMALL)
    options = parser.parse_args()
    options.folder.mkdir(parents=True, exist_ok=True)
    original = open_model(options.model)
    tokenizer = Tokenizer(original)
    windows = {
        name: cut_windows(tokenizer, text, 8, 512, 8) for name, text in texts.scored().items()
    }
    wanted = {name: final_stream(original, tokens) for name, tokens in windows.items()}
    print_row(
        "", *(f"{name}: {what}" for name in windows for what in ("perplexity", "KL")), header=True
    )
    for row in options.rows or ROWS:
        model, cells = model_of(row, original, options.folder), []
        for name, tokens in windows.items():
            kv_bits = 4 if row.endswith("+kv") else None
            own = wanted[name] if model is original else final_stream(model, tokens, kv_bits)
            quality = score([(model, own), (original, wanted[name])], tokens)
            cells += [f"{quality.perplexity:.2f}", f"{quality.kl:.3f}"]
        print_row(row, *cells)


if __name__ == "__main__":
    main()
