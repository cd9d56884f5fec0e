"""`compare`: pairs each output with its golden and a rule."""

import copy
import dataclasses
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from jaxcube.core.arguments import flag, one_of
from jaxcube.core.dtypes import parse_dtype
from jaxcube.core.files import recover
from jaxcube.core.host import to_numpy
from jaxcube.golden._arguments import Block, Shape, parse_block, parse_shape, whole
from jaxcube.golden.comparing._fractals import as_matrix
from jaxcube.golden.comparing._judge import judge
from jaxcube.golden.comparing._report import Report, Result
from jaxcube.golden.comparing._sides import (
    Listing,
    absence,
    is_path,
    listing,
    open_listed,
    open_operand,
    open_pair,
    same_file,
    wrong_size,
)
from jaxcube.golden.comparing.rules._base import Rule, Subject, Tolerance
from jaxcube.golden.comparing.rules._cann import LEVELS, CannDual, CannMereMare, CannMixed
from jaxcube.golden.comparing.rules._codes import Codes, WithinOne, is_fp8
from jaxcube.golden.comparing.rules._floats import Matmul, Scales
from jaxcube.golden.comparing.rules._product import Product, Sums
from jaxcube.golden.files._manifest import MANIFEST, Manifest, Output, flaws, tolerances
from jaxcube.golden.files._storage import Elements, RawFile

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
    share: float | None = None,
    benchmark: Any = None,
    level: str = "L0",
    hf32: bool = False,
    tile: Shape | None = None,
    core: Shape | None = None,
    show: int = 10,
    ignore_age: bool = False,
    allow_missing: str | Sequence[str] = (),
) -> Report:
    """Judge a kernel's results. The report is true if they pass: write `assert compare(...)`.

    Args:
        output: a folder that `jaxcube golden` wrote and the kernel has added to; or, with
            `golden`, a raw file, an .npy file, an array or a torch tensor.
        golden: any of those four. A file that a manifest nearby lists takes its rule from there.
        dtype: of raw files, or of arrays that hold packed bytes or a float's bits as integers.
        shape: of raw files, for coordinates and for naming faults of layout.
        golden_dtype: where the golden has more precision than the output.
        rule: exact, tolerance, matmul, within-one, codes, cann-mere-mare, cann-mixed or cann-dual.
            The default is the manifest's; without one, codes for FP8, matmul for wider floats and
            otherwise exact. In a folder, an output that the rule does not suit keeps its own.
        rtol: with `atol`, selects the rule tolerance. One that is left out is 0.
        share: of the elements that may be beyond that tolerance, such as 0.001. Given alone, it
            goes with the manifest's rtol and atol.
        benchmark: for cann-dual, another result of the output's precision.
        level: for cann-dual, L0, L1 or L2.
        hf32: judge float32 by the CANN limits for HF32.
        tile: rows and columns of the kernel's tiles, if not the manifest's.
        core: rows and columns of each core's share, likewise.
        show: how many mismatches to list.
        ignore_age: accept an output older than the manifest, as copying a folder can make it.
        allow_missing: the names of a folder's outputs that the kernel does not save, as "codes".

    Bad arguments raise. Bad files make a report that fails.
    """
    output, golden, benchmark = (
        source if source is None or is_path(source) else to_numpy(source, name)
        for name, source in {"output": output, "golden": golden, "benchmark": benchmark}.items()
    )
    waived = [allow_missing] if isinstance(allow_missing, str) else list(allow_missing)
    limits = tolerances(rtol=rtol, atol=atol, share=share)
    chosen = _chosen_rule(rule, limits, benchmark)
    options: dict[str, Any] = {"share": 0.0, "level": one_of("level", level, LEVELS)}
    options |= {"rtol": 0.0, "atol": 0.0} if limits.keys() - {"share"} else {}
    options |= limits | ({"hf32": True} if flag("hf32", hf32) else {})
    blocks = parse_block("tile", tile), parse_block("core", core)
    request = _Request(chosen, options, benchmark, *blocks, whole("show", show, 0, 100_000))
    if golden is not None:
        if waived:
            raise ValueError("allow_missing names outputs of a folder, and two files were given")
        return _compare_pair(output, golden, dtype, golden_dtype, shape, request)
    if not is_path(output) or (Path(output).is_file() and Path(output).name != MANIFEST):
        raise ValueError("give a folder that `jaxcube golden` wrote, or an output and its golden")
    if any(given is not None for given in (dtype, golden_dtype, shape)):
        raise ValueError("dtype and shape are for two files: a folder's come from its manifest")
    folder = Path(output).parent if Path(output).is_file() else Path(output)
    return _compare_folder(folder, request, flag("ignore_age", ignore_age), waived)


@dataclasses.dataclass(frozen=True)
class _Request:
    rule: type[Rule] | None
    options: dict[str, Any]  # of the subject, under that rule
    benchmark: Any
    tile: Block
    core: Block
    show: int

    def check_suits(self, dtypes: list[np.dtype]) -> None:
        if self.rule and not any(map(self.rule.suits, dtypes)):
            names = " or ".join(dtype.name for dtype in dtypes)
            raise ValueError(f"the rule {self.rule.name} does not apply to {names}")

    def bind(self, default: type[Rule], subject: Subject, sums: Sums | None = None) -> Rule:
        """The rule that was asked for where it suits, and else `default`."""
        layout, rule = subject.actual.layout, default
        if self.rule and self.rule.suits(layout.dtype):
            rule, subject = self.rule, copy.replace(subject, **self.options)
            if self.benchmark is not None:
                other = open_operand("benchmark", self.benchmark, layout.dtype, layout.shape)
                subject = copy.replace(subject, benchmark=other)
        if rule is Matmul and is_fp8(layout.dtype):
            rule = Codes
        if sums and rule in (Matmul, Codes):
            return Product(subject, sums, rule.name)
        return rule(subject)


def _chosen_rule(name: str | None, given: dict[str, float], benchmark: Any) -> type[Rule] | None:
    rule: type[Rule] | None = Tolerance if given else None
    if name is not None:
        rule = RULES[one_of("rule", name, list(RULES))]
    if bool(given) != (rule is Tolerance):
        seen = f"they came with the rule {name}" if given else "give at least one"
        raise ValueError(f"the rule tolerance, and no other, takes rtol or atol or share: {seen}")
    if benchmark is not None and rule is not CannDual:
        raise ValueError("a benchmark is for the rule cann-dual alone")
    return rule


def _compare_folder(folder: Path, request: _Request, ignore_age: bool, waived: list[str]) -> Report:
    recover(folder)
    manifest = Manifest.read(folder)
    request.check_suits([manifest.file(output.golden).numeric.dtype for output in manifest.outputs])
    names = [output.name for output in manifest.outputs]
    waived = [one_of("allow_missing", name, names) for name in waived]
    written = None if ignore_age else (folder / MANIFEST).stat().st_mtime_ns

    def check(output: Output) -> Result:
        found = Listing.of(folder, manifest, output)
        actual, golden = found.raw(output.path), found.raw(output.golden)
        absent = not os.path.lexists(actual.path)
        if absent and output.name in waived:
            return Result(output.name, "not checked", (f"{actual.path} was not saved",))
        result = _judge_listed(output.name, found, actual, golden, request)
        if absent and len(names) > 1:
            hint = f"if the kernel does not save it, pass --allow-missing {output.name}"
            return copy.replace(result, reasons=(*result.reasons, hint))
        if same_file(actual.path, golden.path):
            doubt = "is the golden itself"
        elif written and actual.path.is_file() and actual.path.stat().st_mtime_ns < written:
            doubt = "is older than the manifest, so it is stale: run the kernel again"
        else:
            return result
        reasons = f"{actual.path} {doubt}", *result.reasons
        return copy.replace(result, status="failed", reasons=reasons)

    with flaws(folder, manifest.files) as problems:
        results = tuple(map(check, manifest.outputs))
        return Report(results, tuple(filter(None, problems)))


def _judge_listed(
    name: str, found: Listing, actual: Elements, golden: RawFile, request: _Request
) -> Result:
    """Judge `actual` as that output of the manifest."""
    folder, manifest, _, output = found
    if not golden.layout.size:
        flaw = wrong_size(actual) if isinstance(actual, RawFile) else None
        return Result(name, "failed", (flaw,)) if flaw else Result(name, "passed", ("it is empty",))
    scales = None
    # The scales in the folder belong to the codes in the folder, and to no others.
    if isinstance(actual, RawFile) and same_file(actual.path, folder / output.path):
        for each in (each for each in manifest.outputs if each.name == output.scales):
            scales = tuple(map(Listing.of(folder, manifest, each).raw, (each.path, each.golden)))
    ours: Elements = golden
    if not any(map(wrong_size, (actual, golden))):
        actual, ours = (as_matrix(side, found.file.format) for side in (actual, golden))
    share = output.share if output.rule == Tolerance.name else 0.0
    hf32 = bool(manifest.options.get("hf32"))
    scales = None if not scales or any(map(wrong_size, scales)) else scales
    subject = Subject(actual, ours, output.rtol, output.atol, share, hf32, scales=scales)
    default = RULES.get(output.rule)
    if not (default and default.suits(golden.layout.dtype)):
        raise ValueError(f"the manifest's rule {output.rule!r} is no rule for {golden.layout}")
    if default is Tolerance and manifest.op == "flat-quant":
        default = Scales
    # An rtol is meant for the scales; on their codes it would amount to `exact`.
    if request.rule is Tolerance and golden.layout.packed:
        request = copy.replace(request, rule=None)
    rule = request.bind(default, subject, Sums.of(folder, manifest, golden))
    blocks = request.tile or output.tile, request.core or output.core
    result = judge(name, rule, *blocks, request.show, found)
    if result.status == "passed" and result.differing and output.rule != Rule.name:
        return copy.replace(result, reasons=(_TRY_EXACT,))
    return result


def _compare_pair(
    output: Any, golden: Any, dtype: Any, golden_dtype: Any, shape: Shape | None, request: _Request
) -> Report:
    if is_path(output) and is_path(golden) and same_file(Path(output), Path(golden)):
        raise ValueError(f"the output and the golden are the same file, {output}")
    dtype = None if dtype is None else parse_dtype(dtype)
    golden_dtype = None if golden_dtype is None else parse_dtype(golden_dtype, "golden_dtype")
    sizes = None if shape is None else parse_shape(shape)
    name = str(output) if is_path(output) else "output"
    if reason := absence(output, golden):
        return Report((Result(name, "failed", (reason,)),))
    # Some harnesses name the golden first.
    if not (found := listing(golden)) and (found := listing(output)):
        output, golden, name = golden, output, str(golden) if is_path(golden) else "output"
        dtype, golden_dtype = (dtype, None) if golden_dtype is None else (golden_dtype, dtype)
    if found and (pair := open_listed(output, found, dtype, golden_dtype, request.rule is None)):
        request.check_suits([pair[1].layout.dtype])
        # A rule that consults the inputs needs them to be those that the golden was made from.
        consults = request.rule in (None, Matmul, Codes) and Sums.of(*found[:2], pair[1])
        with flaws(found.folder, found.manifest.files if consults else ()) as problems:
            result = _judge_listed(name, found, *pair, request)
            return Report((result,), tuple(filter(None, problems)))
    actual, expected = open_pair(output, golden, dtype, golden_dtype, sizes)
    if actual.layout.shape != expected.layout.shape or not actual.layout.size:
        reason = f"the output is {actual.layout}, and the golden is {expected.layout}"
        reason = reason if expected.layout.size else "there is nothing to compare"
        return Report((Result(name, "failed", (reason,)),))
    request.check_suits([actual.layout.dtype])
    exact = not Matmul.suits(actual.layout.dtype) or (found and found.output.rule == Rule.name)
    rule = request.bind(Rule if exact else Matmul, Subject(actual, expected))
    return Report((judge(name, rule, request.tile, request.core, request.show),))
