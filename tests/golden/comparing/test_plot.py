import numpy as np
import pytest

from jaxcube import golden


def test_a_plot_respects_a_link_a_private_file_and_write_protection(tmp_path):
    report = golden.compare(np.ones((4, 4), np.float32), np.eye(4, dtype=np.float32))
    file, link = tmp_path / "private", tmp_path / "map.svg"
    file.touch(0o600)
    link.symlink_to(file)
    golden.plot(report, link)
    assert link.is_symlink() and file.stat().st_mode & 0o777 == 0o600
    assert b"<svg" in (picture := file.read_bytes())
    file.chmod(0o400)
    with pytest.raises(PermissionError, match=r"write-protected.*map\.svg"):
        golden.plot(report, link)
    assert file.read_bytes() == picture and len(list(tmp_path.iterdir())) == 2
