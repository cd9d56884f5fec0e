"""`jaxcube golden` and `jaxcube compare` as whole processes: time, and peak memory.

python -m benchmarks.golden peers [ROUNDS]    against scripts that work as upstream's do
python -m benchmarks.golden small [ROUNDS]    at the sizes of upstream's own tests
python -m benchmarks.golden memory [GIB...]   peak memory; needs twice GIB of disk
"""

import compileall
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.timing import print_row
from jaxcube.golden import Manifest

JAXCUBE = [sys.executable, "-m", "jaxcube"]
PEERS = [sys.executable, str(Path(__file__).with_name("golden_peers.py"))]
RACES = {
    "philox --rows 2048 --columns 2048": ["philox 2048 2048"],
    "flat-quant --shape 65536,64,64": ["flat_quant 65536 64 64"],
    "w4a8 --m 860 --n 4535 --k 5712": ["w4a8 860 4535 5712", "w4a8_numpy 860 4535 5712"],
}
SMALL = [
    *(
        f"flat-quant --shape {s}"
        for s in ("1,128,128", "4,16,16", "1,160,128", "1,256,256", "2,1,16")
    ),
    "flat-quant --shape 16,16,16 --group-list 1",
    "philox --rows 32 --columns 32 --stride 32",
    "clamp --count 128 --mode 4",
    "w4a8 --m 860 --n 4535 --k 5712",
    "matmul --m 256 --n 256 --k 256",
]


def run(command: list[str], folder: str, status: int = 0) -> tuple[float, float]:
    """Seconds and peak resident MiB of one process."""
    paths = [str(Path(__file__).parents[1]), os.environ.get("PYTHONPATH")]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, paths))}
    start = time.perf_counter()
    process = subprocess.Popen(command, cwd=folder, env=environment, stdout=subprocess.DEVNULL)
    _, waited, usage = os.wait4(process.pid, 0)
    process.returncode = os.waitstatus_to_exitcode(waited)
    if process.returncode != status:
        raise subprocess.CalledProcessError(process.returncode, command)
    return time.perf_counter() - start, usage.ru_maxrss / 1024


def best(commands: list[list[str]], rounds: int) -> list[tuple[float, float]]:
    """The fastest run of each command. They take turns, each in an empty folder."""

    def once(command: list[str]) -> tuple[float, float]:
        with tempfile.TemporaryDirectory() as folder:
            return run(command, folder)

    turns = [[once(command) for command in commands] for _ in range(rounds)]
    return [min(runs) for runs in zip(*turns, strict=True)]


def peers(rounds: int = 2) -> None:
    print_row("golden", "s", "MiB", "Peer", "s", "MiB", "Ratio", header=True)
    for job, scripts in RACES.items():
        commands = [[*JAXCUBE, "golden", *job.split()], *(PEERS + each.split() for each in scripts)]
        ours, *others = best(commands, rounds)
        for script, theirs in zip(scripts, others, strict=True):
            print_row(job, *ours, script.split()[0], *theirs, theirs[0] / ours[0])


def small(rounds: int = 2) -> None:
    print_row("golden", "s", "MiB", header=True)
    for job in SMALL:
        print_row(job, *best([[*JAXCUBE, "golden", *job.split()]], rounds)[0])


def memory(*sizes: int) -> None:
    print_row("Case", "golden s", "MiB", "compare s", "MiB", "failing s", "MiB", header=True)
    for gib in sizes or (1, 10):
        for job in (f"flat-quant --shape {gib << 17},64,64", f"philox --count {gib << 28}"):
            with tempfile.TemporaryDirectory() as folder:
                written = run([*JAXCUBE, "golden", *job.split()], folder)
                for output in Manifest.read(folder).outputs:
                    shutil.copyfile(Path(folder, output.golden), Path(folder, output.path))
                passing = run([*JAXCUBE, "compare", "."], folder)
                result = Path(folder, output.path)
                size = result.stat().st_size
                os.truncate(result, size - size // 16)  # a kernel that left the end unwritten
                os.truncate(result, size)
                failing = run([*JAXCUBE, "compare", "."], folder, status=1)
                print_row(f"{job} ({gib} GiB)", *written, *passing, *failing)


if __name__ == "__main__":
    # Installing a package compiles it, and the peers' libraries have had that done.
    for package in ("jaxcube", "jaxcube/devices"):
        compileall.compile_dir(Path(__file__).parents[1] / package, quiet=1)
    part, *numbers = sys.argv[1:] or ["peers"]
    {"peers": peers, "small": small, "memory": memory}[part](*map(int, numbers))
