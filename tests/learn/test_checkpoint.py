import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy

from jaxcube import learn


def test_a_round_trip_keeps_every_bit(layer, linear, tmp_path):
    entries = {
        "mlp.down_proj": layer,
        "folded": learn.fold(np.ones(48), layer.replace(bias=None))[1],
        "奇数": learn.calibrate(linear.x[:, :47], linear.w[:, :47]),
        "experts": jax.tree.map(lambda leaf: jnp.stack([leaf, leaf]), layer),
        "norm.weight": linear.w.T.astype(jnp.bfloat16),
        "steps": np.array(2**40),
    }
    folder = tmp_path / "模型 one" / "new"
    learn.save(folder, entries)
    loaded = learn.load(str(folder))
    jax.tree.map(lambda a, b: np.testing.assert_array_equal(a, b, strict=True), loaded, entries)
    np.testing.assert_array_equal(loaded["mlp.down_proj"](linear.x), layer(linear.x))
    (folder / "plain").touch()
    assert (folder / "jaxcube.safetensors").stat().st_mode == (folder / "plain").stat().st_mode


def test_a_failed_save_keeps_the_old_checkpoint(layer, tmp_path, monkeypatch):
    def fill_the_disk(tensors, path, metadata):
        path.write_bytes(b"half")
        raise OSError("no space left")

    learn.save(tmp_path, {"old": layer})
    monkeypatch.setattr(safetensors.numpy, "save_file", fill_the_disk)
    with pytest.raises(OSError, match="no space"):
        learn.save(tmp_path, {"new": layer})
    assert list(learn.load(tmp_path)) == ["old"]
    assert [path.name for path in tmp_path.iterdir()] == ["jaxcube.safetensors"]


def test_damaged_and_foreign_files_are_named(layer, tmp_path):
    with pytest.raises(FileNotFoundError, match="no checkpoint folder"):
        learn.load(tmp_path / "absent")
    with pytest.raises(ValueError, match="not a jaxcube checkpoint"):
        learn.load(tmp_path)
    learn.save(tmp_path, {"a": layer})
    path = tmp_path / "jaxcube.safetensors"
    whole, tensors = path.read_bytes(), safetensors.numpy.load_file(path)
    for size in 0, 5, 100, len(whole) - 1:
        path.write_bytes(whole[:size])
        with pytest.raises(ValueError, match="cut short"):
            learn.load(tmp_path)

    ours = {"jaxcube_version": "1", "layers": '{"a": 0}'}
    for changes, metadata, message in [
        ({}, {"format": "pt"}, "has no format version"),
        ({}, ours | {"jaxcube_version": "2"}, "format version 2; this jaxcube reads 1"),
        ({}, ours | {"layers": "[]"}, "list of layers cannot be read"),
        ({}, ours | {"layers": '{"b": 0}'}, "lacks the tensor b.weight"),
        ({"a.p1": np.ones((6, 6), np.float32)}, ours, "a: p1 is singular"),
        ({"a.weight": tensors["a.weight"][:3]}, ours, r"a: weight must be uint8 \(24, 24\)"),
        ({"a.weight_scale": np.full(24, np.nan)}, ours, "a: weight_scale must be finite"),
        ({"a.clip_ratio": np.array(4.0)}, ours, r"a: clip_ratio must be in \(0, 1\]"),
    ]:
        safetensors.numpy.save_file(tensors | changes, path, metadata)
        with pytest.raises(ValueError, match=message):
            learn.load(tmp_path)


def test_what_cannot_be_saved_is_refused(layer, tmp_path):
    with pytest.raises(TypeError, match="pack it first"):
        learn.save(tmp_path, {"a": layer.twin()})
    with pytest.raises(TypeError, match="dict by name"):
        learn.save(tmp_path, layer)
    with pytest.raises(ValueError, match=r"a\.bias is taken"):
        learn.save(tmp_path, {"a": layer.replace(bias=None), "a.bias": np.ones(24)})
    assert not list(tmp_path.iterdir())


def test_only_learn_needs_the_extra():
    program = (
        "import sys; sys.modules.update(optax=None, safetensors=None); "
        "import jaxcube.ops; print('ops'); import jaxcube.learn"
    )
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert result.stdout == "ops\n"
    assert "pip install 'jaxcube[learn]'" in result.stderr.splitlines()[-1]
