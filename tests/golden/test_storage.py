import ml_dtypes
import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from jaxcube.golden._storage import Layout, RawFile
from tests.golden.files import packed


@given(st.integers(1, 5), st.integers(1, 9), st.data())
def test_any_span_of_packed_rows_leaves_out_the_padding(tmp_path, rows, width, data):
    codes = np.random.default_rng(width).integers(-8, 8, (rows, width))
    packed(np.pad(codes, ((0, 0), (0, width % 2)), constant_values=5)).tofile(tmp_path / "f")
    start = data.draw(st.integers(0, codes.size - 1))
    stop = data.draw(st.integers(start + 1, codes.size))
    file = RawFile(tmp_path / "f", Layout(np.dtype(ml_dtypes.int4), (rows, width)))
    assert file.elements(start, stop).tolist() == codes.reshape(-1)[start:stop].tolist()
