"""`compare`: pairs each output with its golden and a rule."""

import dataclasses
import math
import os
from pathlib import Path
from typing import Any

import numpy as np

from jaxcube.core.dtypes import parse_dtype
from jaxcube.golden._arguments import Block, Shape, one_of, parse_block, parse_shape, whole
from jaxcube.golden._cann import LEVELS, CannDual, CannMereMare, CannMixed
from jaxcube.golden._judge import judge, wrong_size
from jaxcube.golden._manifest import MANIFEST, Manifest, Output, flaws
from jaxcube.golden._misread import misread_input
from jaxcube.golden._pair import absence, is_path, open_operand, open_pair
from jaxcube.golden._report import Report, Result
from jaxcube.golden._rules import Codes, Matmul, Rule, Subject, Tolerance, WithinOne
from jaxcube.golden._staging import recover
from jaxcube.golden._storage import RawFile

RULES: dict[str, type[Rule]] = {
    rule.name: rule
    for rule in (Rule, Tolerance, Matmul, WithinOne, Codes, CannMereMare, CannMixed, CannDual)
}
_TRY_EXACT = "some values differ, within the rule: to check the rounding too, use --data exact"


def compare(
    output: Any,
    golden: Any = None,
    *,
    dtype: Any = None,
    shape: Shape | None = None,
    golden_dtype: Any = None,
    rule: str | None = None,
    rtol: float | None = None,
    atol: float | None = None,
    benchmark: Any = None,
    level: str = "L0",
    hf32: bool = False,
    tile: Shape | None = None,
    core: Shape | None = None,
    show: int = 10,
    ignore_age: bool = False,
) -> Report:
    """Judge a kernel's results. The report is true if they pass: write `assert compare(...)`.

    Args:
        output: a folder that `jaxcube golden` wrote and the kernel has added to; or, with
            `golden`, a raw file, an .npy file or an array.
        golden: a raw file, an .npy file or an array.
        dtype: of raw files, or "int4" or "fp4" for arrays of packed bytes.
        shape: of raw files, for coordinates and for naming faults of layout.
        golden_dtype: where the golden has more precision than the output.
        rule: exact, tolerance, matmul, within-one, codes, cann-mere-mare, cann-mixed or cann-dual.
            The default is the manifest's; without one, matmul for floats and otherwise exact. In a
            folder, an output that the rule does not suit keeps its own.
        rtol: with `atol`, selects the rule tolerance. One that is left out is 0.
        benchmark: for cann-dual, another result of the output's precision.
        level: for cann-dual, L0, L1 or L2.
        hf32: judge float32 by the CANN limits for HF32.
        tile: rows and columns of the kernel's tiles, if not the manifest's.
        core: rows and columns of each core's share, likewise.
        show: how many mismatches to list.
        ignore_age: accept an output older than the manifest, as copying a folder can make it.

    Bad arguments raise. Bad files make a report that fails.
    """
    request = _Request(
        rule=_chosen_rule(rule, rtol, atol, benchmark),
        rtol=rtol or 0.0,
        atol=atol or 0.0,
        benchmark=benchmark,
        level=one_of("level", level, list(LEVELS)),
        hf32=hf32,
        tile=parse_block("tile", tile),
        core=parse_block("core", core),
        show=whole("show", show, 0, 100_000),
    )
    if golden is not None:
        return _compare_pair(output, golden, dtype, golden_dtype, shape, request)
    if not is_path(output) or (Path(output).is_file() and Path(output).name != MANIFEST):
        raise ValueError("give a folder that `jaxcube golden` wrote, or an output and its golden")
    if any(given is not None for given in (dtype, golden_dtype, shape)):
        raise ValueError("dtype and shape are for two files: a folder's come from its manifest")
    folder = Path(output).parent if Path(output).is_file() else Path(output)
    return _compare_folder(folder, request, ignore_age)


@dataclasses.dataclass(frozen=True)
class _Request:
    rule: type[Rule] | None
    rtol: float
    atol: float
    benchmark: Any
    level: str
    hf32: bool
    tile: Block
    core: Block
    show: int

    def check_suits(self, dtypes: list[np.dtype]) -> None:
        if self.rule and not any(map(self.rule.suits, dtypes)):
            names = " or ".join(dtype.name for dtype in dtypes)
            raise ValueError(f"the rule {self.rule.name} does not apply to {names}")

    def bind(self, default: type[Rule], subject: Subject) -> Rule:
        """The rule that was asked for where it suits, and else `default`."""
        layout = subject.actual.layout
        if not (self.rule and self.rule.suits(layout.dtype)):
            return default(subject)
        options: dict[str, Any] = {"rtol": self.rtol, "atol": self.atol, "level": self.level}
        options["hf32"] = self.hf32 or subject.hf32
        if self.benchmark is not None:
            options["benchmark"] = open_operand(
                "benchmark", self.benchmark, layout.dtype, layout.shape
            )
        return self.rule(dataclasses.replace(subject, **options))


def _chosen_rule(name: str | None, rtol: Any, atol: Any, benchmark: Any) -> type[Rule] | None:
    given = {key: value for key, value in {"rtol": rtol, "atol": atol}.items() if value is not None}
    for key, value in given.items():
        if not 0 <= value < math.inf:
            raise ValueError(f"{key} must be a finite number, 0 or more; got {value}")
    rule: type[Rule] | None = Tolerance if given else None
    if name is not None:
        rule = RULES[one_of("rule", name, list(RULES))]
    if bool(given) != (rule is Tolerance):
        seen = f"they came with the rule {name}" if given else "give at least one"
        raise ValueError(f"the rule tolerance, and no other, takes rtol or atol: {seen}")
    if benchmark is not None and rule is not CannDual:
        raise ValueError("a benchmark is for the rule cann-dual alone")
    return rule


def _compare_folder(folder: Path, request: _Request, ignore_age: bool) -> Report:
    recover(folder)
    manifest = Manifest.read(folder)
    request.check_suits([manifest.file(output.golden).layout.dtype for output in manifest.outputs])
    written = None if ignore_age else (folder / MANIFEST).stat().st_mtime_ns

    def files(name: str) -> tuple[RawFile, RawFile]:
        output = {output.name: output for output in manifest.outputs}[name]
        layout = manifest.file(output.golden).layout
        return RawFile(folder / output.path, layout), RawFile(folder / output.golden, layout)

    def check(output: Output) -> Result:
        actual, golden = files(output.name)
        if output.optional and not os.path.lexists(actual.path):
            return Result(output.name, "not checked", (f"{actual.path} was not saved",))
        scales = files(output.scales) if output.scales else None
        subject = Subject(
            actual,
            golden,
            rtol=output.rtol,
            hf32=bool(manifest.options.get("hf32")),
            scales=None if not scales or any(map(wrong_size, scales)) else scales,
        )
        default = RULES.get(output.rule)
        if not (default and default.suits(golden.layout.dtype)):
            raise ValueError(f"the manifest's rule {output.rule!r} is no rule for {golden.layout}")
        # An rtol is meant for the scales; on their codes it would amount to `exact`.
        own = request.rule is Tolerance and golden.layout.packed
        rule = default(subject) if own else request.bind(default, subject)
        tile, core = request.tile or output.tile, request.core or output.core
        result = judge(output.name, rule, tile, core, request.show)
        if doubt := _doubt(actual.path, golden.path, written):
            return dataclasses.replace(result, status="failed", reasons=(doubt, *result.reasons))
        if result.status == "passed" and result.differing and output.rule != Rule.name:
            return dataclasses.replace(result, reasons=(_TRY_EXACT,))
        if result.status == "failed" and result.mismatches and not result.faults:
            return dataclasses.replace(result, faults=misread_input(folder, manifest, actual))
        return result

    with flaws(folder, manifest.files) as problems:
        results = tuple(map(check, manifest.outputs))
        return Report(results, tuple(filter(None, problems)))


def _doubt(output: Path, golden: Path, written: int | None) -> str | None:
    """Why a file may not be what a kernel made of these inputs."""
    if _same_file(output, golden):
        return f"{output} is the golden itself"
    if written and output.is_file() and output.stat().st_mtime_ns < written:
        return f"{output} is older than the manifest, so it is stale: run the kernel again"
    return None


def _compare_pair(
    output: Any, golden: Any, dtype: Any, golden_dtype: Any, shape: Shape | None, request: _Request
) -> Report:
    if is_path(output) and is_path(golden) and _same_file(Path(output), Path(golden)):
        raise ValueError(f"the output and the golden are the same file, {output}")
    dtype = None if dtype is None else parse_dtype(dtype)
    golden_dtype = None if golden_dtype is None else parse_dtype(golden_dtype, "golden_dtype")
    sizes = None if shape is None else parse_shape(shape)
    name = str(output) if is_path(output) else "output"
    if reason := absence(output, golden):
        return Report((Result(name, "failed", (reason,)),))
    actual, expected = open_pair(output, golden, dtype, golden_dtype, sizes)
    if actual.layout.shape != expected.layout.shape:
        reason = f"the output is {actual.layout}, and the golden is {expected.layout}"
        return Report((Result(name, "failed", (reason,)),))

    request.check_suits([actual.layout.dtype])
    default = Matmul if Matmul.suits(actual.layout.dtype) else Rule
    rule = request.bind(default, Subject(actual, expected))
    return Report((judge(name, rule, request.tile, request.core, request.show),))


def _same_file(one: Path, other: Path) -> bool:
    return one.exists() and other.exists() and one.samefile(other)
