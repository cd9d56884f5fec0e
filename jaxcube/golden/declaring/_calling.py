"""Calls a user's function on one block, and checks what it returns and that it can be streamed."""

import contextlib
import dataclasses
import signal
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
lazy import jax

from jaxcube.core.host import to_numpy
from jaxcube.golden.files._storage import is_float, limits, wide
from jaxcube.golden.writing._blocks import Blocks, Files, grain
from jaxcube.golden.writing._tensor import Block, Tensor

_SHORT_PROBE = 8  # grains


@contextlib.contextmanager
def users_code(what: str) -> Iterator[None]:
    """Turns whatever the user's code raises into bad input, with the line that raised it."""
    try:
        yield
    except (Exception, SystemExit) as error:
        frames = traceback.extract_tb(error.__traceback__)
        ours = __file__.rpartition("golden")[0]
        theirs = [f for f in frames if not f.filename.startswith((ours, "<", contextlib.__file__))]
        own = [frame for frame in theirs if frame.filename == theirs[0].filename]
        place = f" at {own[-1].filename}:{own[-1].lineno}" if own else ""
        if isinstance(error, SystemExit) and error.code == 128 + signal.SIGTERM:  # `kill`
            raise
        raise ValueError(f"{what} raised {type(error).__name__}{place}: {error}") from error


@dataclasses.dataclass(frozen=True)
class Reference:
    """A function of a block's operands. `results` has None for an output that is not kept."""

    name: str
    function: Callable[..., Any]
    results: Mapping[str, Tensor | None]

    def __call__(self, block: Block, *operands: np.ndarray) -> list[np.ndarray]:
        # JAX would otherwise narrow a 64-bit operand or result, without a word.
        dtypes = [each.dtype for each in (*operands, *self.results.values()) if each is not None]
        is_wide = any(dtype.itemsize == 8 for dtype in dtypes)
        x64 = jax.enable_x64(True) if is_wide else contextlib.nullcontext()
        with users_code(self.name), x64:
            returned = self.function(*operands)
        pairs = zip(self.results.values(), self._listed(returned), strict=True)
        return [self._checked(tensor, block, value) for tensor, value in pairs if tensor]

    def _listed(self, returned: Any) -> Sequence[Any]:
        names = list(self.results)
        if isinstance(returned, Mapping) and returned.keys() == self.results.keys():
            return [returned[name] for name in names]
        several = isinstance(returned, tuple | list)
        values = returned if several else [] if returned is None else [returned]
        if len(values) != len(names) or isinstance(returned, Mapping):
            found = f"the keys {list(returned)}" if isinstance(returned, Mapping) else len(values)
            raise ValueError(
                f"{self.name} must return {len(names)} result{'s' * (len(names) > 1)} "
                f"({', '.join(names)}), and returned {found}"
            )
        return values

    def _checked(self, tensor: Tensor, block: Block, value: Any) -> np.ndarray:
        with users_code(f"reading the result {tensor.name} of {self.name}"):
            array = to_numpy(value, tensor.name)
        if array.dtype.kind in "OSUcmM" or array.dtype.names or "complex" in array.dtype.name:
            found = array.dtype if hasattr(value, "dtype") else type(value).__name__
            raise ValueError(f"{self.name} must return real numbers for {tensor.name}, got {found}")
        wanted = tensor.held(tuple(map(len, tensor.box(block))))
        if array.shape != wanted.shape:
            piece = "".join(f" for a piece with {a} = {len(part)}" for a, part in block.items())
            raise ValueError(
                f"{self.name} returned {tensor.name} with the shape {list(array.shape)}, but "
                f"[{', '.join(map(str, tensor.axes))}] is {list(wanted.shape)}{piece}"
            )
        return _cast(array, wanted.dtype)


def _cast(array: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """As `astype`, which leaves undefined a float that the integer type lacks: that saturates."""
    if array.dtype == dtype:
        return array
    if is_float(dtype) or dtype.kind == "b":
        return (array if np.can_cast(array.dtype, dtype, "unsafe") else wide(array)).astype(dtype)
    if not is_float(array.dtype):
        return array.astype(np.int64).astype(dtype)
    least, most = limits(dtype)
    roomy = np.float32 if array.itemsize < 8 and dtype.itemsize < 4 else np.float64
    values = np.nan_to_num(np.atleast_1d(array).astype(roomy))
    inner = np.clip(values, least, np.nextafter(roomy(most + 1), roomy(0)))
    integers = inner.astype(dtype if dtype.kind in "iu" else np.int8)
    integers[values >= most] = most
    return integers.astype(dtype).reshape(array.shape)


def require_independent(blocks: Blocks, files: Files, name: str) -> None:
    """Refuses a function whose results depend on where a streamed axis is cut.

    Among other neighbours, a slice must give the very same bytes. In a piece of another length it
    need only come close, since libraries choose their order of summation by the shape.
    """
    for axis, end in blocks.ends.items():
        unit = grain(axis, [*blocks.operands, *blocks.results])
        # A case of one block is right in any event, so a glance is enough to warn of larger ones.
        reach = blocks.steps[axis] if blocks.steps[axis] < end else _SHORT_PROBE * unit
        if (count := min(max(reach, 2 * unit), end) // unit) < 2:
            continue
        probe = {**blocks[0], axis: range(count * unit)}
        expected = blocks.compute(probe, *blocks.read(files, probe))
        trials = [(True, range(unit)), (True, range((count - 1) * unit, count * unit))]
        for padded, part in [*trials, (False, trials[1][1])]:
            piece = {**probe, axis: part}
            operands = blocks.read(files, piece)
            if padded:  # with copies of itself, which are sure to be valid
                pairs = zip(blocks.operands, operands, strict=True)
                operands = [_repeated(tensor, array, axis, count) for tensor, array in pairs]
            found = blocks.compute(probe if padded else piece, *operands)
            for tensor, ours, theirs in zip(blocks.results, expected, found, strict=True):
                turn, place = part.start // unit, _place(tensor, axis)
                ours = np.split(ours, count, place)[turn]
                theirs = np.split(theirs, count, place)[turn] if padded else theirs
                if not _agree(ours, theirs, exactly=padded):
                    cause = (
                        "the other slices, or on chance"
                        if padded
                        else "where a piece starts or ends"
                    )
                    raise ValueError(
                        f"{name} is declared with stream={axis!r}, but its result {tensor.name} "
                        f"is not independent along {axis}: it depends on {cause}. Leave out "
                        "stream, or choose another axis"
                    )


def _place(tensor: Tensor, axis: str) -> Any:
    return next((place for place, size in enumerate(tensor.axes) if axis in size.names), None)


def _repeated(tensor: Tensor, array: np.ndarray, axis: str, count: int) -> np.ndarray:
    if (place := _place(tensor, axis)) is None:
        return array
    return np.tile(array, [count if each == place else 1 for each in range(array.ndim)])


def _agree(ours: np.ndarray, theirs: np.ndarray, exactly: bool) -> bool:
    a, b = wide(ours), wide(theirs)
    if exactly:
        return np.array_equal(a, b, equal_nan=True)
    typical = np.abs(a[np.isfinite(a)]).mean() if np.isfinite(a).any() else 0
    room = typical / 32 if is_float(ours.dtype) else int(ours.dtype.kind != "b")
    return bool(np.isclose(a, b, 1 / 32, room, equal_nan=True).mean() >= 0.95)
