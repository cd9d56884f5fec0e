"""An exported tiny model in NumPy, from the rules of vllm-ascend's loader alone."""

import json

import numpy as np
from safetensors.numpy import load_file

from tests.models import tiny

E2M1 = np.float32([0, 0.5, 1, 1.5, 2, 3, 4, 6])


def read(folder):
    tensors = {k: v for path in folder.glob("*.safetensors") for k, v in load_file(path).items()}
    return tensors, json.loads((folder / "quant_model_description.json").read_text())


def linear(tensors, schemes, name, x):
    own = {k.removeprefix(f"{name}."): v for k, v in tensors.items() if k.startswith(f"{name}.")}
    scheme, codes = schemes[f"{name}.weight"], own["weight"]
    own = {part: np.float32(tensor) for part, tensor in own.items()}
    w = own["weight"]
    if "left_trans" in own:
        left, right = own["left_trans"], own["right_trans"]
        x = (left.T @ (x.reshape(-1, len(left), len(right)) @ right)).reshape(x.shape)
    if scheme == "W4A4_MXFP4_FLATQUANT":
        groups = x.reshape(len(x), -1, 32)
        step = 2 ** (np.floor(np.log2(np.abs(groups).max(2, keepdims=True))) - 2)
        evens_first = E2M1[[0, 2, 4, 6, 1, 3, 5, 7]]  # so that they win a tie
        nearest = np.abs(np.abs(groups / step)[..., None] - evens_first).argmin(-1)
        x = (np.sign(groups) * evens_first[nearest] * step).reshape(x.shape)
        nibbles = np.stack([codes & 15, codes >> 4], -1).reshape(len(codes), -1)
        w = np.r_[E2M1, -E2M1][nibbles] * np.repeat(2 ** (own["weight_scale"] - 127), 32, 1)
    elif scheme != "FLOAT":
        top = {"W8A8_DYNAMIC": 127, "W4A4_FLATQUANT_DYNAMIC": 7}[scheme]
        step = np.abs(x).max(1, keepdims=True) * own.get("clip_ratio", 1) / top
        x, w = np.rint(x / step).clip(-top - 1, top) * step, w * own["weight_scale"]
    return x @ w.T + own.get("bias", 0)


def logits(folder, window):
    tensors, schemes = read(folder)
    count, half = len(window), tiny.HEAD_DIM // 2
    turns = np.exp(1j * np.outer(np.arange(count), 1000 ** -(np.arange(half) / half)))[:, None]

    def apply(name, x):
        return linear(tensors, schemes, name, np.float32(x))

    def norm(name, h):
        gain = np.float32(tensors[f"{name}.weight"])
        return h / np.sqrt(np.square(h).mean(1, keepdims=True) + 1e-5) * gain

    h = np.float32(tensors["model.embed_tokens.weight"][window])
    for block in "model.layers.0", "model.layers.1":
        x = norm(f"{block}.input_layernorm", h)
        q, k, v = (
            apply(f"{block}.self_attn.{n}_proj", x).reshape(count, -1, 2 * half) for n in "qkv"
        )
        q, k = ((a[..., :half] + 1j * a[..., half:]) * turns for a in (q, k))
        scores = np.einsum("thd,shd->hts", q, k.repeat(2, 1).conj()).real / (2 * half) ** 0.5
        weights = np.exp(scores) * np.tri(count)
        x = np.einsum("hts,shd->thd", weights / weights.sum(2, keepdims=True), v.repeat(2, 1))
        h = h + apply(f"{block}.self_attn.o_proj", x.reshape(count, -1))
        x = norm(f"{block}.post_attention_layernorm", h)
        gate, up = (apply(f"{block}.mlp.{n}_proj", x) for n in ("gate", "up"))
        h = h + apply(f"{block}.mlp.down_proj", gate / (1 + np.exp(-gate)) * up)
    return apply("lm_head", norm("model.norm", h))
