"""Learning never reads a caller's buffer late, and never hangs when memory runs out."""

import subprocess
import sys

import chex
import jax
import numpy as np
import pytest

from jaxcube import learn


def borrowable(values):
    """A copy at an address that JAX uses in place, without copying it."""
    raw = np.empty(values.nbytes + 64, np.uint8)
    buffer = raw[-raw.ctypes.data % 64 :][: values.nbytes].view(values.dtype).reshape(values.shape)
    buffer[...] = values
    return buffer


CALLS = {
    "layer": lambda layer, x, w, t: layer(x),
    "twin": lambda layer, x, w, t: learn.FakeQuantLinear(t, w)(x),
    "pack": lambda layer, x, w, t: learn.FakeQuantLinear(t, w, x[0, :24]).pack("float32"),
    "transform": lambda layer, x, w, t: (t(x), t.quantize(x), t.for_weights()),
    "move": lambda layer, x, w, t: learn.Parameters.zeros(t).move(t),
    "statistics": lambda layer, x, w, t: [learn.Statistics.of(a) for a in (x, w)],
    "calibrate": lambda layer, x, w, t: learn.calibrate(x, w, bias=x[0, :24], start=t, gptq=False),
    "fold": lambda layer, x, w, t: learn.fold(x.reshape(48, -1), layer),
    "log_noise": lambda layer, x, w, t: learn.log_noise(t.channel_scale),
}


@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
def test_buffers_may_be_refilled_after_a_call(layer, linear, skewed, call):
    arguments = linear.x, linear.w, skewed.replace(clip_ratio=np.float32(0.9))
    wanted = jax.tree.map(np.array, call(layer, *arguments))
    for _ in range(5):
        buffers = jax.tree.map(borrowable, arguments)
        result = call(layer, *buffers)
        for buffer in jax.tree.leaves(buffers):
            buffer[...] = 0.5
        chex.assert_trees_all_equal(result, wanted)


def test_masked_values_are_refused(layer, linear):
    x, w, bias = (np.ma.masked_greater(a, 1) for a in (linear.x, linear.w, linear.bias))
    for call in (
        lambda: learn.calibrate(x, linear.w),
        lambda: learn.calibrate([linear.x, x], linear.w),
        lambda: learn.calibrate(linear.x, {"a": w}),
        lambda: learn.calibrate(linear.x, linear.w, bias=bias),
        lambda: learn.calibrate(linear.x, linear.w, ties=np.ma.masked_equal(np.arange(48), 3)),
        lambda: learn.Statistics.empty(48).add(linear.x, error=x),
        lambda: learn.report(layer, x, linear.w),
        lambda: learn.fold(w.T, layer),
        lambda: learn.log_noise(x),
        lambda: layer(x),
    ):
        with pytest.raises(TypeError, match="masked values"):
            call()


OUT_OF_MEMORY = """
import os, pathlib, resource
os.environ["JAX_PLATFORMS"] = "cpu"
import numpy as np
from jaxcube import learn

learn.Statistics.of(np.ones((64, 8), "f"))  # starts the threads, which take address space
pages = int(pathlib.Path("/proc/self/statm").read_text().split()[0])
limit = pages * resource.getpagesize() + 26 * 10**8  # the failure comes once a program is running
resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
learn.calibrate(np.ones((64, 12288), "f"), np.ones((8, 12288), "f"))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="it limits the address space as Linux does")
def test_running_out_of_memory_is_an_error():
    command = [sys.executable, "-c", OUT_OF_MEMORY]
    result = subprocess.run(command, capture_output=True, text=True, timeout=120, check=False)
    assert "Out of memory" in result.stderr
