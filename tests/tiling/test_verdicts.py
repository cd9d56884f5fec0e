"""No tiling that the vendor's Matmul computes wrongly is planned, built, or called legal."""

import csv
import dataclasses
import random

import numpy as np
import pytest

import jaxcube
from jaxcube import tiling
from jaxcube.devices import Ascend
from jaxcube.tiling import CubeFormat, CubeTiling, DataType, TPosition
from tests.tiling.oracle import faults, random_problems


def one_core(m, n, k, **fields):
    """A tiling whose depths are those of one L1 tile, unless given."""
    shares = {"single_core_m": m, "single_core_n": n, "single_core_k": k}
    t = CubeTiling(m=m, n=n, ka=k, kb=k, **shares | fields)
    depths = {"depth_a1": t.step_m * t.step_ka, "depth_b1": t.step_n * t.step_kb}
    return dataclasses.replace(t, **depths | fields)


def rules(t, **options):
    return " ".join(violation.rule for violation in tiling.check(t, **options))


@pytest.fixture
def runs(shared):
    """The vendor's code on a host: whether it was right, the tiling, its options, bytes read."""
    found = []
    for row in csv.DictReader(shared("data/tiling_verdicts.csv").read_text().splitlines()):
        options = {name: row.pop(name) == "1" for name in ("transpose_a", "transpose_b")}
        options["dtype"] = row.pop("dtype")
        options["template"] = "MDL" if row.pop("is_mdl") == "1" else "Norm"
        correct, read = row.pop("correct") == "1", row.pop("gm_to_l1_bytes")
        t = one_core(**{field: int(value) for field, value in row.items()})
        found.append((correct, t, options, read))
    return found


def test_check_refuses_every_wrong_run_and_few_right_ones(runs):
    wrong = [rules(t, **options) for correct, t, options, _ in runs if not correct]
    right = [rules(t, **options) for correct, t, options, _ in runs if correct]
    assert wrong and all(wrong)
    assert sum(map(bool, right)) <= len(right) / 10


def test_bytes_are_exact_under_mdl_alone(runs):
    ratios = {"MDL": set(), "Norm": set()}
    for correct, t, options, read in runs:
        if correct:
            modelled = tiling.estimate(t, **options).bytes_moved["gm_to_l1"]
            ratios[options["template"]].add(int(read) / modelled)
    assert ratios["MDL"] == {1}
    # The range that docs/tiling.md gives.
    assert (round(min(ratios["Norm"]), 1), round(max(ratios["Norm"]), 1)) == (0.4, 3.9)


WIDE_B, TALL_A = {"base_n": 48, "step_n": 2}, {"base_m": 48, "step_m": 2}


@pytest.mark.parametrize("template", ["MDL", "Norm"])
@pytest.mark.parametrize(
    ("fields", "options", "broken"),
    [
        (WIDE_B, {}, "A6"),
        (WIDE_B, {"transpose_b": True}, "A6"),
        (WIDE_B, {"b_format": "NZ"}, "A6"),
        (WIDE_B, {"b_in_l1": True}, "A6"),
        (WIDE_B, {"dtype": "fp8", "platform": "950"}, "A6"),
        (WIDE_B, {"dtype": "float16", "b_dtype": "int8", "platform": "310P3"}, "A6"),
        (WIDE_B, {"dtype": "float16"}, ""),
        (WIDE_B | {"step_n": 1}, {}, ""),
        (WIDE_B | {"single_core_n": 48}, {}, ""),
        (WIDE_B | {"single_core_n": 49}, {}, "A6"),
        (WIDE_B | {"base_n": 96}, {}, ""),
        (WIDE_B | {"base_n": 96}, {"dtype": "int4"}, "A6"),
        (WIDE_B | {"base_n": 64}, {"dtype": "int4"}, ""),
        (TALL_A, {}, ""),
        (TALL_A, {"transpose_a": True}, "A6"),
        (TALL_A, {"transpose_a": True, "dtype": "e5m2", "platform": "950"}, "A6"),
        (TALL_A | {"single_core_m": 40}, {"transpose_a": True}, ""),
    ],
)
def test_blocks_of_a_tile_start_on_32_bytes(fields, options, broken, template):
    t = one_core(192, 192, 64, **{"base_m": 32, "base_n": 32, "base_k": 64} | fields)
    assert rules(t, **{"dtype": "int8"} | options, template=template) == broken


@pytest.mark.parametrize(
    ("k", "share", "steps", "cause"),
    [
        (80, 80, (4, 3), "one step must"),
        (80, 80, (3, 4), "one step must"),
        (80, 80, (4, 2), "one count must"),
        (80, 80, (5, 3), None),
        (128, 128, (4, 2), None),
        (256, 128, (4, 2), None),
        (208, 128, (4, 2), "a share of 80"),
    ],
)
def test_tiles_along_k_nest_in_every_share(k, share, steps, cause):
    fields = {"base_m": 16, "base_n": 16, "base_k": 16, "step_ka": steps[0], "step_kb": steps[1]}
    t = one_core(16, 16, k, single_core_k=share, used_core_num=-(-k // share), **fields)
    assert [(v.rule, cause in v.message) for v in tiling.check(t)] == [("D3", True)] * bool(cause)
    assert tiling.check(t, template="Norm") == []


def test_check_agrees_with_the_oracle_on_random_records():
    rng, seen = random.Random(0), set()
    for shape, options in random_problems(1500, seed=1):
        sizes = (8, 16, 16, 32, 48, 64, 64, 96, 128, 320)
        fields = {f"base_{axis}": rng.choice(sizes) for axis in "mnk"}
        fields |= {f"step_{axis}": rng.choice([1, 1, 2]) for axis in "mn"}
        fields |= {f"step_k{operand}": rng.randint(1, 24) for operand in "ab"}
        fields |= {f"db_l0{operand}": rng.randint(1, 2) for operand in "abc"}
        t = one_core(*shape, is_bias=int(options["bias"]), **fields)
        expected, found = faults(t, shape, **options), {*rules(t, **options).split()} - {"B6"}
        if "A1" in expected:  # which says all that A6 would
            expected, found = expected - {"A6"}, found - {"A6"}
        assert found == expected, (t, options)
        seen |= found
    assert seen == {"A1", "A2", "A6", "B1", "B2", "B3", "B4", "B5", "D2", "D3"}


def test_random_plans_are_of_no_wrong_kind():
    for shape, options in random_problems(300, seed=0):
        assert not faults(tiling.plan(*shape, **options), shape, **options), (shape, options)


@pytest.mark.parametrize(
    ("shape", "options"),
    [
        ((128, 2048, 512), {"dtype": "int8", "transpose_b": True}),
        ((128, 2048, 512), {"dtype": "fp8", "platform": "950", "transpose_b": True, "base_n": 48}),
        ((512, 960, 128), {"dtype": "int4", "transpose_b": True, "base_n": 96, "cores": 1}),
        ((960, 512, 128), {"dtype": "int8", "transpose_a": True, "base_m": 48, "cores": 1}),
        ((64, 960, 128), {"dtype": "int8", "b_in_l1": True, "base_n": 48, "cores": 1}),
    ],
)
def test_the_planner_gives_up_a_wide_tile_of_misplaced_blocks(shape, options):
    t = tiling.plan(*shape, **options)
    assert not faults(t, shape, **options | {"dtype": options["dtype"].replace("fp8", "e4m3")})


@pytest.mark.parametrize("shape", [(64, 512, 38100), (256, 128, 26300)])
def test_the_planner_minds_a_short_last_share_of_k(shape):
    t = tiling.plan(*shape, split_k=True)
    assert shape[2] % t.single_core_k and not faults(t, shape)


def test_the_planner_still_widens_a_tile_of_aligned_blocks():
    assert tiling.plan(2048, 128, 64, "int8", cores=1, base_m=32, base_n=32).step_n > 1


def test_the_builders_keep_the_rules():
    b = tiling.MultiCoreMatmulTiling()
    b.set_dim(24)
    b.set_a_type(TPosition.GM, CubeFormat.ND, DataType.DT_INT8)
    b.set_b_type(TPosition.GM, CubeFormat.ND, DataType.DT_INT8, True)
    b.set_c_type(TPosition.GM, CubeFormat.ND, DataType.DT_INT32)
    b.set_shape(128, 2048, 512)
    for base_n in (-1, 16, 48):
        b.set_fix_split(-1, base_n)
        assert not faults(b.get_tiling(), (128, 2048, 512), dtype="int8", transpose_b=True)


@pytest.mark.parametrize(("m", "n"), [(240, 250), (256, 224), (255, 254), (256, 256)])
def test_flat_quants_products_keep_the_rules(m, n):
    plan = Ascend("910B2").plan_flat_quant((64, m, n))
    for t in (plan.left, plan.right):
        assert not faults(t, (t.single_core_m, t.n, t.ka))


@pytest.mark.parametrize(
    ("fields", "rule"),
    [({"step_n": 2, "step_kb": 5}, "A6"), ({"step_ka": 4, "step_kb": 3}, "D3")],
)
def test_the_chip_model_refuses_them(fields, rule):
    t = one_core(16, 32, 160, base_m=16, base_n=16, base_k=32, **fields)
    a, b = np.ones((16, 160), np.int8), np.ones((160, 32), np.int8)
    with pytest.raises(ValueError, match=f"rule {rule}"):
        jaxcube.matmul(a, b, tiling=t, device="910b2")
