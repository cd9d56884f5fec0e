"""The fused kernel, as the compilers make it for an H100."""

import re
from functools import partial

import jax.numpy as jnp
import pytest

import jaxcube
from jaxcube.kernels.hopper.layout import SHAPES
from tests.devices.h100 import APPROXIMATE_DIVISION, compile_for_h100, tokens

on_hopper = partial(jaxcube.flat_quant, device="hopper")
CASES = [(m, n, "bfloat16" if i % 2 else "float16") for i, (m, n) in enumerate(SHAPES)]


def with_every_option(x, p1, p2, ratios, groups):
    return on_hopper(x, p1, p2, clip_ratio=ratios, group_list=groups)


@pytest.mark.parametrize(("m", "n", "dtype"), CASES)
def test_it_is_one_kernel_that_does_not_spill(m, n, dtype):
    options = [((4099,), jnp.float32), ((8,), jnp.int32)] if m > 64 else []
    function = with_every_option if options else on_hopper
    compiled = compile_for_h100(function, *tokens(4099, m, n, dtype), *options)
    assert compiled.count("custom-call") == 1
    assert not re.search(r"\[4099,[\d,]+\]\S* (fusion|copy)\(", compiled.hlo)
    assert ".target sm_90a" in compiled.ptx
    assert "0 bytes stack frame, 0 bytes spill stores" in compiled.ptxas_report
    assert "serialized" not in compiled.ptxas_report  # what ptxas does to a wgmma it distrusts
    for instruction in ("wgmma.mma_async", "cp.async.bulk.tensor", "rcp.rn.f64", "cvt.rn.f16"):
        assert instruction in compiled.ptx
    assert not APPROXIMATE_DIVISION.search(compiled.ptx)
