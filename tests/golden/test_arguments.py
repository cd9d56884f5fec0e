import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jaxcube.golden._arguments import parse_bounds, parse_integers, parse_shape

FULL_WIDTH = "\uff084\uff0c16\uff0c16\uff09"


@pytest.mark.parametrize(
    "typed",
    ["4,16,16", "4x16x16", "(4, 16, 16)", "[4 16 16]", "'(4,16,16,)'", " 4 X 16 * 16", FULL_WIDTH],
)
def test_shapes_are_read_as_people_type_them(typed):
    assert parse_shape(typed) == (4, 16, 16)


def test_shapes_from_python():
    assert parse_shape(np.array([4, 16])) == parse_shape([4, 16]) == (4, 16)
    assert parse_shape(7) == (7,)


@pytest.mark.parametrize("typed", ["", "4,,16", "4,-1", "0x16", "4.5,2", "1,024 512", "four", "4x"])
def test_bad_shapes_are_quoted(typed):
    with pytest.raises(ValueError, match=f"shape must be positive sizes.*{typed}"):
        parse_shape(typed)


def test_words_and_bounds():
    assert parse_integers("key", "0xFF, 010") == (255, 10)
    assert parse_bounds("range", "(-1.5, 2e1)") == (-1.5, 20)
    for bad in ("2,1", "1", "0,inf", "nan,1"):
        with pytest.raises(ValueError, match="range must be two finite numbers"):
            parse_bounds("range", bad)


@settings(max_examples=200)
@given(st.text() | st.text("0123456789,xX* ()-_\uff0c\u00b2", max_size=30))
def test_any_text_is_a_shape_or_is_quoted(typed):
    try:
        sizes = parse_shape(typed)
    except ValueError as error:
        assert repr(typed) in str(error)
    else:
        assert sizes and all(type(size) is int and 1 <= size <= 2**62 for size in sizes)
