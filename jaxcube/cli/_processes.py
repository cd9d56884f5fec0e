"""Several `jaxcube golden` processes meet, to share one job."""

import os

lazy import jax
lazy from jax.experimental.multihost_utils import sync_global_devices


def join(coordinator: str | None, count: int | None, number: int | None) -> None:
    if coordinator is None or count is None or number is None or not 0 <= number < count < 2**31:
        raise ValueError(
            "several processes need --coordinator, --num-processes and a --process-id below "
            f"that; got {coordinator}, {count} and {number}"
        )
    host, _, port = coordinator.rpartition(":")
    if not (host and port.isdecimal() and 0 < int(port) < 65536):
        raise ValueError(
            f"--coordinator must be HOST:PORT, as in 127.0.0.1:8476; got {coordinator}"
        )
    # JAX would otherwise listen on every interface, and ask cloud services about the cluster.
    jax.distributed.initialize(
        coordinator,
        count,
        number,
        cluster_detection_method="deactivate",
        coordinator_bind_address=coordinator,
    )
    # The first exchange makes the transport print a greeting, which would spoil --json.
    stdout = os.dup(1)
    os.dup2(2, 1)
    try:
        sync_global_devices("jaxcube golden")
    finally:
        os.dup2(stdout, 1)
        os.close(stdout)
