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


@pytest.mark.parametrize(
    ("wrong", "words"),
    [
        (np.trunc, "nearer to zero; round to nearest"),
        (np.floor, "too low; round to nearest"),
        (lambda x: np.floor(x + 0.5), "too high; ties should go to even"),
        (lambda x: np.trunc(x + np.copysign(0.5, x)), "further from zero; ties should go to even"),
    ],
)
def test_rounding_modes(wrong, words):
    quarters = np.rint(GOLDEN * 40) / 4
    found = faults(wrong(quarters).astype("i1"), np.rint(quarters).astype("i1"))
    assert list(found) == ["rounding"] and words in found["rounding"]


def test_truncated_floats_but_not_errors_either_way():
    golden = GOLDEN.astype(np.float16)
    truncated = (GOLDEN.view("u4") >> 13 << 13).view("f4").astype(np.float16)
    assert "nearer to zero" in faults(truncated, golden, rule="exact")["rounding"]
    assert not faults((golden.view("u2") ^ 1).view("f2"), golden, rule="exact")


def test_a_reciprocal_and_an_offset():
    assert "reciprocal" in faults(1 / GOLDEN)["factor"]
    codes = np.random.default_rng(0).integers(-8, 8, 512)
    assert list(faults(packed(codes + 8), packed(codes), dtype="int4")) == ["offset"]


def test_whole_tokens_are_listed_as_runs():
    golden = GOLDEN.reshape(24, 4, 160)
    actual = golden.copy()
    actual[[3, 4, 5, 9]] += 1
    assert faults(actual, golden, tile=4)["tiles"].endswith("first axis: [3:6], [9:10]")


def test_a_tail_starts_at_a_row_whatever_is_zero_by_chance():
    golden = GOLDEN.copy()
    golden[89, -1] = golden[90, 0] = 0
    actual = golden.copy()
    actual[90:] = 0
    assert "from [90, 0] on" in faults(actual, golden)["tail"]


ROW, COLUMN = np.indices(GOLDEN.shape)
NOISE = np.random.default_rng(1).uniform(0.5, 2, GOLDEN.shape).astype(np.float32)
CAUSES = {
    "belong 5 elements earlier": np.roll(GOLDEN, 5),
    "belong 16 rows earlier, in part": np.where(ROW // 16 == 3, np.roll(GOLDEN, 16, 0), GOLDEN),
    "repeats its first 32 rows": GOLDEN[ROW % 32, COLUMN],
    "each row repeats its first 64": GOLDEN[ROW, COLUMN % 64],
    "read 150 elements apart": GOLDEN.take(ROW * 150 + COLUMN),
    "right values in wrong places": GOLDEN[np.argsort(NOISE[:, 0])],
    "2 times the golden, in part": np.where(COLUMN < 32, 2 * GOLDEN, GOLDEN),
    "row is off by its own constant factor": GOLDEN * NOISE[:, :1],
    "column is off by its own constant offset": GOLDEN + NOISE[0],
    "not cleared": GOLDEN.reshape(3, 32, -1).cumsum(axis=0).reshape(GOLDEN.shape),
    "absolute value": np.abs(GOLDEN),
    "nothing above 1": np.minimum(GOLDEN, 1),
    "passed through float16": GOLDEN.astype(np.float16).astype(np.float32),
    "rows 3 of every 8": GOLDEN * np.where(ROW % 8 == 3, NOISE, 1),
    "columns 128:160 (the tail after": GOLDEN * np.where(COLUMN >= 128, NOISE, 1),
}


@pytest.mark.parametrize("words", CAUSES)
def test_causes_and_regions_of_any_op(words):
    assert words in next(iter(faults(CAUSES[words]).values()))


def test_saturation_in_place_of_infinity():
    golden = GOLDEN.astype(np.float16)
    golden[GOLDEN > 3] = np.inf
    assert "saturation" in faults(np.minimum(golden, np.float16(65504)), golden)["clamp"]


def test_a_wrong_scale_of_codes_is_not_called_a_rounding():
    assert "rounding" not in faults(*(np.rint(GOLDEN * s).astype("i1") for s in (19.85, 20)))
