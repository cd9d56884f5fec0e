"""How every benchmark measures: contenders take turns, and the best warm run of each counts."""

import math
import time
from collections.abc import Callable, Mapping

import jax

# A turn outlasts the time for which the threads of BLAS and OpenMP spin after the turn before.
_TURN_SECONDS = 0.06


def once(run: Callable[[], object]) -> float:
    """The milliseconds of one run."""
    start = time.perf_counter()
    result = run()
    for leaf in [result] if hasattr(result, "dtype") else jax.tree.leaves(result):
        if hasattr(leaf, "block_until_ready"):
            leaf.block_until_ready()
    return 1e3 * (time.perf_counter() - start)


def race(contenders: Mapping[str, Callable[[], object]], seconds: float = 0.0) -> dict[str, float]:
    """Best time of each contender in milliseconds, over 2 rounds or more that last `seconds`."""
    best = dict.fromkeys(contenders, math.inf)
    deadline, rounds = time.perf_counter() + seconds, 0
    while rounds < 2 or time.perf_counter() < deadline:
        for name, run in contenders.items():
            # A turn's first run may compile, or pay for freeing its predecessor's memory.
            best[name] = min(best[name], once(run))
            end = time.perf_counter() + _TURN_SECONDS
            while time.perf_counter() < end:
                best[name] = min(best[name], once(run))
        rounds += 1
    return best


def print_row(*cells: object, header: bool = False) -> None:
    """One row of a Markdown table, so that results can be pasted into the docs."""
    texts = [f"{cell:.3g}" if isinstance(cell, float) and cell < 999 else cell for cell in cells]
    row = " | ".join(f"{t:.0f}" if isinstance(t, float) else str(t) for t in texts)
    print(f"| {row} |" + ("\n" + "|---" * len(cells) + "|") * header, flush=True)


def read_rows(markdown: str) -> list[dict[str, str]]:
    """The rows that `print_row` wrote, by the names of their columns."""
    lines = [line for line in markdown.splitlines() if line.startswith("| ")]
    names, *rows = ([cell.strip() for cell in line.split("|")[1:-1]] for line in lines)
    return [dict(zip(names, row, strict=True)) for row in rows]
