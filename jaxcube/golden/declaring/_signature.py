"""Which parameters of a user's function take the inputs, and which are its options."""

import dataclasses
import inspect
from collections.abc import Callable, Mapping
from typing import Any, Self

from jaxcube.golden.declaring._tensors import In

_BY_NAME = (inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.KEYWORD_ONLY)


@dataclasses.dataclass(frozen=True)
class Signature:
    """Inputs go by name if the function names them all, and else in their order.

    The function need not take an input that has values of its own, such as a tiling.
    """

    function: Callable[..., Any]
    operands: tuple[str, ...]
    by_name: bool
    defaults: Mapping[str, Any]  # of every named parameter
    keywords: Mapping[str, Any]  # of those that take no input
    takes_any: bool

    @classmethod
    def of(cls, function: Callable[..., Any], inputs: Mapping[str, In]) -> Self:
        try:
            parameters = list(inspect.signature(function).parameters.values())
        except ValueError:  # one written in C may have no signature
            return cls(function, tuple(inputs), False, {}, {}, True)
        kinds = {each.kind for each in parameters}
        defaults = {each.name: each.default for each in parameters if each.kind in _BY_NAME}
        positional = [each.name for each in parameters if each.kind < each.VAR_POSITIONAL]
        operands = tuple(n for n, each in inputs.items() if n in defaults or each.values is None)
        by_name = defaults.keys() >= {*operands}
        if inspect.Parameter.VAR_POSITIONAL in kinds or not by_name:
            roomy = inspect.Parameter.VAR_POSITIONAL in kinds or len(positional) >= len(inputs)
            operands, by_name = tuple(inputs) if roomy else operands, False
        filled = operands if by_name else positional[: len(operands)]
        keywords = {name: default for name, default in defaults.items() if name not in filled}
        return cls(
            function, operands, by_name, defaults, keywords, inspect.Parameter.VAR_KEYWORD in kinds
        )

    def call(self, arrays: Mapping[str, Any], options: Mapping[str, Any]) -> Any:
        """An input that is absent is passed as None."""
        operands = {name: arrays.get(name) for name in self.operands}
        if self.by_name:
            return self.function(**operands, **options)
        return self.function(*operands.values(), **options)
