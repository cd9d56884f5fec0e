"""How every benchmark measures: contenders take turns, and the best warm run of each counts."""

import math
import time
from collections.abc import Callable, Mapping

import jax


def race(contenders: Mapping[str, Callable[[], object]], seconds: float = 1.0) -> dict[str, float]:
    """Best time of each contender in milliseconds, over 2 rounds or more that last `seconds`."""
    for run in contenders.values():
        jax.block_until_ready(run())
    best = dict.fromkeys(contenders, math.inf)
    deadline, rounds = time.perf_counter() + seconds, 0
    while rounds < 2 or time.perf_counter() < deadline:
        for name, run in contenders.items():
            for _ in range(2):  # the first run may pay for freeing its predecessor's memory
                start = time.perf_counter()
                jax.block_until_ready(run())
                best[name] = min(best[name], 1e3 * (time.perf_counter() - start))
        rounds += 1
    return best


def print_row(*cells: object, header: bool = False) -> None:
    """One row of a Markdown table, so that results can be pasted into the docs."""
    texts = [f"{cell:.3g}" if isinstance(cell, float) and cell < 1e3 else cell for cell in cells]
    print("|", " | ".join(f"{t:.0f}" if isinstance(t, float) else str(t) for t in texts), "|")
    if header:
        print("|---" * len(cells) + "|")
