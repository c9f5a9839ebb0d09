"""Symbolic sizes: JAX's expressions for them, and the conditions that a model puts on them."""

import ast
import operator
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

_OPERATORS = {ast.Add: "add", ast.Sub: "sub", ast.Mult: "mul", ast.Pow: "pow"}
_COMPARISONS = {">=": operator.ge, ">": operator.gt, "<=": operator.le, "<": operator.lt}
_INCONCLUSIVE = re.compile(r"comparison '([^']+)' ([<>]=?) '([^']+)' is inconclusive")
_LARGEST = 2**24  # no bound is looked for beyond this
FUNCTIONS = "floordiv", "mod", "max", "min"


def evaluate(size: Any, leaf: Callable[[Any], Any], apply: Callable[[str, Any, Any], Any]) -> Any:
    """Evaluates the text of a symbolic size.

    `leaf` converts each number or name, and `apply(function_name, a, b)` combines two results.
    """

    def walk(node: Any) -> Any:
        if isinstance(node, ast.BinOp):
            return apply(_OPERATORS[type(node.op)], walk(node.left), walk(node.right))
        if isinstance(node, ast.UnaryOp):
            return apply("sub", leaf(0), walk(node.operand))
        if isinstance(node, ast.Call):
            return apply(ast.unparse(node.func), *map(walk, node.args))
        return leaf(node.id if isinstance(node, ast.Name) else node.value)

    return walk(ast.parse(str(size).replace("^", "**"), mode="eval").body)


def number(size: Any, sizes: Mapping[str, Any]) -> Any:
    """Returns the value of a symbolic size, given the size, or an array of sizes, of each axis."""

    def apply(name: str, a: Any, b: Any) -> Any:
        return ({"max": np.maximum, "min": np.minimum}.get(name) or getattr(operator, name))(a, b)

    return evaluate(size, lambda leaf: sizes.get(leaf, leaf), apply)


class Condition(NamedTuple):
    """The assumption `larger >= smaller`, made to decide a comparison during tracing."""

    larger: str
    smaller: str

    def __str__(self) -> str:
        return f"{self.larger} >= {self.smaller}"


def condition_in(error: Exception, sizes: Mapping[str, int]) -> Condition | None:
    """If `error` is an inconclusive size comparison, returns the outcome that holds at `sizes`."""
    if not (found := _INCONCLUSIVE.search(str(error))):
        return None
    left, sign, right = found.groups()
    holds = _COMPARISONS[sign](number(left, sizes), number(right, sizes))
    larger, smaller = (left, right) if holds == (">" in sign) else (right, left)
    return Condition(larger, smaller if holds == ("=" in sign) else f"{smaller} + 1")


def all_hold(conditions: Sequence[Condition], sizes: Mapping[str, int]) -> bool:
    return all(number(a, sizes) >= number(b, sizes) for a, b in conditions)


def bounds(
    name: str, conditions: Sequence[Condition], sizes: Mapping[str, int]
) -> tuple[int, int | None]:
    """Returns the least and greatest (or None) size of one axis, with the other axes fixed."""

    def last_before(outside: int) -> int:
        inside = sizes[name]
        while abs(outside - inside) > 1:
            middle = (inside + outside) // 2
            holds = all_hold(conditions, {**sizes, name: middle})
            inside, outside = (middle, outside) if holds else (inside, middle)
        return inside

    greatest = last_before(sizes[name] + _LARGEST + 1)
    return last_before(0), None if greatest == sizes[name] + _LARGEST else greatest
