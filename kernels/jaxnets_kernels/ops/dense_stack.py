"""Runs a sequence of dense layers, scalings and activations in as few ops as possible."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxnets_kernels import native
from jaxnets_kernels._backends import Rule
from jaxnets_kernels._maths import group_shape, in_groups, typed
from jaxnets_kernels.formats import STRIP, Layout
from jaxnets_kernels.native import library
from jaxnets_kernels.native.direct import StackKernel
from jaxnets_kernels.native.memory import aligned_empty
from jaxnets_kernels.ops.activations import activate, code_of
from jaxnets_kernels.ops.dense import Fused, bind_product
from jaxnets_kernels.ops.op import Op
from jaxnets_kernels.ops.packing import pack, pack_groups
from jaxnets_kernels.precision import BFLOAT16, round_to_bfloat16

_MOST_WEIGHTS = 1 << 19  # beyond this a block of rows gains nothing by staying in cache
MOST_DIRECT_WEIGHTS = 1 << 21  # beyond this a layer at a time beats even a call that bypasses XLA
_CODES = {"dense": -1, "scale": -2, "round": -3}


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Step:
    """One layer of a stack.

    Attributes:
        name: `"dense"`; `"scale"`, for `(x - a) * b + c`; or an activation's name.
        arrays: The weight and the bias; or `a`, `b` and `c`.
        slope: The activation's slope.
        precision: A dense layer's, as `jax.default_matmul_precision` names it.
    """

    name: str = dataclasses.field(metadata={"static": True})
    arrays: Sequence[Any] = ()
    slope: float = dataclasses.field(default=0.0, metadata={"static": True})
    precision: str | None = dataclasses.field(default=None, metadata={"static": True})


class Program(NamedTuple):
    """A stack without its arrays: its input's width, and `(name, width, slope)` for each step.

    If it `rounds`, its products are in bfloat16. Its weights have that `format` only where the
    processor multiplies it. Elsewhere they are rounded float32, which is quicker for so few.
    """

    inputs: int
    steps: tuple[tuple[str, int, float], ...]
    rounds: bool
    format: str

    @classmethod
    def of(cls, steps: Sequence[Step]) -> "Program":
        """Raises unless each step takes the width that the one before gives."""
        first = next(step for step in steps if step.arrays)
        inputs = width = first.arrays[0].shape[-2 if first.name == "dense" else -1]
        described: list[tuple[str, int, float]] = []
        for step in steps:
            takes, rows = width, step.arrays
            if step.name == "dense":
                (takes, width), rows = step.arrays[0].shape[-2:], step.arrays[1:]
            before = described[-1][1] if described else inputs
            if takes != before or any(row.shape[-1] != width for row in rows):
                shapes = ", ".join(str(array.shape) for array in step.arrays)
                raise TypeError(f"a step with the shapes {shapes} cannot take {before} inputs")
            described.append((step.name, width, step.slope))
        rounds = BFLOAT16 in precisions(steps)
        name = "bfloat16" if rounds and library.has_bfloat16_dot() else "float32"
        return cls(inputs, tuple(described), rounds, name)

    @property
    def outputs(self) -> int:
        return self.steps[-1][1]

    def codes(self) -> np.ndarray:
        """Returns the `(code, width)` that the kernel reads for each step."""
        pairs, before = [], self.inputs
        for name, width, _ in self.steps:
            if name == "dense" and self.rounds and self.format == "float32":
                pairs.append((_CODES["round"], before))
            pairs.append((_CODES.get(name) or code_of(name), before := width))
        return np.array(pairs, np.int32)

    def stored(self, weights: Any) -> Any:
        """Returns float32 weights, in NumPy or JAX, as the stack holds them."""
        if self.rounds and isinstance(weights, jax.Array):
            return round_to_bfloat16(weights).astype(self.format)
        return weights.astype(jnp.bfloat16).astype(self.format) if self.rounds else weights


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class PackedStack:
    """A stack's arrays as the kernel reads them, in one row of float32."""

    data: Any
    program: Program = dataclasses.field(metadata={"static": True})


class DirectStack(StackKernel):
    """Runs a packed stack on NumPy's own memory, without XLA: `stack(x, y)` fills `y`."""

    def __init__(self, stack: PackedStack) -> None:
        program, rounds = stack.program, stack.program.format == "bfloat16"
        super().__init__(program.codes(), np.asarray(stack.data), program.inputs, rounds)


def pack_stack(steps: Sequence[Step]) -> PackedStack:
    """Packs steps whose arrays are known, on the host, with no call to JAX."""
    grouped = jax.tree.map(lambda a: np.asarray(a, np.float32).reshape(1, -1, a.shape[-1]), steps)
    program = Program.of(steps)
    parts = _lay_out(np, grouped, lambda weights: pack(program.stored(weights[0])).data)
    data = aligned_empty((1, sum(part.size for part in parts)))
    return PackedStack(np.concatenate(parts, 1, out=data), program)


def is_stack(steps: Sequence[Step], most_weights: int = _MOST_WEIGHTS) -> bool:
    """Whether the steps suit the kernel that takes a block of rows through all of them."""
    size = sum(array.size for step in steps for array in step.arrays)
    return size <= most_weights and len(precisions(steps)) < 2


def precisions(steps: Sequence[Step]) -> set[str | None]:
    return {step.precision for step in steps if step.name == "dense"}


@jax.jit(static_argnames="backend", inline=True)
def dense_stack(x: Array, steps: Sequence[Step] | PackedStack, backend: str | None = None) -> Array:
    """Applies the steps to `x`, `(..., inputs)`, as one op. All the arrays are float32."""
    arrays, program = jax.tree.flatten(steps)
    x = x[..., None, :]
    arrays = [jnp.expand_dims(a, range(x.ndim - a.ndim)) for a in arrays]
    return STACK(x, *arrays, axes=(x.ndim - 1,), program=program, backend=backend).squeeze(-2)


def _reference(x: Array, *arrays: Array, axes: Any, program: Any) -> Array:
    steps = jax.tree.unflatten(program, arrays)
    steps = _unpack(steps) if isinstance(steps, PackedStack) else list(steps)
    while steps:
        step = steps.pop(0)
        if step.name == "dense":
            after = steps.pop(0) if steps and not steps[0].arrays else Step("linear")
            fused = Fused(step.arrays[1], activation=after.name, slope=after.slope)
            x = bind_product(x, step.arrays[0], fused)
        elif step.name == "scale":
            offset, factor, shift = step.arrays
            x = (x - offset) * factor + shift
        else:
            x = activate(x, step.name, step.slope)
    return x


def _shapes(x: Any, *arrays: Any, axes: Any, program: Any) -> list[tuple[int, ...]]:
    steps = jax.tree.unflatten(program, arrays)
    program = steps.program if isinstance(steps, PackedStack) else Program.of(steps)
    if x.shape[-1] != program.inputs:
        raise TypeError(f"expected {program.inputs} inputs for this stack, got {x.shape[-1]}")
    return [(*x.shape[:-1], program.outputs)]


def _lay_out(xp: Any, steps: Sequence[Step], pack: Rule) -> list[Any]:
    """Returns the parts `(groups, size)` of the weights that `csrc/ops/dense_stack.h` describes.

    The steps' arrays are `(groups, rows, columns)`. `xp` is `numpy` or `jax.numpy`.
    """
    groups, parts = len(jax.tree.leaves(steps)[0]), []
    for step in steps:
        rows = step.arrays or [xp.full((groups, 1, 1), step.slope, np.float32)]
        if step.name == "dense":
            weights, *rows = rows
            parts.append(pack(weights).view(np.float32))
        parts += [xp.pad(row, [(0, 0), (0, 0), (0, -row.shape[-1] % STRIP)]) for row in rows]
    return [part.reshape(groups, -1) for part in parts]


def _unpack(stack: PackedStack) -> list[Step]:
    """Undoes `_lay_out`, for data `(..., 1, size)`."""
    steps, rest, inputs = [], stack.data, stack.program.inputs
    for name, width, slope in stack.program.steps:
        arrays = []
        if name == "dense":
            layout = Layout((inputs, width), stack.program.format, stack.program.format)
            words, rest = jnp.split(rest, [math.prod(layout.packed_shape)], -1)
            arrays.append(layout.unpack(words.reshape(*words.shape[:-2], *layout.packed_shape)))
        for _ in range({"dense": 1, "scale": 3}.get(name, 0)):
            row, rest = jnp.split(rest, [width + -width % STRIP], -1)
            arrays.append(row[..., :width])
        rest, inputs = rest if arrays else rest[..., STRIP:], width
        steps.append(Step(name, arrays, slope))
    return steps


def _kernel(x: Array, *arrays: Array, axes: Any, program: Any) -> Array:
    steps = jax.tree.unflatten(program, in_groups(x, *arrays, core_ndim=2))
    if not isinstance(steps, PackedStack):
        program = Program.of(steps)
        parts = _lay_out(jnp, steps, lambda weights: pack_groups(program.stored(weights)))
        steps = PackedStack(jnp.concatenate(parts, 1), program)
    rows = x.reshape(len(steps.data), -1, x.shape[-1])
    result = typed((*rows.shape[:2], steps.program.outputs))
    operands = rows, jnp.asarray(steps.program.codes()), steps.data
    y = native.call("dense_stack", operands, result, rounds=steps.program.format == "bfloat16")
    return y.reshape(*x.shape[:-1], y.shape[-1])


def _is_faster(x: Any, *arrays: Any, axes: Any, program: Any) -> bool:
    """Packing the weights at every call costs as much as some tens of rows."""
    is_packed = isinstance(jax.tree.unflatten(program, arrays), PackedStack)
    groups = math.prod(group_shape(x, *arrays, core_ndim=2))
    return is_packed or math.prod(x.shape[:-1]) >= 256 * groups


STACK = Op(
    "dense_stack",
    _reference,
    [native.implementation(_kernel, _is_faster)],
    broadcasts=range(1, 2**31),
    core_ndim=2,
    result_shapes=_shapes,
)
