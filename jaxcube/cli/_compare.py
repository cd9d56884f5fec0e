"""`jaxcube compare`."""

from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

import jaxcube.golden
from jaxcube.cli._golden_output import progress_bar
from jaxcube.cli._summary import Junit, finish, start_junit, write_junit
from jaxcube.golden import Outcome, Summary
from jaxcube.golden.suite._folders import holds_cases

_FILES, _RULES = "Two files", "Rules"

# `jaxcube test` takes these too.
Rule = Annotated[
    str | None,
    Option(
        help=f"{', '.join(jaxcube.golden.RULES)}. By default the manifest's; for two files, "
        "codes for FP8, matmul for wider floats and otherwise exact.",
        rich_help_panel=_RULES,
    ),
]
Rtol = Annotated[float | None, Option(help="Relative tolerance.", rich_help_panel=_RULES)]
Atol = Annotated[float | None, Option(help="Absolute tolerance.", rich_help_panel=_RULES)]
Share = Annotated[
    float | None,
    Option(help="The share of elements that may be beyond it.", rich_help_panel=_RULES),
]
Tile = Annotated[
    str | None, Option(metavar="ROWSxCOLUMNS", help="The kernel's tile, to locate faults.")
]
Core = Annotated[str | None, Option(metavar="ROWSxCOLUMNS", help="Each core's share, likewise.")]
AllowMissing = Annotated[
    list[str] | None,
    Option(metavar="OUTPUT", help="An output that the kernel does not save, such as codes."),
]


def compare(
    output: Annotated[
        Path,
        Argument(help="A case's folder, a folder of cases, or the kernel's raw or .npy file."),
    ],
    golden: Annotated[Path | None, Argument(help="The golden of that file.")] = None,
    dtype: Annotated[
        str | None, Option(help="Such as fp16, bf16, int4 or fp4.", rich_help_panel=_FILES)
    ] = None,
    shape: Annotated[
        str | None, Option(help="For coordinates and faults of layout.", rich_help_panel=_FILES)
    ] = None,
    golden_dtype: Annotated[
        str | None, Option(help="If the golden has more precision.", rich_help_panel=_FILES)
    ] = None,
    rule: Rule = None,
    rtol: Rtol = None,
    atol: Atol = None,
    share: Share = None,
    benchmark: Annotated[
        Path | None,
        Option(help="For cann-dual: another result of the same precision.", rich_help_panel=_RULES),
    ] = None,
    level: Annotated[
        str, Option(help="For cann-dual: L0, L1 or L2.", rich_help_panel=_RULES)
    ] = "L0",
    hf32: Annotated[
        bool, Option("--hf32", help="Use the CANN limits for HF32.", rich_help_panel=_RULES)
    ] = False,
    tile: Tile = None,
    core: Core = None,
    show: Annotated[int, Option(help="How many mismatches to list.")] = 10,
    ignore_age: Annotated[
        bool, Option("--ignore-age", help="Accept an output that is older than the manifest.")
    ] = False,
    allow_missing: AllowMissing = None,
    plot: Annotated[
        Path | None, Option(metavar="FILE", help="Draw the mismatch map, as .png, .svg or .pdf.")
    ] = None,
    junit: Junit = None,
    json: Annotated[bool, Option("--json", help="Print the report as JSON.")] = False,
) -> None:
    """Judge a kernel's results against their goldens. The exit status is 1 if they fail."""
    options: dict[str, Any] = {
        "dtype": dtype,
        "shape": shape,
        "golden_dtype": golden_dtype,
        "rule": rule,
        "rtol": rtol,
        "atol": atol,
        "share": share,
        "benchmark": benchmark,
        "level": level,
        "hf32": hf32,
        "tile": tile,
        "core": core,
        "show": show,
        "ignore_age": ignore_age,
        "allow_missing": allow_missing or (),
    }
    start_junit(junit)
    if golden is None and holds_cases(output):
        if plot or benchmark:
            raise ValueError(f"--plot and --benchmark are for one case, and {output} holds several")
        with progress_bar(label="Comparing") as progress:
            summary = jaxcube.golden.compare_cases(output, progress=progress, **options)
        write_junit(summary, junit)
        finish(summary, json)
    report = jaxcube.golden.compare(output, golden, **options)
    write_junit(Summary((Outcome.of(str(output), report, output),)), junit)
    typer.echo(report.to_json() if json else report)
    if plot:
        jaxcube.golden.plot(report, plot)
    raise typer.Exit(0 if report else 1)
