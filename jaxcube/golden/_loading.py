"""Finds an op by its name."""

import importlib
import re
import sys
import zlib
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Annotated, Any

from jaxcube.core.arguments import either, one_of
from jaxcube.golden.builtin import BUILT_IN
lazy from jaxcube.golden.declaring._calling import users_code
lazy from jaxcube.golden.declaring._function import KINDS
lazy from jaxcube.golden.declaring._op import Op, Option, Seed, options_of


def load_op(name: str) -> Op:
    """The op that a command line names: a built-in such as "flat-quant", or "file.py:function".

    The file is run once, and may import its neighbours. A function there that `golden.op` has not
    decorated gives an op whose `declared` is False, with the function as its `function`.
    Anything that is missing, or that the file raises, is a ValueError.
    """
    path, colon, attribute = name.rpartition(":")
    if not colon:
        try:
            plain = one_of("op", name, BUILT_IN).replace("-", "_")
        except ValueError:
            raise ValueError(
                f"no op is called {name!r}: choose {either(BUILT_IN)}, or name your own as "
                "file.py:function"
            ) from None
        return getattr(importlib.import_module(f"jaxcube.golden.builtin._{plain}"), plain)
    module = _run(Path(path))
    found = getattr(module, attribute, None)
    if isinstance(found, Op):
        return found
    if not callable(found):
        ops = [key for key, each in vars(module).items() if isinstance(each, Op)]
        hint = f"; its ops are {', '.join(ops)}" if ops else ""
        raise ValueError(f"{path} has no function {attribute!r}{hint}")
    return bare_op(name, found)


def bare_op(name: str, function: Callable[..., Any]) -> Op:
    """A function whose tensors only a list can give. It has the options that no list holds."""

    def refuse(
        *,
        seed: Seed = 0,
        data: Annotated[str, Option("random or edge.")] = "random",
        **_: Any,
    ) -> Any:
        raise ValueError(
            f"{name} is a bare function: declare its inputs and outputs with @golden.op, or take "
            "them from a list with --cases"
        )

    return Op(name, refuse, options_of(refuse), KINDS, function, declared=False, takes_any=True)


def _run(path: Path) -> ModuleType:
    if not path.is_file():
        raise ValueError(f"{path} is not a file")
    source = path.read_bytes()
    # The name is the file's own, so that it hides no other module, and changes with an edit.
    key = re.sub(r"\W", "_", path.stem) + f"_{zlib.crc32(bytes(path.resolve()) + source):08x}"
    if key not in sys.modules:
        module = sys.modules[key] = ModuleType(key)
        module.__file__ = str(path.resolve())
        if (folder := str(path.resolve().parent)) not in sys.path:
            sys.path.insert(0, folder)
        try:
            with users_code(str(path)):
                exec(compile(source, module.__file__, "exec"), vars(module))
        except BaseException:
            del sys.modules[key]
            raise
    return sys.modules[key]
