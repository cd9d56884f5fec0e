import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from jaxcube.golden.comparing.diagnosis._evidence import Evidence
from jaxcube.golden.files._storage import Layout, RawFile
from tests.golden.files import packed


@given(st.integers(1, 5), st.integers(1, 9), st.data())
def test_any_span_of_packed_rows_leaves_out_the_padding(tmp_path, rows, width, data):
    codes = np.random.default_rng(width).integers(-8, 8, (rows, width))
    packed(np.pad(codes, ((0, 0), (0, width % 2)), constant_values=5)).tofile(tmp_path / "f")
    start = data.draw(st.integers(0, codes.size - 1))
    stop = data.draw(st.integers(start + 1, codes.size))
    file = RawFile(tmp_path / "f", Layout(np.dtype(ml_dtypes.int4), (rows, width)))
    assert file.elements(start, stop).tolist() == codes.reshape(-1)[start:stop].tolist()
    assert file.take(np.array([stop - 1, start])).tolist() == codes.flat[[stop - 1, start]].tolist()


@pytest.mark.parametrize("shape", [(70, 5000), (3, 300_000)])
def test_a_block_of_narrow_or_of_wide_rows(tmp_path, shape):
    values = np.random.default_rng(0).integers(0, 256, shape, np.uint8)
    values.tofile(tmp_path / "f")
    file = RawFile(tmp_path / "f", Layout(values.dtype, shape))
    assert file.take(np.array([values.size - 1, 9])).tolist() == [values[-1, -1], values[0, 9]]
    assert (file.read_block(range(1, shape[0]), range(7, 40)) == values[1:, 7:40]).all()


def test_nothing_wraps_past_2_to_the_32(tmp_path):
    layout = Layout(np.dtype(ml_dtypes.int4), (2**17 + 1, 2**16 - 1))
    file, last = RawFile(tmp_path / "sparse", layout), np.array([layout.size - 1])
    file.path.touch()
    file.write_block(2**17, 2**15 - 2, np.uint8([[0x21, 0x53]]))
    assert file.path.stat().st_size == layout.nbytes > 2**32
    assert file.take(last - [2, 1, 0]).tolist() == [1, 2, 3]
    assert file.elements(layout.size - 3, layout.size).tolist() == [1, 2, 3]
    assert layout.coordinate(layout.size - 1) == (2**17, 2**16 - 2)
    evidence = Evidence(layout, (256, 256), None, 1)
    evidence.add(last)
    assert np.argwhere(evidence.tiles.counts).tolist() == [[512, 255]]
