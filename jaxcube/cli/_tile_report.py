"""What `jaxcube tile` says of a tiling: as data for --json, and the same as text."""

import dataclasses
from collections.abc import Iterator
from typing import Any

import typer

from jaxcube import tiling
from jaxcube.tiling import CubeTiling, Estimate

_BAR_WIDTH = 24
# Each unit's name, and the levels whose bytes it moves.
_UNITS = {
    "ddr": ("DDR", ["ddr"]),
    "gm_to_l1": ("GM to L1", ["gm_to_l1"]),
    "l1_to_l0": ("L1 to L0", ["l1_to_l0a", "l1_to_l0b"]),
    "cube": ("cube", []),
    "write_out": ("write-out", ["l0c_to_gm"]),
}
# The fields that describe the schedule, a line of the report to each group.
_SCHEDULE = (
    ("M", "N", "Ka", "Kb", "isBias"),
    ("usedCoreNum", "singleCoreM", "singleCoreN", "singleCoreK"),
    ("baseM", "baseN", "baseK", "dbL0A", "dbL0B", "dbL0C"),
    ("stepM", "stepKa", "depthA1", "stepN", "stepKb", "depthB1", "iterateOrder"),
    ("shareL1Size", "shareL0CSize", "shareUbSize", "transLength"),
)


def build_report(record: CubeTiling, options: dict[str, Any]) -> dict[str, Any]:
    broken = tiling.check(record, **options)
    report = tiling.as_document(record, **options)
    report["violations"] = [{"rule": v.rule, "message": v.message} for v in broken]
    said = {violation.message for violation in broken}
    report["notes"] = [note for note in _duties(record, options) if note not in said]
    try:
        use, estimate = tiling.buffer_use(record, **options), tiling.estimate(record, **options)
    except ValueError:  # a field is out of range, as the violations say
        return report | {"buffers": None, "estimate": None}
    if str(options.get("template")).strip().upper() == "NORM":
        report["notes"].append("the bytes from GM to L1 are rough under Norm, and exact under MDL")
    buffers = {name: sizes._asdict() for name, sizes in use.items()}
    return report | {"buffers": buffers, "estimate": dataclasses.asdict(estimate)}


def _duties(t: CubeTiling, options: dict[str, Any]) -> Iterator[str]:
    """What the kernel's author must see to, for a legal tiling to give the right result."""
    strict: dict[str, Any] = options | {"intrinsics_check": False, "caller_loops": False}
    yield from (violation.message for violation in tiling.check(t, **strict))
    k = (options.get("shape") or [min(t.ka, t.kb)])[-1]
    if t.used_core_num > 1 and 0 < t.single_core_k < k:
        yield "K is split: zero the result first, and add into it atomically"


def show_report(report: dict[str, Any]) -> None:
    problem, fields = report["problem"], report["tiling"]
    typer.secho(f"{problem['dtype']} on {problem['platform']['soc_version']}", bold=True)
    for group in _SCHEDULE:
        typer.echo("  " + "  ".join(f"{name} {fields[name]}" for name in group))
    if report["estimate"]:
        typer.secho("\nBuffers", bold=True)
        for name, use in report["buffers"].items():
            needed, available = use["needed"], use["available"]
            _show_bar(name, needed / max(available, 1), f"{needed} of {available} bytes")
        _show_estimate(Estimate(**report["estimate"]))
    typer.secho("\nIllegal" if report["violations"] else "\nLegal", bold=True)
    for violation in report["violations"]:
        typer.secho(f"  rule {violation['rule']}: {violation['message']}", fg="red")
    for note in report["notes"]:
        typer.echo(f"  note: {note}")


def _show_estimate(estimate: Estimate) -> None:
    typer.secho(
        f"\nModel: {estimate.time_us:.2f} us, {estimate.utilization:.0%} of the cubes' peak; "
        f"the bottleneck is {_UNITS[estimate.bottleneck][0]}",
        bold=True,
    )
    for unit, (name, levels) in _UNITS.items():
        cycles = estimate.unit_cycles[unit]
        moved = sum(estimate.bytes_moved[level] for level in levels)
        size = f", {moved / 2**20:.2f} MiB" if levels else ""
        _show_bar(name, cycles / estimate.cycles, f"{cycles} cycles{size}")
    for loss in estimate.losses:
        typer.echo(f"  - {loss}")


def _show_bar(name: str, part: float, detail: str) -> None:
    bar = ("#" * round(min(part, 1) * _BAR_WIDTH)).ljust(_BAR_WIDTH, ".")
    typer.secho(f"  {name:9}  {bar}  {part:4.0%}  {detail}", fg="red" if part > 1 else None)
