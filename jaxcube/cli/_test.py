"""`jaxcube test`: what `golden` takes, and then the command that runs a kernel."""

from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

from jaxcube import golden
from jaxcube.cli._compare import AllowMissing, Atol, Core, Rtol, Rule, Share, Tile
from jaxcube.cli._golden import ChunkSize, Force, op_group
from jaxcube.cli._golden_output import collected_remarks, progress_bar
from jaxcube.cli._summary import Cases, Junit, Only, finish, start_junit, write_junit


def _run(
    op: golden.Op,
    options: dict[str, Any],
    *,
    command: Annotated[
        list[str] | None,
        Argument(metavar="-- COMMAND", help="Runs in each case's folder, with no shell."),
    ] = None,
    cases: Cases = None,
    only: Only = None,
    output: Annotated[
        Path,
        Option("--output", "--out", "-o", metavar="DIR", help="Where the failing cases are kept."),
    ] = Path("jaxcube-test"),
    keep: Annotated[bool, Option("--keep", help="Keep the cases that pass too.")] = False,
    timeout: Annotated[float, Option(metavar="SECONDS", help="The limit for each run.")] = 300,
    junit: Junit = None,
    json: Annotated[bool, Option("--json", help="Print the summary as JSON.")] = False,
    force: Force = False,
    chunk_size: ChunkSize = golden.CHUNK_SIZE,
    rule: Rule = None,
    rtol: Rtol = None,
    atol: Atol = None,
    share: Share = None,
    tile: Tile = None,
    core: Core = None,
    allow_missing: AllowMissing = None,
) -> None:
    """Unless you give --data, such as random,edge, each case runs with every kind of data."""
    compare = {"rule": rule, "rtol": rtol, "atol": atol, "share": share, "tile": tile, "core": core}
    start_junit(junit)
    with progress_bar(label="Testing") as progress, collected_remarks() as remarks:
        summary = golden.run_cases(
            op,
            command or [],
            output,
            cases=cases,
            only=only or (),
            timeout=timeout,
            keep=keep,
            compare=compare | {"allow_missing": allow_missing or ()},
            force=force,
            chunk_size=chunk_size,
            progress=progress,
            **options,
        )
    write_junit(summary, junit, op.name)
    finish(summary, json, remarks)


app = typer.Typer(
    cls=op_group(_run),
    no_args_is_help=True,
    help="Test a kernel: write each case, run the command after -- in its folder, and compare.\n\n"
    "The op is one of those below, or your own as FILE.py:FUNCTION. The exit "
    "status is 1 if the kernel fails.",
)
