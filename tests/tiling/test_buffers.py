"""Each term of each buffer's count, against figures worked out by hand."""

import dataclasses

import pytest

from jaxcube import tiling
from jaxcube.tiling import CubeTiling, PlatformInfo
from jaxcube.tiling._buffers import l1_room
from jaxcube.tiling._problem import describe

SMALL = CubeTiling(
    **{"m": 960, "n": 960, "ka": 960, "kb": 960},
    **{"single_core_m": 480, "single_core_n": 480, "single_core_k": 960},
    **{"base_m": 48, "base_n": 80, "base_k": 32, "depth_a1": 3, "depth_b1": 5},
)
A, B, RESULT = 48 * 32, 80 * 32, 48 * 80  # elements in a block
TILES = 3 * A + 5 * B
OLD = {"platform": "910A"}
NZ = {"a_format": "NZ", "b_format": "NZ"}
NO_RESULT = NZ | {"out_format": "NZ", "out_in_ub": True}


@pytest.mark.parametrize(
    ("buffer", "change", "options", "needed"),
    [
        ("L1", {}, {}, 2 * TILES),
        ("L1", {"is_bias": 1}, {}, 2 * TILES + 4 * 80),
        ("L1", {"is_bias": 1}, {"bias_dtype": "float16"}, 2 * TILES + 2 * 80),
        ("L1", {}, {"per_column_scale": True}, 2 * TILES + 8 * 80),
        ("L1", {}, {"b_in_l1": True}, 2 * 3 * A),
        ("L1", {}, {"dtype": "int8", "transpose_a": True}, 3 * 64 * 32 + 5 * 96 * 32),
        ("L1", {}, {"dtype": "int4"}, (3 * A + 5 * 128 * 32) // 2),
        ("L1", {"base_k": 8}, {"dtype": "float32"}, 4 * (3 * 48 * 8 + 5 * 80 * 16)),
        ("L0A", {}, {}, 2 * 2 * A),
        ("L0B", {"db_l0b": 1}, {"dtype": "int4"}, B // 2),
        ("L0C", {"db_l0c": 2}, {"out_dtype": "float16"}, 2 * 4 * RESULT),
        ("BT", {"is_bias": 1}, {"bias_dtype": "float16"}, 4 * 80),
        ("UB", {}, OLD, 4 * RESULT),
        ("UB", {}, OLD | {"out_in_ub": True}, 0),
        ("UB", {}, {"platform": "310B1"}, 0),
        ("UB", {"ka": 961}, OLD, 32 * 48 + 4 * RESULT),
        ("UB", {"single_core_k": 950}, OLD, 32 * 48 + 4 * RESULT),
        ("UB", {"ka": 961}, OLD | {"a_format": "NZ"}, 4 * RESULT),
        ("UB", {"ka": 961}, OLD | {"a_in_l1": True}, 4 * RESULT),
        ("UB", {"n": 961}, OLD, 32 * 32 + 4 * RESULT + 32),
        ("UB", {"n": 961}, OLD | {"out_format": "ND_ALIGN"}, 32 * 32 + 4 * RESULT),
    ],
)
def test_bytes_needed(buffer, change, options, needed):
    use = tiling.buffer_use(dataclasses.replace(SMALL, **change), **options)
    assert use[buffer].needed == needed


def test_bytes_available():
    chip = PlatformInfo("310B1", 9000, 8000, 7000, 6000, 5000, bt_size=400, reserved_size=100)
    use = tiling.buffer_use(dataclasses.replace(SMALL, is_bias=1, share_mode=1), platform=chip)
    available = {buffer: sizes.available for buffer, sizes in use.items()}
    assert available == {"L1": 8900, "L0A": 4000, "L0B": 3500, "L0C": 3000, "BT": 400, "UB": 4900}


def test_the_room_that_the_planner_fills():
    assert l1_room(80, describe(bias=True, per_column_scale=True)) == 524032 - 80 * (4 + 8)


@pytest.mark.parametrize(
    ("field", "change", "options", "size"),
    [
        ("share_l1_size", {"is_bias": 1}, {"per_column_scale": True}, 2 * TILES + 4 * 80),
        ("share_l1_size", {"is_bias": 1}, OLD, 2 * TILES),
        ("share_l0c_size", {"db_l0c": 2}, {}, 4 * RESULT),
        ("trans_length", {}, OLD | NO_RESULT, 0),
        ("trans_length", {"is_bias": 1}, OLD | NO_RESULT, 4 * 80),
        ("trans_length", {}, OLD | NO_RESULT | {"dtype": "int8"}, 8 * 80),
        ("trans_length", {}, OLD | NZ | {"out_in_ub": True}, 4 * RESULT),
        ("trans_length", {}, OLD | NZ | {"out_format": "NZ"}, 4 * RESULT),
        ("trans_length", {"step_m": 3, "step_ka": 4}, OLD, 2 * 12 * A),
        ("trans_length", {"step_m": 3, "step_ka": 4}, OLD | {"template": "Norm"}, 4 * RESULT),
        ("trans_length", {"step_ka": 8}, OLD | {"b_format": "NZ"}, 2 * 48 * (256 + 16)),
    ],
)
def test_derived_sizes(field, change, options, size):
    t = tiling.with_derived_sizes(dataclasses.replace(SMALL, **change), **options)
    assert getattr(t, field) == size
