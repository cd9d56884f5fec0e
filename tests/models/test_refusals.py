"""Bad input is refused with its cause, before any work, and leaves nothing behind."""

import json
import subprocess
import sys

import numpy as np
import pytest
from safetensors.numpy import save_file

from jaxcube import models
from tests.golden.files import contents
from tests.models import tiny


def refused(message, model, output, **options):
    def no_work(stage, done, total):
        raise AssertionError(f"{stage} has begun")

    before = contents(output) if output.is_dir() else None
    with pytest.raises(ValueError, match=message):
        models.quantize(model, output, **options, progress=no_work)
    assert (contents(output) if output.is_dir() else None) == before


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"model_type": "gemma"}, "llama, mistral, qwen2 or qwen3, got 'gemma'"),
        ({"architectures": ["Qwen2ForSequenceClassification"]}, "architectures must be"),
        ({"hidden_act": "gelu"}, "hidden_act = 'gelu' is not supported"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"attn_logit_softcapping": 50}, "attn_logit_softcapping"),
        ({"mlp_bias": True}, "mlp_bias = True is not supported for qwen2"),
        ({"model_type": "llama", "sliding_window": 8}, "sliding_window"),
        ({"layer_types": ["linear_attention"] * 2}, "layer_types"),
        ({"rope_scaling": {"rope_type": "longrope"}}, "got 'longrope'"),
        ({"rope_scaling": {"type": "linear", "factor": 2, "alpha": 3}}, "alpha = 3"),
        ({"rope_scaling": {"type": "linear"}}, "lacks the option factor"),
        ({"quantization_config": {"quant_method": "awq"}}, "already quantized"),
        ({"num_hidden_layers": 3}, "lacks the tensor model.layers.2"),
        ({"num_hidden_layers": 1}, "model.layers.1.*which its config does not use"),
        ({"num_key_value_heads": 4}, r"is \(32, 64\), but the config calls for \(64, 64\)"),
        ({"tie_word_embeddings": True}, "differs from the embedding"),
    ],
)
def test_configs(config, message, tmp_path):
    refused(message, tiny.write(tmp_path / "model", **config), tmp_path / "out")


def test_weights(tmp_path):
    model, out, weights = tmp_path / "model", tmp_path / "out", tiny.tensors()
    name = "model.layers.1.mlp.down_proj.weight"
    refused(
        "holds NaN", tiny.write(model, weights | {name: np.float32(weights[name]) * np.nan}), out
    )
    refused("already quantized", tiny.write(model, weights | {name: np.int8(weights[name])}), out)
    del weights["lm_head.weight"]
    refused("lacks the tensor lm_head.weight", tiny.write(model, weights), out)
    (model / "model.safetensors").rename(model / "pytorch_model.bin")
    refused("pickles that can run code", model, out)
    save_file(weights, model / "model-00001-of-00002.safetensors")
    refused("lacks the shard model-00002-of-00002", model, out)
    refused("there is no model folder", tmp_path / "absent", out)


def test_options(model, text, tmp_path):
    out = tmp_path / "out"
    refused("scheme must be one of w4a4, mxfp4, w8a8", model, out, scheme="w4a8")
    refused("matches no linear", model, out, skip=["down_prj"])
    refused("leaves no linear", model, out, skip="*")
    refused("length must be .* 64", model, out, length=65)
    refused("it has 128 tokens, and 160 are needed", model, out, text=text, windows=10, length=32)
    (tmp_path / "short.txt").write_text("w1 w2")
    refused("the text is too short", model, out, text=tmp_path / "short.txt")
    (tmp_path / "wide.txt").write_text("w1 w2", encoding="utf-16")
    refused("must be UTF-8", model, out, text=tmp_path / "wide.txt")


def test_a_folder_that_holds_something_else(model, tmp_path):
    (tmp_path / "thesis.tex").write_text("The only copy.")
    refused(r"holds something else \(thesis.tex\)", model, tmp_path, force=True)
    refused("holds something else", model, model, force=True)
    refused("is not a folder", model, tmp_path / "thesis.tex")


def test_no_code_of_the_model_runs(tmp_path):
    custom = {"auto_map": {"AutoConfig": "own.Own", "AutoTokenizer": ["own.Own", "own.Own"]}}
    tiny.write(tmp_path, **custom)
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(custom))
    (tmp_path / "own.py").write_text("raise SystemExit('it ran')")
    (tmp_path / "chat_template.jinja").write_text("{{ messages.__class__.__mro__[1] }}")
    with pytest.raises(ValueError, match=r"chat template .* unsafe"):
        models.stream(tmp_path, "w1")


def test_without_the_extra_the_command_names_it():
    code = "import sys; sys.modules['transformers'] = None; from jaxcube.cli import main; main()"
    words = [sys.executable, "-c", code, "generate", "model", "prompt"]
    result = subprocess.run(words, capture_output=True, text=True)
    assert result.returncode == 2
    assert result.stderr.endswith("needs transformers: pip install 'jaxcube[models]'\n")
