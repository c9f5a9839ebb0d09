"""The CPU back end: emits calls to the C++ kernels, in the forms that they accept."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxnets_kernels._backends import Backend, Implementation, Rule, preferred
from jaxnets_kernels._maths import typed
from jaxnets_kernels.native import library

Axes = tuple[int, ...]

BACKEND = Backend("native", "cpu", lambda client: library.why_missing(), lambda client: True)
ABSENT: Any = np.zeros(0, np.float32)  # holds the place of an operand that is left out


def is_in_use() -> bool:
    """Whether ops on a CPU take these kernels by default."""
    return library.library() is not None and preferred() != "xla"


def why_unsupported(x: Any, *others: Any, **settings: Any) -> str | None:
    return None if x.dtype in (jnp.float32, jnp.bfloat16) else "it takes float32 or bfloat16"


def _is_worth_a_call(x: Any, *others: Any, axes: Axes, **settings: Any) -> bool:
    """A call costs about a microsecond and ends XLA's fusion; each tile of columns costs 30 ns."""
    length = math.prod(x.shape[axis] for axis in axes)
    inner = math.prod(x.shape[max(axes, default=0) + 1 :])
    return x.size >= 256 and length > 1 and (inner == 1 or length * inner >= 16)


def implementation(run: Rule, is_faster: Rule = _is_worth_a_call) -> Implementation:
    return Implementation(BACKEND, run, why_unsupported, is_faster)


def call(
    name: str,
    operands: Sequence[Array | None],
    results: Any,
    axes: Axes = (0,),
    aliases: Any = None,
    rounds: bool = False,
    **numbers: float,
) -> Any:
    """Calls a kernel along neighbouring `axes`. The kernel trusts the shapes and dtypes.

    `aliases` maps the index of each operand that is updated in place to that of its result. With
    `rounds`, it calls the form of a kernel that rounds the operands of its products to bfloat16.
    """
    name += "_bfloat16" * rounds
    names, values = library.attributes(numbers | {"begin": axes[0], "end": axes[-1] + 1})
    arrays = [operand for operand in operands if operand is not None]
    function = jax.ffi.ffi_call(f"jaxnets_{name}", results, input_output_aliases=aliases)
    return function(*arrays, kernel=name, names=names, values=values)


def in_rows(array: Array | None, like: Array) -> Array:
    """Returns a kernel's operand, with one leading axis for all those of `like`.

    That axis has size 1 if the array is the same for all rows.
    """
    if array is None:
        return ABSENT
    if math.prod(array.shape[:-2]) > 1:
        array = jnp.broadcast_to(array, like.shape[:-2] + array.shape[-2:])
    return array.reshape(-1, *array.shape[-2:])


def sequential_vmap(function: Rule) -> Rule:
    """Like `jax.vmap`, for a function that calls a kernel: one call for each index."""

    def mapped(*arrays: Array) -> Any:
        if len(arrays[0]) > 1:
            return jax.lax.map(lambda one: function(*one), arrays)
        return jax.tree.map(lambda result: result[None], function(*(a[0] for a in arrays)))

    return mapped


def _runs(axes: Axes) -> list[Axes]:
    """Splits `axes` into runs of consecutive axes."""
    starts = [i for i, axis in enumerate(axes) if axis - 1 not in axes]
    return [axes[i:j] for i, j in zip(starts, [*starts[1:], len(axes)], strict=True)]


def _fit_mask(mask: Array, shape: tuple[int, ...], axes: Axes) -> Array:
    """Broadcasts `mask` until a kernel can read it.

    A kernel's mask must vary along all of `axes` or none, and along all the later axes or none.
    """
    fitted = list(mask.shape)
    for group in (slice(axes[0], axes[-1] + 1), slice(axes[-1] + 1, None)):
        if math.prod(fitted[group]) > 1:
            fitted[group] = shape[group]
    return jnp.broadcast_to(mask, fitted)


def linewise(name: str) -> Rule:
    """Wraps a kernel `(*arrays, mask?) -> array` whose arrays share one shape and dtype."""

    def kernel(*operands: Array, axes: Axes, **numbers: Any) -> Array:
        x, last = operands[0], operands[-1]
        if len(_runs(axes)) > 1:
            ends = tuple(range(x.ndim - len(axes), x.ndim))
            moved = (jnp.moveaxis(operand, axes, ends) for operand in operands)
            return jnp.moveaxis(kernel(*moved, axes=ends, **numbers), ends, axes)
        if last.dtype == jnp.bool:
            last = _fit_mask(last, x.shape, axes)
        result: Array = call(name, [*operands[:-1], last], typed(x.shape, x.dtype), axes, **numbers)
        return result

    return kernel


def reduction(name: str) -> Rule:
    """Wraps a kernel `(x, mask?) -> float32`. Each run of axes takes a call, the longest first."""

    def kernel(x: Array, mask: Array | None = None, *, axes: Axes) -> Array:
        for run in sorted(_runs(axes), key=lambda run: -math.prod(x.shape[a] for a in run)):
            result = typed([1 if d in run else size for d, size in enumerate(x.shape)])
            fitted = None if mask is None else _fit_mask(mask, x.shape, run)
            x, mask = call(name, [x, fitted], result, run), None
        return x

    return kernel
