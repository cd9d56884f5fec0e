"""`jaxcube tile`: plan a matmul's tiling or check one, and show what it costs."""

import json
import re
from pathlib import Path
from typing import Annotated, Any

import typer

from jaxcube import tiling
from jaxcube.cli._tile_report import build_report, show_report
from jaxcube.core.arguments import LARGEST_SIZE, parse_sizes

_PRODUCT = "The product"  # the panel of the flags that are options of `tiling.check` too
_UNSAID = "the file does not say what the tiling is for: if not {} on {}, give --dtype and --soc"


def _product(help: str, *names: str) -> Any:
    return typer.Option(*names, help=help, show_default=False, rich_help_panel=_PRODUCT)


def tile(
    context: typer.Context,
    sizes: Annotated[
        list[str] | None,
        typer.Argument(metavar="M N K", help="Or as MxNxK or M,N,K.", show_default=False),
    ] = None,
    soc: Annotated[
        str | None,
        _product("A chip that `jaxcube devices` lists, or its .ini file. Default: 910B2."),
    ] = None,
    cores: Annotated[int | None, _product("The most cores to use. Default: all cubes.")] = None,
    dtype: Annotated[str | None, _product("Of A and B. Default: float16.")] = None,
    out_dtype: Annotated[str | None, _product("Of the result. Default: float32 or int32.")] = None,
    transpose_a: Annotated[bool, _product("A is stored K by M.", "--transpose-a")] = False,
    transpose_b: Annotated[bool, _product("B is stored N by K.", "--transpose-b")] = False,
    bias: Annotated[bool, _product("There is a bias.", "--bias")] = False,
    bias_dtype: Annotated[str | None, _product("Of the bias; implies --bias.")] = None,
    per_column_scale: Annotated[
        bool, _product("Each column of the result has a scale.", "--per-column-scale")
    ] = False,
    hf32: Annotated[bool, _product("Round float32 inputs to HF32.", "--hf32")] = False,
    a_format: Annotated[str | None, _product("ND (default), NZ or VECTOR.")] = None,
    b_format: Annotated[str | None, _product("ND (default) or NZ.")] = None,
    out_format: Annotated[str | None, _product("ND (default), NZ or ND_ALIGN.")] = None,
    template: Annotated[str | None, _product("The kernel's: MDL (default) or Norm.")] = None,
    split_k: Annotated[bool, _product("Cores may share K.", "--split-k")] = False,
    caller_loops: Annotated[
        bool, _product("The kernel loops over more shares than cores.", "--caller-loops")
    ] = False,
    base_m: Annotated[int | None, typer.Option(help="Fix baseM.", show_default=False)] = None,
    base_n: Annotated[int | None, typer.Option(help="Fix baseN.", show_default=False)] = None,
    base_k: Annotated[int | None, typer.Option(help="Fix baseK.", show_default=False)] = None,
    check: Annotated[
        Path | None,
        typer.Option(help="Judge this tiling (200 bytes, or .json) in place of planning one."),
    ] = None,
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", help="Write the 200 bytes here, or JSON to a .json file."),
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
) -> None:
    """Plan the tiling of an M x K by K x N product, or check your own.

    With --check, the sizes may be left out, and the exit status is 1 if the tiling is illegal.
    """
    given = {
        flag.name: context.params[flag.name]
        for flag in context.command.params
        if getattr(flag, "rich_help_panel", None) == _PRODUCT and flag.name
    }
    given |= {"bias": bias or bias_dtype is not None, "soc": None}
    given["platform"] = None if soc is None else tiling.PlatformInfo.of(soc)
    options: dict[str, Any] = {k: v for k, v in given.items() if v is not None and v is not False}
    shape = _shape(sizes) if sizes or check is None else ()
    bases: dict[str, Any] = {"base_m": base_m, "base_n": base_n, "base_k": base_k}
    saved: dict[str, Any] = {}
    if check is None:
        m, n, k = shape
        record = tiling.plan(m, n, k, **options, **bases)
    elif any(size is not None for size in bases.values()):
        raise ValueError("--base-m, --base-n and --base-k steer a plan, so cannot go with --check")
    else:
        record, saved = tiling.load(check)
        options |= {"shape": shape} if shape else {}
    options = {"dtype": "float16"} | saved | options

    report = build_report(record, options)
    if check and not saved and not (dtype and soc):
        problem = report["problem"]
        report["notes"].append(_UNSAID.format(problem["dtype"], problem["platform"]["soc_version"]))
    if output is not None:
        tiling.save(output, record, **options)
    if as_json:
        typer.echo(json.dumps(report, indent=2))
    else:
        show_report(report)
    if report["violations"]:
        raise typer.Exit(1)


def _shape(words: list[str] | None) -> tuple[int, ...]:
    text = " ".join(words or ())
    if option := re.search(r"(?<!\S)-[-a-zA-Z]\S*", text):  # these pass the parser, as -5 must
        raise ValueError(f"no such option: {option[0]}")
    try:  # the planner judges the range, and names the axis
        m, n, k = parse_sizes("the sizes", text, low=-LARGEST_SIZE)
    except ValueError:
        forms = "as M N K or MxNxK with no thousands separator"
        raise ValueError(f"give three sizes, {forms}, or --check FILE; got {text!r}") from None
    return m, n, k
