import dataclasses

import numpy as np
import pytest

import jaxcube
from jaxcube import tiling
from jaxcube.devices import Ascend, BufferOverflowError, PlatformInfo, UnsupportedError, Xla
from jaxcube.devices._flat_quant_host import Host
from tests import oracle
from tests.oracle import BF16, F16

CHIP = Ascend("910B2")


@pytest.mark.parametrize(
    ("shape", "key", "workspace"),
    [
        ((1, 128, 128), 1, 32768),
        ((4, 16, 16), 2, 2560),
        ((1, 160, 128), 3, 40960),
        ((1, 256, 256), 4, 2621440),
        ((2, 1, 16), 5, 1024),
        ((16, 16, 16), 2, 8704),
    ],
)
def test_the_shapes_of_upstreams_kernel_test(shape, key, workspace):
    plan = CHIP.plan_flat_quant(shape)
    assert (plan.key, plan.block_dim, plan.workspace - 2**24) == (key, 24, workspace)
    x, p1, p2 = oracle.exact_inputs(shape, F16)
    codes, scales = oracle.flat_quant(x, p1, p2, chip=True, key_5=key == 5)
    values, scale = jaxcube.flat_quant(x, p1, p2, device=CHIP)
    np.testing.assert_array_equal(values, oracle.pack(codes))
    np.testing.assert_array_equal(scale, scales)


def test_the_hosts_choices_on_all_reference_cases(shared_json):
    data = shared_json("flat_quant_cases.json")
    cases = [
        c for part in ("tiling", "kernel", "key_boundaries") for c in data[part] if c.get("derived")
    ]
    assert len(cases) >= 25
    for case in cases:
        chip = PlatformInfo.named("950" if case["soc"] == "950" else "910B2")
        host = Host(chip, *case["x"], F16, "float4_e2m1" in case.get("output_dtypes", ()))
        got = (host.key, chip.cube_cores, host.workspace, host.iter_batch)
        assert got == tuple(case["derived"].values()), case
    for k, m, n, _, key in data["system_test"][0]["rows"]:
        assert Host(CHIP.platform, k, m, n, F16).key == key


@pytest.mark.parametrize(
    ("shape", "l1", "l0a", "l0b", "l0c"),
    [
        ((9, 100, 128), 2 * (112**2 + 128**2 + 4 * 112 * 128), 112 * 128, 128 * 128, 112 * 128),
        ((9, 32, 64), 2 * (32**2 + 64**2 + 8 * 32 * 64), 32 * 128, 64 * 64, 2 * 32 * 64),
        ((9, 208, 208), 2 * 6 * 208**2, 128 * 128, 128 * 128, 128 * 128),
        ((5000, 1, 64), 2 * (64**2 + 4 * 128 * 64), 128 * 64, 64 * 64, 128 * 64),
    ],
)
def test_the_tiles_that_the_loop_holds_are_the_kernels(shape, l1, l0a, l0b, l0c):
    held = CHIP.plan_flat_quant(shape).buffers
    assert [held[b] for b in ("L1", "L0A", "L0B", "L0C")] == [l1, 4 * l0a, 4 * l0b, 8 * l0c]
    assert 0 < held["UB"] <= 188416


@pytest.mark.parametrize(
    ("name", "shape", "mx", "split"),
    [
        ("910B2", (1000, 64, 64), False, [44] * 22 + [32, 0]),
        ("910B2", (10, 256, 256), False, [4, 4, 2] + [0] * 45),
        ("910B2", (100, 1, 8), False, [64, 36] + [0] * 22),
        ("950", (300, 64, 64), True, [10] * 12 + [9] * 20),
    ],
)
def test_the_split_over_cores(name, shape, mx, split):
    assert list(Ascend(name).plan_flat_quant(shape, mx=mx).tokens_per_core) == split


def test_key_4_runs_the_planners_tilings():
    plan = CHIP.plan_flat_quant((8, 256, 256))
    assert (plan.right.m, plan.right.single_core_m, plan.left.single_core_m) == (2048, 1024, 256)
    uses = [tiling.buffer_use(t) for t in (plan.right, plan.left)]
    assert not tiling.check(plan.right) and not tiling.check(plan.left)
    for buffer in ("L1", "L0A", "L0B", "L0C"):
        assert plan.buffers[buffer] == max(use[buffer].needed for use in uses)


@pytest.mark.parametrize("buffer", ["L1", "L0A", "L0B", "L0C", "UB"])
def test_one_byte_too_few_overflows_that_buffer(buffer):
    x, p1, p2 = oracle.exact_inputs((4, 16, 16), F16)
    needed = CHIP.plan_flat_quant(x.shape).buffers[buffer]

    def with_size(size):
        return Ascend(dataclasses.replace(CHIP.platform, **{f"{buffer.lower()}_size": size}))

    assert with_size(needed).plan_flat_quant(x.shape).buffers[buffer] == needed
    with pytest.raises(BufferOverflowError, match=f"{buffer}.*{needed}.*{needed - 1}") as caught:
        jaxcube.flat_quant(x, p1, p2, device=with_size(needed - 1))
    assert caught.value.buffer == buffer


@pytest.mark.parametrize("buffer", ["L1", "L0A", "L0B", "L0C", "UB"])
def test_key_4_overflows_too(buffer):
    chip = dataclasses.replace(CHIP.platform, **{f"{buffer.lower()}_size": 300})
    with pytest.raises(BufferOverflowError) as caught:
        Ascend(chip).plan_flat_quant((1, 256, 256))
    assert caught.value.buffer == buffer


@pytest.mark.parametrize(
    ("name", "mx"), [("910B2", False), ("950", False), ("950", True)], ids=["910b2", "950", "fp4"]
)
def test_the_largest_calls_fit_the_real_chips(name, mx):
    for m, n in [(1, 256), (256, 2), (256, 16), (256, 160), (128, 256), (255, 254), (256, 256)]:
        assert sum(Ascend(name).plan_flat_quant((262144, m, n), mx=mx).tokens_per_core) == 262144


@pytest.mark.parametrize("device", [CHIP, Xla(like=CHIP)], ids=["ascend", "like"])
@pytest.mark.parametrize(
    ("shape", "dtypes", "message"),
    [
        ((0, 2, 2), (F16, F16), "1 to 262144 tokens a launch, got 0"),
        ((262145, 1, 2), (F16, F16), "got 262145"),
        ((1, 257, 2), (F16, F16), "from 1 to 256, N even, got 257 x 2"),
        ((1, 2, 2), (np.float32, np.float32), "float16 or bfloat16, got float32"),
        ((1, 2, 2), (F16, BF16), "p1 in the dtype of x, float16, got bfloat16"),
    ],
)
def test_the_operators_limits(device, shape, dtypes, message):
    x, factors = np.ones(shape, dtypes[0]), [np.eye(size, dtype=dtypes[1]) for size in shape[1:]]
    with pytest.raises(UnsupportedError, match=message):
        jaxcube.flat_quant(x, *factors, device=device)


def test_other_refusals():
    x, p1, p2 = oracle.exact_inputs((2, 2, 2), F16)
    with pytest.raises(UnsupportedError, match=r"310P3 has no flat_quant; these do.*910B2.*950"):
        jaxcube.flat_quant(x, p1, p2, device="ascend310p3")
    with pytest.raises(UnsupportedError, match="at most 1024 groups, got 1025"):
        jaxcube.flat_quant(x, p1, p2, group_list=np.ones(1025, int), device=CHIP)
    with pytest.raises(ValueError, match=r"shape must be three sizes"):
        CHIP.plan_flat_quant((64, 64))
