"""Quantize a LLaMA-family model to W4A4, save it, load it again, and print perplexities.

Run it from the root of the repository: python -m examples.llama
"""

import argparse
import shutil
import stat
import tempfile
from pathlib import Path

import numpy as np
from rich.console import Console
from rich.progress import track

from examples.llama import text
from examples.llama.model import (
    MODEL,
    SIDE_FILES,
    Block,
    Model,
    fetch,
    from_entries,
    logits,
    perplexity,
    read_model,
    to_entries,
)
from examples.llama.quantize import fold, quantize, with_twins
from jaxcube import learn
from jaxcube.core import files
from jaxcube.learn.storage import check_export


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        "python -m examples.llama",
        description=__doc__.splitlines()[0],
        formatter_class=argparse.ArgumentDefaultsHelpFormatter,
    )
    add = parser.add_argument
    add("--model", default=MODEL, help="a folder, or a name on the Hugging Face Hub")
    add("--text", type=Path, help="a UTF-8 file; without it, the World English Bible")
    add("-o", "--output", type=Path, default="w4a4", help="the checkpoint's folder")
    add("--export", type=Path, help="a folder for the same model in vllm-ascend's layout")
    add("--force", action="store_true", help="replace another checkpoint in the --export folder")
    add("--windows", type=_at_least(1), default=64, help="the most windows to calibrate on")
    add("--evaluation-windows", type=_at_least(1), default=8, help="windows for the perplexity")
    add("--length", type=_at_least(2), default=512, help="tokens in a window")
    add("--steps", type=_at_least(0), default=20, help="gradient steps on each block")
    add("--no-gptq", action="store_true", help="round weights to nearest")
    try:
        run(parser.parse_args(argv))
    except (OSError, ValueError) as error:
        parser.exit(2, f"error: {' '.join(str(error).split())}\n")


def run(options: argparse.Namespace) -> None:
    words = options.text.read_text(encoding="utf-8-sig") if options.text else text.bible()
    folder = fetch(options.model)
    if options.export and options.export.resolve() in (folder.resolve(), options.output.resolve()):
        raise ValueError("--export needs a folder of its own: vLLM loads every safetensors file")
    for target in filter(None, (options.output, options.export)):  # fail now, not in ten minutes
        target.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=target).close()
    model = read_model(folder)
    if options.export:
        linears = {name: part for name, part in model.blocks[0].items() if callable(part)}
        widths = {name: linear.weight.shape[1] for name, linear in linears.items()}
        check_export(options.export, widths, force=options.force)
    if options.length > model.config.longest_window:
        raise ValueError(
            f"--length must be at most {model.config.longest_window}, got {options.length}"
        )
    calibration, evaluation = text.windows(
        folder, words, options.length, options.windows, options.evaluation_windows
    )
    print(f"{calibration.size} tokens to calibrate on, {evaluation.size} others to evaluate on")
    print(f"perplexity, float32: {perplexity(model, evaluation):.2f}", flush=True)

    progress = quantize(model, calibration, steps=options.steps, gptq=not options.no_gptq)
    blocks = list(track(progress, "Quantizing", len(model.blocks), console=Console(stderr=True)))
    folded = model._replace(blocks=[fold(model.config, block) for block in blocks])
    learn.save(options.output, to_entries(folded))

    drift = drift_without_quantizers(model, blocks, evaluation[0])
    print(f"largest change of a logit, transformed and folded, quantizers off: {drift:.1e}")
    entries = learn.load(options.output)
    score = perplexity(from_entries(model.config, entries), evaluation)
    print(f"perplexity, W4A4 reloaded from {options.output}: {score:.2f}")
    if options.export:
        learn.export_vllm_ascend(options.export, entries, force=options.force)
        copy_side_files(folder, options.export)


def copy_side_files(source: Path, target: Path) -> None:
    """The config and the tokenizer, which vLLM reads from the folder of the weights."""
    config, *others = (name for name in SIDE_FILES if (source / name).exists())
    with files.staging(target):
        for name in config, *others:
            copy = shutil.copyfile(source / name, files.staged(target, name))
            # A private file stays private, but the next export must be able to replace it.
            copy.chmod((source / name).stat().st_mode & copy.stat().st_mode | stat.S_IWUSR)
        files.publish(target, others, obsolete=[], index=config)


def drift_without_quantizers(model: Model, quantized: list[Block], window: np.ndarray) -> float:
    """Transforms and folds must change nothing: the first thing to check on a new architecture."""
    blocks = []
    for block, layers in zip(model.blocks, quantized, strict=True):
        transforms = {(name,): layer.transform for name, layer in layers.items() if callable(layer)}
        twins = with_twins(block, transforms, activation_bits=None, weight_bits=None)
        blocks.append(fold(model.config, twins))
    return float(abs(logits(model._replace(blocks=blocks), window) - logits(model, window)).max())


def _at_least(least: int):
    def integer(word: str) -> int:
        if int(word) < least:
            raise argparse.ArgumentTypeError(f"must be at least {least}, got {word}")
        return int(word)

    return integer


if __name__ == "__main__":
    main()
