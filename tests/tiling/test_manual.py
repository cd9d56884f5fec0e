"""What docs/tiling.md shows is what the product gives."""

from pathlib import Path

from typer.testing import CliRunner

from benchmarks.tiling import print_model_errors
from jaxcube import tiling
from jaxcube.cli import app

PAGE = (Path(__file__).parents[2] / "docs/tiling.md").read_text(encoding="utf-8")


def test_the_report():
    report = CliRunner().invoke(app, ["tile", "2048", "128", "2048"]).stdout
    assert f"```text\n{report}```" in PAGE


def test_the_table_of_the_models_errors(capsys):
    print_model_errors()
    assert f"\n\n{capsys.readouterr().out}\n" in PAGE


def test_every_method_of_the_builders_is_listed():
    methods = [name for name in dir(tiling.MultiCoreMatmulTiling) if not name.startswith("_")]
    assert [name for name in methods if f"`{name}`" not in PAGE] == []
