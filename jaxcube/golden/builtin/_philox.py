"""The golden of Ascend C's PhiloxRandom example."""

from collections.abc import Callable
from functools import partial
from typing import Annotated, Any

import jax
import numpy as np

from jaxcube import ops
from jaxcube.core.dtypes import parse_dtype
from jaxcube.core.integers import ceil_div
from jaxcube.devices import Xla
from jaxcube.golden._arguments import parse_integers, whole
from jaxcube.golden.builtin._options import (
    Soc,
)
from jaxcube.golden.declaring._op import (
    Option,
    builtin,
)
from jaxcube.golden.files._manifest import Output
from jaxcube.golden.files._storage import Layout
from jaxcube.golden.writing._case import (
    GOLDEN,
    OUTPUT,
    Case,
    Files,
    choose_chip,
    even_step,
    soc_option,
)

_EXAMPLE_SIZE = 32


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
) -> Callable[[int], Case]:
    """PhiloxRandom: the stream, then guard zeros.

    Give `rows`, `columns` and `stride`, which default to 32, 32 and `columns`; or `count`, for any
    number of consecutive words. `key` and `counter` are one integer each, or their 32-bit words,
    lowest first. See `jaxcube.philox` for the rest.
    """
    form = _form(rows, columns, stride, count)
    key, counter = _number("key", key, 2), _number("counter", counter, 4)
    dtype, guard = parse_dtype(dtype), whole("guard", guard, 0)
    shape = (form["count"],) if count is not None else (form["rows"], form["columns"])
    size = Layout(dtype, shape).size
    # Rows with no gap between them are one long row.
    dense = form.get("stride", shape[-1]) == shape[-1]
    height, width, pitch = (1, size, None) if dense else (*shape, form["stride"])

    words = partial(ops.philox, key, rounds=rounds, dtype=dtype)

    def check(device: Xla) -> None:
        # One launch shows that the chip has the op. The stream goes on past any launch's limit.
        jax.eval_shape(lambda: words(counter, 4, device=device))

    def build(chunk_size: int) -> Case:
        chip = choose_chip(soc, check, ("950",))
        across = 4 * even_step(ceil_div(width, 4), chunk_size // 16)
        down = even_step(height, chunk_size // 4 // across)
        pieces = ceil_div(width, across)

        def step(files: Files, number: int) -> None:
            row, column = number // pieces * down, number % pieces * across
            start = (counter + (row * (pitch or 0) + column) // 4) % 2**128
            piece = np.asarray(words(start, (down, across), stride=pitch, device=Xla()))
            files[GOLDEN].write(row * width + column, piece[: height - row, : width - column])

        options = {"key": key, "counter": counter, "rounds": rounds, "dtype": dtype.name}
        return Case(
            "philox",
            form | options | {"guard": guard} | soc_option(soc, chip),
            inputs=[],
            goldens={GOLDEN: Layout(dtype, shape, guard)},
            outputs=(Output("output", OUTPUT, GOLDEN, "exact"),),
            steps=ceil_div(height, down) * pieces,
            step=step,
        )

    return build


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
