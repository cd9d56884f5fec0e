"""How good a layer is, in terms that can be compared between layers and models."""

import os
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxcube.core.files import replacing
from jaxcube.learn import _arguments as check
from jaxcube.learn._chunks import chunks
from jaxcube.learn._gptq import quantize
from jaxcube.learn._layers import Layer, QuantLinear
from jaxcube.learn._schemes import SCHEMES
from jaxcube.learn._transform import Transform, single, with_clip_in_range


class Sqnr(NamedTuple):
    """Signal over quantization noise in dB: of all tokens together, and of the median token."""

    pooled: float
    median: float


class Report(NamedTuple):
    """The SQNR of a layer's output, beside that of two layers of its scheme with no calibration."""

    layer: Sqnr
    hadamard: Sqnr
    round_to_nearest: Sqnr

    def __str__(self) -> str:
        rows = (
            f"{name.replace('_', ' '):<17}{pooled:>7.1f}{median:>14.1f}"
            for name, (pooled, median) in self._asdict().items()
        )
        return "\n".join([f"{'SQNR, dB':<17}{'pooled':>7}{'median token':>14}", *rows])


def report(layer: Layer, x: ArrayLike, w: ArrayLike) -> Report:
    """Compare `layer(x)` with `x @ w.T`, the bias left out. Give it tokens that it has not seen."""
    x, w = _checked(layer, x, w)
    with check.offline():
        layers = [layer.replace(bias=None), *_uncalibrated(w, layer.transform.scheme)]
        energies = []
        for size, chunk in chunks(x):
            in_units, unit = check.on_host(_energies([each(chunk) for each in layers], chunk, w))
            energies.append(np.asarray(in_units, np.float64)[:, :size] * float(unit) ** 2)
    signal, *noises = np.concatenate(energies, axis=1)
    return Report(*(_sqnr(signal, noise) for noise in noises))


def plot(
    layer: Layer, x: ArrayLike, w: ArrayLike, path: str | os.PathLike[str] | None = None
) -> Any:
    """A matplotlib figure of each channel's largest magnitude before and after the transform."""
    try:
        from matplotlib.figure import Figure
    except ImportError as error:
        raise ImportError("the plot needs matplotlib: pip install 'jaxcube[plot]'") from error

    x, w = _checked(layer, x, w)
    transform = with_clip_in_range(layer.transform)
    with check.offline():
        sides = {
            "activations": (x, transform(x.astype(np.float32))),
            "weights": (w, transform.for_weights(x.dtype)(w.astype(np.float32))),
        }
    figure = Figure(figsize=(11, 4), layout="constrained")
    for axes, (title, arrays) in zip(figure.subplots(1, 2), sides.items(), strict=True):
        for label, array in zip(("before", "after"), arrays, strict=True):
            axes.plot(np.abs(np.float32(check.on_host(array))).max(0), label=label, linewidth=0.7)
        axes.set(title=title, xlabel="channel", ylabel="largest magnitude", ylim=(0, None))
        axes.legend()
    if path is not None:
        with replacing(path) as draft, draft.open("wb") as file:
            figure.savefig(file, format=Path(path).suffix[1:] or "png")
    return figure


def _checked(layer: Layer, x: ArrayLike, w: ArrayLike) -> tuple[np.ndarray, np.ndarray]:
    if not isinstance(layer, Layer):
        raise TypeError(
            f"layer must be one QuantLinear or FakeQuantLinear, got {type(layer).__name__}"
        )
    width = single(with_clip_in_range(layer.transform)).width
    tokens, weight = check.tokens("x", x, width), check.weight("w", w, width)
    outputs = len(layer.weight.values if isinstance(layer, QuantLinear) else layer.weight)
    if not len(tokens):
        raise ValueError("x must hold at least one token, got none")
    if len(weight) != outputs:
        raise ValueError(f"w must have the layer's {outputs} rows, got shape {weight.shape}")
    return tokens, weight


@jax.jit(static_argnums=1)
def _uncalibrated(w: Array, scheme: str) -> list[QuantLinear]:
    """A layer with a rotation, and one with no transform."""
    w, quantizer = w.astype(jnp.float32), SCHEMES[scheme].quantizer
    both = (make(w.shape[1], scheme=scheme) for make in (Transform.hadamard, Transform.identity))
    # A rotation cancels itself, so the weights need no inverse.
    return [QuantLinear(t, quantize(t(w), quantizer, 1.0)) for t in both]


@jax.jit
def _energies(outputs: list[Array], x: Array, w: Array) -> tuple[Array, Array]:
    """Each token's signal and noises, in a unit in which float32 holds squares; and that unit."""
    wanted = x.astype(jnp.float32) @ w.astype(jnp.float32).T
    unit = jnp.abs(wanted).max() + jnp.finfo(jnp.float32).tiny
    parts = [wanted, *(y.astype(jnp.float32) - wanted for y in outputs)]
    return jnp.stack([jnp.square(part / unit).sum(1) for part in parts]), unit


def _sqnr(signal: np.ndarray, noise: np.ndarray) -> Sqnr:
    def decibels(signal: Any, noise: Any) -> np.ndarray:
        with np.errstate(divide="ignore", invalid="ignore"):
            return np.where(noise == 0, np.inf, 10 * np.log10(signal / noise))

    live = (signal != 0) | (noise != 0)  # padding tokens say nothing
    median = np.median(decibels(signal[live], noise[live])) if live.any() else np.inf
    return Sqnr(float(decibels(signal.sum(), noise.sum())), float(median))
