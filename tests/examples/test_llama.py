import json
import re

import jax
import numpy as np
import pytest
from safetensors.numpy import save_file
from tokenizers import Tokenizer, models, pre_tokenizers

from examples.llama import text
from examples.llama.__main__ import main
from examples.llama.model import from_entries, logits, perplexity, read_model, to_entries
from jaxcube import learn
from tests.learn.compiling import quick_compiles  # noqa: F401

WORDS, WIDTH, HEAD_DIM, LENGTH = 1000, 64, 16, 32
CONFIG = {
    "model_type": "qwen2",
    "hidden_size": WIDTH,
    "num_attention_heads": 4,
    "num_hidden_layers": 2,
    "max_position_embeddings": 64,
    "rms_norm_eps": 1e-5,
    "rope_theta": 1000,
}
OUTPUTS = {
    "self_attn": {"q": 64, "k": 32, "v": 32, "o": 64},
    "mlp": {"gate": 64, "up": 64, "down": 64},
}


@pytest.fixture(scope="module")
def tensors():
    rng = np.random.default_rng(0)
    tensors = {
        "model.embed_tokens.weight": rng.normal(size=(WORDS, WIDTH)),
        "lm_head.weight": rng.normal(size=(WORDS, WIDTH)) / 8,
        "model.norm.weight": rng.lognormal(sigma=0.1, size=WIDTH),
    }
    for block in "model.layers.0", "model.layers.1":
        for norm in "input_layernorm", "post_attention_layernorm":
            tensors[f"{block}.{norm}.weight"] = rng.lognormal(sigma=0.7, size=WIDTH)
        for group, sizes in OUTPUTS.items():
            for name, size in sizes.items():
                tensors[f"{block}.{group}.{name}_proj.weight"] = rng.normal(size=(size, WIDTH)) / 16
                if name in "qkv":
                    tensors[f"{block}.{group}.{name}_proj.bias"] = rng.normal(size=size) / 4
    return {name: np.float32(tensor) for name, tensor in tensors.items()}


@pytest.fixture(scope="module")
def folder(tmp_path_factory, tensors):
    """A tiny random model, and a text in which no word comes twice."""
    folder = tmp_path_factory.mktemp("model") / "小 model"
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(CONFIG))
    save_file(tensors, folder / "model.safetensors")
    words = {f"w{i:03}": i for i in range(WORDS)}
    tokenizer = Tokenizer(models.WordLevel(words, unk_token="w000"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "text.txt").write_text("\n".join(words), encoding="utf-8-sig", newline="\r\n")
    return folder


def reference_logits(tensors, window):
    def linear(name, x):
        return x @ tensors[f"{name}.weight"].T + tensors.get(f"{name}.bias", 0)

    def norm(name, h):
        return h / np.sqrt((h**2).mean(1, keepdims=True) + 1e-5) * tensors[f"{name}.weight"]

    def turned(x):
        angles = np.arange(len(x))[:, None] / 1000 ** (np.arange(8) / 8)
        return (x[:, :8] + 1j * x[:, 8:]) * np.exp(1j * angles)

    h = np.float64(tensors["model.embed_tokens.weight"][window])
    for block in "model.layers.0", "model.layers.1":
        x = norm(f"{block}.input_layernorm", h)
        q, k, v = (linear(f"{block}.self_attn.{n}_proj", x).reshape(len(x), -1, 16) for n in "qkv")
        heads = []
        for i in range(4):
            scores = np.tril(np.exp((turned(q[:, i]) @ turned(k[:, i // 2]).conj().T).real / 4))
            heads.append(scores / scores.sum(1, keepdims=True) @ v[:, i // 2])
        h = h + linear(f"{block}.self_attn.o_proj", np.hstack(heads))
        x = norm(f"{block}.post_attention_layernorm", h)
        gate, up = (linear(f"{block}.mlp.{n}_proj", x) for n in ("gate", "up"))
        h = h + linear(f"{block}.mlp.down_proj", gate / (1 + np.exp(-gate)) * up)
    return linear("lm_head", norm("model.norm", h))


def test_the_forward_pass_is_that_of_numpy(folder, tensors):
    window, model = np.arange(LENGTH, dtype=np.int32) * 7, read_model(folder)
    wanted = reference_logits(tensors, window)
    np.testing.assert_allclose(logits(model, window), wanted, atol=1e-4)
    chances = (np.exp(wanted) / np.exp(wanted).sum(1, keepdims=True))[range(LENGTH - 1), window[1:]]
    assert perplexity(model, [window]) == pytest.approx(np.exp(-np.log(chances).mean()), rel=1e-4)


def test_calibration_never_sees_an_evaluation_token(folder):
    words = (folder / "text.txt").read_text(encoding="utf-8-sig")
    calibration, evaluation = text.windows(folder, words, LENGTH, 1000, 4)
    assert evaluation.shape == (4, LENGTH) and len(calibration) > 20
    assert not np.intersect1d(calibration, evaluation).size


def test_the_command_from_float_model_to_export(folder, tensors, tmp_path, capsys):
    paths = ["--model", folder, "--text", folder / "text.txt", "-o", tmp_path / "ours"]
    sizes = ["--length", LENGTH, "--windows", 16, "--evaluation-windows", 2, "--steps", 2]
    with jax.numpy_dtype_promotion("standard"):  # which optax needs
        main([str(word) for word in (*paths, *sizes, "--export", tmp_path / "vllm")])
    before, drift, after = map(float, re.findall(r": (\S+)$", capsys.readouterr().out, re.M))
    assert drift < 1e-3
    assert after != before and after == pytest.approx(before, rel=0.1)

    config, window = read_model(folder).config, np.arange(LENGTH, dtype=np.int32) * 7
    wanted = reference_logits(tensors, window)
    for entries in learn.load(tmp_path / "ours"), learn.import_vllm_ascend(tmp_path / "vllm"):
        assert sum(isinstance(entry, learn.QuantLinear) for entry in entries.values()) == 14
        error = np.asarray(logits(from_entries(config, entries), window)) - wanted
        assert np.linalg.norm(error) < 0.25 * np.linalg.norm(wanted)
    for name in "config.json", "tokenizer.json":
        assert (tmp_path / "vllm" / name).read_bytes() == (folder / name).read_bytes()


@pytest.mark.parametrize(
    ("extra", "message"),
    [
        (["--length", "64", "--evaluation-windows", "20"], "the text is too short"),
        (["--length", "65"], "--length must be at most 64"),
        (["--text", "absent.txt"], "absent.txt"),
        (["--export", "out"], "needs a folder of its own"),
        (["--export", "taken"], "(model.safetensors): choose another folder"),
    ],
)
def test_bad_input_is_one_line(folder, tmp_path, monkeypatch, capsys, extra, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "taken").mkdir()
    (tmp_path / "taken/model.safetensors").touch()
    with pytest.raises(SystemExit, match="2"):
        main(["--model", str(folder), "--text", str(folder / "text.txt"), "-o", "out", *extra])
    [line] = capsys.readouterr().err.splitlines()
    assert message in line


def test_another_architecture_is_refused(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(CONFIG | {"model_type": "gemma"}))
    with pytest.raises(ValueError, match="model_type is 'gemma'"):
        read_model(tmp_path)


def write_model(folder, tensors, **settings):
    (folder / "config.json").write_text(json.dumps(CONFIG | settings))
    save_file(tensors, folder / "model.safetensors")


@pytest.mark.parametrize(
    ("settings", "absent", "named"),
    [
        ({}, "lm_head.weight", "lm_head.weight"),
        ({"tie_word_embeddings": False}, "lm_head.weight", "lm_head.weight"),
        ({}, "model.layers.1.self_attn.k_proj.bias", "k_proj.bias"),
        ({"model_type": "llama", "attention_bias": True}, None, "o_proj.bias"),
        ({"model_type": "llama", "mlp_bias": True}, None, "gate_proj.bias"),
    ],
)
def test_a_tensor_that_the_config_calls_for_must_be_there(
    tensors, tmp_path, settings, absent, named
):
    write_model(tmp_path, {n: t for n, t in tensors.items() if n != absent}, **settings)
    with pytest.raises(ValueError, match=f"lack the tensor .*{named}"):
        read_model(tmp_path)


def test_a_shard_that_the_index_names_must_be_there(tensors, tmp_path):
    body = {name: tensor for name, tensor in tensors.items() if name != "lm_head.weight"}
    write_model(tmp_path, body, tie_word_embeddings=True)
    places = dict.fromkeys(body, "model.safetensors") | {"lm_head.weight": "head.safetensors"}
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    with pytest.raises(ValueError, match=r"lacks the shard head\.safetensors"):
        read_model(tmp_path)
    save_file({"lm_head.weight": tensors["lm_head.weight"]}, tmp_path / "head.safetensors")
    np.testing.assert_array_equal(read_model(tmp_path).head.weight, tensors["lm_head.weight"])


def test_the_export_of_a_tied_model_describes_its_head(tensors, tmp_path):
    body = {name: tensor for name, tensor in tensors.items() if name != "lm_head.weight"}
    write_model(tmp_path, body, tie_word_embeddings=True)
    model = read_model(tmp_path)
    assert model.head.weight is model.embedding
    learn.export_vllm_ascend(tmp_path / "vllm", to_entries(model._replace(blocks=[])))
    description = json.loads((tmp_path / "vllm/quant_model_description.json").read_text())
    assert description["lm_head.weight"] == "FLOAT"
