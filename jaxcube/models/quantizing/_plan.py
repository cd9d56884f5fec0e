"""What will become of each linear, and how large the result will be."""

import dataclasses
import fnmatch
import math
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from jaxcube import learn
from jaxcube.core.quantizer import MX_BLOCK
from jaxcube.learn import storage
from jaxcube.learn._schemes import MXFP4, W4A4, W8A8, Scheme, as_scheme
from jaxcube.models._config import GROUPS
from jaxcube.models._folder import EMBEDDING, HEAD, NORM, Model, Name, open_model, prefix

_BYTES = {"F32": 4, "F16": 2, "BF16": 2}


@dataclasses.dataclass(frozen=True)
class Plan:
    """Printing it gives a table.

    Attributes:
        source: the folder of the float model.
        linears: by its full name, each linear's scheme, or None if it stays in float.
        reasons: for the linears that do not get the scheme that was asked for.
        size, original_size: the bytes of all tensors, after and before.
    """

    source: Path
    linears: dict[str, str | None]
    reasons: dict[str, str]
    size: int
    original_size: int

    @property
    def schemes(self) -> dict[str, Scheme]:
        return {name: as_scheme(scheme) for name, scheme in self.linears.items() if scheme}

    def __str__(self) -> str:
        blocks: dict[tuple[str, str, str], list[int]] = {}
        for name, scheme in self.linears.items():
            _, _, index, own = name.split(".", 3)
            served = as_scheme(scheme).served_as if scheme else "FLOAT"
            blocks.setdefault((own, served, self.reasons.get(name, "")), []).append(int(index))
        rows = [("Linear", "Blocks", "Scheme", "")]
        rows += [(own, _ranges(each), served, why) for (own, served, why), each in blocks.items()]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = ["  ".join(map(str.ljust, row, widths, strict=True)).rstrip() for row in rows]
        sizes = f"Expected size: {_size(self.size)}, from {_size(self.original_size)}"
        return "\n".join([*lines, sizes])


def plan(model: Name, *, scheme: str = "w4a4", skip: Iterable[str] | str = ()) -> Plan:
    """What `quantize` would do with these options. No weight is read."""
    return plan_for(open_model(model), as_scheme(scheme), patterns(skip))


def patterns(skip: Iterable[str] | str) -> list[str]:
    return [skip] if isinstance(skip, str) else list(skip)


def plan_for(model: Model, scheme: Scheme, skip: list[str]) -> Plan:
    if model.schemes:
        raise ValueError(f"{model.folder} is already quantized: use the original model")
    config, linears, reasons = model.config, {}, {}
    names = [prefix(i) + name for i in range(config.depth) for name in config.linears]
    for pattern in skip:
        if not any(_matches(name, pattern) for name in (*names, "lm_head", "model.embed_tokens")):
            raise ValueError(f"--skip {pattern!r} matches no linear; one is named {names[-1]}")
    for start in map(prefix, range(config.depth)):
        for group in GROUPS:
            skipped = [n for n in group if any(_matches(start + n, each) for each in skip)]
            obstacle = storage.width_obstacle(config.linears[group[0]][1], scheme)
            for name in group:
                linears[start + name] = None if skipped else (W8A8 if obstacle else scheme).name
                if skipped:
                    fused = f"vLLM fuses it with {skipped[0]}, which is skipped"
                    reasons[start + name] = "skipped" if name in skipped else fused
                elif obstacle:
                    reasons[start + name] = obstacle
    if not any(linears.values()):
        raise ValueError("--skip leaves no linear to quantize")

    sizes = {
        name: math.prod(place.shape) * _BYTES[place.dtype]
        for name in (
            *outer_tensors(model),
            *(n for i in range(config.depth) for n in model.names_in(i)),
        )
        if (place := model.shards.places[name])
    }
    original = sum(sizes.values())
    for name, own in linears.items():
        if own:
            rows, width = model.shards.places[f"{name}.weight"].shape
            sizes[f"{name}.weight"] = _stored_size(rows, width, as_scheme(own), model.dtype)
    return Plan(model.folder, linears, reasons, sum(sizes.values()), original)


def outer_tensors(model: Model) -> list[str]:
    """Those outside the blocks. vLLM does not load a head that is tied to the embedding."""
    return [EMBEDDING, NORM] + [HEAD] * (not model.config.tied_head)


def _matches(name: str, pattern: str) -> bool:
    """The pattern may describe the linear, its weight or a module around it, from any dot on."""
    spellings = (f"{start}{pattern}{end}" for start in ("", "*.") for end in ("", ".*"))
    return any(fnmatch.fnmatchcase(own, p) for p in spellings for own in (name, f"{name}.weight"))


def _stored_size(rows: int, width: int, scheme: Scheme, dtype: np.dtype) -> int:
    """The loader takes int4 codes one to a byte, and packs them itself."""
    factors = sum(size**2 for size in learn.factorize(width))
    if scheme == W4A4:
        return rows * (width + 8) + 4 * factors + 4
    if scheme == MXFP4:
        return rows * (width // 2 + width // MX_BLOCK) + dtype.itemsize * factors + 4
    return rows * (width + 2 * dtype.itemsize)


def _ranges(numbers: list[int]) -> str:
    firsts = [n for n in numbers if n - 1 not in numbers]
    lasts = [n for n in numbers if n + 1 not in numbers]
    return ",".join(f"{a}-{b}" if a < b else f"{a}" for a, b in zip(firsts, lasts, strict=True))


def _size(count: int) -> str:
    power = min(max(int(math.log10(count)) // 3, 1), 3)
    return f"{count / 1000**power:.1f} {'kMG'[power - 1]}B"
