"""Peak memory of `jaxcube golden` and `jaxcube compare`, which should not grow with the files.

python -m benchmarks.golden [GIB...]   needs twice GIB of disk
"""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.timing import print_row
from jaxcube.golden import Manifest

# A child's peak starts at its parent's, and this process holds JAX. So a small one measures.
MEASURE = """
import resource, subprocess, sys
status = subprocess.run(sys.argv[1:], stdout=subprocess.DEVNULL).returncode
print(status, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss // 1024)
"""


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
        for job in (f"flat-quant --shape {gib << 17},64,64", f"philox --count {gib << 28}"):
            with tempfile.TemporaryDirectory() as folder:
                written = peak_mib("golden", *job.split(), "-o", folder)
                for output in Manifest.read(folder).outputs:
                    result = shutil.copyfile(Path(folder, output.golden), Path(folder, output.path))
                passing = peak_mib("compare", folder)
                size = result.stat().st_size
                os.truncate(result, size - size // 16)  # a kernel that left the end unwritten
                os.truncate(result, size)
                print_row(job, gib, written, passing, peak_mib("compare", folder, status=1))


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
