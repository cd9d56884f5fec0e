"""An op, built in or a user's: its options, and the one way to write a case of it."""

import ast
import dataclasses
import inspect
import os
import re
import typing
from collections.abc import Callable, Mapping
from typing import Annotated, Any

from jaxcube.core.arguments import either, flag
from jaxcube.golden._arguments import number, whole
from jaxcube.golden.declaring._case import Case
from jaxcube.golden.files._manifest import Manifest
from jaxcube.golden.files._storage import CHUNK_SIZE
from jaxcube.golden.writing._job import Job
lazy from jaxcube.golden.writing._write import write

Folder = str | os.PathLike[str]
Progress = Callable[[int, int], None]

REQUIRED: Any = inspect.Parameter.empty
_FLAGS = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}


@dataclasses.dataclass(frozen=True)
class Option:
    """One keyword of `Op.write`. A built-in op annotates its parameters with these.

    `aliases` are other flags for it. `type` is bool, int, float or str; or None, for any literal.
    """

    help: str = ""
    metavar: str | None = None
    aliases: tuple[str, ...] = ()
    type: Any = str
    default: Any = None

    @property
    def required(self) -> bool:
        return self.default is REQUIRED

    def parse(self, name: str, text: str) -> Any:
        text = text.strip()
        if self.type is bool:
            if text.lower() not in _FLAGS:
                raise ValueError(f"{name} must be true or false, got {text!r}")
            return _FLAGS[text.lower()]
        if self.type is int:  # a spreadsheet may have added decimals
            return whole(name, re.sub(r"\.0*$", "", text), -(2**128), 2**128)
        if self.type is float:
            return float(number(name, text))
        return text if self.type is str else literal(text)


_HEADER = Option(
    "Also write case.h, with the sizes, files and tiling for C.", type=bool, default=False
)
Seed = Annotated[int, Option("The same seed gives the same inputs on any machine.")]
Data = Annotated[
    str,
    Option(
        "random; exact, which makes every sum exact so that results must match bit for bit; "
        "or edge, which plants NaN, infinities, both zeros and ties."
    ),
]
InputFolder = Annotated[Folder | None, Option("Use your own raw or .npy files.", "DIR")]
AllowNonFinite = Annotated[bool, Option("Write a case even if all of its results overflow.")]
AllowSubnormal = Annotated[bool, Option("Let results depend on whether subnormals are flushed.")]


@dataclasses.dataclass(frozen=True, eq=False)
class Op:
    """An op that cases can be written for. `golden.op` and `golden.load_op` make these.

    To write a case from text, such as a row of a list: `op.write(folder, **op.parse(row))`.

    Attributes:
        name: "flat-quant", or "file.py:function".
        options: every keyword of `write` that says what the case is, by name.
        kinds: what the option `data` may be. It is empty if the op has no such option.
        function: a user's function, which calling the op calls; None for a built-in op.
        declared: False for a bare function, which needs `golden.op` before it can be written.
        takes_any: whether the function takes options besides those listed, by `**keywords`.
    """

    name: str
    declare: Callable[..., Case]
    options: Mapping[str, Option]
    kinds: tuple[str, ...]
    function: Callable[..., Any] | None = None
    declared: bool = True
    takes_any: bool = False

    def __post_init__(self) -> None:
        source = self.function or self.declare
        object.__setattr__(self, "__doc__", source.__doc__)
        object.__setattr__(self, "__name__", getattr(source, "__name__", self.name))

    def __repr__(self) -> str:
        return f"<golden op {self.name}>"

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        """A user's op is still that function. Calling a built-in op writes a case."""
        return (self.function or self.write)(*arguments, **options)

    def write(
        self,
        folder: Folder,
        *,
        chunk_size: int = CHUNK_SIZE,
        force: bool = False,
        progress: Progress | None = None,
        **options: Any,
    ) -> Manifest:
        """Write one case into `folder`, whole or not at all, and return its manifest.

        Args:
            chunk_size: about how many bytes of a file one step handles.
            force: replace files in the way that no command can make again.
            progress: called with the steps done and the steps in all.

        Bad options, and a function that raises or returns the wrong thing, raise ValueError or
        TypeError. Remarks on the case go to the logger `jaxcube.golden`.
        """
        if unknown := [name for name in options if not (name in self.options or self.takes_any)]:
            raise TypeError(self._no_such(unknown[0]))
        needed = [name for name, each in self.options.items() if each.required]
        if missing := [name for name in needed if name not in options]:
            way = (
                f"--set {missing[0]}=..." if self.function else f"--{missing[0].replace('_', '-')}"
            )
            raise TypeError(f"{self.name} needs {', '.join(missing)}: give {way}")
        header = flag("header", options.pop("header", False))

        def job(chunk_size: int) -> Job:
            return self.declare(**options).job(self.name, chunk_size, header)

        return write(job, folder, chunk_size, force, progress)

    def parse(self, texts: Mapping[str, str]) -> dict[str, Any]:
        """The keywords for `write` that options given as text stand for.

        A name may be spelt as its flag or an alias is, and in any case. An empty text leaves its
        option out. An unknown name, or a text of the wrong kind, raises ValueError.
        """
        options: dict[str, Any] = {}
        for given, text in texts.items():
            if not text.strip():
                continue
            if (name := self.option_named(given)) is None:
                raise ValueError(self._no_such(given))
            if name in options:
                raise ValueError(f"the option {name} is given twice")
            options[name] = self.options.get(name, Option(type=None)).parse(name, text)
        return options

    def option_named(self, spelling: str) -> str | None:
        """The key of `options` that a column or a flag means, if there is one."""
        if (spelling := spelling.strip()) in self.options:
            return spelling
        names = [
            name
            for name, option in self.options.items()
            if _plain(spelling) in map(_plain, (name, *option.aliases))
        ]
        return names[0] if len(names) == 1 else spelling if self.takes_any else None

    def _no_such(self, name: str) -> str:
        listed = either(each for each in self.options if "." not in each)
        return f"{self.name} has no option {name!r}: choose from {listed}"


def builtin(declare: Callable[..., Case]) -> Op:
    """The op whose options are the parameters of `declare`, which returns a `Case`."""
    options = options_of(declare)
    kinds = ("random", "exact", "edge") * ("data" in options)
    return Op(declare.__name__.replace("_", "-"), declare, options, kinds)


def options_of(declare: Callable[..., Any]) -> dict[str, Option]:
    """The keyword-only parameters, each of which is `Annotated` with an `Option`; and `header`."""
    options = {}
    for name, parameter in inspect.signature(declare).parameters.items():
        if parameter.kind is parameter.KEYWORD_ONLY:
            hint, option = typing.get_args(parameter.annotation)
            kind = next((each for each in (bool, int, float) if hint in (each, each | None)), str)
            options[name] = dataclasses.replace(option, type=kind, default=parameter.default)
    return options | {"header": _HEADER}


def literal(text: str) -> Any:
    """The number, flag, None, or list of them that `text` spells; or else the text itself."""
    try:
        return ast.literal_eval(_Words().visit(ast.parse(text, mode="eval")))
    except SyntaxError, ValueError, TypeError, RecursionError, MemoryError:
        try:
            return number("", text)  # such as 007
        except ValueError:
            return text


class _Words(ast.NodeTransformer):
    def visit_Name(self, node: ast.Name) -> ast.Constant:
        words = {"true": True, "false": False, "none": None}
        word = node.id.lower()
        return ast.Constant(words[word] if word in words else float(word))


def _plain(name: str) -> str:
    return re.sub(r"[-\s]+", "_", name.lower().lstrip("-"))
