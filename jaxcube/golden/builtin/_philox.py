"""The golden of Ascend C's PhiloxRandom example."""

import math
from functools import partial
from typing import Annotated, Any

import numpy as np
lazy import jax

from jaxcube.core.dtypes import parse_dtype
from jaxcube.core.integers import round_up
from jaxcube.golden._arguments import parse_integers, whole
from jaxcube.golden.builtin._options import GOLDEN, OUTPUT, Soc, choose_chip, soc_option
from jaxcube.golden.declaring._case import Case
from jaxcube.golden.declaring._op import Option, builtin
from jaxcube.golden.declaring._tensors import Out
from jaxcube.golden.writing._blocks import even_step
from jaxcube.golden.writing._tensor import Block
lazy from jaxcube import ops
lazy from jaxcube.devices import Xla

_EXAMPLE_SIZE = 32
_RUN = 1 << 12  # words; runs are padded to a multiple of this, so that they share compilations


@builtin
def philox(
    *,
    rows: Annotated[int | None, Option("32 by default.", aliases=("--row",))] = None,
    columns: Annotated[
        int | None, Option("A multiple of 4; 32 by default.", aliases=("--column",))
    ] = None,
    stride: Annotated[
        int | None, Option("Words of the stream from row to row; by default the columns.")
    ] = None,
    count: Annotated[int | None, Option("Any number of words, in place of rows.")] = None,
    key: Annotated[
        Any, Option("One integer, or two words with the lowest first.", aliases=("--seed",))
    ] = 0,
    counter: Annotated[Any, Option("One integer, or four words with the lowest first.")] = 0,
    rounds: Annotated[int, Option("10, or 7, which is the default of Ascend C.")] = 10,
    dtype: Annotated[Any, Option("float32, uint32 or int32.")] = "float32",
    guard: Annotated[int, Option("Zeros after the stream, which show an overrun.")] = 256,
    soc: Soc = None,
) -> Case:
    """PhiloxRandom: the stream, then guard zeros.

    Give `rows`, `columns` and `stride`, which default to 32, 32 and `columns`; or `count`, for any
    number of consecutive words. `key` and `counter` are one integer each, or their 32-bit words,
    lowest first. See `jaxcube.philox` for the rest.
    """
    form = _form(rows, columns, stride, count)
    key, counter = _number("key", key, 2), _number("counter", counter, 4)
    dtype, guard = parse_dtype(dtype), whole("guard", guard, 0)
    height, width = form.get("rows", 1), form.get("columns") or form["count"]
    pitch = form.get("stride", width)
    words = partial(ops.philox, key, rounds=rounds, dtype=dtype)

    def check(device: Xla) -> None:
        # One launch shows that the chip has the op. The stream goes on past any launch's limit.
        jax.eval_shape(lambda: words(counter, 4, device=device))

    def steps(chunk_size: int) -> dict[str, int]:
        across = even_step(width, chunk_size // 4, multiple=4)
        return {"rows": even_step(height, chunk_size // 4 // across), "columns": across}

    def compute(block: Block) -> list[np.ndarray]:
        down, across = block["rows"], block["columns"]
        start = (counter + (down.start * pitch + across.start) // 4) % 2**128
        shape = len(down), len(across)
        if len(down) > 1 and len(across) < pitch:
            return [np.asarray(words(start, shape, stride=pitch, device=Xla()))]
        # Rows with no gap between them are one long row.
        run = np.asarray(words(start, round_up(math.prod(shape), _RUN), device=Xla()))
        return [run[: math.prod(shape)].reshape(shape if count is None else -1)]

    chip = choose_chip(soc, check, ("950",))
    shape = "rows columns" if count is None else "columns"
    options = {"key": key, "counter": counter, "rounds": rounds, "dtype": dtype.name}
    return Case(
        options=form | options | {"guard": guard} | soc_option(soc, chip),
        sizes={"rows": height, "columns": width},
        inputs={},
        outputs={
            "output": Out(shape, dtype, file=OUTPUT, golden=GOLDEN, rule="exact", guard=guard)
        },
        compute=compute,
        stream={"rows": height, "columns": width},
        steps=steps,
    )


def _form(rows: Any, columns: Any, stride: Any, count: Any) -> dict[str, int]:
    if count is not None:
        if (rows, columns, stride) != (None, None, None):
            raise ValueError("give count, or else rows, columns and stride, but not both")
        return {"count": whole("count", count)}
    rows = whole("rows", _EXAMPLE_SIZE if rows is None else rows, 1, 2**32 - 1)
    columns = whole("columns", _EXAMPLE_SIZE if columns is None else columns, 1, 2**32 - 1)
    stride = whole("stride", columns if stride is None else stride, columns, 2**32 - 1)
    if columns % 4 or stride % 4:
        raise ValueError(
            f"columns and stride must be multiples of 4 on the chip, got {columns} and {stride}; "
            "count takes any length"
        )
    return {"rows": rows, "columns": columns, "stride": stride}


def _number(name: str, value: Any, count: int) -> int:
    words = parse_integers(name, value, 0, 2 ** (32 * count) - 1)
    if len(words) != 1 and (len(words) != count or max(words) >> 32):
        raise ValueError(f"{name} must be one integer or {count} 32-bit words, got {value!r}")
    return sum(word << 32 * place for place, word in enumerate(words))
