import dataclasses
import math
import statistics

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from benchmarks.tiling import gains_over_the_vendor
from jaxcube import tiling
from jaxcube.core.errors import BufferOverflowError
from jaxcube.tiling import Bounds, PlatformInfo

SIZES = st.integers(0, 20).flatmap(lambda bits: st.integers(1, 2**bits))


def chip_with(**sizes):
    return dataclasses.replace(PlatformInfo.named("910B2"), reserved_size=0, **sizes)


@st.composite
def problems(draw):
    chip = PlatformInfo.named(
        draw(st.sampled_from(["910B2", "910B4", "950", "310B1", "310P3", "910A"]))
    )
    for buffer in draw(st.sets(st.sampled_from(["l1", "l0a", "l0b", "l0c", "ub"]), max_size=2)):
        chip = dataclasses.replace(chip, **{f"{buffer}_size": draw(st.integers(4096, 50000))})
    dtype = draw(st.sampled_from(chip.matmul_dtypes))
    flags = ("transpose_a", "transpose_b", "bias", "split_k", "per_column_scale")
    options = {flag: draw(st.booleans()) for flag in flags}
    options["transpose_a"] &= dtype.name != "int4" and chip.family != "310P"
    formats = {
        f"{x}_format": draw(st.sampled_from(["ND", "ND", "ND", "NZ"])) for x in ("a", "b", "out")
    }
    unit = 64 if "NZ" in formats.values() else 8 if chip.family == "310P" or dtype == "int4" else 1
    shape = [-(-draw(SIZES) // unit) * unit for _ in range(3)]
    cores = draw(st.integers(1, chip.vector_cores))
    return shape, options | formats | {"dtype": dtype, "platform": chip, "cores": cores}


@settings(max_examples=150)
@given(problems())
def test_every_problem_gets_a_legal_plan_that_covers_it(problem):
    (m, n, k), options = problem
    t = tiling.plan(m, n, k, **options)
    assert (t.m, t.n, t.ka, t.kb, t.is_bias) == (m, n, k, k, options["bias"])
    assert tiling.check(t, caller_loops=False, **options) == []
    assert tiling.with_derived_sizes(t, **options) == t
    shares = (m / t.single_core_m, n / t.single_core_n, k / t.single_core_k)
    assert math.prod(map(math.ceil, shares)) == t.used_core_num <= options["cores"]


def test_plans_beat_the_vendors(shared_json):
    gains = [gain for _, gain in gains_over_the_vendor(shared_json("vendor_tilings.json"))]
    assert statistics.geometric_mean(gains) >= 1.15
    assert min(gains) >= 0.95


def test_a_large_product_keeps_the_cubes_busy():
    t = tiling.plan(6144, 6144, 6144)
    assert (t.used_core_num, t.db_l0a, t.db_l0b) == (24, 2, 2)
    assert t.share_l0c_size > 0.9 * 128 * 1024
    assert (t.depth_a1, t.depth_b1) == (2 * t.step_ka, 2 * t.step_kb)
    assert tiling.estimate(t).utilization > 0.75


def test_a_narrow_product_reads_a_once():
    t = tiling.plan(65536, 64, 64)
    assert tiling.estimate(t).bytes_moved["gm_to_l1"] == 2 * 64 * (65536 + 24 * 64)


def test_k_is_split_only_where_the_sum_stays_right():
    def share(**options):
        return tiling.plan(16, 16, 16384, **options).single_core_k

    assert share(split_k=True) <= 1024
    assert share() == share(split_k=True, bias=True) == 16384
    assert share(split_k=True, out_dtype="float16") == 16384


@settings(max_examples=40)
@given(
    st.sampled_from([16, 48, 128]),
    st.sampled_from([Bounds(high=100), Bounds(70, 90), Bounds(multiple=48, high=100)]),
    st.sampled_from([16, 80]),
    st.integers(0, 1),
    st.tuples(*[st.booleans()] * 3),
)
def test_pinned_choices_hold(base_m, base_n, base_k, order, double):
    t = tiling.plan(
        *(1000, 900, 800),
        **{"base_m": base_m, "base_n": base_n, "base_k": base_k, "iterate_order": order},
        double_buffer=double,
        single_n=Bounds(200, 500, 40),
    )
    assert (t.base_m, t.base_k, t.iterate_order) == (base_m, base_k, order)
    assert t.base_n in range(0, base_n.high + 1, base_n.multiple) and t.base_n >= base_n.low
    assert t.single_core_n in range(200, 501, 40)
    a, b, c = (1 + flag for flag in double)
    assert (t.db_l0a, t.db_l0b, t.db_l0c) == (a, b, c)
    assert (t.depth_a1, t.depth_b1) == (a * t.step_m * t.step_ka, b * t.step_n * t.step_kb)


@pytest.mark.parametrize(
    ("l1_size", "options", "step_n"),
    [
        (6 * 1024, {}, 4),
        (7 * 1024, {"per_column_scale": True}, 4),
        (1024 + 256, {"per_column_scale": True, "b_in_l1": True}, 4),
        (7 * 1024 - 1, {"per_column_scale": True}, 2),
    ],
)
def test_l1_keeps_room_for_the_scales_of_a_whole_tile(l1_size, options, step_n):
    """All of B is four blocks of 1 KiB, whose scales take 1 KiB; A needs two blocks."""
    bases = dict.fromkeys(["base_m", "base_n", "base_k"], 32)
    chip = chip_with(l1_size=l1_size)
    t = tiling.plan(1024, 128, 32, "int8", chip, 1, out_dtype="float16", **bases, **options)
    assert t.step_n == step_n


def test_a_caller_that_loops_may_have_more_shares_than_cores():
    t = tiling.plan(4096, 4096, 64, single_m=128, single_n=256, caller_loops=True)
    assert (t.used_core_num, t.single_core_m, t.single_core_n) == (24, 128, 256)
    with pytest.raises(ValueError, match=r"rule C2.* = 512"):
        tiling.plan(4096, 4096, 64, single_m=128, single_n=256)


@pytest.mark.parametrize(
    ("buffer", "least"), [("L1", 1024), ("L0A", 512), ("L0B", 512), ("L0C", 1024)]
)
def test_the_smallest_buffer_that_works(buffer, least):
    field = f"{buffer.lower()}_size"
    assert tiling.plan(512, 512, 512, platform=chip_with(**{field: least})).used_core_num > 1
    with pytest.raises(BufferOverflowError) as caught:
        tiling.plan(512, 512, 512, platform=chip_with(**{field: least - 1}))
    error = caught.value
    assert (error.buffer, error.needed, error.available) == (buffer, least, least - 1)


@pytest.mark.parametrize(
    ("shape", "options", "message"),
    [
        ((0, 1, 1), {}, "m must be positive"),
        ((1, 1, -5), {}, "k must be positive.* got -5"),
        ((1, 2**31, 1), {}, "n must be positive and at most 2147483647"),
        ((1, 1.0, 1), {}, "n must be an integer"),
        ((1, 1, 1), {"cores": 49}, "rule C1"),
        ((1, 1, 1), {"platform": 910}, "platform must be"),
        ((1, 1, 1), {"hf32": True}, "hf32 rounds float32"),
        ((1, 1, 1), {"a_format": "ZZ"}, "a_format must be one of"),
        ((1, 1, 1), {"org_shape": (1, 1, 1)}, r"org_shape must be \(M, N, Ka, Kb\)"),
        ((1, 1, 1), {"double_buffer": "yes"}, "double_buffer must be"),
        ((64, 64, 63), {"dtype": "int4"}, "rule A3: Ka is 63"),
        ((512, 512, 512), {"base_m": 100}, "rule A1"),
        ((512, 512, 512), {"base_k": Bounds(17, 31)}, "rule A2"),
        ((512, 512, 512), {"base_m": 256, "base_n": 256}, "rule B3"),
        ((512, 512, 512), {"base_n": 512, "bias": True}, "rule B4"),
        ((64, 64, 64), {"org_shape": (64, 32, 64, 64)}, "rule S: the stored N is 32"),
        ((2**20, 16, 2**20), {"a_in_l1": True}, "A is said to be in L1.* 256 MiB"),
        ((2**30,) * 3, dict.fromkeys(["base_m", "base_n", "base_k"], 2**30), "rule B1"),
        ((12, 512, 512), {"base_m": 32}, "baseM is fixed at 32"),
    ],
)
def test_a_request_that_cannot_be_met_names_the_cause(shape, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        tiling.plan(*shape, **options)


@pytest.mark.parametrize(
    "name",
    [
        *("transpose_a", "transpose_b", "bias", "per_column_scale", "hf32", "split_k"),
        *("caller_loops", "a_in_l1", "b_in_l1", "out_in_ub", "intrinsics_check", "double_buffer"),
    ],
)
def test_text_is_not_taken_for_a_flag(name):
    with pytest.raises(TypeError, match=f"{name} must be True or False, got 'false'"):
        tiling.plan(64, 64, 64, "float32", **{name: "false"})


def test_bounds_must_hold_a_size():
    with pytest.raises(ValueError, match="no multiple of 16 is from 17 to 31"):
        Bounds(17, 31, 16)


def test_a_chip_of_1024_cores_is_kept_busy():
    chip = chip_with(cube_cores=1024)
    assert tiling.plan(2**22, 128, 128, platform=chip).used_core_num == 1024
    shares = dict.fromkeys(["single_m", "single_n", "single_k"], Bounds(high=2**26))
    t = tiling.plan(*[2**30] * 3, platform=chip, split_k=True, caller_loops=True, **shares)
    assert t.used_core_num == 1024
