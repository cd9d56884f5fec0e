import enum

import numpy as np
import pytest

from jaxcube.core.arguments import one_of, parse_sizes

FULL_WIDTH = "\uff084\uff0c16\uff0c16\uff09"


@pytest.mark.parametrize(
    "typed",
    [
        *("4,16,16", "4x16x16", "(4, 16, 16)", "[4 16 16]", "'(4,16,16,)'", " 4 X 16 * 16"),
        *(FULL_WIDTH, [4, 16, 16], np.array([4, 16, 16])),
    ],
)
def test_sizes_are_read_as_people_type_them(typed):
    assert parse_sizes("shape", typed) == (4, 16, 16)


@pytest.mark.parametrize(
    "typed", ["", "4,,16", "4,-1", "0x16", "4.5,2", "4x", "1,024 512", "4,096", "1,280x512"]
)
def test_doubtful_sizes_are_refused_and_quoted(typed):
    with pytest.raises(ValueError, match=f"shape.*'{typed}'"):
        parse_sizes("shape", typed)


def test_a_choice_may_be_spelled_loosely_or_be_an_enum():
    member = enum.Enum("Format", ["ND_ALIGN"]).ND_ALIGN
    assert {one_of("f", v, ["NZ", "ND_ALIGN"]) for v in (" nd-align", member)} == {"ND_ALIGN"}
    with pytest.raises(ValueError, match="f must be one of NZ, ND; got 'ZZ'"):
        one_of("f", "ZZ", ["NZ", "ND"])
