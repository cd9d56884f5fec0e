"""MXFP4 and W8A8 go through the same steps as W4A4."""

import functools
import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxcube import Quantizer, dequantize, learn
from jaxcube.learn._gptq import quantize
from tests.learn.compiling import quick_compiles  # noqa: F401
from tests.models import loader

rng = np.random.default_rng(0)
X, LATER = np.float32(rng.normal(size=(2, 256, 64)) * rng.lognormal(size=64))
W, BIAS = np.float32(rng.normal(size=(24, 64)) / 1000), np.float32(rng.normal(size=24) / 100)
each_scheme = pytest.mark.parametrize("scheme", ["mxfp4", "w8a8"])


@functools.cache
def calibrated(scheme):
    return learn.calibrate(X, W, bias=BIAS, scheme=scheme)


@each_scheme
def test_calibration_beats_no_calibration(scheme):
    report = learn.report(calibrated(scheme), LATER, W)
    assert report.layer.pooled > max(report.hadamard.pooled, report.round_to_nearest.pooled) + 2


@each_scheme
def test_the_twin_has_the_layers_values_and_a_gradient(scheme):
    layer, twin = calibrated(scheme), calibrated(scheme).twin()
    np.testing.assert_allclose(twin(LATER), layer(LATER), atol=1e-6)
    packed = twin.pack(jnp.float32).weight
    np.testing.assert_allclose(dequantize(packed), dequantize(layer.weight), rtol=1e-5)
    gradient = jax.grad(lambda twin: jnp.square(twin(LATER)).sum())(twin)
    assert gradient.weight.any() and gradient.transform.channel_scale.any()


@each_scheme
def test_both_layouts_keep_the_layer(scheme, tmp_path):
    layer = calibrated(scheme)
    learn.save(tmp_path / "saved", {"a": layer})
    np.testing.assert_array_equal(learn.load(tmp_path / "saved")["a"](LATER), layer(LATER))

    gain, folded = learn.fold(np.ones(64, np.float32), layer)
    x = LATER * np.asarray(gain)
    for _ in range(2):  # the second export knows the first for its own
        learn.export_vllm_ascend(tmp_path / "out", {"a": folded})
    np.testing.assert_array_equal(learn.import_vllm_ascend(tmp_path / "out")["a"](x), folded(x))
    errors = np.abs(loader.linear(*loader.read(tmp_path / "out"), "a", x) - layer(LATER)).max(1)
    assert np.quantile(errors, 0.9) < 1e-6
    described = json.loads((tmp_path / "out" / "quant_model_description.json").read_text())
    assert described["model_quant_type"] == described["a.weight"] != "W4A4_FLATQUANT_DYNAMIC"


def test_what_does_not_suit_a_scheme_is_refused(tmp_path):
    mx, eight = (learn.fold(np.ones(64), calibrated(each))[1] for each in ("mxfp4", "w8a8"))
    with pytest.raises(ValueError, match="whose scheme differs"):
        learn.export_vllm_ascend(tmp_path, {"gate_proj": mx, "up_proj": eight})
    with pytest.raises(ValueError, match="fold into its float weight"):
        learn.fold(mx, calibrated("w8a8"))
    with pytest.raises(ValueError, match="does not suit the scheme w8a8"):
        learn.calibrate(X, W, scheme="w8a8", start=mx.transform)
    with pytest.raises(ValueError, match="multiple of 64"):
        learn.storage.check_export(tmp_path, {"a": 96}, scheme="mxfp4")


def test_gptq_in_mx_is_gptq_column_by_column():
    rows = np.float32(rng.normal(size=(3, 160)) * np.repeat(2.0 ** np.arange(5), 32))
    feedback = np.float32(np.eye(160) + np.tril(rng.normal(size=(160, 160)), -1) / 100)
    steps = 2 ** (np.floor(np.log2(np.abs(rows).reshape(3, 5, 32).max(2))) - 2).repeat(32, 1)
    levels, wanted = np.r_[loader.E2M1, -loader.E2M1], np.zeros_like(rows)
    for i in reversed(range(160)):
        target = (rows[:, i] + (rows - wanted)[:, i + 1 :] @ feedback[i + 1 :, i]) / steps[:, i]
        wanted[:, i] = levels[np.abs(target[:, None] - levels).argmin(1)] * steps[:, i]
    got = dequantize(quantize(rows, Quantizer("mxfp4"), 1.0, feedback))
    np.testing.assert_array_equal(got, wanted)


@each_scheme
def test_gradient_steps_keep_a_working_layer(scheme):
    layers = learn.calibrate(X, W, scheme=scheme, steps=2), calibrated(scheme)
    trained, untrained = (learn.report(layer, LATER, W).layer.pooled for layer in layers)
    assert trained > untrained - 0.5
