import numpy as np
import pytest

from jaxcube import pack_scale, unpack_scale


def test_known_words():
    assert pack_scale(0.1, [-3, 0]).tolist() == [0x7FA03DCCC000, 0x40003DCCC000]
    assert unpack_scale(0x7FA03DCCC000) == (0.0999755859375, -3)


def test_every_offset_comes_back_rounded_and_clipped():
    offsets = np.arange(-300, 300, 0.5)
    scales, restored = unpack_scale(pack_scale(-1.5, offsets))
    assert (scales == -1.5).all()
    np.testing.assert_array_equal(restored, np.clip(np.rint(offsets), -256, 255))


@pytest.mark.parametrize("scale", [np.nan, np.inf, 1e-40, 1e39])
def test_scales_that_the_chip_cannot_take(scale):
    with pytest.raises(ValueError, match="scale must be zero or a normal float32"):
        pack_scale(scale)


def test_words_that_cannot_be_read():
    with pytest.raises(ValueError, match="bit 36"):
        unpack_scale(1 << 36)
    with pytest.raises(TypeError, match="float64"):
        unpack_scale(0.1)


def test_words_that_were_cut_to_32_bits_are_refused():
    with pytest.raises(TypeError, match="64-bit integers, got uint32"):
        unpack_scale(pack_scale([0.5], -3).astype("uint32"))
