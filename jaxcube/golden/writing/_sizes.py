"""Shapes such as "T H/2", whose sizes are arithmetic on names. They are parsed, never evaluated."""

import ast
import dataclasses
import math
import operator
import re
from collections.abc import Callable, Iterator, Mapping
from fractions import Fraction
from typing import Any

from jaxcube.golden._arguments import whole

type Sizes = Mapping[str, Any]

_LONGEST = 200  # characters in a shape
_OPERATORS: dict[type, Callable[[Any, Any], Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
}
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "ceil": math.ceil,
    "floor": math.floor,
    "min": min,
    "max": max,
}


@dataclasses.dataclass(frozen=True)
class Size:
    """The length of one axis."""

    tree: ast.expr

    def __str__(self) -> str:
        return ast.unparse(self.tree)

    @property
    def names(self) -> list[str]:
        return list(_names(self.tree))

    def __call__(self, sizes: Sizes) -> int:
        try:
            value = _value(self.tree, sizes)
        except ZeroDivisionError:
            value = Fraction(-1)
        if value.denominator != 1 or not 0 <= value <= 2**62:
            given = ", ".join(f"{name} = {sizes[name]}" for name in dict.fromkeys(self.names))
            raise ValueError(f"the size {self} must be a whole number, 0 to 2^62, but {given}")
        return int(value)

    def grain(self, axis: str, sizes: Sizes, unit: int = 1) -> int:
        """The least step along `axis` that moves this size on by a whole multiple of `unit`."""
        slope, grain = _slope(self.tree, axis, sizes)
        if not slope or slope < 0:
            raise ValueError(f"the size {self} is not a multiple or a fraction of {axis}")
        return math.lcm(grain, (slope / unit).denominator)


def parse_axes(shape: Any) -> tuple[Size, ...]:
    """The sizes in "T H/2", "T, H / 2", `(4, "H")` or `4`. A scalar is "" or `()`."""
    if not isinstance(shape, str):
        listed = shape if isinstance(shape, tuple | list) else [shape]
        words = (each if isinstance(each, str) else whole("a size", each, 0) for each in listed)
        shape = ",".join(map(str, words))
    # A space between two operands starts a new axis.
    text = re.sub(r"(?<=[\w)])\s+(?=[\w(])", ",", shape.strip())
    try:
        whole("its length", len(text), 0, _LONGEST)
        tree = ast.parse(text or "()", mode="eval").body
        sizes = tree.elts if isinstance(tree, ast.Tuple | ast.List) else [tree]
        axes = tuple(map(Size, sizes))
        for size in axes:
            _ = size.names
    except SyntaxError, ValueError:
        raise ValueError(
            'a shape is sizes such as "T H/2", made of names, integers, + - * / //, '
            f"{', '.join(_FUNCTIONS)}; got {shape!r}"
        ) from None
    return axes


def _operands(node: ast.expr) -> tuple[Callable[..., Any], list[ast.expr]]:
    match node:
        case ast.BinOp(left, op, right) if type(op) in _OPERATORS:
            return _OPERATORS[type(op)], [left, right]
        case ast.Call(ast.Name("ceil" | "floor" as name), [_] as operands, []):
            return _FUNCTIONS[name], operands
        case ast.Call(ast.Name("min" | "max" as name), [_, _, *_] as operands, []):
            return _FUNCTIONS[name], operands
    raise ValueError(ast.unparse(node))


def _names(node: ast.expr) -> Iterator[str]:
    if isinstance(node, ast.Name):
        yield node.id
    elif not (isinstance(node, ast.Constant) and type(node.value) is int):
        for operand in _operands(node)[1]:
            yield from _names(operand)


def _value(node: ast.expr, sizes: Sizes) -> Fraction:
    match node:
        case ast.Name(name):
            return Fraction(sizes[name])
        case ast.Constant(int(number)):
            return Fraction(number)
    function, operands = _operands(node)
    return Fraction(function(*(_value(operand, sizes) for operand in operands)))


def _slope(node: ast.expr, axis: str, sizes: Sizes) -> tuple[Fraction | None, int]:
    """What a size gains for each step along `axis`, and the steps that need no rounding."""
    if isinstance(node, ast.Name) and node.id == axis:
        return Fraction(1), 1
    if axis not in _names(node):
        return None, 1
    function, operands = _operands(node)
    slopes, grains = zip(*(_slope(operand, axis, sizes) for operand in operands), strict=True)
    fixed = [_value(each, sizes) for each in operands if axis not in _names(each)]
    moving = [slope for slope in slopes if slope is not None]
    slope = None
    if function in (math.ceil, math.floor):
        slope = slopes[0]
    elif function in (operator.add, operator.sub) and len(moving) == 2:
        slope = function(*moving)
    elif function is operator.mul and fixed and moving:
        slope = moving[0] * fixed[0]
    elif function in (operator.truediv, operator.floordiv) and any(fixed) and slopes[0]:
        slope = slopes[0] / fixed[0]
    return slope, math.lcm(*grains, slope.denominator if slope else 1)
