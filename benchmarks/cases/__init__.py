"""What the table times. Each module here has a generator `cases()`."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Case:
    """One row: `call(*arrays)`, and the other ways to the same result.

    With `arrays`, the call is also timed on NumPy copies of them and inside a `jit`.
    """

    function: str
    work: str  # sizes, dtypes and options
    call: Callable[..., Any]
    arrays: tuple[Any, ...] = ()
    peers: Mapping[str, Callable[[], Any]] = field(default_factory=dict)
    device: str = ""
