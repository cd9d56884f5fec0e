import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors
import safetensors.numpy
from hypothesis import given, settings
from hypothesis import strategies as st

from jaxcube import learn
from tests.learn.compiling import quick_compiles  # noqa: F401

shares = st.sampled_from([0, 0.3, 0.95, 1])


@given(st.integers(0, 999), st.integers(1, 64), st.integers(-12, 12), shares, shares)
def test_any_finite_data_gives_a_layer_and_no_nan(sqnr, seed, tokens, exponent, dead, zero):
    rng = np.random.default_rng(seed)
    x = np.float32(rng.standard_t(2, (tokens, 48)) * 10.0**exponent * (rng.random(48) >= dead))
    w = np.float32(rng.standard_t(2, (24, 48)) * (rng.random((24, 1)) >= zero))
    with jax.debug_nans(True):
        layer = learn.calibrate(x, w)
        change = learn.Statistics.empty(48).add(x, error=x @ w.T).correction()
    chex.assert_tree_all_finite((change, layer))
    y = np.asarray(layer(np.resize(x, (256, 48))))[:tokens]
    assert sqnr(y, x @ w.T) > 6 if (x @ w.T).any() else not y.any()


def test_x64_changes_no_dtype(linear, sqnr):
    x, w = np.float64(linear.x[:64]), np.float64(linear.w)
    with jax.enable_x64(True):
        layer = learn.calibrate(x, w, bias=w[:, 0])
        y = layer(x)
    assert {leaf.dtype.name for leaf in [y, *jax.tree.leaves(layer)]} == {"float32", "uint8"}
    assert sqnr(y, x @ w.T + w[:, 0]) > 20


def test_threads_calibrate_and_save_side_by_side(linear, tmp_path):
    def round_trip(_):
        learn.save(tmp_path, {"a": learn.calibrate(linear.x, linear.w)})
        return learn.load(tmp_path)["a"](linear.x)

    wanted = round_trip(0)
    with ThreadPoolExecutor(4) as pool:
        for y in pool.map(round_trip, range(8)):
            np.testing.assert_array_equal(y, wanted)


@pytest.mark.parametrize(
    ("write", "read"),
    [(learn.save, learn.load), (learn.export_vllm_ascend, learn.import_vllm_ascend)],
)
@settings(max_examples=60)
@given(st.data())
def test_a_tensor_of_the_wrong_shape_is_named(layer, write, read, data):
    with tempfile.TemporaryDirectory() as folder:
        write(folder, {"a": learn.fold(np.ones(48), layer)[1]})
        [path] = Path(folder).glob("*.safetensors")
        tensors = safetensors.numpy.load_file(path)
        with safetensors.safe_open(path, "numpy") as file:
            metadata = file.metadata()
        name = data.draw(st.sampled_from(sorted(tensors.keys() - {"a.weight_offset"})))
        shape = data.draw(st.lists(st.sampled_from([0, 1, 5, 6]), max_size=3))
        if name != "a.clip_ratio" or np.prod(shape) != 1:
            dtype = data.draw(st.sampled_from([tensors[name].dtype, np.int8, bool, np.float64]))
            safetensors.numpy.save_file(tensors | {name: np.ones(shape, dtype)}, path, metadata)
            with pytest.raises(ValueError, match=r"^a[:.]"):
                read(folder)


def test_absurd_sizes_are_refused_at_once(linear):
    wide = np.zeros((1, 10**6), np.float32)
    for call in (
        lambda: learn.calibrate(wide, wide),
        lambda: learn.Statistics.empty(10**6),
        lambda: learn.Statistics.empty(8, sample_size=10**9),
        lambda: learn.Transform.hadamard(10**9),
    ):
        with pytest.raises(ValueError, match="at most 65536"):
            call()
    with pytest.raises(ValueError, match=r"w must be \[out, 60000\]"):  # ahead of 14 GB of moments
        learn.calibrate(wide[:, :60000], linear.w)


def test_torch_tensors_count_as_arrays(layer, linear, tmp_path):
    torch = pytest.importorskip("torch")
    x, w, bias = (torch.tensor(a, requires_grad=True) for a in (linear.x, linear.w, linear.bias))
    np.testing.assert_array_equal(learn.calibrate(x, w, bias=bias)(x), layer(linear.x))
    learn.save(tmp_path, {"gain": bias.bfloat16()})
    gain = linear.bias.astype(jnp.bfloat16)
    np.testing.assert_array_equal(learn.load(tmp_path)["gain"], gain, strict=True)
