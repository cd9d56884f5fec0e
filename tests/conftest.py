import importlib.util
import json
import os
from pathlib import Path

import jax
import pytest
from hypothesis import HealthCheck, settings

# With no card to find, the CUDA plugin fails to start, and then cannot compile for an H100 either.
_HAS_CARD = any(map(os.path.exists, ["/dev/nvidiactl", "/dev/dxg"]))
if importlib.util.find_spec("jax_cuda13_plugin") and not _HAS_CARD:
    jax.config.update("jax_platforms", os.environ.setdefault("JAX_PLATFORMS", "cpu"))

jax.config.update("jax_num_cpu_devices", 4)
jax.config.update("jax_numpy_dtype_promotion", "strict")
jax.config.update("jax_numpy_rank_promotion", "raise")

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    max_examples=25,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def shared():
    """Find a reference file, by glob, in the `shared` folder beside the checkout."""

    def find(pattern):
        for path in (Path(__file__).parents[2] / "shared").glob(pattern):
            return path
        pytest.skip(f"the reference file ../shared/{pattern} is absent")

    return find


@pytest.fixture(scope="session")
def shared_json(shared):
    return lambda name: json.loads(shared(f"data/{name}").read_text())
