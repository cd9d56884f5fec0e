"""Later tokens are Gaussian in every channel, whatever the calibration tokens were like."""

import numpy as np
import pytest

from jaxcube import learn
from tests.learn.compiling import quick_compiles  # noqa: F401

rng = np.random.default_rng(0)


def normal(*shape):
    return rng.standard_normal(shape, np.float32)


def quiet(channels, size):
    x = normal(1024, 128)
    x[:, channels] *= size
    return x


W, LATER = normal(64, 128), normal(1024, 128)
SEEN = {
    "a few dormant channels": quiet(slice(8), 0),
    "one live channel": quiet(slice(127), 0),
    "nearly dormant channels": quiet(slice(0, None, 2), 1e-3),
    "quiet channels": quiet(slice(64), 0.05),
    "mostly quiet channels": quiet(slice(108), 0.01),
    "a handful of live channels": quiet(slice(125), 1e-3),
    "a handful of loud channels": quiet(slice(124), 0.02),
    "one token": normal(1, 128),
    "eight tokens": normal(8, 128),
    "fewer tokens than channels": normal(64, 128),
    "one token, repeated": np.tile(normal(1, 128), (1024, 1)),
    "as many tokens as channels, repeated": np.tile(normal(128, 128), (8, 1)),
    "eight tokens among zeros": np.pad(normal(8, 128), ((0, 1016), (0, 0))),
    "constant tokens": np.ones((1024, 128), np.float32),
    "rank 1": normal(1024, 1) @ normal(1, 128),
    "rank 16": normal(1024, 16) @ normal(16, 128) / 4,
}
each_kind = pytest.mark.parametrize("x", SEEN.values(), ids=SEEN)


@each_kind
def test_no_stage_falls_behind_a_plain_rotation(x):
    statistics = learn.Statistics.of(x, sample_size=256)
    for seen, options in [
        (x, {}),
        (statistics, {"gptq": False}),
        (statistics, {"search": False}),
        (statistics, {"channel_scale": False}),
        (statistics, {"steps": 30, "learning_rate": 0.05}),
    ]:
        report = learn.report(learn.calibrate(seen, W, **options), LATER, W)
        assert report.layer.pooled > report.hadamard.pooled - 0.5, options


@each_kind
def test_a_correction_does_no_harm(x):
    def error(tokens):  # which is the same for the same token, and which no linear map explains
        return np.sin(50 * tokens @ W.T)

    change = learn.Statistics.empty(128).add(x, error=error(x)).correction()
    assert np.square(LATER @ change.T).mean() < 0.15 * np.square(error(LATER)).mean()


@pytest.mark.parametrize(
    ("x", "share"), [(SEEN["nearly dormant channels"], 0.05), (quiet(slice(122), 0), 0.1)]
)
def test_a_correction_keeps_the_weights_of_channels_that_held_only_noise(x, share):
    noise = np.random.default_rng(1).standard_normal((1024, 128), np.float32) / 10
    change = learn.Statistics.empty(128).add(x + noise, error=-noise @ W.T).correction()
    assert np.abs(change).mean() < share * np.abs(W).mean()


def test_outliers_that_last_are_still_tamed():
    sizes = np.float32(np.where(np.arange(1, 129) % 32, 1, 50))
    layer = learn.calibrate(SEEN["a few dormant channels"] * sizes, W)
    report = learn.report(layer, LATER * sizes, W)
    assert report.layer.pooled > report.hadamard.pooled + 8
