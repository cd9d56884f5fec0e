"""A kernel that reads an input wrongly is told which, and no other kernel is."""

import numpy as np
import pytest

from jaxcube import golden
from tests.golden.files import load, run_perfect_kernel


def verdict(folder, manifest, result):
    result.tofile(folder / manifest.outputs[0].path)
    report = golden.compare(folder)
    assert not report
    return [fault.text.partition("fits ")[2] for fault in report.results[0].faults]


@pytest.mark.parametrize("transposed", [False, True])
def test_w4a8(tmp_path, transposed):
    manifest = golden.w4a8(tmp_path, m=9, n=36, k=58, transpose_b=transposed)
    a, stored = (load(tmp_path, manifest, name).astype(int) for name in ("inputA", "inputB"))
    logical = np.transpose if transposed else np.asarray
    b, swapped = logical(stored), stored.reshape(-1, 2)[:, ::-1].reshape(stored.shape)
    for words, product in {
        "A read as if it were transposed": a.reshape(58, 9).T @ b,
        "B read as if it were transposed": a @ logical(stored.reshape(stored.shape[::-1]).T),
        "B's nibbles swapped": a @ logical(swapped),
        "B's codes read as unsigned": a @ (b & 15),
        "the last 10 of K left out": a[:, :48] @ b[:48],
        None: a[:, ::-1] @ b,
    }.items():
        found = verdict(tmp_path, manifest, (1.5 * product).astype("f2"))
        assert found == ([words] if words else [])


def test_flat_quants_scales_alone_tell(tmp_path):
    manifest = golden.flat_quant(tmp_path, shape=(4, 16, 16))
    x, p1, p2 = (load(tmp_path, manifest, name).astype("f4") for name in ("_x_", "p1", "p2"))
    for words, y in {
        "p2 transposed": p1 @ x @ p2.T,
        "both factors transposed": p1.T @ x @ p2.T,
    }.items():
        assert verdict(tmp_path, manifest, np.abs(y).max((1, 2)) / 7) == [words]
    for seed in range(20):
        assert not verdict(
            tmp_path, manifest, np.random.default_rng(seed).uniform(1, 3, 4).astype("f4")
        )


def test_a_pass_with_differences_points_to_exact_data(tmp_path):
    manifest = golden.flat_quant(tmp_path, shape=(4, 16, 16))
    run_perfect_kernel(tmp_path, manifest)
    assert "--data exact" not in str(golden.compare(tmp_path))
    np.nextafter(load(tmp_path, manifest, "scale"), 9).tofile(tmp_path / manifest.outputs[0].path)
    report = golden.compare(tmp_path)
    assert report and "--data exact" in str(report)
