"""The outputs of upstream's golden functions, for the cases that these ops cover."""

import json

import ml_dtypes
import numpy as np
import pytest

import jaxcube
from jaxcube import Quantized, Quantizer, quant_matmul, quantize
from tests.ops.quantizers import reference
from tests.oracle import F32

NAMES = {"float8_e4m3fn": "fp8", "float4_e2m1": "fp4"}
VIEWS = {"bfloat16": ml_dtypes.bfloat16, "float8_e4m3fn": reference.FP8}
VIEWS["float8_e8m0"] = reference.E8M0


@pytest.fixture
def case(shared):
    def read(name):
        file = np.load(shared(f"data/quant_cases/{name}.npz"))
        about = json.loads(str(file["about"]))
        dtypes = about["dtypes"]
        return {k: file[k].view(VIEWS.get(t, file[k].dtype)) for k, t in dtypes.items()}, about

    return read


def packed(codes, dtype):
    codes = np.ascontiguousarray(codes)
    return (
        codes.view("u1")[..., 0::2] & 15 | codes.view("u1")[..., 1::2] << 4
        if dtype in ("int4", "float4_e2m1")
        else codes
    )


def same_bits(ours, theirs):
    assert (ours.shape, np.asarray(ours).tobytes()) == (theirs.shape, theirs.tobytes())


@pytest.mark.parametrize("device", ["xla", "950"])
@pytest.mark.parametrize(
    "name",
    [
        *(f"dynamic_quant_{n}" for n in (1, 3, 5, 7, 9)),
        *(f"dynamic_mx_quant_{n}" for n in (1, 2, 5, 6, 8)),
    ],
)
def test_the_quantizers(case, name, device):
    arrays, about = case(name)
    options = about["options"]
    q = Quantizer(
        "mx" * ("mx" in name) + NAMES.get(options["dst"], options["dst"]),
        symmetric=options.get("symmetric", True),
        rounding="away" if options.get("round_mode") == "round" else "even",
        scale_rule="up" if options.get("scale_alg") else "down",
    )
    ours = quantize(arrays["x"], q, device=device)
    same_bits(ours.values, packed(arrays["out_y"], options["dst"]))
    np.testing.assert_array_equal(F32(ours.scale), F32(arrays["out_scale"]), strict=True)
    np.testing.assert_array_equal(ours.offset, arrays.get("out_offset"))


@pytest.mark.parametrize("number", [2, 6])
def test_smooth_scales_are_a_product_ahead_of_the_quantizer(case, number):
    arrays, about = case(f"dynamic_quant_{number}")
    q = Quantizer(about["options"]["dst"], symmetric=about["options"]["symmetric"])
    ours = quantize(F32(arrays["x"]) * F32(arrays["smooth"]), q)
    same_bits(ours.values, packed(arrays["out_y"], q.name))
    same_bits(ours.scale, arrays["out_scale"])


@pytest.mark.parametrize(
    ("number", "device"),
    [*((n, "xla") for n in (1, 2, 3, 4, 6, 7, 8, 9, 10)), (2, "910b2"), (7, "950"), (9, "950")],
)
def test_the_products(case, number, device):
    arrays, about = case(f"quant_matmul_{number}")
    x, w, scale, dtypes = arrays["x1"], arrays["x2"], arrays["w"], about["dtypes"]
    scale = jaxcube.unpack_scale(scale)[0] if dtypes["w"] == "uint64" else scale
    if not about["options"]["transpose_x2"]:
        w, scale = w.T, scale.swapaxes(0, 1) if scale.ndim == 3 else scale
    kinds = [dtypes[k] if "int" in dtypes[k] else None for k in ("x1", "x2")]
    offset = arrays.get("offset")
    if offset is not None:
        kinds[1], scale, offset = Quantizer("int4", 256, False), scale.T, offset.T
    x = Quantized(packed(x, dtypes["x1"]), arrays.get("p", np.ones(len(x), F32)), None, kinds[0])
    w = Quantized(packed(w, dtypes["x2"]), scale, offset, kinds[1])
    y = quant_matmul(x, w, bias=arrays.get("bias"), out_dtype=dtypes["out_y"], device=device)
    same_bits(y, arrays["out_y"])


@pytest.mark.parametrize("device", ["xla", "950"])
@pytest.mark.parametrize("number", [1, 2])
def test_the_weights_only_products(case, number, device):
    arrays, about = case(f"weight_quant_matmul_{number}")
    q = Quantizer(about["dtypes"]["weight"], about["options"]["group_size"] or None, False)
    # The operator adds its offset, where `dequantize` subtracts one.
    w = Quantized(packed(arrays["weight"].T, q.name), arrays["scale"].T, -arrays["offset"].T, q)
    y = quant_matmul(arrays["x"], w, out_dtype=arrays["x"].dtype, device=device)
    same_bits(y, arrays["out_y"])
