import contextlib
import errno
import fcntl
import itertools
import json
import os
import resource
import shutil
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from jaxcube.core import files

OLD = {"index": "old index", "a": "old a", "sub/b": "old b", "gone": "old gone"}


def tree(folder):
    paths = (path for path in folder.rglob("*") if path.is_file())
    return {path.relative_to(folder).as_posix(): path.read_text() for path in paths}


def fill(folder, texts):
    for name, text in texts.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    return folder


def mode(path):
    return path.stat().st_mode & 0o777


def write_one(folder, text="new", meanwhile=lambda draft: None):
    with files.replacing(folder / "a") as draft:
        draft.write_text(text)
        meanwhile(draft)


def write_set(folder, text="new", meanwhile=lambda draft: None, obsolete=("gone",)):
    with files.staging(folder):
        for name in ("a", "sub/b", "index"):
            files.staged(folder, name).write_text(text)
        meanwhile(files.staged(folder, "a"))
        files.publish(folder, ["a", "sub/b"], obsolete, "index")


both = pytest.mark.parametrize("write", [write_one, write_set])


@pytest.fixture
def folder(tmp_path):
    usual = os.umask(0o022)
    yield fill(tmp_path / "folder", OLD)
    os.umask(usual)


@both
@pytest.mark.parametrize("kept", [0o600, 0o640, 0o666, 0o755])
def test_a_replaced_file_keeps_its_mode_and_is_private_meanwhile(folder, write, kept):
    (folder / "a").chmod(kept)
    seen = []
    write(folder, meanwhile=lambda draft: seen.append(mode(draft.parent)))
    assert (seen, mode(folder / "a"), tree(folder)["a"]) == ([0o700], kept, "new")


@both
@pytest.mark.skipif(os.geteuid() != 0, reason="only root can give a file away")
def test_a_replaced_file_keeps_its_owner(folder, write):
    os.chown(folder / "a", 1234, 5678)
    write(folder)
    assert ((folder / "a").stat().st_uid, (folder / "a").stat().st_gid) == (1234, 5678)


@both
def test_a_new_file_gets_the_usual_mode(folder, write):
    (folder / "a").unlink()
    write(folder)
    assert mode(folder / "a") == 0o644


@pytest.mark.parametrize(("old", "given"), [(None, 0o600), (0o644, 0o600), (0o600, 0o664)])
def test_the_stricter_of_the_old_and_the_given_mode_holds(folder, old, given):
    (folder / "a").chmod(old) if old else (folder / "a").unlink()
    write_set(folder, meanwhile=lambda draft: draft.chmod(given))
    assert mode(folder / "a") == 0o600


@pytest.mark.parametrize(("write", "name"), [(write_one, "a"), *((write_set, n) for n in OLD)])
def test_a_write_protected_file_is_refused(folder, write, name):
    (folder / name).chmod(0o444)
    with pytest.raises(PermissionError, match=f"write-protected.*{name}"):
        write(folder)
    assert tree(folder) == OLD


@both
def test_a_folder_in_the_way_is_kept(folder, write):
    (folder / "a").unlink()
    before = tree(fill(folder, {"a/mine": "mine"}))
    with pytest.raises(IsADirectoryError):
        write(folder)
    assert tree(folder) == before


@pytest.mark.parametrize("exists", [True, False])
def test_a_named_link_is_written_through(folder, tmp_path, exists):
    target = tmp_path / "target"
    (folder / "a").rename(target) if exists else (folder / "a").unlink()
    (folder / "a").symlink_to(target)
    write_one(folder)
    assert (folder / "a").is_symlink() and target.read_text() == "new"


def test_links_in_a_set_change_nothing_elsewhere(folder, tmp_path):
    elsewhere = fill(tmp_path / "elsewhere", OLD)
    for name in ("a", "gone"):
        (folder / name).unlink()
        (folder / name).symlink_to(elsewhere / name)
    (folder / "linked").symlink_to(elsewhere)
    write_set(folder, obsolete=["gone", "linked/index"])
    assert tree(elsewhere) == OLD
    assert (folder / "a").read_text() == "new" and not (folder / "gone").is_symlink()


def test_a_link_under_a_staging_name_is_not_followed(folder, tmp_path):
    elsewhere = fill(tmp_path / "elsewhere", OLD)
    for name in (files.STAGING, ".0123456789abcdef.partial"):
        (folder / name).symlink_to(elsewhere)
    write_one(folder)
    with pytest.raises(ValueError, match="is a link"):
        write_set(folder)
    assert tree(elsewhere) == OLD


@both
def test_a_full_disk_loses_nothing_and_leaves_nothing(folder, write):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    with pytest.raises(OSError, match="too large") as failure:
        resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))
        try:
            write(folder, "x" * 2000)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert str(folder) in str(failure.value) and "partial" not in str(failure.value)
    assert tree(folder) == OLD and not list(folder.glob(".*"))


KILLED = """
import os, pathlib, runpy, signal, sys
module, folder = runpy.run_path(sys.argv[1]), pathlib.Path(sys.argv[2])
with module["replacing"](folder / "a") as draft, module["staging"](folder):
    for path in (draft, draft.with_name(".tmp"), module["staged"](folder, "a")):
        path.write_text("half")
    os.kill(os.getpid(), signal.SIGKILL)
"""


def test_the_next_writer_clears_what_killed_runs_left(folder):
    for _ in range(3):
        killed = subprocess.run([sys.executable, "-c", KILLED, files.__file__, folder])
        assert killed.returncode == -signal.SIGKILL
        assert list(tree(folder).values()).count("half") == 3
    (folder / ".0123456789abcdef.partial").write_text("left by version 0.1.0")
    (folder / ".mine.partial").write_text("mine")
    write_one(folder)
    write_set(folder)
    assert [path.name for path in folder.glob(".*")] == [".mine.partial"]


@pytest.mark.parametrize("has_locks", [True, False])
def test_a_writer_that_is_still_running_is_left_alone(folder, monkeypatch, has_locks):
    def unsupported(*_):
        raise OSError(errno.ENOLCK, "No locks available")

    if not has_locks:
        monkeypatch.setattr(fcntl, "flock", unsupported)
    write_one(folder, "slow", meanwhile=lambda draft: write_one(folder, "quick"))
    assert tree(folder) == OLD | {"a": "slow"} and not list(folder.glob(".*"))


def test_two_sets_cannot_share_a_folder(folder):
    def second(draft):
        with pytest.raises(OSError, match=f"another run is writing to {folder}"):
            write_set(folder, "second")

    write_set(folder, "first", meanwhile=second)
    assert set(tree(folder).values()) == {"first"}


@both
def test_racing_threads_leave_one_whole_result(tmp_path, write):
    def attempt(number):
        with contextlib.suppress(*[BlockingIOError] * (write is write_set)):
            write(tmp_path, str(number))

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(attempt, range(200)))
    assert len(set(tree(tmp_path).values())) == 1 and not list(tmp_path.glob(".*"))


def snapshots_before_each_rename(folder, action, monkeypatch):
    """What a kill at each of those moments would leave."""
    rename, numbers, found = os.replace, itertools.count(), []

    def copy_then_rename(source, target):
        found.append(Path(shutil.copytree(folder, f"{folder}-{next(numbers)}")))
        rename(source, target)

    with monkeypatch.context() as patch:
        patch.setattr(os, "replace", copy_then_rename)
        action(folder)
    return found


def test_a_kill_during_the_renames_or_during_their_undoing_is_undone(folder, monkeypatch):
    snapshots = snapshots_before_each_rename(folder, write_set, monkeypatch)
    assert len(snapshots) == 7
    assert not any((snapshot / "index").exists() for snapshot in snapshots[1:])
    for snapshot in snapshots:
        for again in snapshots_before_each_rename(snapshot, files.recover, monkeypatch):
            files.recover(again)
            assert tree(again) == OLD
        assert tree(snapshot) == OLD


@pytest.mark.parametrize("finished", [False, True])
def test_a_journal_of_the_first_release_recovers(tmp_path, finished):
    left = {
        "journal": json.dumps([["input/x.bin"], ["input/y.bin"]]),
        "lock": "",
        **dict.fromkeys(["manifest.json.old", "input-x.bin.old", "input-y.bin.old"], "old"),
    }
    fill(tmp_path / ".jaxcube-partial", left)
    manifest = "manifest.json" if finished else ".jaxcube-partial/manifest.json.new"
    files.recover(fill(tmp_path, {"input/x.bin": "new", manifest: "new"}))
    names = ["manifest.json", "input/x.bin"] + ["input/y.bin"] * (not finished)
    assert tree(tmp_path) == dict.fromkeys(names, "new" if finished else "old")


@pytest.mark.parametrize("journal", ['[["../mine"], [], "index"]', "[[", "3"])
def test_a_damaged_journal_moves_nothing(folder, tmp_path, journal):
    fill(folder / files.STAGING, {"journal": journal, "index.new": "", "a.old": "older"})
    before = tree(fill(tmp_path, {"mine": "mine"}))
    with pytest.raises(ValueError, match="journal is damaged"):
        files.recover(folder)
    assert tree(tmp_path) == before
