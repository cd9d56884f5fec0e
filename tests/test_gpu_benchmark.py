import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


def without_a_gpu(*command):
    environment = os.environ | {"JAX_PLATFORMS": "cpu", "CUDA_VISIBLE_DEVICES": ""}
    environment["JAX_DISABLE_MOST_OPTIMIZATIONS"] = "1"  # nearly all the time goes in compiling
    return subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)


def test_at_toy_sizes_every_contender_agrees_or_is_reported_absent():
    done = without_a_gpu(sys.executable, "-m", "benchmarks.gpu", "--toy")
    assert done.returncode == 0, done.stderr
    rows = [line[2:-2].split(" | ") for line in done.stdout.splitlines()[4:]]
    assert {"copy", "flat_quant", "philox", "clamp", "matmul", "w4a8_matmul", "quant_matmul"} <= {
        row[0].split()[0] for row in rows
    }
    assert {"quantize", "fake_quantize"} <= {row[0].split()[0] for row in rows}
    assert {"jit(vmap(...))", "torch.compile", "Triton, 4 warps"} <= {row[1] for row in rows}
    for case, contender, *figures in rows:
        if figures[0] not in ("absent: no torch", "absent: no triton"):
            assert float(figures[0]) > 0
            assert float(figures[-1].strip("%") or 100) > 99.5, (case, contender)


@pytest.mark.skipif(not shutil.which("make"), reason="needs make")
def test_the_gpu_suite_fails_without_a_gpu():
    done = without_a_gpu("make", "-f", "gpu.mk", "test-gpu", f"PYTHON={sys.executable}")
    assert done.returncode != 0 and "JAX sees no GPU" in done.stderr
