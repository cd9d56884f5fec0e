"""`jaxcube devices`: the back ends that ops run on, and the chips that can be modelled."""

import contextlib
import dataclasses
import json
import sys
from typing import Annotated, Any

import typer

from jaxcube.tiling import PlatformInfo

_SIZES = {"L1": "l1_size", "L0A": "l0a_size", "L0B": "l0b_size", "L0C": "l0c_size", "UB": "ub_size"}


def devices(as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False) -> None:
    """List the back ends and the Ascend chips."""
    # These load JAX and rich, which the other commands should not wait for.
    from rich.console import Console
    from rich.table import Table

    from jaxcube.devices import backends

    with contextlib.redirect_stdout(sys.stderr):  # a plug-in may print as it loads
        names = backends()
    chips = [_described(PlatformInfo.named(name)) for name in PlatformInfo.names()]
    if as_json:
        typer.echo(json.dumps({"backends": names, "chips": chips}, indent=2))
        return
    console = Console(markup=False, highlight=False, emoji=False)
    table = Table(box=None, pad_edge=False)
    table.add_column("Back end", no_wrap=True)
    table.add_column(overflow="fold")
    for name, description in names.items():
        table.add_row(name, description)
    console.print(table, "")

    table = Table("Chip", "Family", "Cubes", "Vectors", "MHz", *_SIZES, box=None, pad_edge=False)
    for chip in chips:
        counts = (chip[key] for key in ("soc_version", "family", "cube_cores", "vector_cores"))
        sizes = (chip[key] // 1024 for key in _SIZES.values())
        table.add_row(*map(str, (*counts, chip["clock_mhz"], *sizes)))
    console.print(table, "Sizes are KiB for each core.\n")

    table = Table("Family", "Matmul inputs", box=None, pad_edge=False)
    for family, dtypes in {chip["family"]: chip["matmul_dtypes"] for chip in chips}.items():
        table.add_row(family, ", ".join(dtypes))
    console.print(table)


def _described(chip: PlatformInfo) -> dict[str, Any]:
    return dataclasses.asdict(chip) | {"matmul_dtypes": [d.name for d in chip.matmul_dtypes]}
