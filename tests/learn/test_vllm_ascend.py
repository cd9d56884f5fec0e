import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from ml_dtypes import bfloat16
from safetensors.numpy import load_file, save_file

from jaxcube import learn
from jaxcube.ops import Quantized

WEIGHTS, DESCRIPTION = "quant_model_weights.safetensors", "quant_model_description.json"


@pytest.fixture(scope="module")
def folded(layer):
    return learn.fold(np.ones(48), layer)[1]


def as_vllm_ascend_computes(tensors, name, x):
    def through(dtype, a):
        return a.astype(dtype).astype(np.float32)

    left, right = (through(bfloat16, tensors[f"{name}.{s}_trans"]) for s in ("left", "right"))
    u = through(bfloat16, np.float32(x).reshape(-1, len(left), len(right)) @ right)
    y = through(np.float16, left.T @ u).reshape(x.shape)
    largest, clip = np.abs(y).max(1, keepdims=True), tensors[f"{name}.clip_ratio"]
    codes = np.clip(np.rint(through(np.float16, y * (7 / clip / largest))), -8, 7)
    sums = codes @ np.float32(tensors[f"{name}.weight"].T)
    out = sums * tensors[f"{name}.weight_scale"].T * (largest * clip / 7)
    return out.astype(bfloat16) + tensors[f"{name}.bias"].astype(bfloat16)


def test_the_loader_gets_the_layers_own_output(folded, linear, tmp_path):
    learn.export_vllm_ascend(tmp_path, {"mlp": folded, "norm.weight": linear.bias})
    tensors, x = load_file(tmp_path / WEIGHTS), linear.held_out.astype(bfloat16)
    wanted = as_vllm_ascend_computes(tensors, "mlp", x)
    np.testing.assert_array_equal(np.float32(folded(x)), np.float32(wanted))

    schemes = json.loads((tmp_path / DESCRIPTION).read_text())
    flat = "W4A4_FLATQUANT_DYNAMIC"
    assert {name: (schemes[name], t.dtype, t.shape) for name, t in tensors.items()} == {
        "mlp.weight": (flat, np.int8, (24, 48)),
        "mlp.weight_scale": (flat, np.float32, (24, 1)),
        "mlp.weight_offset": (flat, np.float32, (24, 1)),
        "mlp.left_trans": (flat, np.float32, (6, 6)),
        "mlp.right_trans": (flat, np.float32, (8, 8)),
        "mlp.clip_ratio": (flat, np.float32, (1,)),
        "mlp.bias": ("FLOAT", np.float32, (24,)),
        "norm.weight": ("FLOAT", np.float32, (24,)),
    }


def test_import_reads_an_export_however_it_was_saved_again(folded, linear, tmp_path):
    entries = {"mlp": folded, "norm.weight": linear.bias}
    learn.export_vllm_ascend(tmp_path, entries)
    jax.tree.map(np.testing.assert_array_equal, learn.import_vllm_ascend(tmp_path), entries)

    description = tmp_path / DESCRIPTION
    description.write_text(description.read_text(), encoding="utf-8-sig", newline="\r\n")
    for i, (name, tensor) in enumerate(load_file(tmp_path / WEIGHTS).items()):
        tensor = tensor.astype(bfloat16) if name.endswith("trans") else tensor
        save_file({name: tensor}, tmp_path / f"quant_model_weights-{i}.safetensors")
    with pytest.raises(ValueError, match="and in another file"):
        learn.import_vllm_ascend(tmp_path)
    (tmp_path / WEIGHTS).unlink()
    x = linear.x.astype(bfloat16)
    np.testing.assert_array_equal(learn.import_vllm_ascend(tmp_path)["mlp"](x), folded(x))


def blank(m, n, padding=0):
    transform = learn.Transform(np.eye(m), np.eye(n), padding=padding)
    return learn.QuantLinear(transform, Quantized(np.zeros((1, m * n // 2), np.uint8), np.ones(1)))


def test_what_would_not_deploy_is_refused(layer, folded, tmp_path):
    for layers, message in [
        ({"a": layer}, "a would not deploy: its channel scale is not folded"),
        ({"a": blank(2, 32)}, r"sizes are \(2, 32\), and the loader expects \(8, 8\)"),
        ({"a": blank(12, 12)}, "must be a multiple of 8, got 12"),
        ({"a": blank(6, 8, padding=1)}, "its width, 47, needs padding"),
        ({"a": blank(256, 264)}, "at most 256"),
        ({"a": jax.tree.map(lambda leaf: jnp.stack([leaf]), folded)}, "a stack of layers"),
        ({"a.q_proj": folded, "a.v_proj": blank(6, 8)}, "vLLM fuses it with a.q_proj"),
    ]:
        with pytest.raises(ValueError, match=message):
            learn.export_vllm_ascend(tmp_path, layers)
    with pytest.raises(TypeError, match="a layer or a float array, got int8"):
        learn.export_vllm_ascend(tmp_path, {"a.weight": np.zeros(3, np.int8)})
    assert not list(tmp_path.iterdir())


def test_damaged_and_foreign_folders_are_named(folded, tmp_path):
    def refused(message):
        with pytest.raises(ValueError, match=message):
            learn.import_vllm_ascend(tmp_path)

    refused("not a vllm-ascend checkpoint")
    learn.export_vllm_ascend(tmp_path, {"a": folded})
    tensors = load_file(tmp_path / WEIGHTS)
    save_file(tensors | {"a.weight": tensors["a.weight"] * 9}, tmp_path / WEIGHTS)
    refused("codes from -8 to 7")
    save_file({"a.weight": tensors["a.weight"]}, tmp_path / WEIGHTS)
    refused("lacks the tensor a.weight_scale")
    (tmp_path / WEIGHTS).write_bytes((tmp_path / WEIGHTS).read_bytes()[:-1])
    refused("cut short")
    (tmp_path / WEIGHTS).unlink()
    refused("are missing")
    (tmp_path / DESCRIPTION).write_text('{"a.weight": "W8A8"}')
    refused("names no weight of the scheme")
    (tmp_path / DESCRIPTION).write_text('{"a.wei')
    refused("cut short")
