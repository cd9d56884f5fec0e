import itertools
import os
import shutil

import pytest

from jaxcube import golden
from jaxcube.golden import _staging
from tests.golden.files import contents, run_perfect_kernel


@pytest.fixture
def earlier(tmp_path):
    """A complete run with the kernel's result and a file of the user's, and all their bytes."""
    run_perfect_kernel(tmp_path, golden.clamp(tmp_path))
    (tmp_path / "input/mine.bin").write_bytes(b"mine")
    return contents(tmp_path)


def test_a_later_run_removes_only_what_the_earlier_one_wrote(tmp_path, earlier):
    (tmp_path / "input/input_src.bin").write_bytes(b"edited")
    golden.philox(tmp_path)
    kept = {"input/mine.bin", "input/input_src.bin", "output/output.bin"}
    assert contents(tmp_path).keys() == kept | {"manifest.json", "output/golden.bin"}
    assert not (tmp_path / _staging.STAGING).exists()


@pytest.mark.parametrize("path", ["manifest.json", "input/input_src.bin"])
def test_the_users_file_in_the_way_needs_force(tmp_path, earlier, path):
    (tmp_path / path).write_text('{"name": "mine"}')
    before = contents(tmp_path)
    with pytest.raises(ValueError, match=f"{path} is in the way"):
        golden.clamp(tmp_path)
    assert contents(tmp_path) == before
    golden.clamp(tmp_path, force=True)
    assert contents(tmp_path) == earlier


def test_a_damaged_golden_is_simply_made_again(tmp_path, earlier):
    (tmp_path / "output/golden.bin").write_bytes(b"")
    golden.clamp(tmp_path)
    assert contents(tmp_path) == earlier


def test_free_space_is_checked_first(tmp_path, earlier):
    with pytest.raises(OSError, match=r"disk space.*need 4,000,000,000,001,024 bytes"):
        golden.philox(tmp_path, count=10**15)
    with pytest.raises(OSError, match="disk space"):
        golden.flat_quant(tmp_path, shape=(10**14, 2, 2))
    assert contents(tmp_path) == earlier


def test_an_interrupt_leaves_the_earlier_run(tmp_path, earlier):
    def interrupt(done, total):
        if done == total:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        golden.clamp(tmp_path, seed=1, progress=interrupt)
    assert contents(tmp_path) == earlier and golden.compare(tmp_path)


def test_a_kill_between_any_two_renames_is_undone(tmp_path, earlier, monkeypatch):
    """A copy of the folder before each rename is what a kill at that moment would leave."""
    rename, numbers, snapshots = os.replace, itertools.count(), []

    def copy_then_rename(source, target):
        snapshots.append(tmp_path.with_name(f"{tmp_path.name}-{next(numbers)}"))
        shutil.copytree(tmp_path, snapshots[-1])
        rename(source, target)

    with monkeypatch.context() as patch:
        patch.setattr(os, "replace", copy_then_rename)
        golden.philox(tmp_path)
    assert len(snapshots) == 8
    assert not any((snapshot / "manifest.json").exists() for snapshot in snapshots[1:])
    for snapshot in snapshots:
        assert golden.compare(snapshot) and contents(snapshot) == earlier


def test_two_runs_cannot_share_a_folder(tmp_path):
    def second_run(done, total):
        with pytest.raises(OSError, match=r"another .* is writing"):
            golden.philox(tmp_path)

    run_perfect_kernel(tmp_path, golden.philox(tmp_path, progress=second_run))
    assert golden.compare(tmp_path)


def test_a_manifest_cannot_name_files_outside_its_folder(tmp_path):
    folder = tmp_path / "case"
    golden.philox(folder)
    shutil.move(folder / "output/golden.bin", tmp_path / "golden.bin")
    manifest = folder / "manifest.json"
    manifest.write_text(manifest.read_text().replace("output/golden.bin", "../golden.bin"))
    with pytest.raises(ValueError, match="leaves the folder"):
        golden.compare(folder)
    golden.philox(folder, force=True)
    assert (tmp_path / "golden.bin").exists()
