import numpy as np
import pytest
from randomgen import Philox

from jaxcube import golden
from tests.golden.files import contents, load


def stream(key, counter, count):
    oracle = Philox(key=key, counter=(counter - 1) % 2**128, number=4, width=32)
    return oracle.random_raw(count).astype(np.uint32)


def test_equals_upstreams_file(run_upstream, tmp_path):
    golden.philox(tmp_path / "ours", rows=32, columns=32, stride=32)
    theirs = contents(run_upstream("001"))["output/golden.bin"]
    assert contents(tmp_path / "ours")["output/golden.bin"] == theirs


def test_documented_values_and_guard(tmp_path):
    golden.philox(tmp_path)
    values = np.fromfile(tmp_path / "output/golden.bin", np.float32)
    assert values[[0, 1, 1023]].tolist() == np.float32([0.31179297, 0.8263413, 0.96700084]).tolist()
    assert values[1024:].tobytes() == bytes(4 * 256)


@pytest.mark.parametrize("chunk_size", [64, 512], ids=["parts of rows", "several rows"])
def test_strided_rows_carry_through_the_counter(tmp_path, chunk_size):
    options = {"key": "7,0x10", "counter": 2**128 - 30, "dtype": "u32", "chunk_size": chunk_size}
    manifest = golden.philox(tmp_path, rows=5, columns=44, stride=52, **options)
    expected = stream(7 + (16 << 32), 2**128 - 30, 5 * 52).reshape(5, 52)[:, :44]
    np.testing.assert_array_equal(load(tmp_path, manifest, "golden"), expected)


def test_a_count_past_the_limit_of_one_launch(tmp_path):
    golden.philox(tmp_path, count=140_001, dtype="int32", guard=0, chunk_size=300_000)
    assert (tmp_path / "output/golden.bin").read_bytes() == stream(0, 0, 140_001).tobytes()


def test_rows_far_apart_in_the_stream(tmp_path):
    manifest = golden.philox(tmp_path, rows=9, columns=4, stride=4 * 10**9, dtype="uint32")
    expected = [stream(0, row * 10**9, 4) for row in range(9)]
    np.testing.assert_array_equal(load(tmp_path, manifest, "golden"), expected)


def test_seven_rounds(tmp_path):
    manifest = golden.philox(tmp_path, count=2, rounds=7, dtype="uint32")
    assert load(tmp_path, manifest, "golden").tolist() == [0x5F6FB709, 0x0D893F64]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"columns": 30}, "multiples of 4"),
        ({"stride": 16}, "stride must be"),
        ({"count": 8, "rows": 2}, "not both"),
        ({"key": "1,2,3"}, "key must be one integer or 2"),
        ({"rounds": 8}, "7 or 10"),
        ({"soc": "910B2"}, "950"),
    ],
)
def test_refusals_write_nothing(tmp_path, options, message):
    with pytest.raises(ValueError, match=message):
        golden.philox(tmp_path / "out", **options)
    assert not (tmp_path / "out").exists()
