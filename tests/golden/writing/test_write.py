import itertools
import os
import resource
import shlex
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest

from jaxcube import golden
from jaxcube.core.files import STAGING
from jaxcube.tiling import PlatformInfo
from tests.golden.files import contents, run_perfect_kernel
from tests.tiling.conftest import INI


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
    assert not (tmp_path / STAGING).exists()


@pytest.mark.parametrize("path", ["manifest.json", "input/input_src.bin"])
def test_the_users_file_in_the_way_needs_force(tmp_path, earlier, path):
    (tmp_path / path).write_text('{"name": "mine"}')
    before = contents(tmp_path)
    with pytest.raises(ValueError, match=f"{path} is in the way"):
        golden.clamp(tmp_path)
    assert contents(tmp_path) == before
    golden.clamp(tmp_path, force=True)
    assert contents(tmp_path) == earlier


def test_an_empty_golden_is_simply_made_again(tmp_path, earlier):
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


@pytest.mark.parametrize("midway", [False, True])
def test_a_full_disk_loses_nothing_and_leaves_nothing(tmp_path, earlier, midway):
    def fill_the_disk(*_):
        resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, usual[1]))

    usual = resource.getrlimit(resource.RLIMIT_FSIZE)
    for folder in (tmp_path, tmp_path / "new/case"):
        try:
            midway or fill_the_disk()
            with pytest.raises(OSError, match=f"cannot write to {folder}: File too large"):
                golden.philox(folder, count=1 << 20, chunk_size=4096, progress=fill_the_disk)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, usual)
    assert contents(tmp_path) == earlier and golden.compare(tmp_path)
    assert {path.name for path in tmp_path.iterdir()} == {"input", "output", "manifest.json"}


@pytest.mark.parametrize("name", ["case", "case/output"])
def test_a_file_where_a_folder_must_be(tmp_path, name):
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).write_bytes(b"mine")
    with pytest.raises(ValueError, match=f"{name} is not a folder"):
        golden.clamp(tmp_path / "case", force=True)
    assert contents(tmp_path) == {name: b"mine"} and not (tmp_path / "case/input").exists()


def test_threads_write_and_compare_side_by_side(tmp_path):
    def write_and_compare(number):
        folder = tmp_path / f"案例 {number}"
        run_perfect_kernel(folder, golden.clamp(folder, seed=number % 2))
        assert golden.compare(folder)
        return contents(folder)

    with ThreadPoolExecutor(8) as pool:
        found = list(pool.map(write_and_compare, range(8)))
    assert found == found[:2] * 4 and found[0] != found[1]


def test_threads_that_race_for_one_folder_leave_one_whole_case(tmp_path):
    def write(seed):
        try:
            golden.clamp(tmp_path, seed=seed)
        except OSError as error:
            assert "is writing" in str(error)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(write, range(60)))
    run_perfect_kernel(tmp_path, golden.Manifest.read(tmp_path))
    assert golden.compare(tmp_path)


def test_a_chip_from_its_ini_file(tmp_path):
    ini = tmp_path / "my 芯片.INI"
    ini.write_text(INI)
    manifest = golden.flat_quant(tmp_path / "case", shape=(4, 16, 16), soc=ini)
    assert manifest.launch["block_dim"] == PlatformInfo.from_ini(ini).cube_cores != 24
    assert shlex.split(manifest.command)[-2:] == ["--soc", str(ini)]
