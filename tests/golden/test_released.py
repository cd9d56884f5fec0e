"""Cases written by the first release keep working."""

import shutil
from pathlib import Path

import pytest

from jaxcube import golden
from tests.golden.files import contents, run_perfect_kernel

CASES = ["flat_quant", "fp4", "matmul", "w4a8", "clamp", "philox"]


@pytest.fixture(params=CASES)
def case(request, tmp_path):
    folder = shutil.copytree(Path(__file__).with_name("released") / request.param, tmp_path / "a")
    manifest = golden.Manifest.read(folder)
    return folder, manifest, getattr(golden, manifest.op.replace("-", "_"))


def test_it_opens_whole_and_judges_rightly(case):
    folder, manifest, _ = case
    assert manifest.to_json() == (folder / "manifest.json").read_text()
    (folder / "output").mkdir(exist_ok=True)
    run_perfect_kernel(folder, manifest)
    assert golden.compare(folder)
    for output in manifest.outputs:
        (folder / output.path).write_bytes(bytes((folder / output.path).stat().st_size))
    assert all(result.status == "failed" for result in golden.compare(folder).results)


def test_it_serves_as_inputs_and_is_made_again(case, tmp_path):
    folder, manifest, write = case
    if manifest.op != "philox":
        options = {k: v for k, v in manifest.options.items() if k not in ("data", "seed")}
        write(tmp_path / "b", inputs=folder, **options)
        for output in manifest.outputs:
            assert contents(tmp_path / "b")[output.golden] == contents(folder)[output.golden]
    assert write(folder, **manifest.options).command == manifest.command
