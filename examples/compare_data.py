"""Drop-in for the FlatQuant kernel test: checks the files beside this one; exits 1 on failure."""

from pathlib import Path

from jaxcube.cli import app

app(["compare", str(Path(__file__).parent)])
