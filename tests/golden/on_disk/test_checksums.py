import hashlib
from pathlib import Path

from jaxcube.golden.files._checksums import checksums


def test_leaving_abandons_a_file_that_never_ends(tmp_path):
    raw = bytes(range(251)) * 3000
    (tmp_path / "file").write_bytes(raw)
    with checksums() as start:
        endless = start(Path("/dev/zero"))
        assert start(tmp_path / "file").result() == hashlib.sha256(raw).hexdigest()
    assert endless.result() == ""
