import json
import os
import pty
import runpy
import select
import shlex
import shutil
import signal
import socket
import sys
import time

import pytest
from typer.testing import CliRunner

from jaxcube import golden
from jaxcube.cli import app
from tests.golden.files import contents, run_perfect_kernel
from tests.golden.processes import ROOT, finish, start

SLOW_JOB = "philox --count 4000000 --chunk-size 64"  # a quarter of a million steps


def start_golden(job, folder, **options):
    return start("-m", "jaxcube", "golden", *job.split(), "-o", folder, **options)


def start_pair(job, folder):
    with socket.create_server(("127.0.0.1", 0)) as server:
        meeting = f"--coordinator 127.0.0.1:{server.getsockname()[1]} --num-processes 2"
    return [start_golden(f"{job} {meeting} --process-id {number}", folder) for number in (0, 1)]


@pytest.mark.parametrize(
    "job",
    [
        "flat-quant --shape 4x16x16 --dtype Half --soc ascend910b2 --group-list 1 --range -2,2",
        "w4a8 --m 9 --n 35 --k 57 --trans-b --seed 3",
        "matmul --m 8 --n 64 --k 16 --data edge",
        "philox --rows 32 --columns 32 --stride 32 --key 0x1,2 --counter 5",
        "clamp --count 128 --mode 4 --min-range -9,-1",
    ],
    ids=lambda job: job.split()[0],
)
def test_the_manifests_command_makes_the_same_files(tmp_path, job):
    folder = tmp_path / "my [bold]目录"
    result = CliRunner().invoke(app, ["golden", *job.split(), "-o", str(folder)])
    manifest = json.loads((folder / "manifest.json").read_text())
    assert result.exit_code == 0 and not result.stderr
    assert (
        "% non-finite" in result.stdout and f"compare {shlex.quote(str(folder))}" in result.stdout
    )
    assert all(output["path"] in result.stdout for output in manifest["outputs"])
    again = [*shlex.split(manifest["command"])[1:], "-o", str(tmp_path / "again"), "--json"]
    assert json.loads(CliRunner().invoke(app, again).stdout) == manifest
    assert contents(tmp_path / "again") == contents(folder)


def test_one_device_four_devices_and_two_processes_write_the_same(tmp_path):
    job = "flat-quant --shape 37,20,24 --group-list 30 --chunk-size 4000 --json"
    processes = [start_golden(job, tmp_path / "one"), *start_pair(job, tmp_path / "two")]
    CliRunner().invoke(app, ["golden", *job.split(), "-o", str(tmp_path / "four")])
    results = [finish(process) for process in processes]
    assert [status for _, _, status in results] == [0, 0, 0], results
    assert json.loads(results[1][0]) == json.loads(results[0][0]) and not results[2][0]
    assert contents(tmp_path / "one") == contents(tmp_path / "four") == contents(tmp_path / "two")


def test_when_one_process_fails_both_stop(tmp_path):
    results = [finish(process) for process in start_pair(f"philox --count {10**15}", tmp_path)]
    assert [status for _, _, status in results] == [2, 2], results
    assert "disk space" in results[0][1] and "process 0 failed" in results[1][1]


def wait_until_partly_written(folder):
    deadline = time.monotonic() + 60
    while not any(any(file.read_bytes()[:4096]) for file in folder.glob(".jaxcube-partial/*")):
        assert time.monotonic() < deadline
        time.sleep(0.02)


def test_a_kill_halfway_leaves_nothing_that_passes_and_destroys_nothing(tmp_path):
    fresh, used = tmp_path / "fresh", tmp_path / "used"
    run_perfect_kernel(used, golden.philox(used))
    before = contents(used)
    processes = {folder: start_golden(SLOW_JOB, folder) for folder in (fresh, used)}
    for folder, process in processes.items():
        try:
            wait_until_partly_written(folder)
        finally:
            process.kill()
        assert finish(process)[2] == -signal.SIGKILL
    assert not list(fresh.rglob("*.bin")) and not list(fresh.rglob("*.json"))
    assert CliRunner().invoke(app, ["compare", str(fresh)]).exit_code == 2
    assert before.items() <= contents(used).items() and golden.compare(used)
    golden.philox(used)  # which clears away the remains
    assert contents(used) == before


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM])
def test_a_terminal_shows_progress_and_a_stop_cleans_up(tmp_path, stop):
    screen, terminal = pty.openpty()
    process, shown = start_golden(SLOW_JOB, tmp_path / "case", stderr=terminal), b""
    while b"%" not in shown and select.select([screen], [], [], 60)[0]:
        shown += os.read(screen, 4096)
    process.send_signal(stop)
    assert finish(process)[2] == 128 + stop
    assert b"Writing" in shown and not list(tmp_path.iterdir())
    os.close(screen), os.close(terminal)


def test_the_drop_in_scripts(tmp_path, monkeypatch):
    def run(name, *arguments):
        monkeypatch.setattr(sys, "argv", [name, *arguments])
        with pytest.raises(SystemExit) as stopped:
            runpy.run_path(str(shutil.copy(ROOT / "examples" / name, tmp_path)))
        return stopped.value.code

    monkeypatch.chdir(tmp_path)
    groups = tmp_path / "float16_input_group_list_flat_quant.bin"
    assert run("gen_data.py", "(4, 16, 16)") != 0
    assert run("gen_data.py", "(4, 16, 16)", "(16, 16)", "(16, 16)", "(1)", "float16") == 0
    assert groups.read_bytes() == (1).to_bytes(8, "little")
    assert run("gen_data.py", "(4, 16, 16)", "(16, 16)", "(16, 16)", "(0)", "float16") == 0
    assert not groups.exists() and run("compare_data.py") == 1
    scales = "float16_{}_quant_scale_flat_quant.bin"
    shutil.copyfile(scales.format("golden"), scales.format("output"))
    monkeypatch.chdir(tmp_path.parent)
    assert run("compare_data.py") == 0
