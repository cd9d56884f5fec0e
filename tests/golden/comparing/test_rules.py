import json
import shutil
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

from jaxcube.golden import compare
from tests.golden.files import packed

NAN, INF = np.nan, np.inf
FLOAT_RULES = [
    {},
    {"rule": "exact"},
    {"rtol": 0.5, "atol": 0.5},
    {"rule": "cann-mere-mare"},
    {"rule": "CANN_mixed"},
    {"rule": "cann-dual"},
]


def changed(array, index, value):
    array = array.copy()
    array[index] = value
    return array


def test_matching_nans_pass_and_do_not_poison_the_figures():
    report = compare(np.float32([NAN, 1]), np.float32([-NAN, 1]))
    assert report and report.results[0].max_absolute_error == 0
    report = compare(np.float32([NAN, 1, 3]), np.float32([0, 1, 2]))
    result = json.loads(report.to_json())["results"][0]
    assert not report and (result["max_absolute_error"], result["non_finite"]) == (1, 1)
    assert result["first"][0] == {"coordinate": [0], "actual": "nan", "golden": 0}


def test_a_near_zero_result_passes_the_mixed_rule_and_is_named_by_a_tight_one():
    golden = changed(np.ones(2048, np.float32), 1234, -0.0488)
    actual = changed(golden, 1234, -0.0488 + 1.26e-5)
    assert compare(actual, golden, rule="cann-mixed")
    report = compare(actual, golden, rtol=1e-5, atol=1e-5)
    assert not report and "[1234]: got -0.04878" in str(report)


@pytest.mark.parametrize("options", FLOAT_RULES, ids=str)
@pytest.mark.parametrize(
    ("got", "expected"), [(NAN, 1), (1, NAN), (INF, 1), (1, INF), (-INF, INF), (NAN, INF), (900, 1)]
)
def test_no_bad_element_gets_through_by_being_rare(options, got, expected):
    golden = changed(np.ones(20_000, np.float16), 7, expected)
    if options.get("rule") == "cann-dual":
        options = options | {"benchmark": golden}
    assert compare(golden.copy(), golden, **options)
    assert not compare(changed(golden, 7, got), golden, **options)


def test_one_huge_golden_value_does_not_excuse_the_rest():
    golden = changed(np.ones(1000, np.float32), 0, 1e30)
    assert not compare(changed(golden, 5, 2), golden)


def test_exact_sees_the_sign_of_zero_and_the_last_bit_of_int64():
    assert not compare(np.float16([0.0]), np.float16([-0.0]), rule="exact")
    report = compare(np.int64([2**62 + 1]), np.int64([2**62]))
    assert not report and report.results[0].max_absolute_error == 1
    assert f"got {2**62 + 1}" in str(report)


def test_matmul_rule_at_its_edge():
    golden = np.tile(np.float16([1, -1]), 50)
    assert compare(changed(golden, 0, 1 + 2**-9), golden)
    assert not compare(changed(golden, 0, 1 + 3 * 2**-10), golden)
    golden[2] = 0
    assert compare(changed(golden, 2, 2**-16), golden)
    assert not compare(changed(golden, 2, 2**-14), golden)


def test_mere_and_mare_each_have_their_limit():
    golden = np.ones(100, np.float32)

    def passes(actual):
        return bool(compare(actual.astype(np.float16), golden, rule="cann-mere-mare"))

    assert passes(changed(golden, 0, 1 + 9 * 2**-10)) and passes(golden - 2**-11)
    assert not passes(changed(golden, 0, 1 + 11 * 2**-10)) and not passes(golden + 2**-9)
    assert not compare(golden + 2**-12, golden, rule="cann-mere-mare")
    assert compare(golden + 2**-12, golden, rule="cann-mere-mare", hf32=True)


def test_mixed_rule_allows_one_in_a_hundred_up_to_its_cap():
    golden = np.ones(200, np.float16)
    assert compare(changed(golden, slice(2), 1.09), golden, rule="cann-mixed")
    assert not compare(changed(golden, slice(3), 1.09), golden, rule="cann-mixed")
    assert not compare(changed(golden, 0, 1.11), golden, rule="cann-mixed")
    assert compare(changed(1024 * golden, 0, 1056), 1024 * golden, rule="cann-mixed")  # 32 ULP


def test_dual_rule_by_level_and_among_small_values():
    golden = changed(np.ones(100), slice(10), 0)

    def passes(error, small=0, level="L0", theirs=2**-20):
        actual, benchmark = (np.float32(golden * (1 + each)) for each in (error, theirs))
        actual[:small] = 2**-20
        return bool(compare(actual, golden, rule="cann-dual", benchmark=benchmark, level=level))

    assert passes(1.75 * 2**-20) and not passes(1.75 * 2**-20, level="l1")
    assert passes(1.375 * 2**-20, level="L1") and not passes(1.375 * 2**-20, level="L2")
    assert passes(0, small=2) and not passes(0, small=3)
    assert not passes(2**-20, theirs=0)
    agreed = np.float32([INF, 1])
    assert compare(agreed, np.float64([1e39, 1]), rule="cann-dual", benchmark=agreed.copy())


def test_codes_have_a_budget_in_each_token():
    golden = np.zeros((3, 20, 20), np.int8)

    def passes(actual, rule):
        return bool(
            compare(packed(actual), packed(golden), dtype="int4", shape="3x20x20", rule=rule)
        )

    twelve, thirteen = (changed(golden, np.s_[1, 0, :count], -1) for count in (12, 13))
    assert passes(twelve, "codes") and not passes(twelve, None)
    assert passes(thirteen, "within-one") and not passes(thirteen, "codes")
    assert not passes(changed(golden, np.s_[:, 0, :12], -1), "codes")  # too many for the file
    assert not passes(changed(golden, (1, 1, 1), 2), "within-one")
    assert not compare(packed([7, 0]), packed([-8, 0]), dtype="int4", rule="within-one")


def test_fp4_and_e8m0_codes_count_steps_on_their_own_grids():
    def passes(actual, golden, dtype):
        return bool(
            compare(np.array([actual], dtype), np.array([golden], dtype), rule="within-one")
        )

    fp4, e8m0 = ml_dtypes.float4_e2m1fn, ml_dtypes.float8_e8m0fnu
    assert passes(6, 4, fp4) and passes(-0.0, 0.5, fp4) and not passes(1, 0, fp4)
    assert passes(64, 128, e8m0) and not passes(1, 4, e8m0) and not passes(NAN, 2.0**127, e8m0)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"rule": "close"}, "rule must be one of exact"),
        ({"rule": "exact", "rtol": 1}, "takes rtol or atol"),
        ({"rule": "tolerance"}, "takes rtol or atol"),
        ({"atol": NAN}, "atol must be a finite number"),
        ({"rule": "cann-dual"}, "needs a benchmark"),
        ({"rule": "codes"}, "does not apply to float32"),
    ],
)
def test_bad_rules_raise(options, message):
    with pytest.raises(ValueError, match=message):
        compare(np.ones(2, "f4"), np.ones(2, "f4"), **options)


def test_small_tokens_cannot_have_every_scale_doubled():
    golden = np.ones((4, 1, 2), ml_dtypes.float8_e8m0fnu)
    assert not compare(np.full_like(golden, 2), golden, rule="codes")


def test_one_huge_value_among_zeros_excuses_nothing():
    golden = np.float32([1e6, *[0] * 4096])
    assert not compare(golden + np.float32(0.4), golden)


@pytest.mark.parametrize("shape", [(4096, 1, 8), (1, 1, 8), (1, 2), (512, 8), (8,)], ids=str)
def test_small_tokens_cannot_have_every_code_lowered(shape):
    golden = np.random.default_rng(0).integers(-7, 8, shape, np.int8)
    assert not compare(golden - 1, golden, rule="codes")
    assert compare(changed(golden, (0,) * len(shape), golden.flat[0] - 1), golden, rule="codes")


def test_codes_are_counted_over_the_file_and_by_their_side():
    rng = np.random.default_rng(0)
    golden = rng.integers(-7, 8, (1000, 256), np.int8)

    def passes(share, steps):
        errors = (rng.random(golden.shape) < share) * rng.choice(steps, golden.shape)
        return bool(compare(np.int8(golden + errors), golden, rule="codes"))

    assert passes(0.002, [-1, 1]) and not passes(0.012, [-1, 1]) and not passes(0.0002, [-1])
    # One token's codes follow its scale together, and a repeated token repeats its errors.
    golden = np.tile(rng.integers(-7, 8, 4096, np.int8), (40, 1))
    assert compare(changed(golden, np.s_[:, :30], golden[:, :30] - 1), golden, rule="codes")


def test_codes_may_not_be_two_apart_or_differ_in_much_of_a_small_token():
    golden = np.arange(8, dtype=np.int8).reshape(1, 8).repeat(200, axis=0)
    assert not compare(changed(golden, (0, 3), 5), golden, rule="codes")
    assert compare(changed(golden, np.s_[0, :3], [1, 0, 3]), golden, rule="codes")
    assert not compare(changed(golden, np.s_[0, :4], [1, 0, 3, 2]), golden, rule="codes")


def test_a_bias_is_found_though_a_tenth_of_the_errors_oppose_it():
    rng = np.random.default_rng(0)
    golden = rng.uniform(1, 2, (64, 64)).astype(np.float16)
    towards = np.where(rng.random(golden.shape) < 0.9, 9, 0).astype(np.float16)
    assert not compare(np.nextafter(golden, towards), golden)


def test_no_share_excuses_an_overwritten_guard(tmp_path):
    folder = shutil.copytree(Path(__file__).parents[1] / "released/philox", tmp_path / "case")
    words = np.fromfile(folder / "output/golden.bin", np.float32)
    for place, passes in ((0, True), (-1, False)):
        changed(words, place, 5).tofile(folder / "output/output.bin")
        assert bool(compare(folder, share=0.5, ignore_age=True)) == passes
