"""The device that runs the fused kernel on this machine."""

import jax
import pytest

from jaxcube.devices import Hopper

CAN_INTERPRET = jax.__version_info__ >= (0, 12, 2)


def fused_device():
    """Compiled if there is a card for it, or else interpreted."""
    if Hopper().flat_quant_path((64, 64)).fused:
        return Hopper()
    if not CAN_INTERPRET:
        pytest.skip("interpreting the fused kernel needs jax 0.12.2")
    return Hopper(interpret=True)
