import dataclasses
import itertools
from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from benchmarks.tiling import tuning_example
from jaxcube import tiling
from jaxcube.tiling import CubeTiling


def pieces(start, stop, size):
    return [range(i, min(i + size, stop)) for i in range(start, stop, size)]


def walk(t):
    """Run the kernel's loops for float16 inputs and a float32 result, and count the bytes."""
    moved = Counter()
    shares = (t.single_core_m, t.single_core_n, t.single_core_k)
    for m, n, k in itertools.product(
        *map(pieces, (0, 0, 0), (t.m, t.n, t.ka), shares, strict=True)
    ):
        tiles = itertools.product(
            pieces(m.start, m.stop, t.step_m * t.base_m),
            pieces(n.start, n.stop, t.step_n * t.base_n),
        )
        if t.iterate_order == 0:
            tiles = sorted(tiles, key=lambda tile: tile[1].start)
        held = {}
        for tile_m, tile_n in tiles:
            for rows, columns in itertools.product(
                pieces(tile_m.start, tile_m.stop, t.base_m),
                pieces(tile_n.start, tile_n.stop, t.base_n),
            ):
                for name, tile, step in (("A", tile_m, t.step_ka), ("B", tile_n, t.step_kb)):
                    for depth in pieces(k.start, k.stop, step * t.base_k):
                        if held.get(name) != (tile, depth):
                            held[name] = (tile, depth)
                            moved["gm_to_l1"] += 2 * len(tile) * len(depth)
                for depth in pieces(k.start, k.stop, t.base_k):
                    for level, block in (("l1_to_l0a", rows), ("l1_to_l0b", columns)):
                        moved[level] += 512 * len(block[::16]) * len(depth[::16])
                moved["l0c_to_gm"] += 4 * len(rows) * len(columns)
    return moved


@st.composite
def tilings(draw):
    sizes = [draw(st.integers(1, 150)) for _ in range(3)]
    fields = dict(zip(("m", "n", "ka", "kb"), (*sizes, sizes[2]), strict=True))
    for axis, size in zip("mnk", sizes, strict=True):
        fields[f"single_core_{axis}"] = draw(st.integers(-(-size // 3), size + 5))
        fields[f"base_{axis}"] = 16 * draw(st.integers(1, 3))
    k_blocks = -(-fields["single_core_k"] // fields["base_k"])
    for step, step_k in (("step_m", "step_ka"), ("step_n", "step_kb")):
        fields[step_k] = draw(st.integers(1, k_blocks + 1))
        fields[step] = draw(st.integers(1, 3)) if fields[step_k] >= k_blocks else 1
    return CubeTiling(**fields, iterate_order=draw(st.integers(0, 1)))


@settings(max_examples=150)
@given(tilings())
def test_bytes_are_those_of_the_kernels_loops(t):
    moved = tiling.estimate(t).bytes_moved
    assert moved.pop("ddr") == 2 * t.ka * (t.m + t.n) + 4 * t.m * t.n
    assert moved == walk(t)


def test_the_published_910b1_timings():
    for name, measured, modelled in tuning_example():
        assert modelled == pytest.approx(measured, rel=0.15), name


@pytest.mark.parametrize(
    ("shape", "options", "bottleneck"),
    [
        ((4096, 4096, 4096), {"dtype": "float32"}, "cube"),
        ((1, 8192, 8192), {}, "ddr"),
        ((1, 8192, 8192), {"cores": 1}, "gm_to_l1"),
        ((4096, 4096, 16), {"cores": 4}, "write_out"),
    ],
)
def test_bottlenecks(shape, options, bottleneck):
    estimate = tiling.estimate(tiling.plan(*shape, **options), **options)
    assert estimate.bottleneck == bottleneck
    assert estimate.cycles >= estimate.unit_cycles[bottleneck]
    assert estimate.time_us == pytest.approx(estimate.cycles / 1800, rel=1e-3)


GOOD = CubeTiling(
    **{"used_core_num": 24, "m": 3072, "n": 4096, "ka": 4096, "kb": 4096},
    **{"single_core_m": 512, "single_core_n": 1024, "single_core_k": 4096},
    **{"base_m": 128, "base_n": 256, "base_k": 64},
    **{"step_ka": 4, "step_kb": 4, "depth_a1": 8, "depth_b1": 8},
)


@pytest.mark.parametrize(
    ("change", "loss"),
    [
        ({"used_core_num": 12, "single_core_m": 1024}, "2.00 times an even share"),
        ({"depth_b1": 4}, "B has one buffer in L1"),
        ({"db_l0a": 1}, "L0A and L0B are not both doubled"),
        ({"base_n": 32}, "reads its share of A 32 times"),
        ({"step_ka": 1, "depth_a1": 2}, "A is read in rows of only 128 bytes"),
    ],
)
def test_a_flaw_costs_time_and_is_named(change, loss):
    good, flawed = tiling.estimate(GOOD), tiling.estimate(dataclasses.replace(GOOD, **change))
    assert flawed.time_us > 1.1 * good.time_us
    assert loss in " ".join(flawed.losses)
    assert loss not in " ".join(good.losses)


def test_options_that_change_the_time():
    assert tiling.estimate(GOOD, template="Norm").cycles > tiling.estimate(GOOD).cycles
    exact, rounded = (tiling.estimate(GOOD, "f32", hf32=flag) for flag in (False, True))
    assert rounded.unit_cycles["cube"] < 0.55 * exact.unit_cycles["cube"]
    # Two vector cores share a cube, so 24 of them drive only 12.
    assert tiling.estimate(GOOD, cores=48).cycles == pytest.approx(
        2 * tiling.estimate(GOOD).cycles, abs=2
    )
