"""The command line in a process of its own."""

import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]


def start(*arguments, **options):
    """A new Python process, with one CPU device."""
    environment = {"PYTHONPATH": str(ROOT), "JAX_PLATFORMS": "cpu", "TERM": "xterm"}
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True} | options
    command = [sys.executable, *map(str, arguments)]
    return subprocess.Popen(command, env=os.environ | environment, **options)


def finish(process):
    try:
        return *process.communicate(timeout=60), process.returncode
    finally:
        process.kill()
