"""Drop-in for the FlatQuant kernel test: checks the files beside this one; exits 1 on failure."""

from pathlib import Path

from jaxcube.cli import app

# The kernel test saves only the scales. If it is made to save the codes, they are checked too.
app(["compare", str(Path(__file__).parent), "--allow-missing", "codes"])
