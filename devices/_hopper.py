"""The device with the fused FlatQuant kernel."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxcube.core.dtypes import parse_dtype
from jaxcube.devices._xla import Xla
from jaxcube.kernels.flat_quant import Arithmetic
from jaxcube.kernels.hopper.layout import SHAPES

_CAPABILITY = "9.0"
_MULTIPROCESSORS = 132  # of an H100 SXM or an H200, for code that is lowered with no card at hand


class Path(NamedTuple):
    """Whether a call runs the fused kernel, and why."""

    fused: bool
    reason: str


@dataclass(frozen=True)
class Hopper(Xla):
    """Xla() with a fused FlatQuant kernel for the H100 and H200, not yet run on hardware.

    Other ops, shapes, dtypes and cards, and the CPU, get the schedule of `Xla()`, whose arithmetic
    is the same. `flat_quant_path` says which a call gets. With `interpret`, Pallas simulates the
    kernel on the host, slowly.
    """

    interpret: bool = False

    def flat_quant_path(self, shape: Sequence[int], dtype: Any = "float16") -> Path:
        """The path that an `x` of `shape`, `(..., M, N)`, takes on JAX's default device."""
        if np.ndim(shape) != 1 or len(shape) < 2 or any(int(s) != s or s < 0 for s in shape):
            raise ValueError(f"shape must be sizes (..., M, N), got {shape!r}")
        m, n = map(int, shape[-2:])
        sizes = ((int(np.prod(shape[:-2])), m, n), (m, m), (n, n))
        obstacle = self._obstacle(*(jax.ShapeDtypeStruct(s, parse_dtype(dtype)) for s in sizes))
        if not (obstacle or self.interpret or _card()):
            obstacle = f"the kernel needs an H100 or H200, and JAX runs on {jax.default_backend()}"
        manner = "interpreted" if self.interpret else "compiled"
        return Path(not obstacle, obstacle or f"the {manner} kernel covers {m}x{n}")

    def flat_quant(
        self, x: Array, p1: Array, p2: Array, clip_ratio: Array, active: Array | None
    ) -> tuple[Array, Array]:
        arguments = x, p1, p2, clip_ratio, active
        if self._obstacle(x, p1, p2):
            return super().flat_quant(*arguments)
        from jaxcube.kernels.hopper import kernel as hopper  # Pallas is slow to import

        _, m, n = x.shape
        if self.interpret:
            return hopper.interpreted(m, n)(*arguments)
        kernel = hopper.compiled(m, n, getattr(_card(), "core_count", _MULTIPROCESSORS))

        def by_xla(*arguments: Any) -> tuple[Array, Array]:
            codes, scales = Xla.flat_quant(self, *arguments)
            return codes.reshape(len(x), -1), scales

        return lax.platform_dependent(*arguments, cuda=kernel, default=by_xla)

    def _obstacle(self, x: Any, p1: Any, p2: Any) -> str | None:
        """What keeps a call from the kernel, even if it is lowered for a GPU."""
        tokens, m, n = x.shape
        if self.accept_flat_quant(x, p1, p2, 4) != Arithmetic(x.dtype):
            return "the kernel has the arithmetic of Xla(), not that of a chip"
        if x.dtype not in (jnp.float16, jnp.bfloat16):
            return f"the kernel takes float16 and bfloat16, not {x.dtype}"
        if (m, n) not in SHAPES:
            return f"the kernel covers {', '.join(f'{m}x{n}' for m, n in SHAPES)}, not {m}x{n}"
        if tokens == 0:
            return "there are no tokens"
        mesh = jax.sharding.get_abstract_mesh()
        if self.interpret and any(mesh.shape[axis] > 1 for axis in mesh.manual_axes):
            return "the interpreter cannot run on several shards at once"
        card = None if self.interpret else _card()
        if card and getattr(card, "compute_capability", None) != _CAPABILITY:
            return f"the kernel needs an H100 or H200, not {card.device_kind}"
        return None


def _card() -> Any:
    """JAX's default device, if that is a GPU."""
    device = jax.local_devices()[0]
    return device if device.platform == "gpu" else None
