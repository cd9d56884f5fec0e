"""`jaxcube golden`: one command for each op, made from its options when it is asked for."""

import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Option
from typer.core import TyperGroup

from jaxcube import golden
from jaxcube.cli._golden_output import collected_remarks, progress_bar, summary
from jaxcube.cli._processes import join
from jaxcube.cli._summary import Cases, Only, write_list
from jaxcube.golden.builtin import BUILT_IN

# The options of a user's op that are flags. The others are given with --set.
_FLAGS = ("dtype", "seed", "data", "inputs", "allow_non_finite", "allow_subnormal", "header")
_PROCESSES = "Several processes (the same command in each, and a folder that all can reach)"
Force = Annotated[
    bool, Option("--force", help="Replace files in the way that no seed can make again.")
]
ChunkSize = Annotated[
    int, Option(metavar="BYTES", help="About how much of a file one step handles.")
]


def _run(
    op: golden.Op,
    options: dict[str, Any],
    *,
    output: Annotated[
        Path, Option("--output", "--out", "-o", metavar="DIR", help="The folder to write to.")
    ] = Path(),
    cases: Cases = None,
    only: Only = None,
    force: Force = False,
    chunk_size: ChunkSize = golden.CHUNK_SIZE,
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
    if cases or only:
        options |= {"only": only or (), "force": force, "chunk_size": chunk_size}
        write_list(op, cases, output, options, json, shown=not process_id)
    with progress_bar(shown=not process_id) as progress, collected_remarks() as remarks:
        manifest = op.write(
            output, force=force, chunk_size=chunk_size, progress=progress, **options
        )
    if not process_id:
        typer.echo(manifest.to_json() if json else summary(manifest, output, remarks), nl=False)
        if json and remarks:
            typer.echo("\n".join(remarks), err=True)


def op_group(run: Callable[..., None]) -> type[TyperGroup]:
    """A group with a command for every op, built in or `file.py:function`.

    The command calls `run(op, options, **own)`. `options` are the keywords for `op.write` that the
    user gave, and only those. `own` are the other parameters of `run`, which become options too.
    """

    class Ops(TyperGroup):
        def list_commands(self, ctx: Any) -> list[str]:
            return list(BUILT_IN)

        def get_command(self, ctx: Any, cmd_name: str) -> Any:
            return _command(cmd_name, golden.load_op(cmd_name), run)

    return Ops


def _command(name: str, op: golden.Op, run: Callable[..., None]) -> Any:
    flagged = {key: each for key, each in op.options.items() if key in _FLAGS or not op.function}
    own = list(inspect.signature(run).parameters.values())[2:]

    def command(**given: Any) -> None:
        context, settings = given.pop("context"), given.pop("settings")
        options = {key: given.pop(key) for key in flagged}
        sources: dict[str, Any] = {key: context.get_parameter_source(key) for key in flagged}
        options = {key: options[key] for key in flagged if sources[key].name != "DEFAULT"}
        from_set = op.parse(_pairs(settings or []))
        if twice := options.keys() & from_set.keys():
            raise ValueError(f"the option {twice.pop()} is given twice")
        run(op, options | from_set, **given)

    settable = ", ".join(key for key in op.options if key not in flagged and "." not in key)
    setting = Option(
        "--set", metavar="NAME=VALUE", help=f"One of {settable}.", hidden=not op.function
    )
    parameters = [
        _parameter("context", typer.Context, inspect.Parameter.empty),
        _parameter("settings", Annotated[list[str] | None, setting], None),
        *(_flag(key, each) for key, each in flagged.items()),
        *(each.replace(kind=each.KEYWORD_ONLY) for each in own),
    ]
    command.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    single = typer.Typer(add_completion=False)
    text = inspect.cleandoc(op.__doc__ or "").partition("\n\n")[0]
    single.command(name, help=text.replace("[", "\\["), epilog=run.__doc__)(command)
    return typer.main.get_command(single)


def _flag(name: str, option: golden.Option) -> inspect.Parameter:
    """A required option is checked by the op, since it may also come from --set or a list."""
    flags = ("--" + name.replace("_", "-"), *option.aliases)
    about = option.help + " Required." * option.required
    hint: Any = Annotated[
        (option.type or str) | None, Option(*flags, metavar=option.metavar, help=about)
    ]
    return _parameter(name, hint, None if option.required else option.default)


def _parameter(name: str, hint: Any, default: Any) -> inspect.Parameter:
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=hint)


def _pairs(settings: list[str]) -> dict[str, str]:
    pairs: dict[str, str] = {}
    for setting in settings:
        name, _, value = setting.partition("=")
        if not (name.strip() and value.strip()):
            raise ValueError(f"--set takes NAME=VALUE, as in T=64; got {setting!r}")
        if pairs.setdefault(name, value) != value:
            raise ValueError(f"the option {name} is given twice")
    return pairs


app = typer.Typer(
    cls=op_group(_run),
    no_args_is_help=True,
    help="Write an op's inputs and golden results, as its harness reads them.\n\n"
    "The op is one of those below, or your own as FILE.py:FUNCTION.",
)
