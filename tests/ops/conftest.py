import pytest

from jaxcube.devices import Ascend, Xla

FLAT_QUANT_DEVICES = {
    "xla": Xla(),
    "910b2": Ascend("910B2"),
    "950": Ascend("950"),
    "like-910b2": Xla(like=Ascend("910B2")),
}


@pytest.fixture(params=FLAT_QUANT_DEVICES)
def device(request):
    """Every device that has `flat_quant`."""
    return FLAT_QUANT_DEVICES[request.param]
