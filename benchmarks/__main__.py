"""Time common jobs beside their fastest peers, as one Markdown table, or with --all every job."""

import argparse
import importlib
import pkgutil
from functools import partial

import jax
import numpy as np

from benchmarks import cases, headline
from benchmarks.timing import once, print_row, race

COLUMNS = ("Function", "Device", "Work", "First", "Warm", "From NumPy", "In jit")
COLUMNS += ("Fastest peer", "Peer", "Ratio")


def measure(case: cases.Case) -> tuple[object, ...]:
    ours = {"warm": partial(case.call, *jax.block_until_ready(case.arrays))}
    if case.arrays:
        ours["from NumPy"] = partial(case.call, *jax.tree.map(np.array, case.arrays))
        ours["in jit"] = partial(jax.jit(case.call), *case.arrays)
    first, ms = once(ours["warm"]), race({**ours, **case.peers})
    times = first, ms["warm"], ms.get("from NumPy", ""), ms.get("in jit", "")
    peer = min(case.peers, key=ms.__getitem__, default=None)
    versus = (peer, ms[peer], ms[peer] / ms["warm"]) if peer else ("", "", "")
    return case.function, case.device, case.work, *times, *versus


def main() -> None:
    areas = [module.name for module in pkgutil.iter_modules(cases.__path__)]
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--all", action="store_true", help="every op and command")
    parser.add_argument("--only", nargs="+", help=f"areas ({', '.join(areas)}) or functions")
    parser.add_argument("--where", default="", help="text that the device or the work must hold")
    options = parser.parse_args()
    wanted = set(options.only or areas)
    print_row(*COLUMNS, header=True)
    is_short = not (options.all or options.only or options.where)
    for area in headline.ROWS if is_short else [a for a in areas if a in wanted] or areas:
        for case in importlib.import_module(f"benchmarks.cases.{area}").cases():
            chosen = case.function in wanted or wanted <= set(areas)
            chosen &= options.where in f"{case.device} {case.work}"
            if headline.is_headline(area, case) if is_short else chosen:
                print_row(*measure(case))


if __name__ == "__main__":
    main()
