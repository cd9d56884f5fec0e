import numpy as np

from jaxcube.learn._gptq import quantize
from jaxcube.ops import Quantizer, unpack_int4


def test_gptq_in_blocks_is_gptq_column_by_column():
    rng = np.random.default_rng(0)
    rows = np.float32(rng.normal(size=(3, 300)))
    feedback = np.float32(np.eye(300) + np.tril(rng.normal(size=(300, 300)), -1) / 20)
    steps = rows / (np.abs(rows).max(1, keepdims=True) * 0.8 / 7)
    codes = np.zeros_like(steps)
    for i in reversed(range(300)):
        shift = (steps - codes)[:, i + 1 :] @ feedback[i + 1 :, i]
        codes[:, i] = np.rint(steps[:, i] + shift).clip(-8, 7)
    np.testing.assert_array_equal(
        unpack_int4(quantize(rows, Quantizer("int4"), 0.8, feedback).values), codes
    )
    assert (codes != np.rint(steps)).mean() > 0.1
