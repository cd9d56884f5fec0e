"""`jaxcube compare`."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

import jaxcube.golden

_FILES, _RULES = "Two files", "Rules"


def compare(
    output: Annotated[
        Path,
        Argument(help="A folder that `jaxcube golden` wrote, or the kernel's raw or .npy file."),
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
    rule: Annotated[
        str | None,
        Option(
            help=f"{', '.join(jaxcube.golden.RULES)}. By default the manifest's; for two files, "
            "codes for FP8, matmul for wider floats and otherwise exact.",
            rich_help_panel=_RULES,
        ),
    ] = None,
    rtol: Annotated[
        float | None, Option(help="Relative tolerance.", rich_help_panel=_RULES)
    ] = None,
    atol: Annotated[
        float | None, Option(help="Absolute tolerance.", rich_help_panel=_RULES)
    ] = None,
    share: Annotated[
        float | None,
        Option(help="The share of elements that may be beyond it.", rich_help_panel=_RULES),
    ] = None,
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
    tile: Annotated[
        str | None, Option(metavar="ROWSxCOLUMNS", help="The kernel's tile, to locate faults.")
    ] = None,
    core: Annotated[
        str | None, Option(metavar="ROWSxCOLUMNS", help="Each core's share, likewise.")
    ] = None,
    show: Annotated[int, Option(help="How many mismatches to list.")] = 10,
    ignore_age: Annotated[
        bool, Option("--ignore-age", help="Accept an output that is older than the manifest.")
    ] = False,
    allow_missing: Annotated[
        list[str] | None,
        Option(metavar="OUTPUT", help="An output that the kernel does not save, such as codes."),
    ] = None,
    plot: Annotated[
        Path | None, Option(metavar="FILE", help="Draw the mismatch map, as .png, .svg or .pdf.")
    ] = None,
    json: Annotated[bool, Option("--json", help="Print the report as JSON.")] = False,
) -> None:
    """Judge a kernel's results against their goldens. The exit status is 1 if they fail."""
    report = jaxcube.golden.compare(
        output,
        golden,
        dtype=dtype,
        shape=shape,
        golden_dtype=golden_dtype,
        rule=rule,
        rtol=rtol,
        atol=atol,
        share=share,
        benchmark=benchmark,
        level=level,
        hf32=hf32,
        tile=tile,
        core=core,
        show=show,
        ignore_age=ignore_age,
        allow_missing=allow_missing or (),
    )
    typer.echo(report.to_json() if json else report)
    if plot:
        jaxcube.golden.plot(report, plot)
    raise typer.Exit(0 if report else 1)
