import dataclasses
import struct

import numpy as np
import pytest

from jaxcube.tiling import CubeTiling

COUNTING = struct.pack("<50i", *range(-1, 49))


def test_bytes_round_trip_in_the_kernels_order():
    t = CubeTiling.from_bytes(COUNTING)
    assert (t.used_core_num, t.base_m, t.iterate_order, t.step_ka) == (-1, 7, 16, 25)
    assert (t.db_l0c, t.batch_num) == (31, 47)
    assert t.to_bytes() == COUNTING
    assert CubeTiling.from_bytes(np.frombuffer(COUNTING, "<i4")) == t


def test_field_names_are_the_vendors(shared_json):
    names = shared_json("vendor_tilings.json")["tiling_fields"]
    t = CubeTiling.from_bytes(COUNTING)
    assert t.to_dict() == dict(zip(names, range(-1, 49), strict=True))
    assert CubeTiling.from_dict(t.to_dict()) == CubeTiling.from_dict(dataclasses.asdict(t)) == t


def test_bad_records():
    t = CubeTiling.from_bytes(COUNTING)
    with pytest.raises(ValueError, match=r"200 bytes .* got 192"):
        CubeTiling.from_bytes(COUNTING[:192])
    with pytest.raises(ValueError, match="base_m must be from"):
        dataclasses.replace(t, base_m=2**31)
    with pytest.raises(TypeError, match="base_m must be an integer"):
        dataclasses.replace(t, base_m=16.0)
    with pytest.raises(ValueError, match="no field 'baseQ'"):
        CubeTiling.from_dict({"baseQ": 1})
    with pytest.raises(ValueError, match="lacks N, Ka"):
        CubeTiling.from_dict({"M": 1})
    with pytest.raises(ValueError, match="twice"):
        CubeTiling.from_dict(t.to_dict() | {"base_m": 16})
