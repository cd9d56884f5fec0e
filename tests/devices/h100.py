"""Compile for an H100 with no card at hand, and read what the compilers made."""

import functools
import importlib.util
import os
import re
import shutil
import tempfile
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import jax
import numpy as np
import pytest
from jax.experimental import topologies
from jax.sharding import Mesh, NamedSharding, PartitionSpec

# The card's figures are from openxla/xla, xla/backends/gpu/target_config/specs/h100_sxm.txtpb.
_H100 = """
platform_name: "CUDA"
device_description_str: "NVIDIA H100 80GB HBM3"
gpu_device_info {
  cuda_compute_capability { major: 9 feature_extension: ACCELERATED_FEATURES }
  core_count: 132
  fpus_per_core: 128
  clock_rate_ghz: 1.98
  threads_per_warp: 32
  threads_per_block_limit: 1024
  threads_per_core_limit: 2048
  registers_per_block_limit: 65536
  registers_per_core_limit: 65536
  shared_memory_per_block: 49152
  shared_memory_per_block_optin: 232448
  shared_memory_per_core: 233472
  block_dim_limit_x: 2147483647
  block_dim_limit_y: 65535
  block_dim_limit_z: 65535
  l2_cache_size: 52428800
  memory_bandwidth: 3352320000000
  device_memory_size: 84942979072
}
"""

APPROXIMATE_DIVISION = re.compile(r"\b(div\.(full|approx)|rcp\.approx)")


class Compiled(NamedTuple):
    hlo: str
    ptx: str
    ptxas_report: str  # of Mosaic kernels only

    def count(self, *operations):
        """How many instructions of the program itself, outside its fusions, are of these kinds."""
        entry = self.hlo[self.hlo.index("\nENTRY") :]
        return len(re.findall(rf" (?:{'|'.join(operations)})\(", entry))


def tokens(count, m, n, dtype):
    """FlatQuant's arguments."""
    return ((count, m, n), dtype), ((m, m), dtype), ((n, n), dtype)


def compile_for_h100(function, *arguments):
    """`function`, for arguments given as (shape, dtype). Skips the test if the tools are absent."""
    dumps = {"MOSAIC_GPU_DUMP_PTX": "1", "MOSAIC_GPU_DUMP_PTXAS": "1"}
    with (
        tempfile.TemporaryDirectory() as folder,
        mock.patch.dict(os.environ, toolkit() | dumps, MOSAIC_GPU_DUMP_TO=folder),
    ):
        card = NamedSharding(Mesh(np.array(_topology().devices), ("card",)), PartitionSpec())
        specs = [jax.ShapeDtypeStruct(shape, dtype, sharding=card) for shape, dtype in arguments]
        options = {"xla_dump_to": folder, "xla_dump_emitter_re": "ptx"}
        compiled = jax.jit(function).lower(*specs).compile(options)
        ptx, report = (
            "".join(path.read_text() for path in Path(folder).glob(pattern))
            for pattern in ("*.ptx", "*ptxas")
        )
    return Compiled(compiled.as_text(), ptx, report)


def toolkit():
    """The environment that points the compilers at the wheel nvidia-cuda-nvcc, if it is there."""
    nvidia = importlib.util.find_spec("nvidia")
    for package in nvidia.submodule_search_locations if nvidia else ():
        if (root := Path(package, "cu13")).joinpath("bin/ptxas").exists():
            path = os.pathsep.join([str(root / "bin"), os.environ["PATH"]])
            return {"CUDA_HOME": str(root), "PATH": path}
    return {}


@functools.cache
def _topology():
    if not importlib.util.find_spec("jax_cuda13_plugin"):
        pytest.skip("compiling for an H100 needs jax-cuda13-plugin")
    if not shutil.which("ptxas"):
        pytest.skip("compiling for an H100 needs ptxas, as in nvidia-cuda-nvcc")
    return topologies.get_topology_desc(platform="cuda", target_config=_H100, topology="1x1x1")
