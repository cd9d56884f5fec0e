import numpy as np
import pytest

from jaxcube import learn


def test_into_a_norm(layer, linear, sqnr):
    gain, shift = np.float32(np.random.default_rng(0).normal(size=(2, 48)))
    for reader in layer, layer.twin():
        (new_gain, new_shift), [folded] = learn.fold((gain, shift), [reader])
        assert folded.transform.channel_scale is None
        y = folded(linear.x * np.asarray(new_gain) + np.asarray(new_shift))
        assert sqnr(y, reader(linear.x * gain + shift)) > 100
        assert learn.fold(gain, folded) == (gain, folded)


def test_into_a_linear_whose_outputs_are_repeated(layer, linear, sqnr):
    ties = np.repeat(np.arange(24).reshape(6, 4), 2, axis=0).ravel()
    between = np.asarray(layer(linear.x))[:, ties]
    reader = learn.calibrate(between, linear.w, ties=ties)
    for previous in layer, layer.twin():
        scaled, folded = learn.fold(previous, reader, ties=ties)
        assert sqnr(folded(scaled(linear.x)[:, ties]), reader(previous(linear.x)[:, ties])) > 100
    w, folded = learn.fold(linear.w, reader, ties=ties)
    assert sqnr(folded((linear.x @ w.T)[:, ties]), reader((linear.x @ linear.w.T)[:, ties])) > 100
    with pytest.raises(ValueError, match="tied channels have different scales"):
        learn.fold(linear.w, layer, ties=ties)


def test_what_would_change_the_function_is_refused(layer, linear, skewed):
    with pytest.raises(ValueError, match="share one channel scale"):
        learn.fold(np.ones(48), [layer, layer.replace(transform=skewed)])
    with pytest.raises(ValueError, match=r"48 outputs on its first axis, got shape \(24, 48\)"):
        learn.fold(linear.w, layer)
    with pytest.raises(TypeError, match="layers must be"):
        learn.fold(layer, np.ones(48))
