"""Float logits against those of `transformers`, which also writes the folders."""

import json

import numpy as np
import pytest

from jaxcube import models
from tests.learn.compiling import quick_compiles  # noqa: F401
from tests.models import tiny

LLAMA3 = {"low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 16}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 16}
SLIDING = {"use_sliding_window": True, "sliding_window": 5}
CASES = {
    "llama with biases": {"model_type": "llama", "attention_bias": True, "mlp_bias": True}
    | {"rope_scaling": {"rope_type": "llama3", "factor": 8.0, **LLAMA3}},
    "llama, tied": {"model_type": "llama", "tie_word_embeddings": True, "num_key_value_heads": 4}
    | {"rope_scaling": {"type": "linear", "factor": 2.0}},
    "mistral": {"model_type": "mistral", "sliding_window": 7, "head_dim": 8}
    | {"rope_scaling": {"rope_type": "dynamic", "factor": 2.0}},
    "qwen2": {"model_type": "qwen2", **SLIDING, "max_window_layers": 1, "rope_scaling": YARN},
    "qwen2 with an unused window": {"model_type": "qwen2", "sliding_window": 5},
    "qwen3": {"model_type": "qwen3", "head_dim": 32, "attention_bias": True, **SLIDING}
    | {"layer_types": ["sliding_attention", "full_attention"]}
    | {"rope_scaling": YARN | {"mscale": 1.0, "mscale_all_dim": 0.5, "truncate": False}},
}


@pytest.mark.parametrize("options", CASES.values(), ids=CASES)
def test_logits_match_transformers(options, tokens, tmp_path):
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    old_style = json.dumps(tiny.CONFIG | options)
    config = transformers.AutoConfig.for_model(**json.loads(old_style))
    torch.manual_seed(0)
    oracle = transformers.AutoModelForCausalLM.from_config(config).eval().requires_grad_(False)
    for parameter in oracle.parameters():
        parameter.normal_(0, 1 if parameter.ndim == 1 else 0.15)
    oracle.save_pretrained(tmp_path, max_shard_size="100KB")
    wanted = oracle(torch.tensor(tokens)).logits.numpy()

    np.testing.assert_allclose(models.logits(tmp_path, tokens), wanted, atol=3e-4)
    (tmp_path / "config.json").write_text(old_style, encoding="utf-8-sig")
    np.testing.assert_allclose(models.logits(tmp_path, tokens), wanted, atol=3e-4)
