"""Quantize the rows of a real weight matrix with FlatQuant, on XLA and on the model of a chip.

python examples/demo.py [FILE.safetensors] [--tensor NAME] [--soc CHIP]
"""

import time
from pathlib import Path
from typing import Annotated

import huggingface_hub
import jax
import numpy as np
import safetensors
import typer

import jaxcube
from jaxcube import learn
from jaxcube.devices import Ascend, Xla

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
OUTLIER_TENSOR = "model.layers.15.mlp.down_proj.weight"


def read_matrix(path: Path | str, name: str | None) -> tuple[str, np.ndarray]:
    """The tensor of that name, or else the matrix whose rows have the most extreme peaks."""

    def peakiness(name: str) -> float:
        squares = np.square(file.get_tensor(name).astype(np.float32))
        return float(np.mean(squares.max(1) / (squares.mean(1) + 1e-30)))

    with safetensors.safe_open(path, "numpy") as file:
        tensors = {key: file.get_slice(key) for key in file.keys()}  # noqa: SIM118
        matrices = [
            key
            for key, tensor in tensors.items()
            if len(tensor.get_shape()) == 2 and tensor.get_dtype() in ("F16", "BF16", "F32")
        ]
        if not matrices or (name and name not in matrices):
            raise ValueError(f"{path} holds no float matrix{f' called {name}' * bool(name)}")
        name = name or max(matrices, key=peakiness)
        return name, file.get_tensor(name)


def default_matrix(name: str | None) -> tuple[str, np.ndarray]:
    try:
        path = huggingface_hub.hf_hub_download(MODEL, "model.safetensors")
    except OSError:
        print(f"{MODEL} cannot be fetched (no network?), so this uses built-in data.")
        rng = np.random.default_rng(0)
        channel_sizes = np.where(rng.random(1536) < 0.01, 20, 1)
        return "normal values with outlier channels", rng.normal(size=(576, 1536)) * channel_sizes
    name, matrix = read_matrix(path, name or OUTLIER_TENSOR)
    return f"{MODEL}, {name}", matrix


def compare_factors(rows: np.ndarray, chip: Ascend) -> None:
    m, n = learn.factorize(rows.shape[1])
    x = jax.numpy.asarray(rows, "float16" if rows.dtype == np.float16 else "bfloat16")
    print(f"{len(x)} rows of {m} x {n} in {x.dtype}, quantized to int4\n")
    print(f"{'factors':10}{'device':22}{'error':>8}{'SQNR':>10}{'time':>12}")
    for label, make in (("identity", np.eye), ("Hadamard", learn.hadamard)):
        p1, p2 = (jax.numpy.asarray(make(size), x.dtype) for size in (m, n))
        exact = np.float32(p1) @ np.float32(x).reshape(-1, m, n) @ np.float32(p2)
        for name, device in (("Xla", Xla()), (f"{chip.platform.soc_version} model", chip)):
            for _ in range(3):  # the first call compiles
                start = time.perf_counter()
                quantized = jax.block_until_ready(jaxcube.flat_quant(x, p1, p2, device=device))
                milliseconds = 1e3 * (time.perf_counter() - start)
            restored = jaxcube.dequantize(quantized).reshape(exact.shape)
            error = np.linalg.norm(restored - exact) / np.linalg.norm(exact)
            figures = f"{error:8.1%}{-20 * np.log10(error):7.1f} dB{milliseconds:9.2f} ms"
            print(f"{label:10}{name:22}{figures}")
    plan = chip.plan_flat_quant((len(x), m, n), x.dtype)
    print("\nTimes are this machine's, not a chip's.")
    print(
        f"The chip's host would pick tiling key {plan.key} on {plan.block_dim} cores. Each holds:"
    )
    for buffer in ("L1", "L0A", "L0B", "L0C", "UB"):
        used, size = plan.buffers[buffer], getattr(chip.platform, f"{buffer.lower()}_size")
        print(f"  {buffer:4}{'#' * round(30 * used / size):.<30} {used:7} of {size} bytes")


def main(
    file: Annotated[Path | None, typer.Argument(help="A safetensors file.")] = None,
    tensor: Annotated[str | None, typer.Option(help="Which matrix to quantize.")] = None,
    soc: Annotated[str, typer.Option(help="The chip to model.")] = "910B2",
) -> None:
    """Quantize the rows of a weight matrix, with identity and with Hadamard factors."""
    try:
        chip = Ascend(soc)
        source, rows = read_matrix(file, tensor) if file else default_matrix(tensor)
        print(source)
        compare_factors(rows, chip)
    except (OSError, ValueError, safetensors.SafetensorError) as error:
        typer.echo(f"error: {error}", err=True)
        raise typer.Exit(2) from None


if __name__ == "__main__":
    typer.run(main)
