"""How good a layer is, in terms that can be compared between layers and models."""

import os
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxcube.learn import _arguments as check
from jaxcube.learn._layers import FakeQuantLinear, QuantLinear
from jaxcube.learn._rounding import quantize, weight_rows
from jaxcube.learn._statistics import chunks
from jaxcube.learn._transform import Transform


class Sqnr(NamedTuple):
    """Signal over quantization noise in dB: of all tokens together, and of the median token."""

    pooled: float
    median: float


class Report(NamedTuple):
    """The SQNR of a layer's output, beside that of two W4A4 layers that need no calibration."""

    layer: Sqnr
    hadamard: Sqnr
    round_to_nearest: Sqnr

    def __str__(self) -> str:
        rows = (
            f"{name.replace('_', ' '):<17}{pooled:>7.1f}{median:>14.1f}"
            for name, (pooled, median) in self._asdict().items()
        )
        return "\n".join([f"{'SQNR, dB':<17}{'pooled':>7}{'median token':>14}", *rows])


def report(layer: QuantLinear | FakeQuantLinear, x: ArrayLike, w: ArrayLike) -> Report:
    """Compare `layer(x)` with `x @ w.T`, the bias left out. Give it tokens that it has not seen."""
    x, w = _checked(layer, x, w)
    rotation = Transform.hadamard(x.shape[1])
    p1, p2 = (jnp.eye(len(p), dtype=jnp.float32) for p in (rotation.p1, rotation.p2))
    with check.offline():
        plain = [
            QuantLinear(t, quantize(weight_rows(t, w), 1.0))
            for t in (rotation, rotation.replace(p1=p1, p2=p2))
        ]
        layers = [layer.replace(bias=None), *plain]
        energies = []
        for size, chunk in chunks(x):
            wanted = np.asarray(jnp.inner(chunk.astype(jnp.float32), w), np.float64)
            errors = [np.asarray(each(chunk), np.float64) - wanted for each in layers]
            energies.append(np.square([wanted, *errors]).sum(2)[:, :size])
    signal, *noises = np.concatenate(energies, axis=1)
    return Report(*(_sqnr(signal, noise) for noise in noises))


def plot(
    layer: QuantLinear | FakeQuantLinear,
    x: ArrayLike,
    w: ArrayLike,
    path: str | os.PathLike[str] | None = None,
) -> Any:
    """A matplotlib figure of each channel's largest magnitude before and after the transform."""
    try:
        from matplotlib.figure import Figure
    except ImportError as error:
        raise ImportError("the plot needs matplotlib: pip install 'jaxcube[plot]'") from error

    x, w = _checked(layer, x, w)
    with check.offline():
        sides = {
            "activations": (x, layer.transform(x.astype(jnp.float32))),
            "weights": (w, layer.transform.for_weights(x.dtype)(w)),
        }
    figure = Figure(figsize=(11, 4), layout="constrained")
    for axes, (title, arrays) in zip(figure.subplots(1, 2), sides.items(), strict=True):
        for label, array in zip(("before", "after"), arrays, strict=True):
            axes.plot(np.abs(np.asarray(array, np.float32)).max(0), label=label, linewidth=0.7)
        axes.set(title=title, xlabel="channel", ylabel="largest magnitude", ylim=(0, None))
        axes.legend()
    if path is not None:
        figure.savefig(path)
    return figure


def _checked(layer: QuantLinear | FakeQuantLinear, x: ArrayLike, w: ArrayLike) -> tuple[Any, Any]:
    width = layer.transform.width
    tokens, weight = check.tokens("x", x, width), check.weight("w", w, width)
    outputs = len(layer.weight.scale if isinstance(layer, QuantLinear) else layer.weight)
    if not len(tokens):
        raise ValueError("x must hold at least one token, got none")
    if len(weight) != outputs:
        raise ValueError(f"w must have the layer's {outputs} rows, got shape {weight.shape}")
    return tokens, weight


def _sqnr(signal: np.ndarray, noise: np.ndarray) -> Sqnr:
    def decibels(signal: Any, noise: Any) -> np.ndarray:
        with np.errstate(divide="ignore", invalid="ignore"):
            return np.where(noise == 0, np.inf, 10 * np.log10(signal / noise))

    live = (signal != 0) | (noise != 0)  # padding tokens say nothing
    median = np.median(decibels(signal[live], noise[live])) if live.any() else np.inf
    return Sqnr(float(decibels(signal.sum(), noise.sum())), float(median))
