"""Outputs that only a user's op has, in folders that are made here by hand."""

import hashlib
import json

import numpy as np
import pytest

from jaxcube.golden import compare

RNG = np.random.default_rng(0)


def case(folder, golden, actual, format="ND", **output):
    for name, values in {"golden.bin": golden, "y.bin": actual}.items():
        values.tofile(folder / name)
    file = {"path": "golden.bin", "role": "golden", "dtype": golden.dtype.name, "format": format}
    file |= {"shape": golden.shape, "guard": 0, "non_finite": 0, "users_own": False}
    file["sha256"] = hashlib.sha256(golden.tobytes()).hexdigest()
    own = {"name": "y", "path": "y.bin", "golden": "golden.bin", "rule": "exact", "rtol": 0}
    own |= {"optional": False, "tile": None, "core": None, "scales": None} | output
    record = {"format": "jaxcube-golden", "format_version": 1, "op": "mine", "command": ""}
    record |= {"options": {}, "launch": {}, "files": [file], "outputs": [own]}
    (folder / "manifest.json").write_text(json.dumps(record))
    return lambda **options: compare(folder, ignore_age=True, **options)


@pytest.mark.parametrize("bad", [2.0, np.nan, np.inf])
@pytest.mark.parametrize("count", [0, 29, 30])
def test_a_share_of_the_elements_may_be_beyond_the_tolerance(tmp_path, bad, count):
    golden = np.float32([1] * 98 + [np.nan, -np.inf])
    actual = golden + np.float32(0.0015)
    actual[:count] = bad
    limits = {"rtol": 1e-3, "atol": 1e-3, "share": 0.29}
    assert bool(compare(actual, golden, **limits)) == (count <= 29)
    listed = case(tmp_path, golden, actual, rule="tolerance", **limits)
    assert bool(listed()) == (count <= 29) and listed().results[0].mismatches == count
    assert listed(share=0.3) and not listed(rtol=1e-3, share=0.3)
    assert bool(listed(rtol=0.01)) == (count == 0)


@pytest.mark.parametrize("share", [-0.1, 1, 5, np.nan])
def test_a_share_that_checks_nothing_is_refused(share):
    with pytest.raises(ValueError, match="share must be"):
        compare(np.ones(2), np.ones(2), share=share)


@pytest.mark.parametrize("shape", [(), (1,), (3, 1, 2, 1, 5)])
@pytest.mark.parametrize(
    ("dtype", "rule"), [(bool, "exact"), (bool, "tolerance"), ("f8", "matmul"), ("u8", "codes")]
)
def test_any_dtype_and_rank(tmp_path, shape, dtype, rule):
    golden = np.full(shape, 5).astype(dtype)
    assert case(tmp_path, golden, golden, rule=rule)()
    assert compare(golden.copy(), tmp_path / "golden.bin") and compare(golden.copy(), golden)
    assert not case(tmp_path, golden, np.zeros_like(golden), rule=rule)()


def test_an_empty_output_must_be_an_empty_file(tmp_path):
    empty = np.zeros((3, 0), "f4")
    assert "too long" in str(case(tmp_path, empty, np.zeros(1), rule="matmul")())
    listed = case(tmp_path, empty, empty, rule="matmul")
    assert listed()
    (tmp_path / "y.bin").unlink()
    assert not listed()


@pytest.mark.parametrize(
    ("format", "order"),
    {"NZ": (3, 1, 2, 4), "ZZ": (1, 3, 2, 4), "ZN": (1, 3, 4, 2), "NN": (3, 1, 4, 2)}.items(),
)
def test_a_cube_format_is_reported_by_row_and_column(tmp_path, format, order):
    golden = RNG.normal(size=(3, 400, 264)).astype("f4")
    actual = golden.copy()
    actual[2, 390, 201] = 77
    stored = (each.reshape(3, 25, 16, 33, 8).transpose(0, *order) for each in (golden, actual))
    (wrong,) = case(tmp_path, *stored, format, rule="matmul")().results[0].first
    assert (wrong.coordinate, wrong.actual, wrong.golden) == (
        (2, 390, 201),
        77,
        golden[2, 390, 201],
    )


def test_float64_is_held_to_its_own_precision():
    terms = RNG.normal(size=(40, 50, 300))
    exact = terms.sum(axis=-1)
    assert compare(np.cumsum(terms, axis=-1)[..., -1], exact)
    single = terms.astype("f4").sum(axis=-1).astype("f8")
    assert not compare(single, exact) and compare(exact, single)
