import pytest
from typer.testing import CliRunner

from jaxcube.cli import app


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
