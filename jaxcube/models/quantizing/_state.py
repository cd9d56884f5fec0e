"""All that a run knows between two blocks, which is saved so that it can resume there."""

import dataclasses
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxcube.models._kv_cache import KvQuantizer
from jaxcube.models.quantizing._block import Streams


@dataclasses.dataclass
class State:
    """The input of the next block, and what the finished ones have left for the end of the run."""

    streams: Streams
    sqnr: dict[str, float] = dataclasses.field(default_factory=dict)
    kv: dict[str, np.ndarray] = dataclasses.field(default_factory=dict)  # stacked over the blocks

    @property
    def done(self) -> int:
        return len(self.kv.get("mean", ()))

    def advance(self, sqnr: dict[str, float], kv: KvQuantizer) -> None:
        self.sqnr |= sqnr
        self.kv = {name: np.stack([*self.kv.get(name, ()), a]) for name, a in kv._asdict().items()}

    def tensors(self) -> dict[str, Any]:
        streams = {kind: dict(enumerate(each)) for kind, each in vars(self.streams).items()}
        groups: dict[str, Any] = streams | {"sqnr": self.sqnr, "kv": self.kv}
        return {f"{kind}/{key}": a for kind, group in groups.items() for key, a in group.items()}

    @classmethod
    def from_tensors(cls, tensors: dict[str, np.ndarray]) -> State:
        def group(kind: str) -> dict[str, np.ndarray]:
            names = [name for name in tensors if name.startswith(f"{kind}/")]
            return {name.partition("/")[2]: tensors.pop(name) for name in names}

        def stream(kind: str) -> list[Any]:
            batches = group(kind)
            return [jnp.array(batches.pop(str(i))) for i in range(len(batches))]

        sqnr = {name: float(value) for name, value in group("sqnr").items()}
        return cls(Streams(stream("exact"), stream("noisy")), sqnr, group("kv"))
