"""The command tree, and the exit status: 0 success, 1 a comparison failed, 2 bad usage or input."""

import contextlib
import gc
import io
import signal
import sys
from collections.abc import Iterator
from typing import Annotated
lazy from importlib.metadata import version

import typer
from typer.core import TyperGroup

from jaxcube.cli import _golden, _models, _test
from jaxcube.cli._compare import compare
from jaxcube.cli._devices import devices
from jaxcube.cli._tile import tile
from jaxcube.golden.suite._summary import reason_of


@contextlib.contextmanager
def _plain_errors() -> Iterator[None]:
    """Report bad input as one line of plain text, in place of a traceback or a panel."""
    try:
        yield
    except (ValueError, TypeError, OSError, MemoryError, typer.TyperException) as error:
        if message := _message(error):  # a bare group has printed its help instead
            typer.echo(f"error: {' '.join(message.splitlines())}", err=True)
        raise typer.Exit(2) from error


def _message(error: BaseException) -> str:
    return error.format_message() if hasattr(error, "format_message") else reason_of(error)


class _Commands(TyperGroup):
    parse_args = _plain_errors()(TyperGroup.parse_args)
    invoke = _plain_errors()(TyperGroup.invoke)


app = typer.Typer(
    cls=_Commands,
    help="Golden files, matmul tiling and quantized models for Ascend NPUs, with no NPU at hand.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)


def _show_version(asked: bool) -> None:
    if asked:
        typer.echo(f"jaxcube {version('jaxcube')}")
        raise typer.Exit


@app.callback()
def _options(
    _: Annotated[
        bool,
        typer.Option("--version", help="Show the version.", callback=_show_version, is_eager=True),
    ] = False,
) -> None:
    pass


app.add_typer(_golden.app, name="golden")
app.add_typer(_test.app, name="test")
app.command()(compare)
app.command(context_settings={"ignore_unknown_options": True})(tile)  # so that -5 is a size
app.command()(devices)
app.command()(_models.quantize)
app.command("eval")(_models.evaluate)
app.command()(_models.generate)


def main() -> None:
    """The console script."""
    # Unwind on `kill` as on Ctrl-C, so that half-written files are cleared away.
    signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(128 + number))
    if sys.platform != "win32":
        if signal.getsignal(signal.SIGHUP) is signal.SIG_DFL:  # and not ignored, as under nohup
            signal.signal(signal.SIGHUP, signal.getsignal(signal.SIGTERM))
        # If the reader leaves, as `| head` does, end quietly: Python's status 1 would be a verdict.
        signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    # A file's name may not fit the terminal's encoding.
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    # Sweeping JAX's modules, as they load and again at exit, would take a fifth of a small run.
    gc.set_threshold(500_000)
    try:
        app(prog_name="jaxcube")
    finally:
        gc.freeze()
