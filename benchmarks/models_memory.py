"""Peak memory and time of `jaxcube quantize` on random weights, and whether a killed run resumes.

python -m benchmarks.models_memory [depth] [large] [resume] [options of the command]
"""

import argparse
import filecmp
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from ml_dtypes import bfloat16
from safetensors.numpy import save_file
from tokenizers import Tokenizer, models, pre_tokenizers

from benchmarks.timing import print_row

KEYS = (
    "vocab_size",
    "hidden_size",
    "intermediate_size",
    "num_attention_heads",
    "num_key_value_heads",
)
SMALL, LLAMA_3_8B = (4096, 256, 1024, 4, 2), (128256, 4096, 14336, 32, 8)
MEDIUM = 4096, 1024, 4096, 16, 4


def write_model(folder, sizes, depth):
    words, hidden, wide, heads, kv_heads = sizes
    rng, keys = np.random.default_rng(0), hidden // heads * kv_heads
    shapes = {f"self_attn.{n}_proj": (keys if n in "kv" else hidden, hidden) for n in "qkvo"}
    shapes |= {"mlp.gate_proj": (wide, hidden), "mlp.up_proj": (wide, hidden)}
    shapes |= {"mlp.down_proj": (hidden, wide)}
    shapes |= dict.fromkeys(("input_layernorm", "post_attention_layernorm"), (hidden,))
    shards = [{f"model.layers.{i}.{name}": s for name, s in shapes.items()} for i in range(depth)]
    shards += [{"model.embed_tokens": (words, hidden), "model.norm": (hidden,)}]
    shards += [{"lm_head": (words, hidden)}]

    def tensor(shape):
        values = rng.standard_normal(shape, np.float32)
        values *= shape[-1] ** -0.5
        return (values + 1 if len(shape) == 1 else values).astype(bfloat16)

    folder.mkdir()
    for i, shard in enumerate(shards, 1):
        name = f"model-{i:05}-of-{len(shards):05}.safetensors"
        save_file({f"{own}.weight": tensor(shape) for own, shape in shard.items()}, folder / name)
    config = dict(zip(KEYS, sizes, strict=True), model_type="llama", num_hidden_layers=depth)
    (folder / "config.json").write_text(json.dumps(config))
    tokenizer = Tokenizer(models.WordLevel({f"w{i}": i for i in range(words)}, unk_token="w0"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.save(str(folder / "tokenizer.json"))
    return folder


def start(model, output, options):
    words = [sys.executable, "-m", "jaxcube", "quantize", model, "-o", output, *options]
    return subprocess.Popen(words, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)


def measure(model, output, options):
    """Peak resident GiB, seconds, and CPU seconds."""
    began, process = time.perf_counter(), start(model, output, options)
    _, status, usage = os.wait4(process.pid, 0)
    process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, process.args)
    seconds = time.perf_counter() - began, usage.ru_utime + usage.ru_stime
    return f"{usage.ru_maxrss / 2**20:.2f}", *(f"{each:.0f}" for each in seconds)


def depth(folder, options):
    for blocks in 2, 8:
        model = write_model(folder / f"model{blocks}", MEDIUM, blocks)
        print_row(f"{blocks} blocks", *measure(model, folder / f"out{blocks}", options))


def large(folder, options):
    model = write_model(folder / "model", LLAMA_3_8B, 1)
    print_row("One block of Llama 3 8B", *measure(model, folder / "out", options))


def resume(folder, options):
    model, whole, killed = write_model(folder / "model", SMALL, 8), folder / "a", folder / "b"
    print_row("8 small blocks", *measure(model, whole, options))
    process = start(model, killed, options)
    while process.poll() is None and not any(killed.glob("*-00003-of-*")):
        time.sleep(0.01)
    process.kill()
    if process.wait() == 0 or (killed / "quant_model_description.json").exists():
        sys.exit("The run ended before it could be killed.")
    print_row("The same, resumed after a kill", *measure(model, killed, options))
    names = sorted({path.name for each in (whole, killed) for path in each.iterdir()})
    same = filecmp.cmpfiles(whole, killed, names, shallow=False)[0]
    print(f"{len(same)} of {len(names)} files have the same bytes.")


def main():
    cases = {case.__name__: case for case in (depth, large, resume)}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("cases", nargs="*", choices=cases)
    chosen, options = parser.parse_known_args()
    print_row("", "peak GiB", "s", "CPU s", header=True)
    for name in chosen.cases or cases:
        with tempfile.TemporaryDirectory() as folder:
            cases[name](Path(folder), options)


if __name__ == "__main__":
    main()
