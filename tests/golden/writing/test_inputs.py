import hashlib

import ml_dtypes
import numpy as np
import pytest
from randomgen import Philox

from jaxcube import golden
from tests.golden.files import contents, load


def test_inputs_are_the_documented_function_of_philox(tmp_path):
    manifest = golden.clamp(tmp_path, seed=5)
    words = Philox(key=5, counter=(1 << 96) - 1, number=4, width=32).random_raw(128)
    expected = (-80 + (words + 0.5) * (110 / 2**32)).astype(np.float32)
    np.testing.assert_array_equal(load(tmp_path, manifest, "src_min"), expected)
    for file in manifest.files:
        assert file.sha256 == hashlib.sha256((tmp_path / file.path).read_bytes()).hexdigest()


@pytest.mark.parametrize("data", ["random", "edge"])
def test_inputs_depend_on_the_seed_and_not_on_the_chunk_size(tmp_path, data):
    def files(name, **options):  # nothing is clamped, so nothing is compiled
        golden.clamp(tmp_path / name, count=0, data_size=300_001, data=data, **options)
        return contents(tmp_path / name)

    assert files("a") == files("b", chunk_size=100_004) != files("c", seed=1)


@pytest.mark.parametrize("dtype", [np.int64, ml_dtypes.int4])
def test_int4_values_are_saved_packed(tmp_path, dtype):
    np.save(tmp_path / "a.npy", np.int8([[1]]))
    np.save(tmp_path / "b.npy", np.array([[1, -2, -8, 7]], dtype))
    golden.w4a8(tmp_path / "out", m=1, n=4, k=1, inputs=tmp_path)
    assert (tmp_path / "out/data/inputB.dat").read_bytes() == b"\xe1\x78"
    assert np.fromfile(tmp_path / "out/data/expected.dat", "f4").tolist() == [1.5, -3, -12, 10.5]


@pytest.fixture
def own(tmp_path):
    """The user's x, p1 and p2, each saved in another way."""
    folder = tmp_path / "my 数据"
    folder.mkdir()
    x, p1, p2 = (
        np.random.default_rng(i).normal(size=shape).astype(ml_dtypes.bfloat16)
        for i, shape in enumerate([(4, 16, 16), (16, 16), (16, 16)])
    )
    np.save(folder / "x.npy", x)
    np.save(folder / "p1.npy", np.asfortranarray(p1.astype(">f4")))
    p2.tofile(folder / "bfloat16_input_kronecker_p2_flat_quant.bin")
    return folder, (x, p1, p2)


def test_npy_and_raw_files_of_the_user(tmp_path, own):
    folder, arrays = own
    manifest = golden.flat_quant(tmp_path / "out", dtype="bf16", inputs=folder)
    for name, array in zip(("input_x", "_p1", "_p2"), arrays, strict=True):
        assert load(tmp_path / "out", manifest, name).tobytes() == array.tobytes()
    assert f"--inputs '{folder}'" in manifest.command


def test_the_users_file_in_the_output_folder_is_never_replaced(own):
    folder, _ = own
    before = contents(folder)
    for _ in range(2):
        golden.flat_quant(folder, dtype="bf16", inputs=folder)
    with pytest.raises(ValueError, match=r"p2_flat_quant\.bin is in the way"):
        golden.flat_quant(folder, shape=(4, 16, 16), dtype="bf16")
    golden.philox(folder)
    assert before.items() <= contents(folder).items()


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda f: (f / "p1.npy").unlink(), "p1 is missing.*looked for p1.npy"),
        (lambda f: (f / "p2.bin").write_bytes(bytes(500)), "500 bytes, expected 512"),
        (lambda f: np.save(f / "p1.npy", np.zeros((8, 32))), r"shape \[8, 32\], expected"),
        (lambda f: np.save(f / "p1.npy", np.full((16, 16), 0.1)), "0.1, which bfloat16 cannot"),
        (lambda f: (f / "p1.npy").write_bytes((f / "p1.npy").read_bytes()[:-9]), "not a complete"),
        (lambda f: (f / "p1.npy").write_bytes(b""), "not a complete"),
        (lambda f: np.save(f / "p1.npy", np.array([None])), "not a complete"),
    ],
)
def test_bad_files_are_named_and_nothing_is_written(tmp_path, own, spoil, message):
    spoil(own[0])
    with pytest.raises(ValueError, match=message):
        golden.flat_quant(tmp_path / "out", dtype="bf16", inputs=own[0])
    assert not contents(tmp_path / "out")
