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


@pytest.mark.parametrize("first", [0, 30, 72])
def test_into_some_rows_of_a_fused_linear(linear, sqnr, first):
    fused = np.float32(np.random.default_rng(0).normal(size=(120, 48)))
    rows = np.arange(first, first + 48)
    reader = learn.calibrate(linear.x @ fused[rows].T, linear.w, ties=rows)
    scale = np.ones(120, np.float32)
    scale[rows] = reader.transform.channel_scale
    assert len(np.unique(scale)) == 49
    weight, _ = learn.fold(fused, reader, ties=rows)
    np.testing.assert_allclose(weight, fused * scale[:, None], rtol=1e-6)
    with pytest.raises(ValueError, match=rf"ties name output {first + 47}.*\(40, 48\)"):
        learn.fold(fused[:40], reader, ties=rows)


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_into_a_norm_that_adds_one_to_its_gain(layer, linear, sqnr, dtype):
    gain, shift = np.random.default_rng(0).normal(size=(2, 48)).astype(np.float32) / 4
    gain = gain.astype(dtype)
    (new_gain, new_shift), folded = learn.fold((gain, shift), layer, gain_offset=1)
    y = folded(linear.x * (1 + np.asarray(new_gain)) + np.asarray(new_shift))
    assert sqnr(y, layer(linear.x * (1 + np.float32(gain)) + shift)) > 100
    np.testing.assert_array_equal(learn.fold(gain, layer, gain_offset=1)[0], new_gain)
    for not_a_gain in linear.w.T, {"gain": gain}, layer:
        with pytest.raises(ValueError, match="must be a gain or"):
            learn.fold(not_a_gain, layer, gain_offset=1)


def test_a_gain_that_would_overflow_float16_is_refused(layer):
    with pytest.raises(ValueError, match="in float16, must be finite"):
        learn.fold(np.full(48, 6e4, np.float16), layer)
