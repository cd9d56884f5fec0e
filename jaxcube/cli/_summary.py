"""How the commands that handle many cases report on them."""

from pathlib import Path
from typing import Annotated, Any, NoReturn

import typer
from typer import Option

from jaxcube import golden
from jaxcube.cli._golden_output import collected_remarks, progress_bar
from jaxcube.core.files import check_replaceable, replacing
from jaxcube.golden import Summary

Cases = Annotated[
    Path | None,
    Option(
        metavar="CSV",
        help="A list with a case in each row. Its columns are options, or those of the test kit.",
    ),
]
Only = Annotated[
    list[str] | None,
    Option(metavar="NAME", help="Take only the rows of that name, in which * matches any text."),
]
Junit = Annotated[Path | None, Option(metavar="FILE", help="Write a JUnit XML report too.")]


def write_list(
    op: golden.Op,
    cases: Path | None,
    folder: Path,
    options: dict[str, Any],
    json: bool,
    shown: bool,
) -> NoReturn:
    """`jaxcube golden --cases`. Of several processes, only one has its output `shown`."""
    if cases is None:
        raise ValueError("--only chooses among the rows of a list: give --cases")
    with progress_bar(shown) as progress, collected_remarks() as remarks:
        summary = golden.write_cases(op, cases, folder, progress=progress, **options)
    if not shown:
        raise typer.Exit(summary.exit_status)
    finish(summary, json, remarks)


def start_junit(path: Path | None) -> None:
    """Fail now if the report cannot be written, and leave none of an earlier run to be believed."""
    if path:
        check_replaceable(path)
        path.parent.mkdir(parents=True, exist_ok=True)
        if path.is_file():
            write_junit(Summary(()), path)


def write_junit(summary: Summary, path: Path | None, name: str = "jaxcube") -> None:
    if path:
        with replacing(path) as draft:
            draft.write_text(summary.to_junit(name), encoding="utf-8")


def finish(summary: Summary, json: bool, remarks: list[str] | None = None) -> NoReturn:
    """Print the summary, with each warning among the `remarks` once, and exit with its status."""
    for remark in dict.fromkeys(remarks or ()):
        if remark.startswith("Warning"):
            typer.echo(remark, err=True)
    typer.echo(summary.to_json() if json else summary)
    if summary.error:
        raise ValueError(summary.error)
    raise typer.Exit(summary.exit_status)
