"""Tiny random models on disk. All their linears have 64 inputs, so that few shapes compile."""

import json

import numpy as np
from ml_dtypes import bfloat16
from safetensors.numpy import save_file
from tokenizers import Tokenizer, models, pre_tokenizers

WORDS, WIDTH, HEAD_DIM, LENGTH = 200, 64, 16, 32
CONFIG = {
    "model_type": "qwen2",
    "vocab_size": WORDS,
    "hidden_size": WIDTH,
    "intermediate_size": WIDTH,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "num_hidden_layers": 2,
    "max_position_embeddings": 64,
    "rms_norm_eps": 1e-5,
    "rope_theta": 1000,
}
QUICK = {"windows": 8, "length": LENGTH}


def tensors(intermediate=WIDTH):
    rng = np.random.default_rng(0)
    made = {
        "model.embed_tokens.weight": rng.normal(size=(WORDS, WIDTH)),
        "lm_head.weight": rng.normal(size=(WORDS, WIDTH)) / 4,
        "model.norm.weight": rng.lognormal(sigma=0.1, size=WIDTH),
    }
    shapes = {f"self_attn.{n}_proj": (32 if n in "kv" else 64, WIDTH) for n in "qkvo"}
    shapes |= {f"mlp.{n}_proj": (intermediate, WIDTH) for n in ("gate", "up")}
    shapes |= {"mlp.down_proj": (WIDTH, intermediate)}
    for block in "model.layers.0", "model.layers.1":
        for norm in "input_layernorm", "post_attention_layernorm":
            made[f"{block}.{norm}.weight"] = rng.lognormal(sigma=0.7, size=WIDTH)
        for name, shape in shapes.items():
            made[f"{block}.{name}.weight"] = rng.normal(size=shape) / 16
            if name.endswith(("q_proj", "k_proj", "v_proj")):
                made[f"{block}.{name}.bias"] = rng.normal(size=shape[0]) / 4
    return {name: tensor.astype(bfloat16) for name, tensor in made.items()}


def write(folder, weights=None, **config):
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(CONFIG | config))
    weights = weights or tensors(config.get("intermediate_size", WIDTH))
    save_file(weights, folder / "model.safetensors")
    tokenizer = Tokenizer(models.WordLevel({f"w{i}": i for i in range(WORDS)}, unk_token="w0"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.save(str(folder / "tokenizer.json"))
    return folder


def as_words(tokens):
    return " ".join(f"w{token}" for token in np.ravel(tokens))
