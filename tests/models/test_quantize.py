import json
import shutil

import numpy as np
import pytest
from ml_dtypes import bfloat16
from typer.testing import CliRunner

from jaxcube import learn, models
from jaxcube.cli import app
from tests.golden.files import contents
from tests.learn.compiling import quick_compiles  # noqa: F401
from tests.models import loader, tiny

Q_PROJ = "model.layers.1.self_attn.q_proj"
FACTORS = {"left_trans": (8, 8), "right_trans": (8, 8)}
LAYOUTS = {
    "w4a4": {"weight": (np.int8, (64, 64)), "clip_ratio": (np.float32, (1,))}
    | dict.fromkeys(("weight_scale", "weight_offset"), (np.float32, (64, 1)))
    | dict.fromkeys(FACTORS, (np.float32, (8, 8))),
    "mxfp4": {"weight": (np.uint8, (64, 32)), "clip_ratio": (np.float32, (1,))}
    | {"weight_scale": (np.uint8, (64, 2))}
    | dict.fromkeys(FACTORS, (bfloat16, (8, 8))),
    "w8a8": {"weight": (np.int8, (64, 64))}
    | dict.fromkeys(("weight_scale", "weight_offset"), (bfloat16, (64, 1))),
}


def run(*words):
    result = CliRunner().invoke(app, [*map(str, words)], catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


def assert_the_loader_agrees(folder, window):
    """A token is exact unless a value on a tie rounds the other way, in it or in one before it."""
    difference = np.abs(models.logits(folder, window) - loader.logits(folder, window)).max(1)
    assert np.median(difference) < 0.02 and difference.min() < 1e-4


@pytest.mark.parametrize(("scheme", "most_kl"), [("w4a4", 0.2), ("mxfp4", 0.2), ("w8a8", 0.002)])
def test_the_loader_serves_a_model_close_to_the_original(
    quantized, model, tokens, text, scheme, most_kl
):
    folder, plan, sqnr = quantized(scheme)
    assert_the_loader_agrees(folder, tokens[0])
    assert 0 < models.evaluate(folder, text, against=model, length=tiny.LENGTH).kl < most_kl
    assert len(sqnr) == 14 and all(12 < value < 50 for value in sqnr.values())

    tensors, schemes = loader.read(folder)
    own = {k[len(Q_PROJ) + 1 :]: (t.dtype, t.shape) for k, t in tensors.items() if Q_PROJ in k}
    assert own == LAYOUTS[scheme] | {"bias": (bfloat16, (64,))}
    assert schemes.get("max_supported_tp") == (1 if scheme == "mxfp4" else None)
    assert plan.size == sum(tensor.nbytes for tensor in tensors.values())
    assert {
        layer.scheme for layer in learn.import_vllm_ascend(folder).values() if callable(layer)
    } == {scheme}


def test_side_files_are_copied_and_work_files_are_gone(quantized, model):
    files, original = contents(quantized().folder), contents(model)
    shards = {f"quant_model_weights-0000{i}-of-00003.safetensors" for i in (1, 2, 3)}
    ours = {"quant_model_weights.safetensors.index.json", "quant_model_description.json"}
    ours |= {"jaxcube_run.json", "jaxcube_kv_cache.tensors"}
    copied = {"config.json", "tokenizer.json", "LICENSE"}
    assert files.keys() == shards | ours | copied
    assert all(files[name] == original[name] for name in copied)


def test_a_stopped_run_resumes_and_writes_the_same_bytes(quantized, model, tmp_path):
    class Stopped(Exception):
        pass

    def stop_after(place):
        def progress(stage, done, total):
            seen.append((stage, done))
            if seen[-1] == place:
                raise Stopped

        return progress

    for place in ("Writing calibration text", 5), ("Quantizing blocks", 1):
        seen = []
        with pytest.raises(Stopped):
            models.quantize(model, tmp_path, **tiny.QUICK, progress=stop_after(place))
    with pytest.raises(ValueError, match="is unfinished"):
        models.logits(tmp_path, [1])
    with pytest.raises(ValueError, match="scheme was w4a4, and is now w8a8"):
        models.quantize(model, tmp_path, **tiny.QUICK, scheme="w8a8")
    seen, moved = [], shutil.copytree(model, tmp_path.with_name("moved"))
    for _ in range(2):  # the second call finds nothing left to do
        result = models.quantize(moved, tmp_path, **tiny.QUICK, progress=stop_after(None))
    assert seen == [("Quantizing blocks", 2)]
    assert contents(tmp_path) == contents(quantized().folder) and result.sqnr == quantized().sqnr


def test_force_replaces_only_an_earlier_run(quantized, model, tmp_path):
    shutil.copytree(quantized("w8a8").folder, tmp_path, dirs_exist_ok=True)
    (tmp_path / "notes.txt").write_bytes(b"mine")
    models.quantize(model, tmp_path, **tiny.QUICK, force=True)
    assert contents(tmp_path) == contents(quantized().folder) | {"notes.txt": b"mine"}


def test_the_command_with_text_skips_and_a_tied_head(text, tokens, tmp_path):
    weights = {name: t for name, t in tiny.tensors().items() if name != "lm_head.weight"}
    weights["model.norm.weight"] /= 8  # or every token would predict itself for certain
    model = tiny.write(tmp_path / "model", weights, tie_word_embeddings=True)
    options = "--text", text, "--windows", 8, "--length", tiny.LENGTH, "--skip", "*.1.*k_proj"
    lines = run("quantize", model, "-o", tmp_path / "out", *options).splitlines()
    assert " ".join(lines[8].split()) == (
        "self_attn.q_proj 1 FLOAT vLLM fuses it with self_attn.k_proj, which is skipped"
    )
    assert lines[-6].startswith("Wrote") and "dB  model.layers." in lines[-1]

    tensors, schemes = loader.read(tmp_path / "out")
    assert schemes["lm_head.weight"] == "FLOAT" and "lm_head.weight" not in tensors
    for name in (f"model.layers.1.self_attn.{n}_proj.weight" for n in "qkv"):
        assert schemes[name] == "FLOAT"
        np.testing.assert_array_equal(tensors[name], weights[name], strict=True)
    scored = run(
        "eval", tmp_path / "out", "--text", text, "--against", model, "--length", 32, "--json"
    )
    assert 0 < json.loads(scored)["kl"] < 0.2


@pytest.mark.parametrize(("scheme", "width"), [("w4a4", 100), ("w4a4", 144), ("mxfp4", 96)])
def test_a_width_that_cannot_deploy_gets_eight_bits(tmp_path, scheme, width):
    plan = models.plan(tiny.write(tmp_path, intermediate_size=width), scheme=scheme)
    eight = [name for name, own in plan.linears.items() if own != scheme]
    assert eight == [f"model.layers.{i}.mlp.down_proj" for i in (0, 1)] == list(plan.reasons)
    assert "mlp.down_proj     0-1     W8A8_DYNAMIC" in str(plan)
