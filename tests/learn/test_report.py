import numpy as np
import pytest

from jaxcube import learn


def test_the_figures_are_those_of_numpy(layer, linear, sqnr):
    def rounded(rows):
        scale = np.abs(rows).max(1, keepdims=True) / 7
        return np.rint(rows / scale) * scale

    x, w = linear.held_out, linear.w
    rotation = np.kron(learn.hadamard(6, seed=0), learn.hadamard(8, seed=1))
    outputs = [
        np.asarray(layer(x)) - linear.bias,
        rounded(x @ rotation) @ rounded(w @ rotation).T,
        rounded(x) @ rounded(w).T,
    ]
    report = learn.report(layer, x, w)
    wanted = [(sqnr(y, x @ w.T), np.median(sqnr(y, x @ w.T, 1))) for y in outputs]
    np.testing.assert_allclose(report, wanted, atol=0.02)
    assert report.layer > report.hadamard > report.round_to_nearest
    assert f"{report.round_to_nearest.median:.1f}" in str(report).splitlines()[-1]


def test_the_median_ignores_a_huge_token_and_empty_ones(layer, linear):
    x = linear.held_out.copy()
    before = learn.report(layer, x, linear.w).round_to_nearest
    x[0, 0], x[1:9] = 1e6, 0
    after = learn.report(layer, x, linear.w).round_to_nearest
    assert after.pooled > before.pooled + 3
    assert after.median == pytest.approx(before.median, abs=0.3)


def test_the_plot_shows_outliers_flattened(layer, linear, tmp_path):
    figure = learn.plot(layer, linear.x, linear.w, tmp_path / "channels.png")
    before, after = (line.get_ydata() for line in figure.axes[0].lines)
    np.testing.assert_array_equal(before, np.abs(linear.x).max(0))
    assert after.max() / np.median(after) < before.max() / np.median(before) / 3
    assert (tmp_path / "channels.png").read_bytes().startswith(b"\x89PNG")


def test_another_weight_is_refused(layer, linear):
    with pytest.raises(ValueError, match="the layer's 24 rows"):
        learn.report(layer, linear.x, linear.w[:5])
    with pytest.raises(TypeError, match="one QuantLinear or FakeQuantLinear, got dict"):
        learn.report({"a": layer}, linear.x, linear.w)
