import types

import numpy as np
import pytest

from jaxcube import learn


@pytest.fixture(scope="session")
def linear():
    """Correlated activations with outlier channels, whose width splits into 6 x 8."""
    rng = np.random.default_rng(0)
    mixing = (np.eye(48) + rng.normal(size=(48, 4)) @ rng.normal(size=(4, 48)) / 3) * rng.lognormal(
        sigma=1.2, size=48
    )
    x, held_out = np.float32(rng.normal(size=(2, 256, 48)) @ mixing)
    w, bias = np.float32(rng.normal(size=(24, 48))), np.float32(rng.normal(size=24))
    return types.SimpleNamespace(x=x, held_out=held_out, w=w, bias=bias)


@pytest.fixture(scope="session")
def layer(linear):
    return learn.calibrate(linear.x, linear.w, bias=linear.bias)


@pytest.fixture(scope="session")
def skewed():
    """Neither symmetric nor orthogonal, so that no wrong transpose can hide."""
    rng = np.random.default_rng(1)
    p1, p2 = (np.float32(np.eye(n) + rng.normal(size=(n, n)) / 5) for n in (6, 8))
    return learn.Transform(p1, p2, np.float32(rng.lognormal(sigma=0.5, size=48)), 0.9)


@pytest.fixture(scope="session")
def sqnr():
    def decibels(y, wanted, axis=None):
        y, wanted = np.asarray(y, np.float64), np.asarray(wanted, np.float64)
        with np.errstate(divide="ignore"):
            return 10 * np.log10(np.square(wanted).sum(axis) / np.square(y - wanted).sum(axis))

    return decibels
