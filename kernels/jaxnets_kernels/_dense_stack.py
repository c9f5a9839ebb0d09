"""A run of dense layers, scalings and activations as one op, for `jaxnets.layers`."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxnets_kernels import _native
from jaxnets_kernels._activations import NAMES, activate
from jaxnets_kernels._affine import project
from jaxnets_kernels._maths import group_shape, in_groups
from jaxnets_kernels._op import Op

STRIP = 16  # the columns of packed weights come in these, whatever the instruction set
MOST_WEIGHTS = 1 << 21  # beyond this a block of rows gains nothing by staying in cache
_CODES = {"dense": -1, "scale": -2} | {name: i for i, name in enumerate(NAMES)}


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Step:
    """`"dense"` with weight and bias; `"scale"`, `(x - a) * b + c`; or an activation's name."""

    name: str = dataclasses.field(metadata={"static": True})
    arrays: Sequence[Any] = ()
    slope: float = dataclasses.field(default=0.0, metadata={"static": True})


def widths(steps: Sequence[Step], x: Any) -> list[int] | None:
    """The input's width and each step's. None unless this is a float32 stack that fits `x`."""
    arrays = [x, *jax.tree.leaves(steps)]
    if not all(
        isinstance(a, Array | np.ndarray) and a.ndim and jnp.result_type(a) == jnp.float32
        for a in arrays
    ):
        return None
    sizes = [x.shape[-1]]
    for step in steps:
        first = step.arrays[0].shape if step.arrays else sizes[-1:]
        if first[0] != sizes[-1]:
            return None
        sizes.append(first[-1])
    return sizes if any(step.name == "dense" for step in steps) else None


@jax.jit(static_argnames="backend", inline=True)
def dense_stack(x: Array, steps: Sequence[Step], backend: str | None = None) -> Array:
    """`(..., inputs) -> (..., outputs)`, for steps that have `widths`."""
    arrays, program = jax.tree.flatten(steps)
    x = x[..., None, :]
    arrays = [jnp.expand_dims(a, range(x.ndim - a.ndim)) for a in arrays]
    return STACK(x, *arrays, axes=(x.ndim - 1,), program=program, backend=backend).squeeze(-2)


def _reference(x: Array, *arrays: Array, axes: Any, program: Any) -> Array:
    x = x.squeeze(-2)
    for step in jax.tree.unflatten(program, arrays):
        if step.name == "dense":
            weight, bias = step.arrays
            if weight.size == math.prod(weight.shape[-2:]) and bias.size == bias.shape[-1]:
                x = project(x, weight.reshape(weight.shape[-2:]), bias.ravel())
            else:  # `vmap` has batched them
                x = (x[..., None, :] @ weight + bias).squeeze(-2)
        elif step.name == "scale":
            offset, factor, shift = (row.squeeze(-2) for row in step.arrays)
            x = (x - offset) * factor + shift
        else:
            x = activate(x, step.name, step.slope)
    return x[..., None, :]


def pack(xp: Any, steps: Sequence[Step], inputs: int) -> tuple[np.ndarray, Any]:
    """The kernel's program, and `(groups, size)` weights, from arrays `(groups, rows, columns)`."""
    groups, width, program, parts = len(jax.tree.leaves(steps)[0]), inputs, [], []
    for step in steps:
        if step.arrays:
            rows = xp.concatenate(step.arrays[::-1] if step.name == "dense" else step.arrays, 1)
            width = rows.shape[-1]
            rows = xp.pad(rows, [(0, 0), (0, 0), (0, -width % STRIP)])
            if step.name == "dense":
                rows = rows.reshape(*rows.shape[:2], -1, STRIP).swapaxes(1, 2)
        else:
            rows = xp.full((groups, STRIP), step.slope, np.float32)
        program.append((_CODES[step.name], width))
        parts.append(rows.reshape(groups, -1))
    return np.array(program, np.int32), xp.concatenate(parts, 1)


def _kernel(x: Array, *arrays: Array, axes: Any, program: Any) -> Array:
    steps = jax.tree.unflatten(program, in_groups(x, *arrays, core_ndim=2))
    codes, weights = pack(jnp, steps, x.shape[-1])
    operands = x.reshape(len(weights), -1, x.shape[-1]), jnp.asarray(codes), weights
    shape = (*operands[0].shape[:2], int(codes[-1, 1]))
    y = _native.call("dense_stack", operands, _native.typed(shape))
    return y.reshape(*x.shape[:-1], shape[-1])


def _is_faster(x: Any, *arrays: Any, **settings: Any) -> bool:
    """The weights are packed at every call, which costs as much as some tens of rows."""
    groups = math.prod(group_shape(x, *arrays, core_ndim=2))
    size = sum(math.prod(a.shape[-2:]) for a in arrays)
    return math.prod(x.shape[:-1]) >= 256 * groups and size <= MOST_WEIGHTS


STACK = Op(
    "dense_stack",
    _reference,
    [_native.implementation(_kernel, _is_faster)],
    broadcasts=range(1, 2**31),
    core_ndim=2,
)
