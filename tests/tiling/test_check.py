import dataclasses

import pytest

from benchmarks.tiling import recorded_options, recorded_platform
from jaxcube import tiling
from jaxcube.core.errors import BufferOverflowError, UnsupportedError
from jaxcube.tiling import CubeTiling

LEGAL = CubeTiling(
    **{"used_core_num": 8, "m": 1024, "n": 1024, "ka": 1024, "kb": 1024},
    **{"single_core_m": 256, "single_core_n": 512, "single_core_k": 1024},
    **{"base_m": 128, "base_n": 256, "base_k": 64},
    **{"step_ka": 4, "step_kb": 4, "depth_a1": 8, "depth_b1": 8},
)
FULL_L1 = {"step_ka": 8, "depth_a1": 16}


@pytest.mark.parametrize(
    ("change", "options", "rules"),
    [
        ({}, {}, ""),
        ({"base_m": 272, "base_n": 64}, {}, "B1"),
        ({"base_m": 272, "base_n": 64, "db_l0a": 1}, {}, ""),
        ({"base_m": 64, "base_n": 272}, {}, "B2"),
        ({"db_l0c": 2}, {}, "B3"),
        ({"share_mode": 1}, {}, "B2 B3"),
        ({"base_m": 64, "base_n": 272, "base_k": 32, "is_bias": 1}, {"bias_dtype": "f16"}, "B4"),
        (FULL_L1, {}, "B5"),
        (FULL_L1, {"platform": "950"}, ""),
        (FULL_L1, {"platform": "950", "per_column_scale": True}, "B5"),
        (FULL_L1 | {"is_bias": 1}, {"platform": "950"}, "B5"),
        (FULL_L1, {"a_in_l1": True}, ""),
        ({"base_m": 256, "ka": 1001, "kb": 1001}, {"platform": "910A"}, "B6"),
        ({"base_m": 120, "base_n": 250}, {}, "A1 A1"),
        ({"base_k": 8}, {"dtype": "float32"}, "A2"),
        ({"base_k": 8}, {"dtype": "float32", "transpose_b": True}, ""),
        ({"base_k": 32}, {"dtype": "int4"}, "A2"),
        ({"n": 1023}, {"dtype": "int4"}, "A3"),
        ({"n": 1023}, {"dtype": "int4", "transpose_b": True}, ""),
        ({"ka": 65536}, {"intrinsics_check": False}, "A3"),
        ({"ka": 65536}, {"intrinsics_check": False, "platform": "950"}, ""),
        ({}, {"a_format": "VECTOR"}, "A3"),
        ({"single_core_m": 260}, {"a_format": "NZ"}, "A4"),
        ({"n": 1008}, {"b_format": "NZ", "dtype": "int8"}, "A4"),
        ({"m": 1000}, {"out_format": "NZ"}, "A5"),
        ({"n": 1020}, {"platform": "310P3"}, "A5"),
        ({"n": 1020}, {"platform": "310P3", "out_format": "ND_ALIGN"}, ""),
        ({"n": 1020}, {"platform": "910A"}, ""),
        ({"n": 1020}, {"platform": "910A", "out_in_ub": True}, "A5"),
        ({"n": 1020}, {"out_in_ub": True}, ""),
        ({"n": 1016}, {"out_format": "NZ"}, "A5"),
        ({"n": 1008}, {"out_format": "NZ", "out_dtype": "int8"}, "A5"),
        ({"ka": 65535}, {"intrinsics_check": False}, ""),
        ({"m": 1, "used_core_num": 2}, {"a_format": "VECTOR"}, ""),
        ({"m": 1016}, {"a_format": "NZ"}, "A4"),
        ({"n": 1016, "base_k": 16}, {"b_format": "NZ", "dtype": "float32"}, "A4"),
        ({"ka": 1032}, {"a_format": "NZ"}, "A4"),
        ({"single_core_m": 264}, {"a_format": "NZ"}, "A4"),
        (
            {"single_core_k": 1032, "step_ka": 8, "depth_a1": 8, "step_kb": 8},
            {"a_format": "NZ"},
            "A4",
        ),
        ({"base_n": 24, "step_n": 2, "step_kb": 16, "depth_b1": 32}, {"dtype": "int8"}, "A1"),
        ({"step_m": 2}, {"template": "Norm"}, ""),
        ({"single_core_k": 512, "used_core_num": 1}, {"split_k": False, "out_in_ub": True}, ""),
        ({"single_core_k": 512, "used_core_num": 1, "is_bias": 1}, {}, ""),
        (
            {"single_core_k": 512, "used_core_num": 1, "is_bias": 1},
            {"caller_loops": False},
            "C2 C2",
        ),
        ({"single_core_k": 512, "used_core_num": 16}, {"out_in_ub": True}, "C2"),
        ({"depth_a1": 6}, {}, "D1"),
        ({"step_m": 2}, {}, "D2"),
        ({"step_ka": 6, "depth_a1": 12}, {}, "D3"),
        ({"step_ka": 6, "depth_a1": 12}, {"template": "Norm"}, ""),
        ({}, {"cores": 4}, "C1"),
        ({"used_core_num": 32, "single_core_m": 64}, {}, "C1"),
        ({"used_core_num": 32, "single_core_m": 64}, {"cores": 48}, ""),
        ({"used_core_num": 7}, {}, "C2"),
        ({"used_core_num": 7}, {"caller_loops": True}, ""),
        ({"used_core_num": 1}, {}, ""),
        ({"used_core_num": 1}, {"caller_loops": False}, "C2"),
        ({"single_core_k": 512}, {}, "C2"),
        ({"single_core_k": 512}, {"shape": (1024, 1024, 512)}, ""),
        ({"single_core_k": 512, "used_core_num": 16}, {}, ""),
        ({"single_core_k": 512, "used_core_num": 16}, {"split_k": False}, "C2"),
        ({"single_core_k": 512, "used_core_num": 16, "is_bias": 1}, {}, "C2"),
        ({"base_k": 0, "iterate_order": 2, "db_l0c": 0}, {}, "P P P"),
        ({}, {"bias": True}, "P"),
        ({"kb": 1000}, {"shape": (1024, 1024, 1024)}, "S"),
    ],
)
def test_each_rule(change, options, rules):
    found = tiling.check(dataclasses.replace(LEGAL, **change), **options)
    assert [violation.rule for violation in found] == rules.split()


def test_the_transposes_are_blamed_only_where_they_matter():
    t = dataclasses.replace(LEGAL, base_k=4)
    assert str(*tiling.check(t, "float32")).endswith("when A is transposed or B is not")
    assert str(*tiling.check(t, "float32", transpose_b=True)).endswith("8 for 32-bit inputs")


def test_an_overflow_has_its_numbers():
    with pytest.raises(BufferOverflowError, match="rule B5: depthA1 16 x 16384") as caught:
        tiling.require_legal(dataclasses.replace(LEGAL, **FULL_L1))
    error = caught.value
    assert (error.buffer, error.needed, error.available) == ("L1", 524288, 524032)
    assert tiling.buffer_use(LEGAL)["L0A"] == (32768, 65536)


def test_the_vendors_tilings_are_flagged_as_recorded(shared_json):
    rules = {"mdl_kiter": "D3", "baseK_16": "A2", "L1_padded": "B5"}
    rules |= {"grid_lt_used": "C2", "nz_single": "A4"}
    for case in shared_json("vendor_tilings.json")["cases"]:
        t, options = CubeTiling.from_dict(case["tiling"]), recorded_options(case)
        found = {violation.rule for violation in tiling.check(t, **options)}
        assert found == {rules[name] for name in case["violations"]}, case["id"]
        blank = dataclasses.replace(t, share_l1_size=0, share_l0c_size=0, share_ub_size=1)
        assert tiling.with_derived_sizes(blank, **options) == t


def test_flat_quants_own_records_are_legal(shared_json):
    for case in shared_json("tiling_cases.json")["seed_cases"]:
        t = CubeTiling.from_dict(case["observed"]["tiling"])
        assert tiling.check(t, out_dtype="float16") == []
        assert tiling.with_derived_sizes(t) == t


def test_derived_sizes_on_the_other_chips(shared_json):
    probes = {case["test"]: case for case in shared_json("tiling_cases.json")["probes"]}
    for name in ("310p", "310p_bias", "910", "310b", "950"):
        t = CubeTiling.from_dict(probes[name]["observed"]["tiling"])
        assert (
            tiling.with_derived_sizes(t, platform=recorded_platform(probes[name]["platform"])) == t
        )


def test_older_chips_stage_in_ub():
    t = tiling.with_derived_sizes(dataclasses.replace(LEGAL, ka=1001), platform="310P3")
    assert t.share_ub_size == 128 * 32 + 128 * 256 * 4
    assert t.trans_length == 4 * 64 * (256 + 16) * 2


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"dtype": "int4", "platform": "950"}, r"cannot multiply int4 \(.*910B\)"),
        ({"dtype": "bf16", "platform": "310P3"}, "it takes float16, int8"),
        ({"b_dtype": "int8"}, "cannot multiply float16 by int8"),
        ({"dtype": "int4", "transpose_a": True}, "cannot transpose an int4 A"),
        ({"dtype": "int8", "out_dtype": "float32"}, "out_dtype must be one of int32"),
        ({"bias_dtype": "bf16"}, "bias_dtype must be one of float32, float16 for"),
        ({"dtype": "f32", "hf32": True, "platform": "310B1"}, "no HF32"),
    ],
)
def test_what_the_chip_lacks(options, message):
    with pytest.raises(UnsupportedError, match=message):
        tiling.check(LEGAL, **options)


def test_wrong_arguments():
    with pytest.raises(TypeError, match="tiling must be a CubeTiling, got bytes"):
        tiling.check(LEGAL.to_bytes())
    with pytest.raises(TypeError, match=r"unknown option 'trans_a'.*transpose_a"):
        tiling.check(LEGAL, trans_a=True)


def test_a_malformed_record_has_no_estimate():
    with pytest.raises(ValueError, match="malformed: rule P: baseK is 0"):
        tiling.estimate(dataclasses.replace(LEGAL, base_k=0))
