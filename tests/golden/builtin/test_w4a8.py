import numpy as np
import pytest

from jaxcube import golden
from tests.golden.files import contents, load


def test_upstreams_inputs_give_upstreams_files(run_upstream, tmp_path):
    theirs = run_upstream("000", 9, 35, 57)
    golden.w4a8(tmp_path / "ours", m=9, n=35, k=57, inputs=theirs)
    ours, expected = contents(tmp_path / "ours"), contents(theirs)
    del ours["manifest.json"], expected["script.py"]
    assert ours == expected


@pytest.mark.parametrize("transposed", [False, True])
def test_odd_sizes_in_ragged_blocks(tmp_path, transposed):
    flags = {"transpose_a": transposed, "transpose_b": transposed}
    manifest = golden.w4a8(tmp_path, m=9, n=35, k=57, scale=0.1, chunk_size=300, **flags)
    a, b = (load(tmp_path, manifest, name).astype(np.int64) for name in ("inputA", "inputB"))
    assert (b.min(), b.max()) == (-8, 7) and a.max() > 100
    stored = np.fromfile(tmp_path / "data/inputB.dat", np.uint8).reshape(len(b), -1)
    assert not (stored[:, -1] >> 4).any()
    # The chip keeps ten bits of the scale's mantissa.
    expected = (a.T @ b.T if transposed else a @ b).astype(np.float32) * np.float32(0.0999755859375)
    np.testing.assert_array_equal(load(tmp_path, manifest, "expected"), expected)
    np.testing.assert_array_equal(load(tmp_path, manifest, "inputC"), expected.astype(np.float16))


def test_default_ranges_do_not_overflow_at_a_long_k(tmp_path):
    manifest = golden.w4a8(tmp_path, m=8, n=64, k=65_000)
    assert 5000 < np.abs(load(tmp_path, manifest, "inputC")).max() < np.inf


def test_overflow_is_infinite_or_saturates(tmp_path):
    options = {"m": 9, "n": 35, "k": 57, "range": (100, 127), "scale": 16}
    assert golden.w4a8(tmp_path, **options).file("data/inputC.dat").non_finite > 0
    manifest = golden.w4a8(tmp_path, saturate=True, **options)
    assert np.abs(load(tmp_path, manifest, "inputC")).max() == 65504
