"""The command tree, and the exit status: 0 success, 1 a comparison failed, 2 bad usage or input."""

import gc
import signal
import sys
from typing import Any

import typer
from typer.core import TyperGroup

from jaxcube.cli import _golden
from jaxcube.cli._compare import compare
from jaxcube.cli._devices import devices
from jaxcube.cli._tile import tile


class _PlainErrors(TyperGroup):
    """Reports bad input as one line of plain text, in place of a traceback or a panel."""

    def invoke(self, ctx: Any) -> Any:
        try:
            return super().invoke(ctx)
        except BrokenPipeError:
            raise  # the reader left, as `| head` does; typer ends quietly
        except (ValueError, TypeError, OSError, typer.TyperException) as error:
            message = error.format_message() if hasattr(error, "format_message") else str(error)
            if message:  # a bare group has printed its help instead
                typer.echo(f"error: {' '.join(message.splitlines())}", err=True)
            raise typer.Exit(2) from error


app = typer.Typer(
    cls=_PlainErrors,
    help="Golden files, comparison and matmul tiling for Ascend NPUs, with no NPU at hand.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
app.add_typer(_golden.app, name="golden")
app.command()(compare)
app.command(context_settings={"ignore_unknown_options": True})(tile)  # so that -5 is a size
app.command()(devices)


def main() -> None:
    """The console script."""
    gc.freeze()  # sweeping JAX's modules again and again takes a fifth of a small run
    # Unwind on `kill` as on Ctrl-C, so that half-written files are cleared away.
    signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(128 + number))
    app(prog_name="jaxcube")
