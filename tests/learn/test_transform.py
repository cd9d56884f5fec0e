import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxcube import learn


def test_it_is_a_scale_and_a_kronecker_product(skewed, linear, sqnr):
    matrix = skewed.channel_scale[:, None] * np.kron(skewed.p1.T, skewed.p2)
    assert sqnr(skewed(linear.x), linear.x @ matrix) > 110
    assert sqnr(skewed.for_weights()(linear.w), linear.w @ np.linalg.inv(matrix).T) > 110


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_the_inverse_is_that_of_the_rounded_factors(skewed, dtype):
    inverse = jax.jit(lambda t: t.for_weights(dtype))(skewed)
    for p, q in (skewed.p1, inverse.p1), (skewed.p2, inverse.p2):
        rounded = p.astype(dtype).astype(np.float32)
        np.testing.assert_allclose(rounded @ np.asarray(q).T, np.eye(len(p)), atol=2e-6)


@pytest.mark.parametrize(("width", "sizes"), [(47, (6, 8)), (2 * 4093, (46, 178))])
def test_a_width_that_does_not_split_is_padded(width, sizes):
    transform = learn.Transform.hadamard(width)
    assert (transform.width, len(transform.p1), len(transform.p2)) == (width, *sizes)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"p1": np.ones((6, 6), np.float32)}, "p1 is singular"),
        ({"p2": np.zeros((8, 8), np.float32)}, "p2 is singular"),
        ({"p2": np.full((8, 8), np.nan, np.float32)}, "p2 must be finite"),
        ({"p1": np.ones((6, 5), np.float32)}, "p1 must be a square matrix"),
        ({"clip_ratio": 0}, r"clip_ratio must be in \(0, 1\]"),
        ({"channel_scale": np.zeros(48, np.float32)}, "channel_scale is singular"),
        ({"channel_scale": np.ones(5, np.float32)}, r"channel_scale must be \(48,\)"),
    ],
)
def test_what_has_no_inverse_is_refused_everywhere(skewed, linear, change, message):
    transform = skewed.replace(**change)
    twin = learn.FakeQuantLinear(transform, linear.w)
    for use in (
        transform.for_weights,
        lambda: twin(linear.x),
        lambda: twin.pack(jnp.float32),
        lambda: learn.calibrate(linear.x, linear.w, start=transform),
    ):
        with pytest.raises(ValueError, match=message):
            use()


def test_a_factor_changed_in_place_is_checked_again():
    transform = learn.Transform(p1 := np.eye(2), np.eye(2))
    transform.for_weights()
    p1[0] = 0
    with pytest.raises(ValueError, match="p1 is singular"):
        transform.for_weights()


def test_a_factor_can_be_singular_once_rounded():
    transform = learn.Transform(np.float32([[1, 1], [1, 1.001]]), np.eye(2, dtype=np.float32))
    transform.for_weights(jnp.float32)
    with pytest.raises(ValueError, match="p1 is singular in bfloat16"):
        transform.for_weights(jnp.bfloat16)
