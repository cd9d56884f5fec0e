"""The mismatch map as a picture."""

import os
from pathlib import Path

import numpy as np

from jaxcube.core.files import replacing
from jaxcube.golden.comparing._report import Report


def plot(report: Report, path: str | os.PathLike[str]) -> None:
    """Draw where each output's mismatches lie. The suffix of `path` picks the file format."""
    try:
        from matplotlib.figure import Figure
    except ImportError:
        raise ValueError("the plot needs matplotlib: pip install 'jaxcube[plot]'") from None

    panels = max(len(report.results), 1)
    figure = Figure(figsize=(7 * panels, 5), layout="constrained")
    for result, axes in zip(
        report.results, figure.subplots(1, panels, squeeze=False)[0], strict=False
    ):
        axes.set_title(f"{result.name}: {result.status}", parse_math=False)
        if not (tally := result.map):
            axes.set_axis_off()
            continue
        for axis in (0, 1):  # a lone mismatch must not fall between two pixels
            while tally.counts.shape[axis] > 256:
                tally = tally.doubled(axis)
        (height, width), (rows, columns) = tally.block, tally.counts.shape
        image = axes.imshow(
            np.ma.masked_equal(tally.counts, 0),
            cmap="autumn_r",
            vmin=0,
            vmax=max(tally.counts.max(), 1),
            extent=(0, columns * width, rows * height, 0),
            aspect="auto",
            interpolation="nearest",
        )
        axes.set(
            xlim=(0, tally.matrix[1]), ylim=(tally.matrix[0], 0), xlabel="column", ylabel="row"
        )
        figure.colorbar(image, label=f"mismatches in each {height}x{width} block")
    with replacing(path) as draft, draft.open("wb") as file:
        figure.savefig(file, format=Path(path).suffix[1:] or "png")
