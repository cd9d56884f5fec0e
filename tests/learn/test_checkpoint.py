import json
import os
import resource
import signal
import subprocess
import sys
from pathlib import Path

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


def test_a_checkpoint_of_format_1_opens_whole(tmp_path):
    header = (
        rb'{"__metadata__":{"jaxcube_version":"1","layers":"{\"a\": 1}"},'
        b'"a.bias":{"dtype":"F32","shape":[1],"data_offsets":[0,4]},'
        b'"a.channel_scale":{"dtype":"F32","shape":[4],"data_offsets":[4,20]},'
        b'"a.clip_ratio":{"dtype":"F32","shape":[],"data_offsets":[20,24]},'
        b'"a.p1":{"dtype":"F32","shape":[2,2],"data_offsets":[24,40]},'
        b'"a.p2":{"dtype":"F32","shape":[2,2],"data_offsets":[40,56]},'
        b'"a.weight_scale":{"dtype":"F32","shape":[1],"data_offsets":[56,60]},'
        b'"gain":{"dtype":"F16","shape":[2],"data_offsets":[60,64]},'
        b'"a.weight":{"dtype":"U8","shape":[1,2],"data_offsets":[64,66]}}      '
    )
    data = bytes.fromhex(
        "000040400000803f000000400000003f000080400000603f0000803f0000003f0000000000000040"
        "0000803f000000000000803e000080bf0000003f003c0040279c"
    )
    (tmp_path / "jaxcube.safetensors").write_bytes((568).to_bytes(8, "little") + header + data)
    entries = learn.load(tmp_path)
    assert entries["a"].transform.padding == 1
    assert [leaf.tolist() for leaf in jax.tree.leaves(entries)] == [
        *([[1, 0.5], [0, 2]], [[1, 0], [0.25, -1]], [1, 2, 0.5, 4], 0.875),
        *([[0x27, 0x9C]], [0.5], [3], [1, 2]),
    ]


def test_files_of_the_first_release_open_whole():
    """Version 0.1.0 wrote released/, with its layers' outputs. Never write it afresh."""
    released = Path(__file__).with_name("released")
    saved, exported = (
        learn.load(released / "checkpoint"),
        learn.import_vllm_ascend(released / "export"),
    )
    assert saved.keys() == {"scaled", "padded", "stack", "table", "steps"}
    assert len(exported) == 3 and saved["steps"] == 2**40
    for table in saved["table"], exported["model.embed_tokens.weight"]:
        assert (table.dtype, table.tolist()) == (jnp.bfloat16, [[0, 1, 2], [3, 4, 5]])
    outputs = json.loads((released / "outputs.json").read_text())
    layers = saved | exported | {"stack": jax.tree.map(lambda leaf: leaf[1], saved["stack"])}
    for name, wanted in (outputs | {"stack": outputs["mlp.experts.0.up_proj"]}).items():
        x = np.cos(np.arange(layers[name].transform.width, dtype=np.float32))
        np.testing.assert_allclose(layers[name](x[None])[0], wanted, rtol=1e-5)


def test_the_next_save_clears_what_a_killed_save_left(tmp_path):
    """The system kills a process that passes its file size limit, in the middle of the write."""
    program = (
        "import resource, signal, sys, numpy; from jaxcube import learn; save = learn.save; "
        "signal.signal(signal.SIGXFSZ, signal.SIG_DFL); "
        "resource.setrlimit(resource.RLIMIT_CORE, (0, 0)); "
        "resource.setrlimit(resource.RLIMIT_FSIZE, (2**20, 2**20)); "
        "save(sys.argv[1], {'new': numpy.zeros(2**18)})"
    )
    learn.save(tmp_path, {"old": np.zeros(2)})
    assert subprocess.run([sys.executable, "-c", program, tmp_path]).returncode == -signal.SIGXFSZ
    assert list(learn.load(tmp_path)) == ["old"] and len(os.listdir(tmp_path)) == 2
    learn.save(tmp_path, {"new": np.zeros(2)})
    assert os.listdir(tmp_path) == ["jaxcube.safetensors"]


@pytest.mark.parametrize("write", [learn.save, learn.export_vllm_ascend])
def test_a_write_protected_checkpoint_is_kept(tmp_path, write):
    write(tmp_path, {"old": np.zeros(2)})
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    for path in before:
        path.chmod(0o444)
        with pytest.raises(PermissionError, match="write-protected"):
            write(tmp_path, {"new": np.zeros(2)})
        path.chmod(0o644)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


@pytest.mark.parametrize("write", [learn.save, learn.export_vllm_ascend])
def test_a_full_disk_keeps_the_old_checkpoint(layer, tmp_path, write):
    write(tmp_path, {"old": learn.fold(np.ones(48), layer)[1]})
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2**20, limits[1]))
    try:
        with pytest.raises(OSError, match="safetensors cannot be written, so nothing was replaced"):
            write(tmp_path, {"new": np.zeros(2**18)})
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


@pytest.mark.parametrize("write", [learn.save, learn.export_vllm_ascend])
def test_a_private_checkpoint_stays_private(tmp_path, write):
    write(tmp_path, {"old": np.zeros(2)})
    for path in tmp_path.iterdir():
        path.chmod(0o600)
    write(tmp_path, {"new": np.zeros(2)})
    assert {path.stat().st_mode & 0o777 for path in tmp_path.iterdir()} == {0o600}


def test_an_export_whose_second_file_fails_keeps_the_first(tmp_path):
    learn.export_vllm_ascend(tmp_path, {"old": np.zeros(2)})
    description, weights = sorted(tmp_path.iterdir())
    before = weights.read_bytes()
    description.unlink()
    description.mkdir()
    with pytest.raises(OSError, match="json cannot be written, so nothing was replaced"):
        learn.export_vllm_ascend(tmp_path, {"new": np.zeros(2)})
    assert (weights.read_bytes(), sorted(tmp_path.iterdir())) == (before, [description, weights])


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
        ({}, ours | {"jaxcube_version": "3"}, "format version 3; this jaxcube reads 1 and 2"),
        ({}, ours | {"layers": "[]"}, "list of layers cannot be read"),
        ({}, ours | {"layers": '{"b": 0}'}, "lacks the tensor b.weight"),
        ({}, ours | {"layers": '{"a": 48}'}, "a: padding must be from 0 to 47"),
        ({"b": np.zeros(1, jnp.float8_e5m2)}, ours, "a dtype that NumPy lacks"),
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
    with pytest.raises(TypeError, match="got float8_e5m2"):
        learn.save(tmp_path, {"a": np.zeros(1, jnp.float8_e5m2)})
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
