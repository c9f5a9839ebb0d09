"""Reads the small expressions that norms, softmax and attention are written in."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxnets_kernels.rewrite.graph import Node
from jaxnets_kernels.rewrite.views import either_way, unbroadcast

_ON_NUMBERS: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(["broadcast_in_dim", "reshape", "transpose"], lambda a: a),
    "convert_element_type": lambda a: a,
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.divide,
    "pow": np.power,
    "neg": np.negative,
    "sqrt": np.sqrt,
    "rsqrt": lambda a: 1 / np.sqrt(a),
    "gt": np.greater,
}


def number(node: Node, depth: int = 10) -> float | None:
    """Returns the number that fills the node's value, if it is a few operations on constants."""
    if node.kind == "constant":
        value = node.params["value"]
        is_known = node.shape == () and not isinstance(value, jax.core.Tracer)
        return float(np.asarray(value)) if is_known and np.isrealobj(value) else None
    is_supported = node.kind in _ON_NUMBERS and node.dtype in (np.float32, np.float64, np.bool_)
    if not (depth and is_supported):
        return None
    values = []
    for operand in node.inputs:
        if (value := number(operand, depth - 1)) is None:
            return None
        values.append(np.float64(value))
    with np.errstate(all="ignore"):
        return float(_ON_NUMBERS[node.kind](*values).astype(node.dtype))


def scaling(node: Node) -> tuple[Node, float] | None:
    """Reads `x * factor` or `x / (1 / factor)`, for a known factor that is finite and not 0."""
    for x, other in either_way(node) if node.kind in ("mul", "div") else ():
        if x.shape == node.shape and (value := number(other)) and 1e-30 < abs(value) < 1e30:
            return x, value if node.kind == "mul" else 1 / value
    return None


class Lines(NamedTuple):
    """The lines of `x` along `axes`, for each of which a reduction gives one number."""

    x: Node
    axes: tuple[int, ...]

    @classmethod
    def of(cls, node: Node, kind: str) -> "Lines | None":
        """Reads a reduction of this kind."""
        if node.kind != kind or not node.params["axes"]:
            return None
        return cls(node.inputs[0], tuple(sorted(map(int, node.params["axes"]))))

    def are_spread_by(self, node: Node) -> bool:
        """Whether a node that holds one number for each line broadcasts each over its own line."""
        kept = tuple(1 if d in self.axes else size for d, size in enumerate(self.x.shape))
        return node.ndim in (0, len(kept)) and unbroadcast(node, len(kept)).shape == kept
