"""Peak memory of `jaxcube golden` and `jaxcube compare`, which should not grow with the files.

python -m benchmarks.golden [GIB...]   needs twice GIB of disk
python -m benchmarks.golden sweep      200 small FlatQuant cases, each of a new shape
"""

import os
import random
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from benchmarks.timing import print_row
from jaxcube import golden
from jaxcube.golden import In, Manifest, Out

# A child's peak starts at its parent's, and this process holds JAX. So a small one measures.
MEASURE = """
import resource, subprocess, sys
status = subprocess.run(sys.argv[1:], stdout=subprocess.DEVNULL).returncode
print(status, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss // 1024)
"""


@golden.op(
    inputs={
        "x": In("T H", "float16", range=(-4, 4)),
        "gamma": In("H", "half", range=(0.5, 1.5)),
    },
    outputs={"y": Out("T H", "int8", rule="codes"), "scale": Out("T", "float32", rtol=1e-3)},
    stream="T",
)
def rms_quant(x: np.ndarray, gamma: np.ndarray, *, eps: float = 1e-6) -> tuple[np.ndarray, ...]:
    x = x.astype(np.float32)
    y = x / np.sqrt((x * x).mean(-1, keepdims=True) + eps) * gamma
    scale = np.abs(y).max(-1) / 127
    return np.rint(y / scale[:, None]), scale


def peak_mib(*arguments: str, status: int = 0) -> int:
    command = [sys.executable, "-m", "jaxcube", *arguments]
    found, mib = map(
        int, subprocess.check_output([sys.executable, "-c", MEASURE, *command]).split()
    )
    if found != status:
        raise subprocess.CalledProcessError(found, command)
    return mib


def main(*sizes: int) -> None:
    print_row("Case", "GiB", "golden, MiB", "compare, MiB", "failing, MiB", header=True)
    for gib in sizes or (1, 10):
        for job in (
            f"flat-quant --shape {gib << 17},64,64",
            f"philox --count {gib << 28}",
            f"benchmarks/golden.py:rms_quant --set T={gib << 17} --set H=4096",
        ):
            with tempfile.TemporaryDirectory() as folder:
                written = peak_mib("golden", *job.split(), "-o", folder)
                for output in Manifest.read(folder).outputs:
                    result = shutil.copyfile(Path(folder, output.golden), Path(folder, output.path))
                passing = peak_mib("compare", folder)
                size = result.stat().st_size
                os.truncate(result, size - size // 16)  # a kernel that left the end unwritten
                os.truncate(result, size)
                print_row(job, gib, written, passing, peak_mib("compare", folder, status=1))


def sweep(count: int = 200) -> None:
    """One whole command, with up to 64 tokens of up to 128 by 128 in each case."""
    shapes = [(k, m, n) for k in range(1, 65) for m in range(1, 129) for n in range(2, 129, 2)]
    rows = ["x".join(map(str, shape)) for shape in random.Random(0).sample(shapes, count)]
    with tempfile.TemporaryDirectory() as folder:
        (cases := Path(folder, "cases.csv")).write_text("\n".join(["shape", *rows]))
        start = time.perf_counter()
        mib = peak_mib("golden", "flat-quant", "--cases", str(cases), "-o", f"{folder}/cases")
        print_row("Cases", "Seconds", "MiB", header=True)
        print_row(count, round(time.perf_counter() - start, 1), mib)


if __name__ == "__main__":
    sweep() if sys.argv[1:] == ["sweep"] else main(*map(int, sys.argv[1:]))
