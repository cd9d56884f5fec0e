"""Faults in made-up arrays, and above all no fault named where there is none."""

import numpy as np
import pytest

from jaxcube.golden import compare
from tests.golden.files import packed

GOLDEN = np.random.default_rng(0).normal(size=(96, 160)).astype(np.float32)


def faults(actual, golden=GOLDEN, **options):
    report = compare(actual, golden, **options)
    assert not report
    return {fault.kind: fault.text for fault in report.results[0].faults}


@pytest.mark.parametrize("count", [1, 2, 10, 300, GOLDEN.size // 2, GOLDEN.size])
def test_scattered_errors_get_no_name(count):
    for seed in range(3):
        rng, actual = np.random.default_rng(seed), GOLDEN.copy()
        actual.flat[rng.choice(GOLDEN.size, count, replace=False)] = rng.normal(size=count)
        assert not faults(actual, tile=(32, 32), core=(48, 80))


def test_one_error_among_zeros_is_no_transposition():
    golden = np.zeros((8, 8), np.int32)
    actual = golden.copy()
    actual[2, 5] = actual[3, 1] = 1
    assert not faults(actual, golden)


def test_tiles_are_found_without_being_told():
    actual = GOLDEN.copy()
    actual[32:64, 64:128] += 1
    assert "1 of 9 tiles of 32x64: [32:64, 64:128]" in faults(actual)["tiles"]


def test_cores_are_numbered_down_the_rows_first():
    actual = GOLDEN.copy()
    actual[48::3, 40:80:2] += 1
    assert faults(actual, core="48x40")["cores"].endswith("1 of 8 cores: 3")


@pytest.mark.parametrize("fill", [0, np.nan, "noise"])
def test_a_tail_whatever_it_holds(fill):
    actual = GOLDEN.copy()
    actual.flat[10_000:] = np.arange(GOLDEN.size - 10_000) if fill == "noise" else fill
    found = faults(actual)
    assert list(found) == ["tail"] and "[62, 80]" in found["tail"]


@pytest.mark.parametrize("width", [8, 16])
def test_nz_with_either_fractal(width):
    nz = GOLDEN.reshape(96, -1, width).transpose(1, 0, 2).reshape(GOLDEN.shape)
    assert f"16x{width}" in faults(nz)["nz"]


def test_nz_with_padding_explains_a_long_file(tmp_path):
    golden = GOLDEN[:20, :40].astype(np.float16)
    np.pad(golden, ((0, 12), (0, 8))).reshape(32, 3, 16).transpose(1, 0, 2).tofile(tmp_path / "nz")
    assert list(faults(tmp_path / "nz", golden)) == ["nz"]


@pytest.mark.parametrize("factor", [-1, 2, 1 / 1.5, 1.01])
def test_a_factor_through_float16_rounding(factor):
    found = faults((GOLDEN * factor).astype(np.float16), GOLDEN.astype(np.float16))
    assert float(found["factor"].split()[5]) == pytest.approx(factor, rel=1e-3)


@pytest.mark.parametrize("dtype", ["int4", "int8", "int32"])
def test_swapped_nibbles_in_codes_bytes_or_words(tmp_path, dtype):
    raw = packed(np.random.default_rng(0).integers(-8, 8, 512))
    raw.tofile(tmp_path / "g")
    (raw << 4 | raw >> 4).tofile(tmp_path / "a")
    assert list(faults(tmp_path / "a", tmp_path / "g", dtype=dtype)) == ["nibbles"]
