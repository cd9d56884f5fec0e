import json
import os
import resource
import stat
import struct
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from jaxcube import tiling

# Version 0.1.0 wrote these files. Never write them afresh.
RELEASED = Path(__file__).with_name("released")


def test_files_round_trip(tmp_path):
    options = {"dtype": np.int8, "platform": "950", "b_format": tiling.CubeFormat.NZ}
    options["cores"] = np.int64(4)
    t = tiling.plan(64, 64, 64, **options)
    tiling.save(tmp_path / "t.bin", t, **options)
    tiling.save(tmp_path / "t.json", t, **options)
    assert (tmp_path / "t.bin").read_bytes() == t.to_bytes()
    assert tiling.load(tmp_path / "t.bin") == (t, {})
    chip = tiling.PlatformInfo.named("950")
    expected = {"dtype": "int8", "platform": chip, "b_format": "NZ", "cores": 4}
    assert tiling.load(tmp_path / "t.json") == (t, expected)

    (tmp_path / "bare.JSON").write_text(json.dumps(t.to_dict()), "utf-8-sig")
    assert tiling.load(tmp_path / "bare.JSON") == (t, {})


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("{", "not valid JSON: Expecting"),
        ("[1]", "expected fields such as"),
        ('{"format_version": 2, "tiling": {}}', "format_version is 2"),
        ('{"problem": {"bias": "no"}, "tiling": {}}', "bias must be True or False"),
        ('{"problem": {"platform": "a.ini"}, "tiling": {}}', "unknown chip 'a.ini'"),
        ('{"format_version": 1}', 'no "tiling"'),
        ('{"M": 1, "M": 2}', "'M' is given twice"),
        ("[" * 10**5, "recursion|overflow|Expecting"),
        (" " * 2**20 + "{}", "more than 1 MiB"),
    ],
    ids=range(9),
)
def test_bad_json(tmp_path, text, message):
    (tmp_path / "t.json").write_text(text)
    with pytest.raises(ValueError, match=f"t.json: .*({message})"):
        tiling.load(tmp_path / "t.json")


def test_format_1_opens_whole(tmp_path):
    path = RELEASED / "int8_nz.json"
    t, options = tiling.load(path)
    fields = json.loads(path.read_text())["tiling"]
    assert t.to_dict() == fields
    assert options == {
        **{"platform": tiling.PlatformInfo.named("910B3"), "shape": [96, 64, 256], "cores": 4},
        **{"dtype": "int8", "transpose_b": True, "b_format": "NZ"},
    }
    assert tiling.check(t, **options) == []
    (tmp_path / "t.bin").write_bytes(struct.pack("<50i", *fields.values()))
    assert tiling.load(tmp_path / "t.bin") == (t, {})


def test_a_released_file_that_is_now_illegal_opens_whole():
    t, options = tiling.load(RELEASED / "int8_breaks_a6.json")
    assert t.to_dict() == json.loads((RELEASED / "int8_breaks_a6.json").read_text())["tiling"]
    assert (t.base_n, t.step_n, options["dtype"], options["transpose_b"]) == (48, 2, "int8", True)
    assert tiling.load(RELEASED / "int8_breaks_a6.bin") == (t, {})
    assert [violation.rule for violation in tiling.check(t, **options)] == ["A6"]


def test_a_released_file_keeps_its_batch_and_a_chip_that_is_now_refused():
    path = RELEASED / "batch_on_910_55.json"
    t, options = tiling.load(path)
    assert tiling.as_document(t, **options) == json.loads(path.read_text())
    assert (t.batch_num, t.b_layout_info_b, options["platform"].family) == (2, 6, "910")


def test_whole_numbers_may_have_a_decimal_point(tmp_path):
    t = tiling.plan(64, 64, 64)
    fields = {name: float(value) for name, value in t.to_dict().items()}
    (tmp_path / "t.json").write_text(json.dumps(fields))
    assert tiling.load(tmp_path / "t.json") == (t, {})
    (tmp_path / "t.json").write_text(json.dumps(fields | {"baseM": 16.5}))
    with pytest.raises(ValueError, match=r"base_m must be an integer, got 16\.5"):
        tiling.load(tmp_path / "t.json")


def test_json_as_windows_saves_it(tmp_path):
    source, path = RELEASED / "int8_nz.json", tmp_path / "我的 切分.json"
    for encoding in ("utf-8-sig", "utf-16"):
        path.write_text(source.read_text(), encoding, newline="\r\n")
        assert tiling.load(path) == tiling.load(source)


@pytest.mark.parametrize("name", ["t.bin", "t.json"])
def test_a_full_disk_leaves_the_old_file(tmp_path, name):
    old, new = tiling.plan(64, 64, 64), tiling.plan(32, 32, 32)
    tiling.save(tmp_path / name, old)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    with pytest.raises(OSError, match=f"too large: .*{name}"):
        resource.setrlimit(resource.RLIMIT_FSIZE, (100, limits[1]))
        try:
            tiling.save(tmp_path / name, new)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert tiling.load(tmp_path / name)[0] == old
    assert os.listdir(tmp_path) == [name]


def test_a_link_a_private_file_and_a_pipe_stay_what_they_are(tmp_path):
    t, (file, link, pipe) = tiling.plan(64, 64, 64), (tmp_path / name for name in "flp")
    file.touch(0o600)
    link.symlink_to(file)
    tiling.save(link, t)
    assert (file.read_bytes(), stat.S_IMODE(file.stat().st_mode)) == (t.to_bytes(), 0o600)
    os.mkfifo(pipe)
    with open(os.open(pipe, os.O_RDONLY | os.O_NONBLOCK), "rb") as reader:
        tiling.save(pipe, t)
        assert reader.read() == t.to_bytes()


def test_threads_plan_and_share_a_file(tmp_path):
    sizes = range(64, 4096, 256)
    alone = [tiling.plan(size, 512, 512) for size in sizes]

    def plan_and_save(size):
        t = tiling.plan(size, 512, 512)
        tiling.save(tmp_path / "t.json", t)
        assert tiling.load(tmp_path / "t.json")[0] in alone  # never half a file
        return t

    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(plan_and_save, sizes)) == alone
