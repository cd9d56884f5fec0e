"""Shares numbered steps out over the processes of `jax.distributed` and their local devices."""

import contextlib
import itertools
import threading
import zlib
from collections.abc import Callable, Iterator
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait

import jax
import numpy as np
lazy from jax.experimental.multihost_utils import process_allgather

_THREADS_PER_DEVICE = 2  # one can compute while the other reads or writes


def run_steps(step: Callable[[int], None], count: int, done: Callable[[], None]) -> None:
    """Run this process's share of steps 0 to `count`, and call `done` after each."""
    share = range(jax.process_index(), count, jax.process_count())
    lanes = (jax.local_devices() * _THREADS_PER_DEVICE)[: len(share)]
    later, lock, stop = iter(share[len(lanes) :]), threading.Lock(), threading.Event()

    def take() -> int | None:
        with lock:
            done()
            return None if stop.is_set() else next(later, None)

    def work(device: jax.Device, first: int) -> None:
        with jax.default_device(device), np.errstate(all="ignore"):
            for number in itertools.chain([first], iter(take, None)):
                step(number)

    with ThreadPoolExecutor(max(len(lanes), 1)) as pool:
        try:
            futures = [pool.submit(work, *start) for start in zip(lanes, share, strict=False)]
            wait(futures, return_when=FIRST_EXCEPTION)
        finally:
            stop.set()
    for future in futures:
        future.result()


@contextlib.contextmanager
def in_step(job: str) -> Iterator[None]:
    """No process leaves this block before all have run it, and if one fails, all do."""
    if jax.process_count() == 1:
        yield
        return
    mark = zlib.crc32(job.encode(errors="replace")) | 1
    try:
        yield
    except Exception:
        process_allgather(np.zeros(1, np.uint32))
        raise
    marks = np.ravel(process_allgather(np.array([mark], np.uint32)))
    if not marks.all():
        raise OSError(f"process {marks.argmin()} failed, so this one has stopped too")
    if (marks != mark).any():
        raise ValueError("the processes were given different options; all must run the same job")
