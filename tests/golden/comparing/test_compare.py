import os
import tracemalloc

import ml_dtypes
import numpy as np
import pytest

from jaxcube import golden
from tests.golden.files import packed, run_perfect_kernel


@pytest.fixture
def case(tmp_path):
    run_perfect_kernel(tmp_path, golden.clamp(tmp_path))
    assert golden.compare(tmp_path)
    return tmp_path


@pytest.mark.parametrize("path", ["output/output.bin", "output/golden.bin", "input/input_src.bin"])
@pytest.mark.parametrize(
    ("size", "state"), [(None, "missing"), (0, "empty"), (511, "too short"), (516, "too long")]
)
def test_a_file_of_the_wrong_size_fails_with_both_sizes(case, path, size, state):
    (case / path).unlink() if size is None else os.truncate(case / path, size)
    report = golden.compare(case)
    assert not report and f"{path} is {state}: {size or 0} bytes, expected 512" in str(report)


def test_a_golden_that_was_changed_to_agree_fails(case):
    for name in ("golden", "output"):
        (case / f"output/{name}.bin").write_bytes(bytes(512))
    report = golden.compare(case)
    assert not report and "checksum" in report.problems[0]


def test_a_stale_output_fails(case):
    written = (case / "manifest.json").stat().st_mtime
    os.utime(case / "output/output.bin", (written - 1, written - 1))
    report = golden.compare(case)
    assert not report and "older than the manifest" in str(report)
    assert golden.compare(case / "manifest.json", ignore_age=True)


def test_the_golden_is_not_an_output(case):
    (case / "output/output.bin").unlink()
    (case / "output/output.bin").symlink_to("golden.bin")
    assert not golden.compare(case, ignore_age=True)
    with pytest.raises(ValueError, match="the same file"):
        golden.compare(case / "output/output.bin", case / "output/golden.bin", dtype="f32")


def test_an_output_may_be_absent_only_if_it_is_waived_by_name(tmp_path):
    manifest = golden.flat_quant(tmp_path, shape=(4, 16, 16))
    scales, codes = (tmp_path / output.path for output in manifest.outputs)
    run_perfect_kernel(tmp_path, manifest)
    codes.write_bytes(bytes(512))
    assert not golden.compare(tmp_path, allow_missing="codes")  # what is there is checked
    codes.rename(tmp_path / "misnamed.bin")
    report = golden.compare(tmp_path)
    assert not report and "--allow-missing codes" in str(report)
    assert not golden.compare(tmp_path, allow_missing="scales")
    report = golden.compare(tmp_path, allow_missing="codes")
    assert report and "codes: not checked" in str(report)
    scales.unlink()
    assert not golden.compare(tmp_path, allow_missing=["codes", "scales"])
    with pytest.raises(ValueError, match="scales, codes"):
        golden.compare(tmp_path, allow_missing="cods")


def test_a_manifest_saved_on_windows_reads_the_same(case):
    manifest = case / "manifest.json"
    manifest.write_text(manifest.read_text(), encoding="utf-8-sig", newline="\r\n")
    assert golden.compare(case, ignore_age=True)


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda text: text[:100], "is not a manifest"),
        (lambda text: "[]", "is not a manifest"),
        (lambda text: text.replace('"format_version": 1', '"format_version": 2'), "version 2"),
        (lambda text: text.replace('"optional": false', '"optional": true'), "no output to check"),
        (lambda text: text.replace('"sha256"', '"md5"'), "'sha256' is missing"),
    ],
)
def test_a_bad_manifest_raises(case, edit, message):
    (case / "manifest.json").write_text(edit((case / "manifest.json").read_text()))
    with pytest.raises(ValueError, match=message):
        golden.compare(case)


def test_raw_files_npy_files_and_arrays_mix(tmp_path):
    expected = np.arange(24).reshape(2, 3, 4).astype(ml_dtypes.bfloat16)
    actual = expected.copy()
    actual[1, 2, 0] = -1
    actual.tofile(raw := tmp_path / "actual.bin")
    expected.tofile(tmp_path / "golden.bin")
    expected.astype("f4").tofile(tmp_path / "wide.bin")
    np.save(tmp_path / "golden.npy", expected)
    for report in (
        golden.compare(raw, tmp_path / "golden.bin", dtype="bf16", shape="2,3,4"),
        golden.compare(
            raw, tmp_path / "wide.bin", dtype="bf16", golden_dtype="f32", shape=(2, 3, 4)
        ),
        golden.compare(raw, tmp_path / "golden.npy"),
        golden.compare(raw, expected.astype("f8"), dtype="bf16"),
        golden.compare(actual, tmp_path / "golden.bin"),
    ):
        assert not report and str(report.results[0].first[0]) == "[1, 2, 0]: got -1, expected 20"
    assert not golden.compare(actual[0], expected)
    with pytest.raises(ValueError, match="dtype is needed"):
        golden.compare(raw, tmp_path / "golden.bin")


@pytest.mark.parametrize(
    ("dtype", "line"), [("int4", "got -7, expected 7"), ("fp4", "got -0.5, expected 6")]
)
def test_packed_files(tmp_path, dtype, line):
    packed([1, 2, 3, 9]).tofile(tmp_path / "actual")
    packed([1, 2, 3, 7]).tofile(tmp_path / "golden")
    assert f"[3]: {line}" in str(
        golden.compare(tmp_path / "actual", tmp_path / "golden", dtype=dtype)
    )


@pytest.mark.parametrize(("actual", "expected"), [(0, 0), (8, 0), (0, 8), (4, 8), (7, 7)])
def test_raw_files_without_whole_equal_contents_fail(tmp_path, actual, expected):
    (tmp_path / "a").write_bytes(bytes(actual))
    (tmp_path / "g").write_bytes(bytes(expected))
    report = golden.compare(tmp_path / "a", tmp_path / "g", dtype="half")
    assert not report and str(actual) in str(report) and str(expected) in str(report)
    assert not golden.compare(np.zeros(0), np.zeros(0))


def test_it_streams_and_counts_to_the_end(tmp_path):
    size = 64 << 20
    for name, last in (("a", b"\1"), ("g", b"\0")):
        with open(tmp_path / name, "wb") as file:
            file.write(last * 200)
            file.seek(size - 1)
            file.write(last)
    tracemalloc.start()
    report = golden.compare(tmp_path / "a", tmp_path / "g", dtype="uint8")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert report.results[0].mismatches == 201 and peak < size / 2


def test_npy_files_of_one_number_or_of_none(tmp_path):
    for array, passes in ((np.float32(1), True), (np.zeros((0, 3), "f4"), False)):
        for name in "ag":
            np.save(tmp_path / name, array)
        assert bool(golden.compare(tmp_path / "a.npy", tmp_path / "g.npy")) == passes


@pytest.mark.parametrize(("right", "wrong"), [(b"(3,", b"'3,"), (b"<f", b",4"), (b"NUM", b"PY!")])
def test_a_damaged_npy_header_is_named(tmp_path, right, wrong):
    np.save(path := tmp_path / "a.npy", np.ones(3))
    path.write_bytes(path.read_bytes().replace(right, wrong))
    with pytest.raises((ValueError, TypeError), match=r"a\.npy"):
        golden.compare(path, np.ones(3))


@pytest.mark.parametrize("name", ["bfloat16", "float8_e8m0fnu", "float8_e4m3fn", "float8_e5m2"])
@pytest.mark.parametrize("kind", "ui")
def test_bits_that_are_stored_as_integers_are_read(tmp_path, name, kind):
    values = np.linspace(0.5, 9, 64).astype(name)
    words = values.view(f"{kind}{values.itemsize}")
    np.save(path := tmp_path / "words.npy", words)
    values.tofile(raw := tmp_path / "values.bin")
    for pair in ((path, values), (values, path), (words, path), (raw, path), (path, raw)):
        report = golden.compare(*pair, dtype=name)
        assert report and not report.results[0].differing
    assert golden.compare(path, values) and golden.compare(values, words)
    assert golden.compare(words[::-1], words, dtype=name).results[0].worst.golden in (0.5, 8, 9)


def test_torch_tensors_are_read():
    torch = pytest.importorskip("torch")
    values = torch.linspace(-3, 3, 64, requires_grad=True)
    assert golden.compare(values, values.detach().numpy())
    assert golden.compare(values.bfloat16(), values)
    assert not golden.compare(-values.bfloat16(), values.bfloat16())


def test_a_golden_takes_the_rule_of_a_manifest_nearby(tmp_path):
    case, elsewhere = tmp_path / "case", tmp_path / "result.bin"
    golden.w4a8(case, m=4, n=8, k=256)
    expected, precise = case / "data/inputC.dat", case / "data/expected.dat"
    (link := tmp_path / "link.bin").symlink_to(expected)
    values = np.fromfile(expected, np.float16)
    for passes in (True, False):
        values.tofile(elsewhere)
        for report in (
            golden.compare(elsewhere, expected),
            golden.compare(elsewhere, expected, dtype="fp16", shape="4,8"),
            golden.compare(expected, elsewhere, dtype="fp16"),
            golden.compare(elsewhere, link, dtype="fp16"),
            golden.compare(values, expected),
            golden.compare(elsewhere, precise, dtype="fp16", golden_dtype="fp32"),
        ):
            assert report.passed == passes and report.results[0].rule == "exact"
        values.view(np.uint16)[5] ^= 1
    values.view(np.uint16)[5] ^= 1
    assert golden.compare(values, expected, rtol=0.01)
    os.truncate(elsewhere, 10)
    assert "too short" in str(golden.compare(elsewhere, expected))


def test_only_our_own_manifest_is_consulted(tmp_path):
    np.save(path := tmp_path / "golden.npy", np.ones(4))
    (tmp_path / "manifest.json").write_text('{"name": "a web app"}')
    assert golden.compare(np.ones(4), path)
    (tmp_path / "manifest.json").write_text('{"format": "jaxcube-golden", "form')
    with pytest.raises(ValueError, match="is not a manifest"):
        golden.compare(np.ones(4), path)


def test_flat_quants_scales_may_not_lean(tmp_path):
    manifest = golden.flat_quant(tmp_path, shape=(4, 16, 16))
    run_perfect_kernel(tmp_path, manifest)
    scales = np.fromfile(path := tmp_path / manifest.outputs[0].path, np.float32)
    (scales * np.float32(1.0001)).tofile(path)
    assert "4 of 4 scales are 1.0001 times" in str(golden.compare(tmp_path))
    assert golden.compare(tmp_path, rtol=0.001)
