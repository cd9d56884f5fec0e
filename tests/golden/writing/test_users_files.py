"""Nothing that the user brought is passed over, misread, exposed or lost."""

import shutil

import numpy as np
import pytest
from typer.testing import CliRunner

from jaxcube import golden, tiling
from jaxcube.cli import app
from tests.golden.files import contents, load

SIZES = {"m": 16, "n": 16, "k": 16}


@pytest.fixture
def own(tmp_path):
    (folder := tmp_path / "own").mkdir()
    for name in "ab":
        np.save(folder / f"{name}.npy", np.eye(16, dtype=np.float16))
    return folder


@pytest.mark.parametrize("name", ["bias.npy", "a.bin", "x1_gm.bin", "Scale.NPY", "tiling.bin"])
def test_a_file_that_would_not_be_used_is_named(tmp_path, own, name):
    (own / name).write_bytes(bytes(512))
    with pytest.raises(ValueError, match=name):
        golden.matmul(tmp_path / "case", inputs=own, **SIZES)
    assert not (tmp_path / "case").exists()


def test_the_users_tiling_is_used(tmp_path, own):
    raw = tiling.plan(16, 16, 16, "float16", "310P3").to_bytes()
    (own / "tiling.bin").write_bytes(raw)
    golden.matmul(tmp_path / "case", inputs=own, soc="310P3", **SIZES)
    assert contents(tmp_path / "case")["input/input_tiling.bin"] == raw
    (own / "tiling.bin").write_bytes(bytes(200))
    with pytest.raises(ValueError, match=r"tiling\.bin does not suit"):
        golden.matmul(tmp_path / "case", inputs=own, **SIZES)


@pytest.mark.parametrize(
    "options", [{"bias": True}, {"transpose_b": True}, {"scale": 2}, {"dtype": "bf16"}], ids=str
)
def test_an_earlier_case_is_not_read_with_other_options(tmp_path, options):
    first = golden.matmul(tmp_path / "a", **SIZES, **options)
    for inputs in ("a", "a/input"):
        with pytest.raises(ValueError, match=r"bias_gm\.bin|manifest\.json describes"):
            golden.matmul(tmp_path / "b", inputs=tmp_path / inputs, **SIZES)
    assert (
        golden.matmul(tmp_path / "b", inputs=tmp_path / "a", **SIZES, **options).files
        == first.files
    )


def test_rows_of_two_are_a_group_list_of_type_2(tmp_path, own):
    shutil.move(own / "a.npy", own / "p1.npy"), shutil.move(own / "b.npy", own / "p2.npy")
    np.save(own / "x.npy", np.ones((4, 16, 16), np.float16))
    np.save(own / "group_list.npy", [[0, 1], [1, 2]])
    typed = {"shape": (4, 16, 16), "group_list": "[[0, 1], [1, 2]]"}
    for name, options in {"file": {"inputs": own}, "text": typed}.items():
        manifest = golden.flat_quant(tmp_path / name, **options)
        assert np.count_nonzero(load(tmp_path / name, manifest, "golden_quant")) == 3
        with pytest.raises(ValueError, match=r"has the shape \[2, 2\]"):
            golden.flat_quant(tmp_path / name, group_list_type=0, **options)


@pytest.mark.parametrize("kind", ["copied", "edited", "linked"])
def test_what_no_seed_can_make_again_needs_force(tmp_path, own, kind):
    case = tmp_path / "case"
    for _ in range(2):
        golden.matmul(case, inputs=own if kind == "copied" else None, **SIZES)
    if kind == "edited":
        (case / "output/golden.bin").write_bytes(bytes(512))
    if kind == "linked":
        shutil.move(case / "input", own / "input")
        (case / "input").symlink_to(own / "input")
    before = contents(tmp_path)
    with pytest.raises(ValueError, match=r"in the way.*--force"):
        golden.matmul(case, seed=1, **SIZES)
    assert contents(tmp_path) == before
    arguments = ["golden", "philox", "--force", "-o", str(case)]
    shown = CliRunner().invoke(app, arguments).stdout
    assert "Replaced manifest.json, output/golden.bin" in shown
    assert (case / "input/x1_gm.bin").exists() == (kind != "edited") == ("Kept input" in shown)


def test_modes_are_kept(tmp_path, own):
    (own / "a.npy").chmod(0o600)
    case = tmp_path / "case"
    golden.matmul(case, inputs=own, **SIZES)
    (case / "input/x2_gm.bin").chmod(0o640)
    golden.matmul(case, inputs=own, **SIZES)
    paths = [case / name for name in ("input/x1_gm.bin", "input/x2_gm.bin", "output/golden.bin")]
    assert [path.stat().st_mode & 0o777 for path in paths] == [0o600, 0o640, 0o600]
    paths[2].chmod(0o400)
    with pytest.raises(PermissionError, match="write-protected"):
        golden.matmul(case, inputs=own, force=True, **SIZES)


@pytest.mark.parametrize("name", ["transpose_a", "transpose_b", "bias", "hf32", "force"])
def test_text_is_no_flag(tmp_path, name):
    with pytest.raises(TypeError, match=f"{name} must be True or False"):
        golden.matmul(tmp_path, **SIZES, **{name: "false"})


@pytest.mark.parametrize(
    ("job", "words"),
    [
        ("w4a8 --m 16 --n 16 --k 16 --scale 0.0123", "cut to 0.0122985"),
        ("flat-quant --shape 8,2,4 --out-dtype fp4 --no-p2", "Warning: The vendor's own kernel"),
    ],
)
def test_the_summary_has_the_remarks(tmp_path, job, words):
    assert words in CliRunner().invoke(app, ["golden", *job.split(), "-o", str(tmp_path)]).stdout


@pytest.mark.parametrize("op", ["w4a8", "matmul"])
def test_a_full_scale_keeps_every_bit(tmp_path, op):
    options = {"dtype": "int8"} if op == "matmul" else {}
    manifest = getattr(golden, op)(tmp_path, scale=0.0123, full_scale=True, **SIZES, **options)
    a, b = (load(tmp_path, manifest, file.path).astype(int) for file in manifest.files[:2])
    expected = ((a @ b).astype(np.float32) * np.float32(0.0123)).astype(np.float16)
    np.testing.assert_array_equal(load(tmp_path, manifest, manifest.outputs[0].golden), expected)
