import json

from typer.testing import CliRunner

from jaxcube.cli import app
from jaxcube.tiling import PlatformInfo


def test_every_back_end_and_chip_is_listed():
    result = CliRunner().invoke(app, ["devices"])
    assert result.exit_code == 0
    assert {"xla", *PlatformInfo.names()} <= set(result.stdout.split())


def test_json():
    listing = json.loads(CliRunner().invoke(app, ["devices", "--json"]).stdout)
    chip = next(chip for chip in listing["chips"] if chip["soc_version"] == "Ascend910B2")
    assert "xla" in listing["backends"]
    assert "int4" in chip.pop("matmul_dtypes")
    assert PlatformInfo(**chip) == PlatformInfo.named("910B2")
