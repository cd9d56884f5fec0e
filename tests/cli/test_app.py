import os
import signal
import tomllib

import pytest
from typer.testing import CliRunner

from jaxcube import golden
from jaxcube.cli import app
from tests.golden.files import run_perfect_kernel
from tests.golden.processes import ROOT, finish, start


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("golden flat-quant --shape [red]4", "[red]4"),
        ("golden flat-quant --shape 4,16,16 --dtype text", "'text'"),
        ("golden w4a8 --m 4 --n 4", "--k"),
        ("golden w4a8 --m 0 --n 4 --k 4", "m must be positive"),
        ("golden w4a8 --m 4 --n 4 --k 4 --scale nan", "scale must be"),
        ("golden matmul --m x --n 4 --k 4", "--m"),
        ("golden clamp --inputs nowhere", "nowhere"),
        ("golden clamp --dtype fp4", "float4"),
        ("golden philox --num-processes 2", "--coordinator"),
        ("golden philox --colour", "--colour"),
        ("compare .", "manifest.json is missing"),
        ("bake", "bake"),
        ("--bake", "--bake"),
        ("golden philox --soc gone.ini", "gone.ini"),
        ("golden philox --count 1000000000000000 -o a/b", "not enough free disk space in a/b"),
        ("golden flat-quant --shape 4,16,16 --dtype f64", "float16 or bfloat16"),
    ],
)
def test_bad_input_is_one_line_and_status_2(arguments, words, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    result = CliRunner().invoke(app, arguments)
    assert (result.exit_code, result.stdout) == (2, "")
    assert result.stderr.startswith("error: ") and result.stderr.count("\n") == 1
    assert words in result.stderr and not list(tmp_path.iterdir())


def test_help_lists_the_commands():
    result = CliRunner().invoke(app, "--help")
    assert all(name in result.stdout for name in ("golden", "compare", "tile", "devices"))


def test_the_version_is_the_packages():
    declared = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
    assert CliRunner().invoke(app, "--version").stdout == f"jaxcube {declared}\n"


def test_help_usage_errors_and_compare_load_no_jax(tmp_path):
    run_perfect_kernel(tmp_path, golden.philox(tmp_path))
    script = f"""
import sys
from typer.testing import CliRunner
from jaxcube.cli import app
lines = [["--help"], ["golden", "clamp", "-h"], ["golden", "w4a8"], ["compare", {str(tmp_path)!r}]]
print([CliRunner().invoke(app, line).exit_code for line in lines], "jax" in sys.modules)
"""
    assert finish(start("-c", script))[0] == "[0, 0, 2, 0] False\n"


def test_a_closed_pipe_is_quiet_and_no_verdict(tmp_path):
    run_perfect_kernel(tmp_path, golden.philox(tmp_path))
    reader, writer = os.pipe()
    os.close(reader)
    process = start("-m", "jaxcube", "compare", tmp_path, stdout=writer)
    os.close(writer)
    assert finish(process)[1:] == ("", -signal.SIGPIPE)


def test_a_name_that_the_terminal_cannot_show(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONIOENCODING", "cp1252")
    golden.philox(tmp_path / "案例")
    shown, errors, status = finish(start("-m", "jaxcube", "compare", tmp_path / "案例"))
    assert (errors, status) == ("", 1) and "is missing" in shown
