import numpy as np
import pytest

from jaxcube import learn


def test_the_cut_of_the_batches_does_not_matter(linear):
    whole = learn.Statistics.of(linear.x, sample_size=32)
    pieces = learn.Statistics.of(np.split(linear.x, [1, 1, 60]), sample_size=32)
    gram = np.float64(linear.x).T @ linear.x
    for statistics in whole, pieces:
        assert statistics.count == 256
        np.testing.assert_allclose(statistics.gram, gram, atol=1e-6 * gram.max())
    np.testing.assert_array_equal(whole.sample().x, pieces.sample().x)
    np.testing.assert_allclose(whole.sample().weights, pieces.sample().weights, rtol=1e-5)


def test_the_sample_keeps_a_huge_token_and_stands_for_the_rest(linear):
    x = np.tile(linear.x, (16, 1))
    x[1234] *= 1000
    kept, weights = map(np.asarray, learn.Statistics.of(x).sample(256))
    np.testing.assert_array_equal(kept[0], x[1234])
    assert weights[0] == 1
    rest = np.square(np.delete(x, 1234, 0)).sum()
    assert weights[1:] @ np.square(kept[1:]).sum(1) == pytest.approx(rest, rel=0.15)


def test_the_correction_fits_a_linear_error_and_not_noise(linear, sqnr):
    rng = np.random.default_rng(0)
    empty, x = learn.Statistics.empty(48), linear.x
    change = np.asarray(empty.add(x, error=x @ linear.w.T).correction())
    assert sqnr(linear.held_out @ change.T, linear.held_out @ linear.w.T) > 25

    noise = np.float32(rng.normal(size=(256, 24)))
    change = np.asarray(empty.add(x, error=noise).correction())
    least_squares = np.linalg.lstsq(x, noise)[0]
    assert np.square(x @ change.T).sum() < np.square(x @ least_squares).sum() / 10
    assert not np.any(empty.add(0 * x, error=noise).correction())


@pytest.mark.parametrize("cuts", [[], [1, 2, 40]])
@pytest.mark.parametrize("token_size", [1, 1000])
def test_a_huge_error_does_not_spoil_the_correction(linear, sqnr, cuts, token_size):
    rng = np.random.default_rng(0)
    x, error = linear.x.copy(), linear.x @ linear.w.T
    x[[0, 200]] *= token_size
    error[[0, 200]] = 1e6 * rng.normal(size=(2, 24))
    statistics = learn.Statistics.empty(48)
    for batch, its_error in zip(np.split(x, cuts), np.split(error, cuts), strict=True):
        statistics = statistics.add(batch, error=its_error)
    change = np.asarray(statistics.correction())
    # A huge token's output is left as it is, which takes a direction from the fit.
    floor = 15 if token_size == 1 else 5
    assert sqnr(linear.held_out @ change.T, linear.held_out @ linear.w.T) > floor


def test_wide_moments_are_those_of_numpy():
    x = np.float32(np.random.default_rng(0).normal(size=(64, 515)))
    np.testing.assert_allclose(learn.Statistics.of(x, sample_size=8).gram, x.T @ x, atol=1e-4)


def test_batches_that_do_not_fit_are_refused(linear):
    statistics, x = learn.Statistics.of(linear.x), linear.x
    with pytest.raises(ValueError, match=r"x must be \[..., 48\]"):
        statistics.add(x[:, :8])
    with pytest.raises(TypeError, match="x must be float32, like earlier batches"):
        statistics.add(np.float16(x))
    with pytest.raises(ValueError, match="every batch or with none"):
        statistics.add(x, error=x)
    with pytest.raises(ValueError, match="the 256 tokens of x, got 3"):
        learn.Statistics.empty(48).add(x, error=x[:3])
    with pytest.raises(ValueError, match="no error to correct"):
        statistics.correction()
    with pytest.raises(ValueError, match="overflows float32"):
        statistics.add(x * 1e25)
