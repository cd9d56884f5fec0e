"""`jaxcube tile`: plan a matmul's tiling or check one, and show what it costs."""

import json
import re
from pathlib import Path
from typing import Annotated, Any

import typer

from jaxcube import tiling
from jaxcube.cli._tile_report import build_report, show_report
from jaxcube.core.arguments import LARGEST_SIZE, parse_sizes
from jaxcube.tiling import PlatformInfo

_UNSAID = "the file does not say what the tiling is for: if not {} on {}, give --dtype and --soc"


def _product(help: str, *names: str) -> Any:
    return typer.Option(*names, help=help, show_default=False, rich_help_panel="The product")


def tile(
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
        "platform": None if soc is None else _platform(soc),
        "cores": cores,
        "dtype": dtype,
        "out_dtype": out_dtype,
        "transpose_a": transpose_a,
        "transpose_b": transpose_b,
        "bias": bias or bias_dtype is not None,
        "bias_dtype": bias_dtype,
        "per_column_scale": per_column_scale,
        "hf32": hf32,
        "a_format": a_format,
        "b_format": b_format,
        "out_format": out_format,
        "template": template,
        "split_k": split_k,
        "caller_loops": caller_loops,
    }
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


def _platform(soc: str) -> PlatformInfo:
    is_file = soc.lower().endswith(".ini")
    return PlatformInfo.from_ini(soc) if is_file else PlatformInfo.named(soc)
