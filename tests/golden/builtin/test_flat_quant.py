import struct

import numpy as np
import pytest

import jaxcube
from jaxcube import golden
from jaxcube.devices import Ascend
from tests.golden.files import contents, load, packed, run_perfect_kernel

TILING = "float16_input_tiling_flat_quant.bin"


def operands(folder, manifest):
    return [load(folder, manifest, name) for name in ("input_x", "_p1", "_p2")]


def kernel(x, p1, p2, ratio=1.0, sums=np.float64, rounding=np.rint):
    """Keys 1 to 4 in NumPy. With float32 `sums` they are formed backwards, one term at a time."""

    def product(a, b):
        terms = a.astype(sums)[..., None] * b.astype(sums)[..., None, :, :]
        return np.cumsum(terms[..., ::-1, :], axis=-2)[..., -1, :].astype(np.float32)

    y = product(p1, product(x, p2).astype(x.dtype)).astype(np.float16).astype(np.float32)
    peak, ratio = np.abs(y).max(axis=(1, 2)), np.float32(ratio)
    z = (y * (np.float32(7) / ratio / peak)[:, None, None]).astype(np.float16)
    return np.clip(rounding(z), -8, 7), peak * ratio / np.float32(7)


def save(folder, manifest, codes, scales):
    scales.tofile(folder / manifest.outputs[0].path)
    packed(codes).tofile(folder / manifest.outputs[1].path)


def test_names_and_sizes_are_those_that_the_harness_reads(tmp_path):
    manifest = golden.flat_quant(tmp_path, shape="(4, 16, 16)", dtype="FP16", group_list=[1])
    sizes = {name: len(raw) for name, raw in contents(tmp_path).items() if name != "manifest.json"}
    assert sizes == {
        "float16_input_x_flat_quant.bin": 2048,
        "float16_input_kronecker_p1_flat_quant.bin": 512,
        "float16_input_kronecker_p2_flat_quant.bin": 512,
        "float16_input_group_list_flat_quant.bin": 8,
        TILING: 462,
        "float16_golden_quant_scale_flat_quant.bin": 16,
        "float16_golden_out_flat_quant.bin": 512,
    }
    assert manifest.outputs[0].path == "float16_output_quant_scale_flat_quant.bin"
    raw = (tmp_path / TILING).read_bytes()
    assert raw[1] == 1 and struct.unpack_from("<4q3f", raw, 2) == (4, 16, 16, 1, 1, 0, 0)
    assert raw[46:446] == bytes(400) and struct.unpack_from("<2q", raw, 446) == (1, 0)


def test_key_4_has_its_left_tiling_before_its_right(tmp_path):
    manifest = golden.flat_quant(tmp_path, shape=(2, 256, 256), data="exact")
    plan = Ascend("910B2").plan_flat_quant((2, 256, 256))
    assert (tmp_path / TILING).read_bytes()[46:446] == plan.left.to_bytes() + plan.right.to_bytes()
    assert manifest.launch["tiling_key"] == 4 and manifest.launch["workspace"] == plan.workspace
    # Exact data at its largest: sums of absolute terms stay under 2^24 units, and Y is finite.
    x, p1, p2 = (each.astype(np.float64) for each in operands(tmp_path, manifest))
    assert (np.abs(x) @ np.abs(p2)).max() < 2**12 > (np.abs(p1[1:]) @ np.abs(x @ p2)).max()
    # The first row of p1 has only two terms, which cancel but for a power of two.
    assert not p1[0, 2:].any() and p1[0, 0] - p1[0, 1] == 4 and (x[:, 0] == -x[:, 1]).all()
    assert not any(file.non_finite for file in manifest.files)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_exact_data_matches_bit_for_bit_in_any_order(tmp_path, dtype):
    options = {"dtype": dtype, "clip_ratio": 0.8, "chunk_size": 6000}
    manifest = golden.flat_quant(tmp_path, shape=(7, 20, 24), data="exact", **options)
    x, p1, p2 = operands(tmp_path, manifest)
    save(tmp_path, manifest, *kernel(x, p1, p2, 0.8, np.float32))
    report = golden.compare(tmp_path)
    assert report and [result.rule for result in report.results] == ["exact", "exact"]
    save(tmp_path, manifest, *kernel(x.astype(np.float32), p1, p2, 0.8))  # skips U's rounding
    assert not golden.compare(tmp_path)


def test_default_rules_pass_another_order_and_catch_truncation(tmp_path):
    manifest = golden.flat_quant(tmp_path, shape=(64, 32, 32))
    x, p1, p2 = operands(tmp_path, manifest)
    assert x.min() < -0.99 and x.max() > 0.99
    save(tmp_path, manifest, *kernel(x.astype(np.float32), p1, p2, sums=np.float32))
    report = golden.compare(tmp_path)
    assert report and all(result.differing for result in report.results)
    assert golden.compare(tmp_path, rtol=0.01) and not golden.compare(tmp_path, rtol=1e-6)
    save(tmp_path, manifest, *kernel(x, p1, p2, rounding=np.trunc))
    assert not golden.compare(tmp_path) and golden.compare(tmp_path, rule="within-one")


@pytest.mark.parametrize(
    ("groups", "kind", "live"),
    [("2,5", 0, 5), ("3,3", 1, 6), ([[9, 1], [4, 2]], 2, 3), ("0", 0, 7)],
)
def test_the_group_total_is_resolved_once_for_all_chunks(tmp_path, groups, kind, live):
    options = {"group_list": groups, "group_list_type": kind, "chunk_size": 6000}
    manifest = golden.flat_quant(tmp_path, shape=(7, 20, 24), data="exact", **options)
    codes, scales = kernel(*operands(tmp_path, manifest))
    codes[live:], scales[live:] = 0, 0
    np.testing.assert_array_equal(load(tmp_path, manifest, "golden_out"), codes)
    np.testing.assert_array_equal(load(tmp_path, manifest, "golden_quant"), scales)


def test_more_tokens_than_one_launch_takes(tmp_path):
    manifest = golden.flat_quant(
        tmp_path, shape=(300_000, 2, 2), group_list=[270_000], data="exact"
    )
    x, p1, p2 = operands(tmp_path, manifest)
    scales = load(tmp_path, manifest, "golden_quant")
    with np.errstate(all="ignore"):
        np.testing.assert_array_equal(scales[:270_000], kernel(x[:270_000], p1, p2)[1])
    assert not scales[270_000:].any()
    records = load(tmp_path, manifest, "tiling")
    assert [struct.unpack_from("<q", each, 2)[0] for each in records] == [262_144, 7856]


def test_edge_data_reaches_the_quantizer(tmp_path):
    manifest = golden.flat_quant(tmp_path, shape=(8, 16, 16), data="edge")
    x, p1, p2 = operands(tmp_path, manifest)
    assert {0x7E00, 0x7C00, 0xFC00, 0, 0x8000, 1} <= set(x.view(np.uint16).reshape(-1).tolist())
    scales = load(tmp_path, manifest, "golden_quant")
    assert np.isnan(scales[1]) and scales[3] == 0 and 0 < scales[4] < 1e-4 and np.isinf(scales[7])
    assert manifest.file(manifest.outputs[0].golden).non_finite == 4
    codes = load(tmp_path, manifest, "golden_out")[:1]
    away = kernel(x[:1], p1, p2, rounding=lambda z: np.trunc(z + np.copysign(0.5, z)))[0]
    assert (codes == kernel(x[:1], p1, p2)[0]).all() and (codes != away).mean() > 0.1


@pytest.mark.parametrize("no_p2", [False, True])
def test_fp4_defaults_to_the_950(tmp_path, no_p2):
    options = {"out_dtype": "fp4", "dst_type_max": 7, "no_p2": no_p2, "data": "exact"}
    manifest = golden.flat_quant(tmp_path, shape=(3, 16, 16), **options)
    x, p1 = load(tmp_path, manifest, "input_x"), load(tmp_path, manifest, "_p1")
    p2 = None if no_p2 else load(tmp_path, manifest, "_p2")
    values, scale = jaxcube.flat_quant_mx(x, p1, p2, dst_type_max=7)
    files = contents(tmp_path)
    assert [files[each.golden] for each in manifest.outputs] == [scale.tobytes(), values.tobytes()]
    assert manifest.options["soc"] == "Ascend950" and files[TILING][1] == (not no_p2)
    assert struct.unpack_from("<2f", files[TILING], 38) == (7, np.float32(1 / 7))


def test_fp4_block_may_move_its_scale_only_with_its_codes(tmp_path):
    manifest = golden.flat_quant(tmp_path, shape=(3, 16, 16), out_dtype="fp4", dst_type_max=7)
    run_perfect_kernel(tmp_path, manifest)
    scales, codes = load(tmp_path, manifest, "golden_quant"), load(tmp_path, manifest, "golden_out")
    scales.view(np.uint8)[1, 2, 1] += 1
    save(tmp_path, manifest, codes, scales)
    assert [each.status for each in golden.compare(tmp_path).results] == ["passed", "failed"]
    halved = np.int8([0, 0, 1, 2, 2, 3, 4, 5])
    codes[1, 160:192] = codes[1, 160:192] & 8 | halved[codes[1, 160:192] & 7]
    save(tmp_path, manifest, codes, scales)
    assert golden.compare(tmp_path)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"shape": None}, "shape is needed"),
        ({"shape": "16,16"}, "K,M,N"),
        ({"shape": "4,300,16"}, "256"),
        ({"dtype": "float32"}, "float32"),
        ({"clip_ratio": 0}, r"clip_ratio must be in \(0, 1\]"),
        ({"group_list": [5]}, "totals 5 tokens"),
        ({"group_list": [1], "soc": "950"}, "group_list"),
        ({"out_dtype": "fp4", "soc": "910B2"}, "950"),
        ({"dst_type_max": 6}, "need out_dtype fp4"),
        ({"soc": "910B"}, "ambiguous"),
    ],
)
def test_refusals(tmp_path, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        golden.flat_quant(tmp_path, **{"shape": (4, 16, 16)} | options)
    assert not contents(tmp_path)


def test_a_tiling_file_among_the_inputs_gives_the_options(tmp_path):
    options = {"group_list": [1, 2], "group_list_type": 1, "clip_ratio": 0.7}
    first = golden.flat_quant(tmp_path / "first", shape=(4, 16, 16), **options)
    again = golden.flat_quant(tmp_path / "again", inputs=tmp_path / "first")
    assert [file.sha256 for file in again.files] == [file.sha256 for file in first.files]
