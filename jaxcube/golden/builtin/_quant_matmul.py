"""The inputs and the golden of QuantBatchMatmul and WeightQuantBatchMatmul."""

import dataclasses
from functools import partial
from typing import Annotated, Any

import numpy as np
lazy import jax

from jaxcube.core.arguments import either, flag
from jaxcube.core.dtypes import FLOATS, INT32, parse_dtype
from jaxcube.core.integers import round_up
from jaxcube.core.quantizer import Quantizer, as_quantizer
from jaxcube.golden.builtin._options import GOLDEN, OUTPUT, K, M, N, Soc, choose_chip, soc_option
from jaxcube.golden.builtin._product import checked_sizes, product_steps
from jaxcube.golden.builtin._quant_matmul_data import QuantMatmulData
from jaxcube.golden.builtin._quantizers import (
    Asymmetric,
    Group,
    code_dtype,
    likely_chips,
    scale_dtype,
    with_options,
)
from jaxcube.golden.declaring._case import Case
from jaxcube.golden.declaring._op import (
    AllowNonFinite,
    AllowSubnormal,
    Data,
    InputFolder,
    Option,
    Seed,
    builtin,
)
from jaxcube.golden.declaring._tensors import In, Out
from jaxcube.golden.files._storage import CHUNK_SIZE
from jaxcube.golden.writing._inputs import Supply
lazy from jaxcube import ops
lazy from jaxcube.devices import Xla

_COLUMNS = 256  # grouped int4 takes only multiples of this


@builtin
def quant_matmul(
    *,
    m: M,
    n: N,
    k: K,
    x: Annotated[
        Any, Option("The tokens: a quantizer, or float16 or bfloat16; by default that of w.")
    ] = None,
    w: Annotated[Any, Option("The weights: int8, int4, fp8, mxfp4 or mxfp8.")] = "int8",
    group: Group = None,
    asymmetric: Asymmetric = False,
    bias: Annotated[bool, Option("Add a bias.")] = False,
    bias_dtype: Annotated[
        Any, Option("float32, or float16 for float16 tokens; int32 is added before the scales.")
    ] = None,
    out_dtype: Annotated[Any, Option("By default that of float tokens, or else bfloat16.")] = None,
    seed: Seed = 0,
    data: Data = "random",
    inputs: InputFolder = None,
    allow_non_finite: AllowNonFinite = False,
    allow_subnormal: AllowSubnormal = False,
    soc: Soc = None,
) -> Case:
    """Quantized matmul: tokens and weights, their scales, and `x @ w.T + bias`.

    The files are laid out as `jaxcube.quantize` returns them. `group` and `asymmetric` are those
    of the weights, and `w` may also be a `Quantizer`.
    """
    supply = Supply.of(seed, data, inputs, allow_non_finite, allow_subnormal)
    sizes, weights = checked_sizes(m, n, k), with_options(w, group, asymmetric)
    m, n, k = sizes.values()
    tokens = _tokens(weights.name if x is None else x)
    floats = None if isinstance(tokens, Quantizer) else tokens
    out = parse_dtype(out_dtype or floats or "bfloat16", "out_dtype")
    biases = _bias_dtype(flag("bias", bias), bias_dtype, floats)
    if isinstance(tokens, Quantizer):
        declared = _quantized("x", "m", tokens, k, None)
    else:
        declared = {"x": In("m k", tokens)}
    declared |= _quantized("w", "n", weights, k, floats)
    declared |= {"bias": In("n", biases)} if biases else {}

    def product(device: Xla, *arrays: Any) -> jax.Array:
        named = dict(zip(declared, arrays, strict=True))
        a = named["x"]
        if isinstance(tokens, Quantizer):
            a = ops.Quantized(a, named["x_scale"], None, tokens)
        b = ops.Quantized(named["w"], named["w_scale"], named.get("w_offset"), weights)
        return ops.quant_matmul(a, b, bias=named.get("bias"), out_dtype=out, device=device)

    is_exact, grouped_cube = supply.data != "random", bool(weights.group and not floats)

    def steps(chunk_size: int) -> dict[str, int]:
        # The order of a float sum follows the block's shape, so the chunk size must have no say.
        summed_exactly = is_exact or (weights.is_integer and not floats)
        found = product_steps(sizes, chunk_size if summed_exactly else CHUNK_SIZE)
        return found | {"n": min(round_up(found["n"], _COLUMNS), n)} if grouped_cube else found

    def check(device: Xla) -> None:
        block = sizes | steps(CHUNK_SIZE) | ({"n": n} if grouped_cube else {})
        tensors = [each.tensor(name, block) for name, each in declared.items()]
        held = [each.held(each.shape) for each in tensors]
        operands = [jax.ShapeDtypeStruct(each.shape, each.dtype) for each in held]
        jax.eval_shape(partial(product, device), *operands)

    chip = choose_chip(soc, check, likely_chips(weights))
    device, drawn = Xla(like=chip), QuantMatmulData(tokens, weights, k, supply.data)
    options = {
        **sizes,
        "x": tokens.name,
        "w": weights.name,
        "group": weights.group,
        "asymmetric": not weights.symmetric,
        "bias": bool(biases),
        "bias_dtype": biases.name if biases else None,
        "out_dtype": out.name,
    }
    rule = "exact" if is_exact else "matmul"
    return Case(
        options=options | supply.options | soc_option(soc, chip),
        sizes=sizes,
        inputs={
            name: dataclasses.replace(each, values=drawn.values(name, each.dtype))
            for name, each in declared.items()
        },
        outputs={"output": Out("m n", out, file=OUTPUT, golden=GOLDEN, rule=rule)},
        compute=lambda _, *operands: [product(device, *operands)],
        supply=supply,
        stream={"m": m, "n": n},
        steps=steps,
        computed={"output": m * n},
        remedy="use smaller scales",
    )


def _tokens(x: Any) -> Quantizer | np.dtype:
    """A quantizer, or the float type of tokens that are not quantized."""
    try:
        if (dtype := parse_dtype(x)) in FLOATS:
            return dtype
    except TypeError, ValueError:
        pass
    if (quantizer := as_quantizer(x)).group or not quantizer.symmetric:
        raise ValueError(f"no chip takes tokens with a group or an offset, got {quantizer}")
    return quantizer


def _quantized(
    name: str, rows: str, quantizer: Quantizer, k: int, floats: np.dtype | None
) -> dict[str, In]:
    """Beside float tokens, the operator holds the scales and offsets in their type."""
    quantizer.check_packing(k)
    shape = rows, *quantizer.scale_shape(k)
    scales = floats if floats and not quantizer.is_mx else scale_dtype(quantizer)
    parts = {name: In((rows, "k"), code_dtype(quantizer), packed=True)}
    parts[f"{name}_scale"] = In(shape, scales)
    if not quantizer.symmetric:
        parts[f"{name}_offset"] = In(shape, floats or "float16")
    return parts


def _bias_dtype(bias: bool, asked: Any, floats: np.dtype | None) -> np.dtype | None:
    if asked is None:
        return np.dtype("f2" if floats == np.float16 else "f4") if bias else None
    if not bias:
        raise ValueError("bias_dtype says what the bias is, so it needs a bias")
    if (asked := parse_dtype(asked, "bias_dtype")) not in (allowed := (*FLOATS, INT32)):
        raise TypeError(f"bias_dtype must be {either(allowed)}, got {asked}")
    return asked
