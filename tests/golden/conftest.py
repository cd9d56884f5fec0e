import runpy
import shutil
import sys
import types

import pytest


@pytest.fixture
def run_upstream(shared, tmp_path, monkeypatch):
    """Run one of upstream's scripts in a folder of its own, and return that folder."""

    def run(number, *arguments):
        folder = tmp_path / "upstream"
        folder.mkdir()
        script = shutil.copy(shared(f"seeds/{number}_*"), folder / "script.py")
        with monkeypatch.context() as patch:
            patch.chdir(folder)
            patch.setattr(sys, "argv", ["script.py", *map(str, arguments)])
            patch.setattr("os.environ", {})
            for unused in ("torch", "pandas"):
                patch.setitem(sys.modules, unused, types.ModuleType(unused))
            runpy.run_path(str(script), run_name="__main__")
        return folder

    return run
