import numpy as np
import pytest

from jaxcube import learn

PUBLISHED = {
    576: (24, 24),
    768: (24, 32),
    1536: (32, 48),
    2752: (32, 86),
    3072: (48, 64),
    3584: (56, 64),
    4096: (64, 64),
    5120: (64, 80),
    7168: (64, 112),
    8192: (64, 128),
    11008: (86, 128),
    14336: (112, 128),
    18944: (128, 148),
    28672: (128, 224),
}


def test_factorize_gives_the_sizes_of_real_checkpoints():
    assert {n: learn.factorize(n) for n in PUBLISHED} == PUBLISHED


def test_factorize_is_defined_for_every_width():
    for n in range(1, 3000):
        m, k = learn.factorize(n)
        assert m * k == n
        assert k % 2 == n % 2
    assert learn.factorize(97) == (1, 97)
    assert learn.factorize(42) == (7, 6)


@pytest.mark.parametrize("seed", [None, 3])
def test_hadamard_is_flat_and_orthonormal(seed):
    for n in [1, 2, *range(4, 52, 4), 56, 64, 80, 96, 108, 112, 128, 148, 160, 224, 256]:
        h = learn.hadamard(n, seed=seed)
        assert h.dtype == np.float32
        np.testing.assert_allclose(np.abs(h), n**-0.5, rtol=1e-6)
        np.testing.assert_allclose(h @ h.T, np.eye(n), atol=1e-5)


@pytest.mark.parametrize("n", [3, 6, 86, 97])
def test_other_sizes_are_random_orthogonal(n):
    h = learn.hadamard(n)
    np.testing.assert_allclose(h @ h.T, np.eye(n), atol=1e-5)
    np.testing.assert_array_equal(h, learn.hadamard(n))
    assert not np.allclose(h, learn.hadamard(n, seed=1))


@pytest.mark.parametrize("function", [learn.factorize, learn.hadamard])
def test_bad_sizes_are_refused(function):
    with pytest.raises(ValueError, match=r"positive and at most \d+; got 0"):
        function(0)
    with pytest.raises(ValueError, match="at most"):
        function(2**89 - 1)  # a prime
    with pytest.raises(TypeError, match="integer"):
        function(4.0)
