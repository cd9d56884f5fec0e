import json
import os
import shutil
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from ml_dtypes import bfloat16
from safetensors.numpy import load_file, save_file

from jaxcube import learn
from jaxcube.ops import Quantized
from tests.golden.files import contents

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
        ({"a": blank(5, 6)}, "its width must be a multiple of 8, got 30"),
        ({"a": blank(4, 262)}, "multiple of 8, got 262"),
        ({"a.weight": folded}, "without .weight"),
        ({"model.embed_tokens": folded}, "an embedding is looked up"),
        ({"a": folded, "version": np.ones(1)}, "taken by a key of the description"),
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


FLOATS = np.ones((1, 48), np.float32)
FUSED = [
    "q_proj k_proj v_proj",
    "gate_proj up_proj",
    "q_a_proj kv_a_proj_with_mqa",
    "in_proj_qkv in_proj_z",
    "in_proj_b in_proj_a",
    "in_proj_qkvz in_proj_ba",
    "attn_q_proj attn_k_proj attn_v_proj",
    "q k v",
]


@pytest.mark.parametrize("group", FUSED)
def test_the_parts_of_a_fused_linear_must_agree(folded, tmp_path, group):
    whole = {f"block.{part}": folded for part in group.split()}
    clipped = folded.replace(transform=folded.transform.replace(clip_ratio=0.5))
    for name in whole:
        rest = {other: folded for other in whole if other != name}
        for layers, message in [
            (rest | {name: blank(6, 8)}, "transform differs"),
            (rest | {name: clipped}, "transform differs"),
            (rest | {f"{name}.weight": FLOATS}, f"{name}, which is in float"),
        ]:
            with pytest.raises(ValueError, match=message):
                learn.export_vllm_ascend(tmp_path, layers)
        if list(rest) != ["block.up_proj"]:
            with pytest.raises(ValueError, match=f"{name}, which is missing"):
                learn.export_vllm_ascend(tmp_path, rest | {"embed_tokens.weight": FLOATS})
    assert not list(tmp_path.iterdir())
    others = {name.replace("block", "next"): blank(6, 8) for name in whole}
    learn.export_vllm_ascend(tmp_path, whole | others)
    assert learn.import_vllm_ascend(tmp_path).keys() == (whole | others).keys()


def test_linears_that_some_models_leave_unfused(folded, tmp_path):
    model = {"mlp.up_proj": folded, "attn.q_proj": folded, "attn.kv_a_proj_with_mqa": blank(6, 8)}
    learn.export_vllm_ascend(tmp_path, model | {"embed_tokens.weight": FLOATS})
    assert learn.import_vllm_ascend(tmp_path).keys() > model.keys()


def test_routed_experts_must_stay_in_float(folded, tmp_path):
    for name in "mlp.experts.7.down_proj", "block_sparse_moe.experts.0.w2", "experts.gate_up_proj":
        with pytest.raises(ValueError, match="no FlatQuant scheme for routed experts"):
            learn.export_vllm_ascend(tmp_path, {name: folded})
    model = {"mlp.shared_experts.down_proj": folded, "mlp.experts.0.down_proj.weight": FLOATS}
    learn.export_vllm_ascend(tmp_path, model)
    assert learn.import_vllm_ascend(tmp_path).keys() == model.keys()


@pytest.mark.parametrize(
    ("embedding", "head"),
    [
        ("model.embed_tokens", "lm_head"),
        ("transformer.wte", "lm_head"),
        ("model.language_model.embed_tokens", "lm_head"),
        ("language_model.model.embed_tokens", "language_model.lm_head"),
    ],
)
def test_a_tied_head_is_described_and_has_no_tensor(folded, tmp_path, embedding, head):
    model = {"a": folded, f"{embedding}.weight": FLOATS}
    for extra, scheme in ({}, "FLOAT"), ({head: folded}, "W4A4_FLATQUANT_DYNAMIC"):
        learn.export_vllm_ascend(tmp_path, model | extra)
        assert json.loads((tmp_path / DESCRIPTION).read_text())[f"{head}.weight"] == scheme
        assert learn.import_vllm_ascend(tmp_path).keys() == (model | extra).keys()


def shard(folder, stem, index=True):
    """Cut an export's weights into three files, the last of which holds only `norm.weight`."""
    tensors, places = load_file(folder / WEIGHTS), {}
    (folder / WEIGHTS).unlink()
    for number, prefix in enumerate(["a.", "b.", "norm."], 1):
        part = {name: tensor for name, tensor in tensors.items() if name.startswith(prefix)}
        save_file(part, path := folder / f"{stem}-0000{number}-of-00003.safetensors")
        places |= dict.fromkeys(part, path.name)
    if index:
        (folder / f"{stem}.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    return path


@pytest.fixture
def exported(folded, tmp_path):
    entries = {"a": folded, "b": folded, "norm.weight": FLOATS}
    learn.export_vllm_ascend(tmp_path, entries)
    return entries


@pytest.mark.parametrize("index", [True, False])
@pytest.mark.parametrize("stem", ["model", "quant_model_weights"])
def test_shards_import_whole_or_not_at_all(exported, tmp_path, stem, index):
    last = shard(tmp_path, stem, index)
    jax.tree.map(np.testing.assert_array_equal, learn.import_vllm_ascend(tmp_path), exported)
    save_file({"other": FLOATS}, last)
    with pytest.raises(ValueError, match=r"lacks the tensor norm\.weight"):
        learn.import_vllm_ascend(tmp_path)
    last.unlink()
    with pytest.raises(ValueError, match=f"lacks the shard {last.name}"):
        learn.import_vllm_ascend(tmp_path)


def test_import_reads_only_the_files_of_the_quantized_model(exported, tmp_path):
    index = tmp_path / "model.safetensors.index.json"
    index.write_text('{"weight_map": {"a.weight": "model-00001-of-00001.safetensors"}}')
    save_file({"a.weight": FLOATS}, tmp_path / "model.safetensors")
    assert learn.import_vllm_ascend(tmp_path).keys() == exported.keys()
    (tmp_path / WEIGHTS).replace(tmp_path / "model.safetensors")
    assert learn.import_vllm_ascend(tmp_path).keys() == exported.keys()
    index.write_text('{"weight_map": {"a.weight": "../model.safetensors"}}')
    with pytest.raises(ValueError, match="leaves the folder"):
        learn.import_vllm_ascend(tmp_path)


def edit_description(folder, changes):
    path = folder / DESCRIPTION
    path.write_text(json.dumps(json.loads(path.read_text()) | changes, indent=2))


@pytest.mark.parametrize(
    "change",
    [
        lambda folder: edit_description(folder, {"a.weight": "W8A8_DYNAMIC"}),
        lambda folder: edit_description(folder, {"group_size": 0}),
        lambda folder: save_file(load_file(folder / WEIGHTS), folder / WEIGHTS),
        lambda folder: (folder / DESCRIPTION).unlink(),
        lambda folder: shard(folder, "quant_model_weights"),
        lambda folder: shard(folder, "model", index=False),
        lambda folder: learn.save(folder, {"a": FLOATS}),
        lambda folder: (folder / "pytorch_model.bin").write_text("weights"),
    ],
    ids=range(8),
)
def test_another_checkpoint_is_kept_or_replaced_whole(exported, folded, tmp_path, change):
    change(tmp_path)
    (tmp_path / "config.json").write_text("{}")
    before = contents(tmp_path)
    with pytest.raises(ValueError, match="force=True"):
        learn.export_vllm_ascend(tmp_path, {"new": folded})
    with pytest.raises(TypeError, match="force must be True or False"):
        learn.export_vllm_ascend(tmp_path, {"new": folded}, force="no")
    assert contents(tmp_path) == before
    learn.export_vllm_ascend(tmp_path, {"new": folded}, force=True)
    assert set(os.listdir(tmp_path)) == {WEIGHTS, DESCRIPTION, "config.json"}
    assert list(learn.import_vllm_ascend(tmp_path)) == ["new"]


def test_a_kill_between_the_two_files_is_undone(exported, folded, tmp_path, monkeypatch):
    rename, snapshots = os.replace, []

    def copy_then_rename(source, target):
        snapshots.append(shutil.copytree(tmp_path, f"{tmp_path}-{len(snapshots)}"))
        rename(source, target)

    with monkeypatch.context() as patch:
        patch.setattr(os, "replace", copy_then_rename)
        learn.export_vllm_ascend(tmp_path, {"new": folded})
    assert [learn.import_vllm_ascend(each).keys() for each in snapshots] == [exported.keys()] * 4


def test_an_export_of_the_first_release_is_replaced_without_force(folded, tmp_path):
    shutil.copytree(Path(__file__).with_name("released") / "export", tmp_path, dirs_exist_ok=True)
    learn.export_vllm_ascend(tmp_path, {"new": folded})
    assert list(learn.import_vllm_ascend(tmp_path)) == ["new"]
