"""Whatever is typed, `golden` and `compare` do their job, or say one line and exit 2."""

import json
import shutil
import tempfile
from pathlib import Path

import numpy as np
import pytest
import typer
from hypothesis import given, settings
from hypothesis import strategies as st
from typer.testing import CliRunner

from jaxcube import golden
from jaxcube.cli import app
from tests.golden.files import contents, run_perfect_kernel

COMMANDS = typer.main.get_command(app).commands
JOBS = {
    "flat-quant": "--shape 4,16,16",
    "w4a8": "--m 9 --n 35 --k 57",
    "matmul": "--m 8 --n 64 --k 16",
    "philox": "",
    "clamp": "",
}
# No size lies between a few elements and more than a disk holds. Words such as these could not
# name a coordinator, so no process waits for another.
NUMBERS = f"0 -1 1 2 3 0.5 -0.0 1e-320 1e39 1e400 nan inf -inf 0x10 {2**62} {2**64} {10**400}"
WORDS = "fp4 int4 uint4 bf16 f32 f64 int8 uint64 e8m0 fp8 exact edge 950 310P 910 L2 . a.ini a.png"
RULES = " ".join(golden.RULES)
numbers = st.sampled_from(NUMBERS.split())
values = st.one_of(
    numbers,
    st.sampled_from(f"{WORDS} {RULES}".split()),
    st.lists(numbers, min_size=2, max_size=4).map(",".join),
    st.text(" \n\0,x-()[]'%{}é目²", max_size=5),
)


def options_of(command):
    """One to three of a command's options, with values."""
    known = [p for p in command.params if p.opts[0].startswith("--") and p.name != "help"]
    words = [
        st.just(p.opts[0]) if p.is_flag else values.map(f"{p.opts[0]}=".__add__) for p in known
    ]
    return st.lists(st.one_of(words), min_size=1, max_size=3)


def run(*arguments):
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code in (0, 1, 2)
    if result.exit_code == 2:
        assert result.stderr.startswith("error: ") and result.stderr.count("\n") == 1
    return result


@pytest.mark.parametrize("op", JOBS)
@given(data=st.data())
def test_any_options_of_golden(op, data, tmp_path, monkeypatch):
    monkeypatch.chdir(tempfile.mkdtemp(dir=tmp_path))
    options = data.draw(options_of(COMMANDS["golden"].get_command(None, op)))
    result = run("golden", op, *JOBS[op].split(), *options)
    made = [path.name for path in Path().rglob("*")]
    assert (result.exit_code, made) == (2, []) or (
        result.exit_code == 0 and "manifest.json" in made
    )


@pytest.fixture(scope="module")
def case(tmp_path_factory):
    """A folder whose codes are wrong, so that every stage of a comparison runs."""
    folder = tmp_path_factory.mktemp("case")
    manifest = golden.flat_quant(folder, shape=(4, 16, 16))
    run_perfect_kernel(folder, manifest)
    (folder / manifest.outputs[1].path).write_bytes(np.random.default_rng(0).bytes(512))
    return folder, manifest.outputs[1]


@settings(max_examples=60)
@given(st.booleans(), options_of(COMMANDS["compare"]))
def test_any_options_of_compare(case, tmp_path, monkeypatch, as_pair, options):
    monkeypatch.chdir(tmp_path)
    folder, codes = case
    pair = [folder / codes.path, folder / codes.golden, "--dtype=half"]
    run("compare", *(pair if as_pair else [folder]), *options)


def places(node):
    """Every (container, key) of a JSON document."""
    for key in node if isinstance(node, dict) else range(len(node)):
        yield node, key
        if isinstance(node[key], dict | list):
            yield from places(node[key])


json_values = st.recursive(
    st.sampled_from([None, True, 0, -1, 3, 0.5, 2**62, 10**400, float("nan"), "scales", ".."])
    | values,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.just("path"), inner),
    max_leaves=3,
)


@settings(max_examples=60)
@given(st.integers(0, 2**32), st.booleans(), json_values)
def test_any_edit_of_a_manifest(case, tmp_path, place, delete, value):
    folder = Path(shutil.copytree(case[0], tempfile.mkdtemp(dir=tmp_path), dirs_exist_ok=True))
    document = json.loads((folder / "manifest.json").read_text())
    everywhere = list(places(document))
    node, key = everywhere[np.random.default_rng(place).integers(len(everywhere))]
    node.pop(key) if delete else node.__setitem__(key, value)
    (folder / "manifest.json").write_text(json.dumps(document))
    before = contents(folder)
    result = run("compare", folder, "--ignore-age")
    assert result.exit_code != 2 or "manifest" in result.stderr
    assert contents(folder) == before


@pytest.mark.parametrize(
    "raw", [b"", b"\xff\xfe{\0}\0", b"[" * 100_000, b" " * 2**21, b"7"], ids=len
)
def test_what_is_no_manifest_at_all(tmp_path, raw):
    (tmp_path / "manifest.json").write_bytes(raw)
    assert "is not a manifest" in run("compare", tmp_path).stderr
