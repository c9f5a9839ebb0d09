"""Runs a sequence of dense layers, scalings and activations in as few ops as possible."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxnets_kernels import native
from jaxnets_kernels._backends import Rule
from jaxnets_kernels._maths import group_shape, in_groups
from jaxnets_kernels.ops.activations import activate, code_of
from jaxnets_kernels.ops.dense import project
from jaxnets_kernels.ops.op import Op
from jaxnets_kernels.ops.packing import LINE, pack_groups

_MOST_WEIGHTS = 1 << 19  # beyond this a block of rows gains nothing by staying in cache
_CODES = {"dense": -1, "scale": -2}


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Step:
    """One layer of a stack.

    Attributes:
        name: `"dense"`; `"scale"`, for `(x - a) * b + c`; or an activation's name.
        arrays: The weight and the bias; or `a`, `b` and `c`.
        slope: The activation's slope.
    """

    name: str = dataclasses.field(metadata={"static": True})
    arrays: Sequence[Any] = ()
    slope: float = dataclasses.field(default=0.0, metadata={"static": True})


def is_float32(x: Any, steps: Sequence[Step]) -> bool:
    """Whether `x` and all the steps' arrays are float32 arrays."""
    arrays = [x, *(array for step in steps for array in step.arrays)]
    return all(
        isinstance(a, Array | np.ndarray) and a.ndim and jnp.result_type(a) == jnp.float32
        for a in arrays
    )


def widths(steps: Sequence[Step], x: Any) -> list[int] | None:
    """Returns the input's width and each step's output width.

    Returns None unless the arrays are float32, the shapes fit `x`, and some step is dense.
    """
    if not is_float32(x, steps):
        return None
    sizes = [x.shape[-1]]
    for step in steps:
        first = step.arrays[0].shape if step.arrays else sizes[-1:]
        if first[0] != sizes[-1]:
            return None
        sizes.append(first[-1])
    return sizes if any(step.name == "dense" for step in steps) else None


def is_stack(steps: Sequence[Step], most_weights: int = _MOST_WEIGHTS) -> bool:
    """Whether the steps suit the kernel that takes a block of rows through all of them."""
    size = sum(array.size for step in steps for array in step.arrays)
    return size <= most_weights


def _elementwise(x: Array, step: Step) -> Array:
    if step.name != "scale":
        return activate(x, step.name, step.slope)
    offset, factor, shift = (jnp.expand_dims(a, range(x.ndim - a.ndim)) for a in step.arrays)
    return (x - offset) * factor + shift


@jax.jit(static_argnames="backend", inline=True)
def dense_stack(x: Array, steps: Sequence[Step], backend: str | None = None) -> Array:
    """Applies the steps to `x`, `(..., inputs)`, as one op. `widths` must accept them."""
    arrays, program = jax.tree.flatten(steps)
    x = x[..., None, :]
    arrays = [jnp.expand_dims(a, range(x.ndim - a.ndim)) for a in arrays]
    return STACK(x, *arrays, axes=(x.ndim - 1,), program=program, backend=backend).squeeze(-2)


def _reference(x: Array, *arrays: Array, axes: Any, program: Any) -> Array:
    x = x.squeeze(-2)
    for step in jax.tree.unflatten(program, arrays):
        if step.name != "dense":
            x = _elementwise(x, Step(step.name, [a.squeeze(-2) for a in step.arrays], step.slope))
            continue
        weight, bias = step.arrays
        if weight.size == math.prod(weight.shape[-2:]) and bias.size == bias.shape[-1]:
            x = project(x, weight.reshape(weight.shape[-2:]), bias.ravel())
        else:  # `vmap` has batched them
            x = (x[..., None, :] @ weight + bias).squeeze(-2)
    return x[..., None, :]


def lay_out(xp: Any, steps: Sequence[Step], inputs: int, pack: Rule) -> tuple[np.ndarray, Any]:
    """Returns the kernel's program, a `(code, width)` for each step, and its packed weights.

    The steps' arrays are `(groups, rows, columns)`, and the weights `(groups, size)`. `xp` is
    `numpy` or `jax.numpy`.
    """
    groups, width, program, parts = len(jax.tree.leaves(steps)[0]), inputs, [], []
    for step in steps:
        width = step.arrays[0].shape[-1] if step.arrays else width
        if step.name == "dense":
            part = pack(*step.arrays)
        elif step.arrays:
            part = xp.pad(xp.concatenate(step.arrays, 1), [(0, 0), (0, 0), (0, -width % LINE)])
        else:
            part = xp.full((groups, LINE), step.slope, np.float32)
        program.append((_CODES.get(step.name) or code_of(step.name), width))
        parts.append(part.reshape(groups, -1))
    return np.array(program, np.int32), xp.concatenate(parts, 1)


def _kernel(x: Array, *arrays: Array, axes: Any, program: Any) -> Array:
    steps = jax.tree.unflatten(program, in_groups(x, *arrays, core_ndim=2))
    codes, weights = lay_out(jnp, steps, x.shape[-1], pack_groups)
    operands = x.reshape(len(weights), -1, x.shape[-1]), jnp.asarray(codes), weights
    shape = (*operands[0].shape[:2], int(codes[-1, 1]))
    y = native.call("dense_stack", operands, native.typed(shape))
    return y.reshape(*x.shape[:-1], shape[-1])


def _is_faster(x: Any, *arrays: Any, **settings: Any) -> bool:
    """The weights are packed at every call, which costs as much as some tens of rows."""
    groups = math.prod(group_shape(x, *arrays, core_ndim=2))
    return math.prod(x.shape[:-1]) >= 256 * groups


STACK = Op(
    "dense_stack",
    _reference,
    [native.implementation(_kernel, _is_faster)],
    broadcasts=range(1, 2**31),
    core_ndim=2,
)
