"""`quantize`, `fake_quantize` and the products of `quant_matmul`, at decode and prefill sizes."""

from functools import partial

import jax.numpy as jnp

import jaxcube
from benchmarks import peers, quantizer_peers
from benchmarks.cases import Case
from benchmarks.inputs import described, normal
from jaxcube import Quantizer

DECODE, PREFILL = (1, 4096), (2048, 4096)
GROUPED = Quantizer("int4", group=128)
QUANTIZERS = [*map(Quantizer, ("int8", "fp8", "mxfp4", "mxfp8")), GROUPED]
PAIRS = [
    ("int8", "int8"),
    ("int8", "int4"),
    ("int4", "int4"),
    ("int4", GROUPED),
    ("fp8", "fp8"),
    ("mxfp4", "mxfp4"),
    ("mxfp8", "mxfp8"),
    (None, "int8"),
    (None, GROUPED),
]


def quantizers(shapes=(DECODE, PREFILL), libraries=True):
    for shape in shapes:
        x = normal(shape, "bfloat16")
        yield Case("copy", described(shape, "bfloat16"), jnp.copy, (x,))
        for op, plain in quantizer_peers.QUANTIZER_PEERS.items():
            for q in QUANTIZERS:
                others = peers.in_both_schedules(plain, x, q)
                if libraries:
                    others |= quantizer_peers.of_libraries(x, q, op is jaxcube.fake_quantize)
                work = described(shape, "bfloat16,", str(q))
                yield Case(op.__name__, work, partial(op, quantizer=q), (x,), others, "xla")


def products(rows=(1, 16, 512), n=4096, k=4096):
    """The peer dequantizes both operands and multiplies, in float32 or bfloat16."""
    weights = normal((n, k), "bfloat16")
    for x_kind, w_kind in PAIRS:
        w = jaxcube.quantize(weights, w_kind)
        for m in rows:
            x = normal((m, k), "bfloat16")
            x = jaxcube.quantize(x, x_kind) if x_kind else x
            others = {
                f"JAX, {dtype}": partial(quantizer_peers.dequantize_then_multiply, x, w, dtype)
                for dtype in ("float32", "bfloat16")
            }
            work = described((m, n, k), f"{x_kind or 'bfloat16'} by {w_kind}")
            yield Case("quant_matmul", work, jaxcube.quant_matmul, (x, w), others, "xla")


def cases():
    yield from quantizers()
    yield from products()
