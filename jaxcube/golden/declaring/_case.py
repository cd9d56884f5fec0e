"""One case of any op: its declared tensors with their sizes, and how a block is computed."""

import dataclasses
import math
import shlex
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from jaxcube.core.integers import round_up
from jaxcube.golden.declaring._tensors import In, Out
from jaxcube.golden.declaring._values import make_input
from jaxcube.golden.writing._blocks import Blocks, Files, even_step, grain
from jaxcube.golden.writing._header import HEADER, header
from jaxcube.golden.writing._inputs import Made, Supply
from jaxcube.golden.writing._job import Job
from jaxcube.golden.writing._tensor import Tensor


@dataclasses.dataclass(frozen=True, kw_only=True)
class Case:
    """What an op's function of its options returns, whether it is built in or a user's.

    Attributes:
        options: for the manifest, with the defaults filled in.
        sizes: of the names in the shapes.
        inputs: each draws from the Philox stream of its place here, where absent ones count too.
        compute: takes a block, and that part of each operand. Returns that part of each output.
        operands: the inputs that `compute` takes; by default, all that the op has not `Made`.
        stream: how far to go along each streamed size. The rest of each golden is zero.
        steps: the extent of a block for a chunk size. By default, a block of the largest tensor
            has about that many bytes.
        padding: operands are padded with zeros to whole blocks, and to these sizes where those are
            larger, so that one compilation serves. None leaves them as they are.
        computed: for each output that can overflow, how many of its elements are results.
        remedy: what to try if all of those overflow.
        check: runs once the inputs are written.
        command: by default, each of `options` as a flag.
    """

    options: dict[str, Any]
    sizes: Mapping[str, Any]
    inputs: Mapping[str, In]
    outputs: Mapping[str, Out]
    compute: Callable[..., Sequence[Any]]
    supply: Supply = dataclasses.field(default_factory=Supply)
    operands: Sequence[str] | None = None
    stream: Mapping[str, int] = frozendict()
    steps: Callable[[int], Mapping[str, int]] | None = None
    padding: Mapping[str, int] | None = frozendict()
    launch: Mapping[str, int] = frozendict()
    computed: Mapping[str, int] = frozendict()
    remedy: str = "use smaller inputs"
    check: Callable[[Blocks, Files], None] | None = None
    command: str | None = None

    def job(self, op: str, chunk_size: int, with_header: bool) -> Job:
        inputs = [
            make_input(name, self.inputs, self.sizes, self.stream, self.supply)
            for name, each in self.inputs.items()
            if each.shape is not None
        ]
        names = self.operands
        if names is None:
            names = [
                name for name, each in self.inputs.items() if not isinstance(each.values, Made)
            ]
        operands = [each.tensor for each in inputs if each.tensor.name in names]
        goldens = [each.tensor(name, self.sizes) for name, each in self.outputs.items()]
        steps = self._steps([*operands, *goldens], chunk_size)
        options = {k: v.item() if isinstance(v, np.generic) else v for k, v in self.options.items()}
        command = self.command or shlex.join(["jaxcube", "golden", op, *flags(options)])
        job = Job(
            op,
            command + " --header" * with_header,
            options,
            inputs,
            Blocks(self.compute, operands, goldens, self.stream, steps, self.padding),
            tuple(
                out.output(each)
                for out, each in zip(self.outputs.values(), goldens, strict=True)
                if out.judged
            ),
            dict(self.launch),
            self.computed,
            self.remedy,
            self.check,
        )
        if not with_header:
            return job
        tensors = [*(each.tensor for each in inputs), *goldens]
        sizes = {n: self.sizes[n] for each in tensors for size in each.axes for n in size.names}
        text = {"header": In(values=Made(np.frombuffer(header(job, sizes), np.uint8)), file=HEADER)}
        listed = make_input("header", text, {}, {}, self.supply)
        return dataclasses.replace(job, inputs=[*inputs, listed])

    def _steps(self, tensors: Sequence[Tensor], chunk_size: int) -> dict[str, int]:
        if self.steps is None:
            return pieces(self.stream, tensors, chunk_size, lambda each: each.dtype.itemsize)
        steps = self.steps(chunk_size)
        return {
            axis: step if step >= self.sizes[axis] else round_up(step, grain(axis, tensors))
            for axis, step in steps.items()
        }


def pieces(
    ends: Mapping[str, int], tensors: Sequence[Tensor], most: int, weight: Callable[[Tensor], int]
) -> dict[str, int]:
    """Even blocks, in which no tensor's elements weigh more than `most`.

    A tensor that comes whole is read for every block, so the blocks may be as large as it is.
    """

    def heaviest(steps: Mapping[str, int]) -> int:
        block = {axis: range(step) for axis, step in steps.items()}
        return max(math.prod(map(len, each.box(block))) * weight(each) for each in tensors)

    grains = {axis: grain(axis, tensors) for axis in ends}
    steps = {axis: max(end, 1) for axis, end in ends.items()}
    most = max(most, heaviest({axis: min(grains[axis], steps[axis]) for axis in ends}))
    while heaviest(steps) > most:
        axis = max((each for each in steps if steps[each] > grains[each]), key=steps.__getitem__)
        steps[axis] = even_step(steps[axis], (steps[axis] + 1) // 2, grains[axis])
    return steps


def flags(options: Mapping[str, Any]) -> list[str]:
    words = []
    for name, value in options.items():
        if value is not None and value is not False:
            words.append("--" + name.replace("_", "-"))
            if value is not True:
                words.append(",".join(map(str, value)) if isinstance(value, tuple) else str(value))
    return words
