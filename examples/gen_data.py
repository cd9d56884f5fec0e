"""Drop-in for the FlatQuant kernel test: gen_data.py X_SHAPE P1_SHAPE P2_SHAPE GROUPS DTYPE."""

import sys

from jaxcube.cli import app

if len(sys.argv) != 6:
    sys.exit(__doc__)
x, _, _, groups, dtype = sys.argv[1:]  # the shapes of the factors follow from that of x
listed = [] if groups.strip("(), ") == "0" else ["--group-list", "1"]
app(["golden", "flat-quant", "--shape", x, "--dtype", dtype, "--force", *listed])
