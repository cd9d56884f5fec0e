import pytest

from jaxcube.devices import Ascend, Xla
from tests.devices.fused import fused_device

FLAT_QUANT_DEVICES = {
    "xla": Xla,
    "910b2": lambda: Ascend("910B2"),
    "950": lambda: Ascend("950"),
    "like-910b2": lambda: Xla(like=Ascend("910B2")),
    "hopper": fused_device,
}


@pytest.fixture(params=FLAT_QUANT_DEVICES)
def device(request):
    """Every device that has `flat_quant`."""
    return FLAT_QUANT_DEVICES[request.param]()
