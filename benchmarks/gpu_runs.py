"""Runs that time the card rather than Python: many calls for each dispatch.

A call can take less time than its dispatch, and its data can fit in the card's cache. So a run goes
`rounds` times through several `sets` of arguments, as one XLA program or as a replayed CUDA graph.
Each function here returns such a run, and the end of the call's first result, for comparing.
"""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

_COMPARED = 2**22


def in_jax(function, sets, rounds):
    @partial(jax.jit, donate_argnums=1)
    def program(sets, results):
        def one_round(i, _):
            unknown, _ = lax.optimization_barrier((sets, i))  # or XLA moves it out of the loop
            return [function(*arguments) for arguments in unknown]

        return lax.fori_loop(0, rounds, one_round, results)

    def run():
        nonlocal results
        results = jax.block_until_ready(program(sets, results))

    types = [jax.eval_shape(function, *sets[0])] * len(sets)
    results = jax.tree.map(lambda result: jnp.zeros(result.shape, result.dtype), types)
    run()
    return run, np.asarray(jax.tree.leaves(results)[0].ravel()[-_COMPARED:], np.float32)


def in_torch(function, sets, rounds):
    import torch

    tensors = jax.tree.map(torch.from_dlpack, jax.block_until_ready(sets))

    def one_round():
        return [function(*arguments) for arguments in tensors]

    first = jax.tree.leaves(one_round())[0]  # compiles, which a graph cannot record
    replay, wait = one_round, torch.cpu.synchronize
    if first.is_cuda:
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, capture_error_mode="thread_local"):
            one_round()
        replay, wait = graph.replay, torch.cuda.synchronize

    def run():
        for _ in range(rounds):
            replay()
        wait()

    return run, first.flatten()[-_COMPARED:].float().cpu().numpy()
