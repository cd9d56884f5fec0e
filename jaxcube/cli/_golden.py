"""`jaxcube golden`: one command for each op, with the options that all of them share."""

import functools
import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Option

from jaxcube import golden
from jaxcube.cli._golden_output import collected_remarks, progress_bar, summary
from jaxcube.cli._processes import join

app = typer.Typer(
    no_args_is_help=True, help="Write an op's inputs and golden results, as its harness reads them."
)

Dtype = Annotated[str, Option(help="Of the inputs, in any usual spelling: float16, fp16, half.")]
Seed = Annotated[int, Option(help="The same seed gives the same inputs on any machine.")]
Data = Annotated[
    str,
    Option(
        help="random; exact, which makes every sum exact so that results must match bit for bit; "
        "or edge, which plants NaN, infinities, both zeros and ties."
    ),
]
Inputs = Annotated[Path | None, Option(metavar="DIR", help="Use your own raw or .npy files.")]
Range = Annotated[str | None, Option(metavar="LOW,HIGH", help="Bounds of the random inputs.")]
AllowNonFinite = Annotated[
    bool, Option("--allow-non-finite", help="Write a case even if all of its results overflow.")
]
AllowSubnormal = Annotated[
    bool,
    Option("--allow-subnormal", help="Let results depend on whether subnormals are flushed."),
]
FullScale = Annotated[
    bool,
    Option(
        "--full-scale",
        help="Use all of the scale, as the vector core does; the cube keeps 10 mantissa bits.",
    ),
]
M = Annotated[int, Option("--m", "-m", help="Rows of the result.")]
N = Annotated[int, Option("--n", "-n", help="Columns of the result.")]
K = Annotated[int, Option("--k", "-k", help="Length of each sum.")]
TransposeA = Annotated[bool, Option("--transpose-a", "--trans-a", help="A is stored as K x M.")]
TransposeB = Annotated[bool, Option("--transpose-b", "--trans-b", help="B is stored as N x K.")]
_PROCESSES = "Several processes (the same command in each, and a folder that all can reach)"


def _run(
    write: Callable[..., golden.Manifest],
    *,
    output: Annotated[
        Path, Option("--output", "--out", "-o", metavar="DIR", help="The folder to write to.")
    ] = Path(),
    soc: Annotated[
        str | None,
        Option(help="A chip such as 910B2, or its .ini file; by default one with the op."),
    ] = None,
    force: Annotated[
        bool, Option("--force", help="Replace files in the way that no seed can make again.")
    ] = False,
    chunk_size: Annotated[
        int, Option(metavar="BYTES", help="About how much of a file one step handles.")
    ] = golden.CHUNK_SIZE,
    json: Annotated[bool, Option("--json", help="Print the manifest, not a summary.")] = False,
    coordinator: Annotated[
        str | None,
        Option(metavar="HOST:PORT", help="Where process 0 listens.", rich_help_panel=_PROCESSES),
    ] = None,
    num_processes: Annotated[
        int | None, Option(help="How many there are.", rich_help_panel=_PROCESSES)
    ] = None,
    process_id: Annotated[
        int | None, Option(help="This one's number, from 0.", rich_help_panel=_PROCESSES)
    ] = None,
) -> None:
    if (coordinator, num_processes, process_id) != (None, None, None):
        join(coordinator, num_processes, process_id)
    with progress_bar(shown=not process_id) as progress, collected_remarks() as remarks:
        manifest = write(output, soc=soc, force=force, chunk_size=chunk_size, progress=progress)
    if not process_id:
        typer.echo(manifest.to_json() if json else summary(manifest, output, remarks), nl=False)
        if json and remarks:
            typer.echo("\n".join(remarks), err=True)


def _command(declaration: Callable[..., None]) -> Callable[..., None]:
    """Make a command of the writer whose options are declared, and add those of `_run`."""
    name, own = declaration.__name__, inspect.signature(declaration).parameters
    _, *shared = inspect.signature(_run).parameters.values()

    def command(**given: Any) -> None:
        _run(
            functools.partial(getattr(golden, name), **{key: given.pop(key) for key in own}),
            **given,
        )

    command.__signature__ = inspect.Signature([*own.values(), *shared])  # type: ignore[attr-defined]
    return app.command(name.replace("_", "-"), help=declaration.__doc__)(command)


@_command
def flat_quant(
    shape: Annotated[
        str | None, Option(metavar="K,M,N", help="K tokens of M by N: 4,16,16 or 4x16x16.")
    ] = None,
    dtype: Dtype = "float16",
    out_dtype: Annotated[
        str | None,
        Option("--out-dtype", "--dst-dtype", help="int4 (default), or fp4 with E8M0 block scales."),
    ] = None,
    clip_ratio: Annotated[float | None, Option(help="In (0, 1], by default 1; for int4.")] = None,
    group_list: Annotated[
        str | None, Option(metavar="A,B,...", help="Its total is the count of tokens to process.")
    ] = None,
    group_list_type: Annotated[
        int | None, Option(help="0 (default) for running totals, 1 for sizes, 2 for (group, size).")
    ] = None,
    dst_type_max: Annotated[float | None, Option(help="0 (default), or 6 to 12; for fp4.")] = None,
    no_p2: Annotated[bool, Option("--no-p2", help="Leave out the right factor; for fp4.")] = False,
    range: Range = None,
    seed: Seed = 0,
    data: Data = "random",
    inputs: Inputs = None,
    allow_non_finite: AllowNonFinite = False,
    allow_subnormal: AllowSubnormal = False,
) -> None:
    """FlatQuant: x, both factors, the tiling struct, scales and codes."""


@_command
def w4a8(
    m: M,
    n: N,
    k: K,
    scale: Annotated[float | None, Option(help="Multiplies the sums; 1.5 by default.")] = None,
    transpose_a: TransposeA = False,
    transpose_b: TransposeB = False,
    saturate: Annotated[
        bool, Option("--saturate", help="A float16 result that overflows is 65504, not inf.")
    ] = False,
    full_scale: FullScale = False,
    range: Range = None,
    seed: Seed = 0,
    data: Data = "random",
    inputs: Inputs = None,
    allow_non_finite: AllowNonFinite = False,
    allow_subnormal: AllowSubnormal = False,
) -> None:
    """W4A8 matmul: int8 A, packed int4 B, and the result in float16 and float32."""


@_command
def matmul(
    m: M,
    n: N,
    k: K,
    dtype: Dtype = "float16",
    out_dtype: Annotated[
        str | None, Option(help="By default that of float inputs, and int32 for integers.")
    ] = None,
    transpose_a: TransposeA = False,
    transpose_b: TransposeB = False,
    bias: Annotated[bool, Option("--bias", help="Add a float32 or int32 bias.")] = False,
    scale: Annotated[float | None, Option(help="Multiplies the sums.")] = None,
    offset: Annotated[float | None, Option(help="Added to an 8-bit result.")] = None,
    hf32: Annotated[bool, Option("--hf32", help="Round float32 inputs to HF32.")] = False,
    full_scale: FullScale = False,
    range: Range = None,
    seed: Seed = 0,
    data: Data = "random",
    inputs: Inputs = None,
    allow_non_finite: AllowNonFinite = False,
    allow_subnormal: AllowSubnormal = False,
) -> None:
    """Matmul on the cube: A, B, a tiling and the result."""


@_command
def philox(
    rows: Annotated[int | None, Option("--rows", "--row", help="32 by default.")] = None,
    columns: Annotated[
        int | None, Option("--columns", "--column", help="A multiple of 4; 32 by default.")
    ] = None,
    stride: Annotated[
        int | None, Option(help="Words of the stream from row to row; by default the columns.")
    ] = None,
    count: Annotated[int | None, Option(help="Any number of words, in place of rows.")] = None,
    key: Annotated[
        str, Option("--key", "--seed", help="One integer, or two words with the lowest first.")
    ] = "0",
    counter: Annotated[str, Option(help="One integer, or four words with the lowest first.")] = "0",
    rounds: Annotated[int, Option(help="10, or 7, which is the default of Ascend C.")] = 10,
    dtype: Annotated[str, Option(help="float32, uint32 or int32.")] = "float32",
    guard: Annotated[int, Option(help="Zeros after the stream, which show an overrun.")] = 256,
) -> None:
    """PhiloxRandom: the stream, then guard zeros."""


@_command
def clamp(
    count: Annotated[
        int | None, Option(help="Elements to clamp; by default all, or 128. The rest are zero.")
    ] = None,
    data_size: Annotated[
        int | None, Option(help="Elements in a file; by default the count.")
    ] = None,
    mode: Annotated[
        int | None,
        Option(help="1 tensor bounds, 2 scalar max, 3 scalar min, 4 both scalar (the default)."),
    ] = None,
    dtype: Dtype = "float32",
    range: Range = None,
    min_range: Annotated[str | None, Option(metavar="LOW,HIGH", help="Of the minima.")] = None,
    max_range: Annotated[str | None, Option(metavar="LOW,HIGH", help="Of the maxima.")] = None,
    seed: Seed = 0,
    data: Data = "random",
    inputs: Inputs = None,
    allow_subnormal: AllowSubnormal = False,
) -> None:
    """Clamp: the source, both bounds, the tiling file and the result."""
