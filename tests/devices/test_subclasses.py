"""A device's limits hold whatever a subclass overrides, and a slip in a name is caught."""

import dataclasses

import jax
import numpy as np
import pytest

import jaxcube
from jaxcube.devices import Ascend, Device, UnsupportedError, Xla

X, EYE = np.ones((2, 4, 4), "float16"), np.eye(4, dtype="float16")
CODES = np.ones((4, 2), "uint8"), np.ones(4, "float32")
# The method that computes, the method that accepts, and a call that reaches both.
CALLS = [
    ("flat_quant", "flat_quant", lambda: jaxcube.flat_quant(X, EYE, EYE)),
    ("fake_flat_quant", "flat_quant", lambda: jaxcube.fake_flat_quant(X, EYE, EYE)),
    ("flat_quant_mx", "flat_quant_mx", lambda: jaxcube.flat_quant_mx(X, EYE, EYE)),
    ("matmul", "matmul", lambda: jaxcube.matmul(EYE, EYE)),
    ("matmul", "matmul", lambda: jaxcube.w4a8_matmul(np.int8(EYE), CODES[0], 1)),
    ("matmul", "matmul", lambda: jaxcube.quant_matmul(CODES, CODES)),
    ("philox", "philox", lambda: jaxcube.philox(0, 0, 4)),
    ("clamp", "clamp", lambda: jaxcube.clamp(X, 0)),
    ("elementwise", "elementwise", lambda: jaxcube.clamp(X, 0)),
]


def refuse(self, *arguments):
    raise UnsupportedError("refused")


def compute(self, *arguments):
    raise AssertionError("the limits were skipped")


@pytest.mark.parametrize("lend", [False, True])
@pytest.mark.parametrize(("method", "accept", "call"), CALLS)
def test_overriding_an_op_does_not_skip_its_limits(method, accept, call, lend):
    strict = type("Strict", (Device,), {f"accept_{accept}": refuse})
    own = type("Own", (Xla if lend else strict,), {method: compute})
    with jaxcube.default_device(own(like=strict()) if lend else own()):  # noqa: SIM117
        with pytest.raises(UnsupportedError, match="refused"):
            call()


def test_an_override_gets_the_devices_choices_and_may_hand_the_call_to_another():
    @dataclasses.dataclass(frozen=True)
    class Doubling(Ascend):
        def matmul(self, a, b, columns, call):
            assert call.tiling and call.cuts_scale
            return 2 * super().matmul(a, b, columns, self.accept_matmul(call, columns))

    class Borrowing(Device):
        def matmul(self, a, b, columns, call):
            return Ascend().matmul(a, b, columns, call)

    assert (jaxcube.matmul(EYE, EYE, device=Doubling(Ascend().platform)) == 2 * EYE).all()
    assert (jaxcube.matmul(EYE, EYE, device=Borrowing()) == EYE).all()


@pytest.mark.parametrize("base", [Device, Xla, Ascend])
@pytest.mark.parametrize(
    ("wrong", "right"),
    [
        ("accept_mat_mul", "accept_matmul"),
        ("accept_w4a8_matmul", "accept_matmul"),
        ("acept_philox", "accept_philox"),
        ("accept_groups", "accept_group_list"),
        ("flatquant", "flat_quant"),
        ("MatMul", "matmul"),
        ("clmap", "clamp"),
    ],
)
def test_a_misspelt_override_is_refused_with_the_right_name(base, wrong, right):
    with pytest.raises(TypeError, match=rf"Mine\.{wrong} .* did you mean {right}\?"):
        type("Mine", (base,), {wrong: compute})
    with pytest.raises(TypeError, match=right):
        type("Mine", (type("Mixin", (), {wrong: compute}), base), {})


def test_helpers_with_names_of_their_own_are_welcome():
    names = ["matmul_count", "clamped_rows", "describe", "_accept_shape", "plan_matmul"]
    assert set(names) <= set(dir(type("Mine", (Device,), dict.fromkeys(names, compute))))


@pytest.mark.parametrize("device", [Xla(), Ascend("910B2")])
def test_a_new_elementwise_op_needs_no_edit_to_a_device(device):
    x = jax.numpy.arange(100_001, dtype="bfloat16")

    def square(x):
        device.accept_elementwise("square", {"x": x})
        return device.elementwise(lambda x: x * x, {"x": x})

    np.testing.assert_array_equal(jax.jit(square)(x), x * x)
    np.testing.assert_array_equal(jax.grad(lambda x: square(x).sum())(x), 2 * x)
