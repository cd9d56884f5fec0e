"""Interpret the kernel with all its warpgroups, and have Pallas print any race that it finds.

It is a program of its own because it needs more CPU threads than warpgroups, and JAX has as many
as it has cores or devices.
"""

import jax
import numpy as np
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxcube.kernels.hopper import kernel as hopper
from jaxcube.kernels.hopper.layout import Layout
from tests import oracle

if __name__ == "__main__":
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", 16)
    x, p1, p2 = oracle.exact_inputs((11, 86, 128), oracle.F16)
    ratios = np.linspace(0.5, 1, len(x), dtype=np.float32)
    interpreter = plgpu.InterpretGPUParams(detect_races=True)
    run = jax.jit(lambda *arguments: hopper.launch(Layout(86, 128), 2, interpreter, *arguments))
    values, scale = run(x, p1, p2, ratios, None)
    codes, scales = oracle.flat_quant(x, p1, p2, ratios)
    np.testing.assert_array_equal(values, oracle.pack(codes).reshape(len(x), -1))
    np.testing.assert_array_equal(scale, scales)
    print("same as the oracle")
