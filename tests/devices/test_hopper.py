"""What the shared FlatQuant suite leaves out: which path a call takes, and its schedule."""

import os
import re
import subprocess
import sys
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AbstractMesh, AxisType, PartitionSpec

import jaxcube
from jaxcube.devices import Ascend, Hopper, _hopper, backends, resolve
from jaxcube.kernels.flat_quant import Arithmetic
from jaxcube.kernels.hopper import arithmetic
from jaxcube.kernels.hopper.layout import SHAPES
from tests import oracle
from tests.devices.fused import CAN_INTERPRET, fused_device
from tests.devices.h100 import toolkit
from tests.oracle import BF16, F16, F32

ROOT = Path(__file__).parents[2]
ON_GPU = jax.default_backend() == "gpu"
on_hopper = partial(jaxcube.flat_quant, device="hopper")


def assert_oracle(result, x, p1, p2, ratio=1.0):
    codes, scale = oracle.flat_quant(x, p1, p2, ratio)
    np.testing.assert_array_equal(result[0], oracle.pack(codes), strict=True)
    np.testing.assert_array_equal(result[1], scale, strict=True)


def kernels_in(function, *arguments):
    with mock.patch.dict(os.environ, toolkit()):  # a CUDA plugin asks ptxas for its version
        lowered = jax.jit(function).trace(*arguments).lower(lowering_platforms=("cuda",))
    return lowered.as_text().count("custom_call @mosaic_gpu")


def python(*arguments):
    command = [sys.executable, *arguments]
    return subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=120)


def test_it_is_chosen_by_name_and_is_not_the_default():
    assert resolve("hopper") == Hopper() != resolve(None)
    assert "H100" in backends()["hopper"]


def test_importing_jaxcube_leaves_pallas_out():
    done = python("-c", "import sys, jaxcube; print([m for m in sys.modules if '.pallas' in m])")
    assert done.stdout == "[]\n", done.stderr


@pytest.mark.parametrize(
    ("device", "shape", "dtype", "reason"),
    [
        (Hopper(), (3, 64, 72), "fp16", "86x128.* not 64x72"),
        (Hopper(), (3, 64, 64), "fp32", "not float32"),
        (Hopper(), (3, 0, 64, 64), "bf16", "no tokens"),
        (Hopper(like=Ascend("910B2")), (3, 64, 64), "fp16", "not that of a chip"),
    ],
)
def test_other_calls_take_the_xla_path_and_it_says_why(device, shape, dtype, reason):
    path = device.flat_quant_path(shape, dtype)
    assert not path.fused and re.search(reason, path.reason)
    inputs = oracle.exact_inputs(shape, {"fp16": F16, "bf16": BF16, "fp32": F32}[dtype])
    assert kernels_in(partial(jaxcube.flat_quant, device=device), *inputs) == 0


@pytest.mark.parametrize("shape", [(64,), (2, -1, 64), (64.5, 64), "64x64", 64])
def test_a_bad_shape_is_refused(shape):
    with pytest.raises(ValueError, match=r"shape must be sizes \(\.\.\., M, N\)"):
        Hopper().flat_quant_path(shape)


@pytest.mark.skipif(ON_GPU, reason="needs the CPU as JAX's default")
def test_a_cpu_gets_the_xla_path():
    assert Hopper().flat_quant_path((64, 64)) == (
        False,
        "the kernel needs an H100 or H200, and JAX runs on cpu",
    )
    inputs = oracle.exact_inputs((2, 64, 64), F16)
    assert_oracle(on_hopper(*inputs), *inputs)


@pytest.mark.parametrize(("capability", "tokens"), [("8.0", 7), ("9.0", 8), ("10.0", 9)])
def test_only_a_hopper_card_gets_the_kernel(monkeypatch, capability, tokens):
    card = SimpleNamespace(compute_capability=capability, core_count=114, device_kind="that card")
    monkeypatch.setattr(_hopper, "_card", lambda: card)
    fused, reason = Hopper().flat_quant_path((tokens, 64, 64))
    assert fused == (capability == "9.0") != ("not that card" in reason)
    assert kernels_in(on_hopper, *oracle.exact_inputs((tokens, 64, 64), F16)) == fused


def test_it_lowers_for_cuda_under_vmap_and_shard_map_and_with_x64():
    x, p1, p2 = oracle.exact_inputs((4, 3, 56, 64), BF16)
    tokens = PartitionSpec("tokens")

    def one_expert(x, p1):
        return on_hopper(x, p1, p2, clip_ratio=np.full(3, 0.5), group_list=[2])

    mesh = AbstractMesh((2,), ("tokens",), axis_types=(AxisType.Auto,))
    sharded = jax.shard_map(jax.vmap(one_expert), mesh=mesh, in_specs=tokens, out_specs=tokens)
    with jax.enable_x64(True):
        assert kernels_in(sharded, x, np.stack([p1] * 4)) == 1


@pytest.mark.skipif(CAN_INTERPRET, reason="this jax can interpret the kernel")
def test_an_old_jax_refuses_to_interpret():
    with pytest.raises(ValueError, match=r"needs jax 0\.12\.2"):
        jaxcube.flat_quant(*oracle.exact_inputs((64, 64), F16), device=Hopper(interpret=True))


@pytest.mark.parametrize("dtype", [F16, BF16] if ON_GPU else [F16])
@pytest.mark.parametrize(("m", "n"), SHAPES if ON_GPU else [(64, 112), (64, 128), (112, 128)])
def test_every_stage_is_filled_again(m, n, dtype):
    """The interpreter gets only the shapes whose layout no other test has."""
    device = fused_device()
    inputs = oracle.exact_inputs((4 if device.interpret else 4001, m, n), dtype)
    assert device.flat_quant_path((m, n), dtype).fused
    assert_oracle(jaxcube.flat_quant(*inputs, clip_ratio=0.8, device=device), *inputs, 0.8)


@pytest.mark.skipif(not CAN_INTERPRET, reason="interpreting the fused kernel needs jax 0.12.2")
def test_blocks_and_warpgroups_share_the_tokens_without_a_race():
    done = python("-m", "tests.devices.simulate_warpgroups")
    assert (done.returncode, done.stdout) == (0, "same as the oracle\n"), done.stderr


def test_mapped_options_and_infinite_tokens():
    x, p1, p2 = oracle.exact_inputs((2, 56, 64), F16)
    # One element of U overflows and p1 has no zero, so the scale is infinite unless padding is.
    x[0], p1[:] = 0, 1
    x[0, 0], p2[:, 0] = 2000, 1
    p2[:, 1:] /= 64

    def quantize(ratio, total):
        return jaxcube.flat_quant(x, p1, p2, clip_ratio=ratio, group_list=total, device=device)

    device = fused_device()
    ratios, totals = np.float32([0.5, 0.9, -1]), np.int32([[1], [2], [2]])
    values, scale = map(np.asarray, jax.vmap(quantize)(ratios, totals))
    assert_oracle((values[1, 1], scale[1, 1]), x[1], p1, p2, 0.9)
    assert scale[0].tolist() == [np.inf, 0] and np.isnan(scale[2]).all()
    assert not values[[0, 2]].any() and not values[1, 0].any()


def test_the_float16_shortcut_gives_the_codes_of_the_formula():
    rng = np.random.default_rng(0)
    factor = np.ldexp(rng.uniform(1, 2, (512, 1)), rng.integers(-90, 90, (512, 1))).astype(F32)
    # Most lie within a few roundings of a tie. The others are far outside float16's range.
    z = (rng.integers(-9, 9, (512, 512)) + 0.5) * (1 + rng.uniform(-1, 1, (512, 512)) / 2**9)
    z[:, :128] *= 2.0 ** rng.integers(-30, 30, (512, 128))
    y = (z / factor).astype(F32)
    y[:, ::2] = (y[:, ::2].view(np.int32) & -4096).view(F32)  # ties of the first rounding
    expected = np.clip(np.rint(oracle.eleven_bits(oracle.eleven_bits(y) * factor)), -8, 7)
    codes = jax.jit(lambda *a: arithmetic.codes(*a).astype(jnp.int8))(y, factor)
    np.testing.assert_array_equal(codes, expected)


def test_scales_and_factors_are_true_quotients():
    rng = np.random.default_rng(0)
    largest = np.ldexp(rng.uniform(1, 2, 10**5), rng.integers(-100, 120, 10**5)).astype(F32)
    ratio = rng.uniform(0.01, 1, 10**5).astype(F32)
    scaling = jax.jit(partial(arithmetic.token_scaling, how=Arithmetic(F16)))
    scale, factor = scaling(largest, ratio)
    np.testing.assert_array_equal(scale, oracle.eleven_bits(largest) * ratio / F32(7))
    np.testing.assert_array_equal(factor, F32(7) / ratio / oracle.eleven_bits(largest))
