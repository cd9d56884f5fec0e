"""`jaxcube tile`: plan a matmul's tiling or check one, and show what it costs."""

import dataclasses
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.console import Console
from rich.table import Table

from jaxcube import tiling
from jaxcube.golden._arguments import parse_shape
from jaxcube.tiling import CubeTiling, Estimate, PlatformInfo

_BAR_WIDTH = 24
_UNITS = {
    "ddr": "DDR",
    "gm_to_l1": "GM to L1",
    "l1_to_l0": "L1 to L0",
    "cube": "cube",
    "write_out": "write-out",
}
# The fields that describe the schedule, a line of the report to each group.
_SCHEDULE = (
    ("M", "N", "Ka", "Kb", "isBias"),
    ("usedCoreNum", "singleCoreM", "singleCoreN", "singleCoreK"),
    ("baseM", "baseN", "baseK", "dbL0A", "dbL0B", "dbL0C"),
    ("stepM", "stepKa", "depthA1", "stepN", "stepKb", "depthB1", "iterateOrder"),
    ("shareL1Size", "shareL0CSize", "shareUbSize", "transLength"),
)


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
    # With no lower bound here, it is the planner that names a size that is not positive.
    shape: list[Any] = list(parse_shape(" ".join(sizes), "M N K", -(2**62))) if sizes else []
    if len(shape) != 3 and (shape or check is None):
        raise ValueError(f"give the three sizes M N K, or --check FILE; got {len(shape)} sizes")

    if check is None:
        options = {"dtype": "float16"} | options
        record = tiling.plan(*shape, **options, base_m=base_m, base_n=base_n, base_k=base_k)
    elif (base_m, base_n, base_k) != (None, None, None):
        raise ValueError(
            "--base-m, --base-n and --base-k steer a plan, so they cannot go with --check"
        )
    else:
        record, saved = tiling.load(check)
        options = {"dtype": "float16"} | saved | options | ({"shape": shape} if shape else {})

    report = _report(record, options)
    if output is not None:
        tiling.save(output, record, **options)
    if as_json:
        typer.echo(json.dumps(report, indent=2))
    else:
        _show(report)
    if report["violations"]:
        raise typer.Exit(1)


def _platform(soc: str) -> PlatformInfo:
    is_file = soc.lower().endswith(".ini")
    return PlatformInfo.from_ini(soc) if is_file else PlatformInfo.named(soc)


def _report(record: CubeTiling, options: dict[str, Any]) -> dict[str, Any]:
    broken = tiling.check(record, **options)
    report = tiling.as_document(record, **options)
    report["violations"] = [{"rule": v.rule, "message": v.message} for v in broken]
    said = {violation.message for violation in broken}
    report["notes"] = [note for note in _duties(record, options) if note not in said]
    try:
        use, estimate = tiling.buffer_use(record, **options), tiling.estimate(record, **options)
    except ValueError:  # a field is out of range, as the violations say
        return report | {"buffers": None, "estimate": None}
    buffers = {name: sizes._asdict() for name, sizes in use.items()}
    return report | {"buffers": buffers, "estimate": dataclasses.asdict(estimate)}


def _duties(t: CubeTiling, options: dict[str, Any]) -> Iterator[str]:
    """What the kernel's author must see to, for a legal tiling to give the right result."""
    strict: dict[str, Any] = options | {"intrinsics_check": False, "caller_loops": False}
    yield from (violation.message for violation in tiling.check(t, **strict))
    k = (options.get("shape") or [min(t.ka, t.kb)])[-1]
    if t.used_core_num > 1 and 0 < t.single_core_k < k:
        yield "K is split: zero the result first, and add into it atomically"


def _show(report: dict[str, Any]) -> None:
    console = Console(markup=False, highlight=False, emoji=False)
    problem, fields = report["problem"], report["tiling"]
    console.print(f"{problem['dtype']} on {problem['platform']['soc_version']}", style="bold")
    for group in _SCHEDULE:
        console.print("  " + "  ".join(f"{name} {fields[name]}" for name in group), soft_wrap=True)
    if report["estimate"]:
        _show_buffers(console, report["buffers"])
        _show_estimate(console, Estimate(**report["estimate"]))
    console.print("\nIllegal" if report["violations"] else "\nLegal", style="bold")
    for violation in report["violations"]:
        line = f"  rule {violation['rule']}: {violation['message']}"
        console.print(line, style="red", soft_wrap=True)
    for note in report["notes"]:
        console.print(f"  note: {note}", soft_wrap=True)


def _show_buffers(console: Console, buffers: dict[str, dict[str, int]]) -> None:
    console.print("\nBuffers", style="bold")
    rows = [
        (
            name,
            use["needed"] / max(use["available"], 1),
            f"{use['needed']} of {use['available']} bytes",
        )
        for name, use in buffers.items()
    ]
    console.print(_bars(rows))


def _show_estimate(console: Console, estimate: Estimate) -> None:
    console.print(
        f"\nModel: {estimate.time_us:.2f} us, {estimate.utilization:.0%} of the cubes' peak; "
        f"the bottleneck is {_UNITS[estimate.bottleneck]}",
        style="bold",
        soft_wrap=True,
    )
    moved = estimate.bytes_moved
    moved = moved | {
        "l1_to_l0": moved["l1_to_l0a"] + moved["l1_to_l0b"],
        "write_out": moved["l0c_to_gm"],
    }
    rows = []
    for unit, name in _UNITS.items():
        cycles = estimate.unit_cycles[unit]
        size = f", {moved[unit] / 2**20:.2f} MiB" if unit in moved else ""
        rows.append((name, cycles / estimate.cycles, f"{cycles} cycles{size}"))
    console.print(_bars(rows))
    for loss in estimate.losses:
        console.print(f"  - {loss}", soft_wrap=True)


def _bars(rows: list[tuple[str, float, str]]) -> Table:
    table = Table.grid(padding=(0, 0, 0, 2), pad_edge=True)
    for name, part, detail in rows:
        bar = ("#" * round(min(part, 1) * _BAR_WIDTH)).ljust(_BAR_WIDTH, ".")
        table.add_row(f"{name:9}", bar, f"{part:4.0%}", detail, style="red" if part > 1 else None)
    return table
