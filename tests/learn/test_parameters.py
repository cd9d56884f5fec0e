import chex
import jax
import numpy as np
import pytest

from jaxcube import learn

move = jax.jit(learn.Parameters.move)


def random_parameters(start, size, **options):
    rng = np.random.default_rng(0)
    zeros = learn.Parameters.zeros(start, **options)
    return jax.tree.map(lambda p: np.float32(size * rng.normal(size=p.shape)), zeros)


def test_zeros_give_the_start(skewed):
    moved = move(learn.Parameters.zeros(skewed), skewed)
    chex.assert_trees_all_close(moved, skewed, rtol=1e-6)


@pytest.mark.parametrize("size", [0.1, 10, -10, 1e30])
def test_any_parameters_give_an_invertible_transform(skewed, linear, sqnr, size):
    moved = move(random_parameters(skewed, size), skewed)
    assert 0 < moved.clip_ratio <= 1
    assert not np.allclose(moved.p1, skewed.p1, atol=0.01)
    assert sqnr(moved(linear.x) @ moved.for_weights()(linear.w).T, linear.x @ linear.w.T) > 60


def test_orthogonal_moves_keep_singular_values(skewed):
    moved = move(random_parameters(skewed, 1, orthogonal=True), skewed)
    for p, q in (skewed.p1, moved.p1), (skewed.p2, moved.p2):
        assert not np.allclose(p, q, atol=0.01)
        np.testing.assert_allclose(np.linalg.svdvals(p), np.linalg.svdvals(q), rtol=1e-4)


def test_a_clip_ratio_of_one_can_still_move(skewed):
    start = skewed.replace(clip_ratio=1.0)
    slope = jax.jit(jax.grad(lambda p: p.move(start).clip_ratio))(learn.Parameters.zeros(start))
    assert slope.log_clip != 0
