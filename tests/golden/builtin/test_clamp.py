import numpy as np
import pytest

from jaxcube import golden
from tests.golden.files import contents, load

NAMES = ("src.bin", "src_min", "src_max", "golden")


def test_upstreams_inputs_give_upstreams_files(run_upstream, tmp_path):
    theirs = run_upstream("003")
    golden.clamp(tmp_path / "ours", inputs=theirs)
    ours, expected = contents(tmp_path / "ours"), contents(theirs)
    del ours["manifest.json"], expected["script.py"]
    assert ours == expected


@pytest.mark.parametrize(
    ("mode", "dtype"), [(1, "int64"), (2, "bfloat16"), (3, "uint8"), (4, "float32")]
)
def test_modes_and_the_zero_tail(tmp_path, mode, dtype):
    options = {"mode": mode, "dtype": dtype, "data": "edge", "chunk_size": 600}
    manifest = golden.clamp(tmp_path, count=141, data_size=160, **options)
    x, low, high, result = (load(tmp_path, manifest, name).tolist() for name in NAMES)
    low, high = low if mode < 3 else low[:1] * 160, high if mode % 2 else high[:1] * 160
    triples = list(zip(x, low, high, strict=True))[:141]
    expected = [np.nan if np.isnan(t).any() else min(max(*t[:2]), t[2]) for t in triples]
    np.testing.assert_array_equal(result, expected + [0] * 19)
    assert load(tmp_path, manifest, "tiling").tolist() == [141, 160, mode]


def test_edge_data_has_every_special_value(tmp_path):
    manifest = golden.clamp(tmp_path, data="edge")
    x, low, high, result = (load(tmp_path, manifest, name) for name in NAMES)
    wanted = {0x7FC00000, 0xFFC00000, 0x7F800000, 0xFF800000, 0, 0x80000000, 1, 0x007FFFFF}
    for values in (x, low, high):
        assert wanted <= set(values.view(np.uint32).tolist())
    assert low[0] in x and high[0] in x and low[0] < high[0]
    assert manifest.file("output/golden.bin").non_finite == np.isnan(result).sum() > 0


def test_sizes_and_mode_come_from_the_users_tiling_file(tmp_path):
    first = golden.clamp(tmp_path / "a", count=100, data_size=128, mode=1, range="-5,5")
    second = golden.clamp(tmp_path / "b", inputs=tmp_path / "a")
    assert second.files == first.files
    assert np.abs(load(tmp_path / "a", first, "src.bin")).max() <= 5
    with pytest.raises(ValueError, match="says data_size 128, not 256"):
        golden.clamp(tmp_path / "c", inputs=tmp_path / "a", dtype="half")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"mode": 5}, "mode must be"),
        ({"count": 9, "data_size": 8}, "count must be from 0 to 8"),
        ({"dtype": "uint8", "range": (-1, 5)}, "range must be values of uint8"),
        ({"data": "special"}, "random, exact, edge"),
    ],
)
def test_refusals(tmp_path, options, message):
    with pytest.raises(ValueError, match=message):
        golden.clamp(tmp_path, **options)
