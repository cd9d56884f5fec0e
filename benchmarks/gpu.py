"""Every op on a GPU against its peers and a copy: `python -m benchmarks.gpu`."""

import argparse
import gc
import os
import sys
import time
import traceback

import jax
import jax.numpy as jnp

from benchmarks.gpu_cases import cases
from benchmarks.timing import print_row, race

_PAST_THE_CACHE = 2**28  # bytes that a run touches before it comes back to the same ones
_RUN_BYTES = 2**34  # enough that one dispatch and one wait hardly count
_COLUMNS = ("case", "contender", "ms", "GB/s", "of copy", "time / ours", "same results")


def bytes_moved(case, arguments):
    """The least that any contender can move: the arguments and the results, once each."""
    function = next(iter(case.contenders.values())).args[0]
    arrays = jax.tree.leaves((arguments, jax.eval_shape(function, *arguments)))
    return sum(array.size * array.dtype.itemsize for array in arrays)


def measure(case, toy):
    """Bytes a call; milliseconds and a sample of results by contender; why others have none."""
    arguments = case.arguments()
    size = bytes_moved(case, arguments)
    count = 2 if toy else -(-_PAST_THE_CACHE // size)
    rounds = 2 if toy else max(_RUN_BYTES // (size * count), 2)
    sets = [arguments, *(jax.tree.map(jnp.copy, arguments) for _ in range(count - 1))]
    runs, samples, missing = {}, {}, {}
    for name, make_run in case.contenders.items():
        try:
            runs[name], samples[name] = make_run(sets, rounds)
        except ModuleNotFoundError as error:
            missing[name] = f"absent: no {error.name}"
        except Exception as error:  # one contender must not cost the others their time on the card
            traceback.print_exc()
            missing[name] = f"failed: {type(error).__name__}"
    times = race(runs, 0 if toy else 0.5)
    return size, {name: ms / (count * rounds) for name, ms in times.items()}, samples, missing


def report(chosen, toy, deadline):
    """Print the table, and return whether every installed contender ran."""
    print_row(*_COLUMNS, header=True)
    copy_speed, all_ran = None, True
    for case in chosen:
        if copy_speed and time.monotonic() > deadline:
            print_row(case.name, "not run: out of time")
            continue
        size, times, samples, missing = measure(case, toy)
        copy_speed = copy_speed or size / min(times.values()) / 1e6
        for name, ms in times.items():
            ours, speed = next(iter(times)), size / ms / 1e6
            same = f"{(samples[name] == samples[ours]).mean():.3%}" if case.same_results else ""
            ratios = f"{speed / copy_speed:.0%}", f"{ms / times[ours]:.2f}"
            print_row(case.name, name, ms, speed, *ratios, same)
        for name, reason in missing.items():
            print_row(case.name, name, reason)
            all_ran &= reason.startswith("absent")
        sys.stdout.flush()
        gc.collect()  # CUDA graphs hold their memory until they are collected
    return all_ran


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--toy", action="store_true", help="tiny sizes, to try it with no GPU")
    parser.add_argument("--only", default="", help="the cases whose name holds this text")
    parser.add_argument("--seconds", type=float, default=380, help="start no case after this time")
    options = parser.parse_args()
    deadline = time.monotonic() + options.seconds
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # torch needs memory too
    device = jax.devices()[0]
    if device.platform != "gpu":
        if not options.toy:
            parser.error("JAX sees no GPU; --toy runs without one")
        os.environ["TRITON_INTERPRET"] = "1"
    copy, *others = cases(options.toy)
    if not (chosen := [case for case in others if options.only in case.name]):
        parser.error(f"no case has {options.only!r} in its name")
    note = ", toy sizes: the figures mean nothing" if options.toy else ""
    print(f"{device.device_kind}, jax {jax.__version__}{note}\n")
    return 0 if report([copy, *chosen], options.toy, deadline) else 1


if __name__ == "__main__":
    sys.exit(main())
