import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxcube import learn
from jaxcube.devices import default_device


def in_steps(rows, clip_ratio):
    scale = np.abs(rows).max(1, keepdims=True) * clip_ratio / 7
    return np.clip(np.rint(rows / scale), -8, 7) * scale


def test_a_packed_layer_follows_the_formula(skewed, linear, sqnr):
    matrix = skewed.channel_scale[:, None] * np.kron(skewed.p1.T, np.float64(skewed.p2))
    rows = in_steps(linear.w @ np.linalg.inv(matrix).T, 0.8)
    wanted = in_steps(linear.x @ matrix, 0.9) @ rows.T + linear.bias
    twin = learn.FakeQuantLinear(skewed, linear.w, linear.bias, weight_clip=0.8)
    layer = twin.pack(jnp.float32)
    assert (layer.weight.values.dtype, layer.weight.values.shape) == (np.uint8, (24, 24))
    assert sqnr(layer(linear.x), wanted) > 100
    assert sqnr(twin(linear.x), wanted) > 100


@pytest.mark.parametrize(("dtype", "floor"), [(jnp.float32, 100), (jnp.bfloat16, 45)])
def test_the_twin_of_a_layer_has_its_codes(layer, linear, sqnr, dtype, floor):
    x, twin = linear.x.astype(dtype), layer.twin(dtype)
    np.testing.assert_array_equal(twin.pack(dtype).weight.values, layer.weight.values)
    assert layer(x).dtype == twin(x).dtype == dtype
    assert sqnr(twin(x), layer(x)) > floor


def test_more_bits_give_less_noise(layer, linear, sqnr):
    x, wanted = linear.held_out, linear.held_out @ linear.w.T + linear.bias
    a4, a8, a16 = (sqnr(layer.twin(activation_bits=bits)(x), wanted) for bits in (4, 8, 16))
    assert a4 + 1 < a8 < a16 + 0.1
    off = learn.FakeQuantLinear(layer.transform, linear.w, linear.bias, 1.0, None, None)
    assert sqnr(off(x), wanted) > 100
    with pytest.raises(ValueError, match="only 4-bit"):
        off.pack(jnp.float32)


def test_the_twin_has_a_gradient_everywhere_and_the_layer_refuses_one(layer, linear):
    gradients = jax.jit(jax.grad(lambda twin, x: jnp.square(twin(x)).mean(), (0, 1)))
    leaves = jax.tree.leaves(gradients(layer.twin(), linear.x))
    assert len(leaves) == 8
    assert all(np.isfinite(leaf).all() and np.any(leaf) for leaf in leaves)
    with pytest.raises(TypeError, match="fake_flat_quant"):
        jax.grad(lambda x: layer(x).sum())(linear.x)


def test_both_map_over_experts(layer, linear, sqnr):
    other = learn.calibrate(linear.held_out, linear.w[::-1], bias=linear.bias)
    x = np.stack([linear.x, linear.held_out])
    for pair in (layer, other), (layer.twin(), other.twin()):
        experts = jax.tree.map(lambda *leaves: jnp.stack(leaves), *pair)
        y = jax.jit(jax.vmap(lambda expert, x: expert(x)))(experts, x)
        assert sqnr(y, [pair[0](x[0]), pair[1](x[1])]) > 100


@pytest.mark.parametrize("lead", [(), (0,), (2, 3)])
def test_leading_axes_are_kept(layer, linear, lead):
    size = int(np.prod(lead))
    y = layer(linear.x[:size].reshape(*lead, 48))
    np.testing.assert_allclose(y, layer(linear.x)[:size].reshape(*lead, 24), rtol=1e-5)


def test_it_runs_on_the_model_of_a_chip(layer, linear, sqnr):
    x = linear.x.astype(np.float16)
    with default_device("ascend910b2"):
        y = layer(x)
    assert sqnr(y, linear.x @ linear.w.T + linear.bias) > 18


def test_wrong_input_is_refused(layer, linear):
    with pytest.raises(ValueError, match=r"x must be \[..., 48\].*\(256, 40\)"):
        layer(linear.x[:, :40])
    with pytest.raises(TypeError, match="x must be float16, bfloat16 or float32, got int32"):
        layer(np.int32(linear.x))
    with pytest.raises(ValueError, match=r"weight must be \[out, 48\]"):
        learn.FakeQuantLinear(layer.transform, linear.w.T)(linear.x)
    with pytest.raises(ValueError, match="weight_clip must be positive"):
        learn.FakeQuantLinear(layer.transform, linear.w, weight_clip=0)(linear.x)
    with pytest.raises(TypeError, match="a Transform is needed, got QuantLinear"):
        learn.FakeQuantLinear(layer, linear.w)(linear.x)
    with pytest.raises(ValueError, match="activation_bits must be from 2 to 8; got 12"):
        layer.twin(activation_bits=12)
    with pytest.raises(ValueError, match=r"a stack of layers.*jax\.vmap or jax\.lax\.scan"):
        jax.tree.map(lambda leaf: np.stack([leaf, leaf]), layer)(linear.x)


@pytest.mark.parametrize("bits", [6, 8])
def test_a_clip_chosen_for_four_bits_does_not_cut_wider_codes(layer, linear, sqnr, tmp_path, bits):
    x, w, wider = linear.held_out, linear.w, {"activation_bits": bits, "weight_bits": bits}
    clipped = layer.transform.replace(clip_ratio=np.float32(0.6))
    unclipped = learn.FakeQuantLinear(clipped.replace(clip_ratio=np.float32(1)), w, **wider)(x)
    narrow = learn.FakeQuantLinear(clipped, w, weight_clip=0.6)
    learn.save(tmp_path, {"a": narrow.pack(jnp.float32)})
    for transform in layer.transform, learn.load(tmp_path)["a"].transform:
        assert transform.clip_ratio < 1
        assert sqnr(learn.FakeQuantLinear(transform, w, **wider)(x), unclipped) > 100
        assert sqnr(transform(x, bits=bits), transform(x)) > 6 * bits - 6
    assert sqnr(narrow.replace(**wider)(x), unclipped) > 100
    # A ratio that is given for the wider codes holds.
    assert sqnr(learn.FakeQuantLinear(clipped, w, **wider)(x), unclipped) < 25


@pytest.mark.parametrize("step", [-7.3, -1.0, 0.4])
def test_a_twin_works_wherever_training_moves_its_clips(layer, linear, sqnr, step):
    moved = jnp.float32(1 + step)
    twin = layer.twin()
    twin = twin.replace(
        transform=twin.transform.replace(clip_ratio=moved), weight_clip=twin.weight_clip * moved
    )
    packed = twin.pack(jnp.float32)
    assert 0 < packed.transform.clip_ratio <= 1
    for y in twin(linear.x), jax.jit(type(twin).__call__)(twin, linear.x):
        assert sqnr(y, packed(linear.x)) > 100
    assert np.isfinite(learn.report(twin, linear.x, linear.w)).all()
    assert learn.fold(np.ones(48), twin)[1].transform.channel_scale is None
    assert 0 < learn.calibrate(linear.x, linear.w, start=twin.transform).transform.clip_ratio <= 1


def test_a_clip_beyond_one_still_has_a_gradient(layer, linear):
    def loss(clip):
        twin = learn.FakeQuantLinear(layer.transform.replace(clip_ratio=clip), linear.w)
        return jnp.square(twin(linear.x) - linear.x @ linear.w.T).sum()

    slope = jax.jit(jax.grad(loss))
    assert slope(1.25) == -slope(0.75) != 0
