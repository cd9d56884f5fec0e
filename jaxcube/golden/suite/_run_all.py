"""Tests a kernel: writes each case, runs the kernel's command on it, and compares."""

import contextlib
import copy
import dataclasses
import os
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from jaxcube.core.arguments import items, one_of
from jaxcube.core.files import replacing
from jaxcube.golden._arguments import real
from jaxcube.golden.comparing._compare import RULES
from jaxcube.golden.declaring._op import Folder, Op, Progress
from jaxcube.golden.files._manifest import MANIFEST, Manifest
from jaxcube.golden.files._storage import CHUNK_SIZE
from jaxcube.golden.suite._folders import judged
from jaxcube.golden.suite._kernel import anchored, find_command, run_command
from jaxcube.golden.suite._lists import BAD_INPUT, AnyOp, Listed, Options, as_op, read_cases
from jaxcube.golden.suite._memory import forgetting_programs
from jaxcube.golden.suite._summary import Outcome, Summary, counted
from jaxcube.golden.suite._workplace import Workplace

_LOG = "kernel.log"


def run_cases(
    op: AnyOp,
    command: Sequence[str | os.PathLike[str]],
    folder: Folder = "jaxcube-test",
    /,
    *,
    cases: Folder | None = None,
    only: str | Sequence[str] = (),
    timeout: float = 300,
    keep: bool = False,
    compare: Options | None = None,
    force: bool = False,
    chunk_size: int = CHUNK_SIZE,
    progress: Progress | None = None,
    **options: Any,
) -> Summary:
    """Write each case with each kind of data, run `command` in its folder, and compare.

    The summary is true if all pass. Only the folders of the others stay under `folder`.

    Args:
        command: the program and its arguments. No shell runs it.
        cases: a list, as for `write_cases`. Without one, `options` describe the only case.
        timeout: the seconds after which a run is ended, with all of its process group.
        keep: keep the folders that pass too.
        compare: keywords for `compare`, such as `{"rtol": 1e-3}`.
        options: of the op. `data` may name several kinds, as "random,edge"; the default is all.
    """
    op, folder = as_op(op), Path(folder)
    if not 0 < real("timeout", timeout) < 1e9:
        raise ValueError(f"timeout must be a positive number of seconds, got {timeout}")
    if cases is None and (only or not op.declared):
        raise ValueError(f"{'only' if only else 'a bare function'} needs a list: give --cases")
    # What is wrong for every case is refused before the first.
    _kinds(op, options)
    if compare and compare.get("rule"):
        one_of("rule", compare["rule"], RULES)
    how = {"force": force, "chunk_size": chunk_size}
    test = _Test(find_command(command), folder, timeout, keep, how, compare or {})
    single = Listed("", lambda **options: (op, options))
    rows = [single] if cases is None else read_cases(op, cases, only)
    plan = [each for row in rows for each in _trials(op, row, options)]
    new = [each for each in (folder, *folder.parents) if not os.path.lexists(each)]
    try:
        return Summary(tuple(test.run_all(forgetting_programs(counted(plan, progress)))))
    finally:
        with contextlib.suppress(OSError):  # it holds the cases that failed
            for each in new:
                each.rmdir()


class _Trial(NamedTuple):
    """A case with one kind of data. An `extra` kind is one that the user did not ask for."""

    name: str
    row: Listed
    options: Options
    data: Options
    extra: bool


def _trials(op: Op, row: Listed, options: Options) -> list[_Trial | Outcome]:
    try:
        if not (prepared := row.prepare(**options)):
            return [row.disabled()]
        kinds = _kinds(op, prepared[1])
    except BAD_INPUT as error:
        return [row.not_served(error)]
    if op.kinds and not kinds and prepared[1].get("inputs") is not None:
        return [_Trial(_joined(row.name, "given"), row, options, {}, False)]
    return [
        _Trial(_joined(row.name, kind), row, options, {"data": kind}, not kinds and number > 0)
        for number, kind in enumerate(kinds or op.kinds)
    ] or [_Trial(row.name or "case", row, options, {}, False)]


def _kinds(op: Op, options: Options) -> list[str]:
    """The kinds of data that `options` ask for."""
    if options.get("data") is None or not op.kinds:
        return []
    words = items("data", options["data"], r"\s*,\s*", r"\s+")
    return list(dict.fromkeys(one_of("data", word, op.kinds) for word in words))


def _joined(name: str, kind: str) -> str:
    return f"{name}-{kind}" if name else kind


@dataclasses.dataclass(frozen=True)
class _Test:
    command: list[str]
    folder: Path
    timeout: float
    keep: bool
    how: Options
    compare: Options

    def run_all(self, plan: Iterator[_Trial | Outcome]) -> Iterator[Outcome]:
        unserved = None
        for trial in plan:
            if isinstance(trial, Outcome):
                yield trial
            elif not (trial.extra and trial.row is unserved):  # its reason is given once
                start = time.perf_counter()
                outcome = self._run(trial)
                if outcome.status == "not served" and not trial.extra:
                    unserved = trial.row
                yield copy.replace(outcome, name=trial.name, seconds=time.perf_counter() - start)

    def _run(self, trial: _Trial) -> Outcome:
        folder = self.folder / trial.name
        try:
            prepared = trial.row.prepare(**trial.options | trial.data)
            assert prepared, "a disabled row has no trials"
            op, options = prepared
            _require_elsewhere(options.get("inputs"), folder)
            with Workplace(folder) as place:
                try:
                    manifest = op.write(folder, **self.how, **options | trial.data)
                except ValueError as error:
                    if place.users:  # then the cause may be a file in the way, and not the data
                        raise
                    return _refused(trial, op, error)
                own = [each.path for each in manifest.files] + [o.path for o in manifest.outputs]
                place.claim([*own, MANIFEST, _LOG])
                outcome = self._judge(folder, manifest, own)
                if outcome.status == "passed" and not self.keep:
                    return copy.replace(outcome, folder=None, log="")
                folder.mkdir(exist_ok=True)  # in case the kernel removed it
                with replacing(folder / _LOG) as draft:
                    draft.write_text(outcome.log, encoding="utf-8")
                place.keep()
                return outcome
        except BAD_INPUT as error:
            return trial.row.not_served(error)

    def _judge(self, folder: Path, manifest: Manifest, own: list[str]) -> Outcome:
        for output in manifest.outputs:  # the results of an earlier run must not pass for new ones
            (folder / output.path).unlink(missing_ok=True)
        written = (folder / MANIFEST).read_bytes()
        run = run_command(anchored(self.command, [*own, MANIFEST]), folder, self.timeout)
        if run.code is None:
            outcome = Outcome("", "timed out", f"the kernel was ended after {self.timeout:g} s")
        elif run.code:
            outcome = Outcome("", "crashed", f"the kernel {run.ending}")
        elif not _holds(folder / MANIFEST, written):
            outcome = Outcome("", "failed", f"the kernel changed or removed {MANIFEST}")
        else:  # the manifest's checksums vouch for the other files
            outcome = judged("", folder, self.compare | {"ignore_age": True})
        return copy.replace(outcome, folder=folder, log=run.log)


def _refused(trial: _Trial, op: Op, error: ValueError) -> Outcome:
    """A built-in op lacks some kinds of data for some options. A user's op has no such excuse."""
    outcome = trial.row.not_served(error)
    if not trial.extra:
        return outcome
    if op.function is None:
        return copy.replace(outcome, status="skipped")
    return copy.replace(outcome, reason=f"{outcome.reason} (--data chooses the kinds of data)")


def _require_elsewhere(inputs: Any, folder: Path) -> None:
    if isinstance(inputs, str | Path) and Path(inputs).resolve().is_relative_to(folder.resolve()):
        raise ValueError(f"the inputs lie in {folder}, which this run clears: choose another -o")


def _holds(path: Path, content: bytes) -> bool:
    return path.is_file() and path.stat().st_size == len(content) and path.read_bytes() == content
