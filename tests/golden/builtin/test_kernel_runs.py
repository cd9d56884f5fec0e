"""The goldens against what the vendor's kernels wrote, over emulated instructions."""

import numpy as np
import pytest

from jaxcube import golden
from tests.golden.files import contents, load

RUNS = [f"flat_quant_key{key}_float16_{data}" for key in range(1, 6) for data in ("edge", "exact")]
RUNS += ["flat_quant_key2_groups_*", "fp4_*_max7", "fp4_*_max9.5", "fp4_*_exact_max0"]


def differing_codes(run, folder):
    """Where the bytes of the codes differ, once the scales are found to agree."""
    for name in ("x", "p1", "p2"):
        run[name].tofile(folder / f"{name}.bin")
    if "clip_ratio" in run:
        options = {"clip_ratio": run["clip_ratio"], "soc": str(run["soc"])}
        options["group_list"] = run["group_list"].tolist() or None
    else:
        options = {"out_dtype": "fp4", "dst_type_max": run["dst_type_max"]}
    options |= {"shape": run["x"].shape, "dtype": str(run["dtype"]), "inputs": folder}
    manifest = golden.flat_quant(folder / "case", **options)
    scales, codes = (contents(folder / "case")[each.golden] for each in manifest.outputs)
    np.testing.assert_array_equal(np.frombuffer(scales, run["scale"].dtype), run["scale"].ravel())
    return np.nonzero(np.frombuffer(codes, np.uint8).reshape(run["values"].shape) != run["values"])


@pytest.mark.parametrize("name", RUNS)
def test_flat_quant_gives_the_kernels_bytes(shared, tmp_path, name):
    assert not differing_codes(np.load(shared(f"data/kernel_runs/{name}.npz")), tmp_path)[0].size


def test_the_kernels_wrong_last_row_is_warned_of(shared, tmp_path, caplog):
    _, rows, _ = differing_codes(np.load(shared("data/kernel_runs/*m129*")), tmp_path)
    assert set(rows) == {128} and "M = 129" in caplog.text


def test_only_tokens_with_subnormals_differ_in_bfloat16(shared, tmp_path, caplog):
    tokens, _ = differing_codes(np.load(shared("data/kernel_runs/fp4_*bfloat16*")), tmp_path)
    assert set(tokens) <= {4, 6} and "subnormal" in caplog.text


def test_philox_gives_the_kernels_words(shared, tmp_path):
    run = np.load(shared("data/kernel_runs/philox_7x12_uint32.npz"))
    options = {name: run[name].tolist() for name in ("key", "counter", "stride", "rounds")}
    manifest = golden.philox(tmp_path, rows=7, columns=12, dtype="uint32", **options)
    np.testing.assert_array_equal(load(tmp_path, manifest, "golden"), run["out"])
