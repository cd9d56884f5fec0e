"""`jaxcube quantize`, `eval` and `generate`. They load JAX only when they run."""

import contextlib
import importlib
import json
import os
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option
lazy from rich.console import Console
lazy from rich.progress import Progress

_WORST = 5
_STEPS_LOGGED = 10
_NO_CONTROLS = dict.fromkeys({*range(32), *range(127, 160)} - {ord("\n"), ord("\t")})

Model = Annotated[str, Argument(help="A folder, or a name on the Hugging Face Hub.")]
KvBits = Annotated[int | None, Option(help="4 quantizes the KV cache too, for research.")]
Length = Annotated[int | None, Option(help="Tokens in a window.", show_default="512")]


def quantize(
    model: Model,
    output: Annotated[Path, Option("--output", "-o", help="The folder for vllm-ascend to serve.")],
    scheme: Annotated[str, Option(help="w4a4, mxfp4 (for the Ascend 950) or w8a8.")] = "w4a4",
    text: Annotated[
        Path | None,
        Option(metavar="FILE", help="UTF-8 text, mixed with text that the model writes itself."),
    ] = None,
    skip: Annotated[
        list[str] | None,
        Option(metavar="GLOB", help="Linears to keep in float, such as down_proj. Repeatable."),
    ] = None,
    windows: Annotated[
        int | None, Option(help="Windows of text to calibrate on.", show_default="64")
    ] = None,
    length: Length = None,
    steps: Annotated[int, Option(help="Gradient steps on each transform.")] = 0,
    force: Annotated[
        bool, Option("--force", help="Start again in a folder that holds an earlier run.")
    ] = False,
    dry_run: Annotated[bool, Option("--dry-run", help="Print the plan, and stop.")] = False,
) -> None:
    """Quantize a language model. Run the same command again to resume."""
    models, choice = _models(), {"scheme": scheme, "skip": skip or ()}
    typer.echo(plan := models.plan(model, **choice))
    if dry_run:
        return
    with _progress() as progress:
        options = {"text": text, "windows": windows, "length": length, "steps": steps}
        result = models.quantize(
            plan.source, output, **choice, **options, force=force, progress=progress
        )
    typer.echo(f"Wrote {output}. The worst linears, by the SQNR of their median token:")
    for name in sorted(result.sqnr, key=result.sqnr.get)[:_WORST]:
        typer.echo(f"  {result.sqnr[name]:5.1f} dB  {name}")


def evaluate(
    model: Model,
    text: Annotated[Path, Option(metavar="FILE", help="UTF-8 text to score.")],
    against: Annotated[
        str | None, Option(metavar="MODEL", help="The float model, for the KL divergence.")
    ] = None,
    kv_bits: KvBits = None,
    windows: Annotated[int | None, Option(help="Windows to score.", show_default="8")] = None,
    length: Length = None,
    as_json: Annotated[bool, Option("--json", help="Print JSON.")] = False,
) -> None:
    """Measure a model's perplexity, and its KL divergence from another."""
    options = {"against": against, "kv_bits": kv_bits, "windows": windows, "length": length}
    with _progress(logged=False) as progress:
        quality = _models().evaluate(model, text, **options, progress=progress)
    if as_json:
        typer.echo(json.dumps(quality._asdict(), indent=2))
        return
    typer.echo(f"Windows: {quality.windows} of {quality.length} tokens")
    typer.echo(f"Perplexity: {quality.perplexity:.2f}")
    if quality.kl is not None:
        typer.echo(f"KL divergence: {quality.kl:.4f} nats")


def generate(
    model: Model,
    prompt: Annotated[str, Argument(help="A user's turn, or text to continue.")],
    max_tokens: Annotated[int, Option(help="The most tokens to write.")] = 128,
    temperature: Annotated[float, Option(help="0 always takes the likeliest token.")] = 0.0,
    seed: Annotated[int, Option(help="For a temperature above 0.")] = 0,
    chat: Annotated[bool, Option(help="Use the model's chat template, if it has one.")] = True,
    kv_bits: KvBits = None,
) -> None:
    """Write a float or quantized model's answer to a prompt."""
    options = {"max_tokens": max_tokens, "temperature": temperature, "seed": seed}
    for piece in _models().stream(model, prompt, **options, chat=chat, kv_bits=kv_bits):
        # A model can write anything, and must not be able to command the terminal.
        typer.echo(piece.translate(_NO_CONTROLS), nl=False)
    typer.echo()


def _models() -> Any:
    # Without this, transformers tells everyone who has no torch that it cannot run models.
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")
    if not _is_terminal():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    try:
        return importlib.import_module("jaxcube.models")
    except ImportError as error:
        raise ValueError(str(error)) from error


def _is_terminal() -> bool:
    return bool(sys.stderr and sys.stderr.isatty())


@contextlib.contextmanager
def _progress(logged: bool = True) -> Iterator[Callable[[str, int, int], None]]:
    """Bars on a terminal. Elsewhere, a line for each tenth of a stage, if it is `logged`."""

    def log(stage: str, done: int, total: int) -> None:
        if logged and done * _STEPS_LOGGED // total > (done - 1) * _STEPS_LOGGED // total:
            typer.echo(f"{stage}: {done} of {total}", err=True)

    if not _is_terminal():
        yield log
        return
    with Progress(console=Console(stderr=True), transient=True) as bars:
        tasks = {}

        def show(stage: str, done: int, total: int) -> None:
            if stage not in tasks:
                tasks[stage] = bars.add_task(stage)
            bars.update(tasks[stage], completed=done, total=total)

        yield show
