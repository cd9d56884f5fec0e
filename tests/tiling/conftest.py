import pytest

INI = """\
# 平台
[version]
SoC_version=Ascend910B3
Short_SoC_version=Ascend910B
[SoCInfo]
ai_core_cnt=20
cube_core_cnt=20
vector_core_cnt=40
core_type_list=CubeCore,VectorCore
memory_size=
l2_size=201326592
[AICoreSpec]
cube_freq=1800
l0_a_size=65536
l0_b_size=65536
l0_c_size=131072
l1_size = 524288  # bytes
ub_size=196608
bt_size=1024
[AICoreMemoryRates]
l1_to_l0_a_rate=512
ddr_rate=32
"""


@pytest.fixture(scope="session")
def ini_text():
    """The keys that we read of a 910B3's file."""
    return INI
