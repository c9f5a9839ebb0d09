"""The time loop of LSTM and GRU, for `jaxnets.layers`.

Each step forms four pre-activations (`sums`) for every unit, from the projected input, the hidden
state's product and the bias. A cell's `gates` turns those into the next state. Derivatives enter
the loop only through the sums, so the weights' gradient is one product after the backward loop.

Arrays are (..., time, features), weights (..., width, gates * width), carries (..., parts, width).
The projected input, the weight and the outputs share a dtype. If that is bfloat16, the products
round, and everything else is float32.
"""

import contextlib
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.nn import sigmoid

from jaxnets_kernels import native
from jaxnets_kernels._backends import Implementation
from jaxnets_kernels._maths import in_groups, keep, product, typed, widen
from jaxnets_kernels.ops.dense import add_bias, multiply
from jaxnets_kernels.ops.op import Op
from jaxnets_kernels.precision import BFLOAT16, is_marked


class Cell(NamedTuple):
    merge: Callable[[Array, Array], Array]  # (projected, hidden) -> sums; linear
    gates: Callable[[Array, Sequence[Array]], list[Array]]  # (sums, state) -> state, output first


def _lstm_gates(sums: Array, state: Sequence[Array]) -> list[Array]:
    input_gate, forget_gate, candidate, output_gate = jnp.split(sums, 4, -1)
    memory = sigmoid(forget_gate) * state[1] + sigmoid(input_gate) * jnp.tanh(candidate)
    return [sigmoid(output_gate) * jnp.tanh(memory), memory]


def _gru_merge(projected: Array, hidden: Array) -> Array:
    both = projected.shape[-1] // 3 * 2
    (first, from_input), (second, from_hidden) = (
        jnp.split(a, [both], -1) for a in (projected, hidden)
    )
    return jnp.concatenate([first + second, from_input, from_hidden], -1)


def _gru_gates(sums: Array, state: Sequence[Array]) -> list[Array]:
    reset, update, from_input, from_hidden = jnp.split(sums, 4, -1)
    candidate = jnp.tanh(from_input + sigmoid(reset) * from_hidden)
    return [candidate + sigmoid(update) * (state[0] - candidate)]


CELLS = {"lstm": Cell(jnp.add, _lstm_gates), "gru": Cell(_gru_merge, _gru_gates)}


@functools.partial(jax.jit, static_argnames=("cell", "reverse", "backend"), inline=True)
def recur(
    projected: Array,
    carry: Array,
    weight: Array,
    mask: Array | None,
    bias: Array,
    *,
    cell: str,
    reverse: bool = False,
    backend: str | None = None,
) -> list[Array]:
    """Returns the outputs and the last carry. A masked step keeps the carry and outputs zeros.

    Args:
        projected: The inputs times the input weight, `(..., time, gates * width)`.
        carry: `(..., parts, width)`.
        weight: The hidden state's weight, `(width, gates * width)`.
        mask: `(..., time)`, or None.
        bias: `(4 * width,)`.
        cell: A name in `CELLS`.
        reverse: Begin at the last step.
        backend: As for the public ops.
    """
    leading, carry, bias = range(projected.ndim - 2), widen(carry), widen(bias)
    weight, bias = jnp.expand_dims(weight, leading), jnp.expand_dims(bias[None], leading)
    mask = jnp.ones_like(projected[..., :1], bool) if mask is None else mask[..., None]
    rows = projected[..., :1].sum(-2, keepdims=True)
    carry += jnp.zeros_like(rows, carry.dtype)  # shards it like the rows
    axes = projected.ndim - 2, projected.ndim - 1
    operands = projected, carry, weight, mask, bias
    with _precision_for(weight):
        return FORWARD(*operands, axes=axes, cell=cell, reverse=reverse, backend=backend)


def hidden_product(state: Array, weight: Array) -> Array:
    """Returns `state @ weight` as one step of `recur` computes it."""
    with _precision_for(weight):
        return multiply(state, weight)


def _precision_for(weight: Array) -> contextlib.AbstractContextManager[Any]:
    is_narrow = weight.dtype == jnp.bfloat16
    return jax.default_matmul_precision(BFLOAT16) if is_narrow else contextlib.nullcontext()


def _scan(step: Any, carry: Array, mask: Array, sequences: Any, reverse: bool) -> list[Array]:
    """Scans `step(state, *slices) -> (state, results)` over time.

    A masked step keeps the state, and its results are zeros. Returns the first result, the last
    carry, and then the other results.
    """

    def masked(old: list[Array], slices: Any) -> Any:
        live, *slices = (a[..., None, :] for a in slices)
        new, results = step(old, *slices)
        state = [jnp.where(live, *pair) for pair in zip(new, old, strict=True)]
        return state, [keep(result, live).squeeze(-2) for result in results]

    by_time = [jnp.moveaxis(a, -2, 0) for a in (mask, *sequences)]
    state, results = lax.scan(
        masked, jnp.split(carry, carry.shape[-2], -2), by_time, reverse=reverse
    )
    first, *rest = (jnp.moveaxis(result, 0, -2) for result in results)
    return [first, jnp.concatenate(state, -2), *rest]


def _forward(
    projected: Array,
    carry: Array,
    weight: Array,
    mask: Array,
    bias: Array,
    *,
    axes: Any,
    cell: str,
    reverse: bool,
    saving: bool = False,
) -> list[Array]:
    """With `saving`, also returns each step's sums and each part of the state before that step."""
    wide = widen(weight)

    def step(old: list[Array], projected: Array) -> Any:
        sums = CELLS[cell].merge(widen(projected), product(old[0], wide)) + bias
        new = CELLS[cell].gates(sums, old)
        return new, [new[0].astype(weight.dtype), *((sums, *old) if saving else ())]

    return _scan(step, carry, mask, [projected], reverse)


def _tangent(
    d_projected: Array,
    d_carry: Array,
    d_hidden: Array,
    weight: Array,
    mask: Array,
    *saved: Array,
    axes: Any,
    cell: str,
    reverse: bool,
) -> list[Array]:
    """`d_hidden` is the part of the hidden product's tangent that comes from the weights."""
    (merge, gates), wide = CELLS[cell], widen(weight)

    def step(d_old: list[Array], d_first: Array, d_second: Array, sums: Array, *old: Array) -> Any:
        d_sums = merge(d_first, d_second + product(d_old[0], wide))
        d_new = jax.jvp(gates, (sums, list(old)), (d_sums, d_old))[1]
        return d_new, [d_new[0].astype(weight.dtype)]

    return _scan(step, d_carry, mask, [d_projected, d_hidden, *saved], reverse)


def _backward(
    d_outputs: Array,
    d_carry: Array,
    weight: Array,
    mask: Array,
    *saved: Array,
    axes: Any,
    cell: str,
    reverse: bool,
) -> list[Array]:
    """The transpose of `_tangent`. An LSTM omits `d_hidden`, which equals its `d_projected`."""
    (merge, gates), wide = CELLS[cell], widen(weight)

    def unmerge(d_sums: Array) -> tuple[Array, Array]:
        like = d_sums[..., : weight.shape[-1]]
        return jax.vjp(merge, like, like)[1](d_sums)

    def step(d_new: list[Array], d_output: Array, sums: Array, *old: Array) -> Any:
        d_new = [d_new[0] + widen(d_output), *d_new[1:]]
        d_sums, d_old = jax.vjp(gates, sums, list(old))[1](d_new)
        return [d_old[0] + product(unmerge(d_sums)[1], wide.mT), *d_old[1:]], [d_sums]

    d_sums, d_carry = _scan(step, d_carry, mask, [d_outputs, *saved], not reverse)
    d_projected, d_hidden = unmerge(d_sums)
    return [d_projected, d_carry] + [d_hidden] * (merge is not jnp.add)


def _kernel(reference: Any, suffix: str, shared: Sequence[int]) -> list[Implementation]:
    """Wraps a C++ kernel, which takes 3-D arrays. The weights at `shared` go in by group."""

    def in_cpp(*operands: Array, cell: str, reverse: bool, **settings: Any) -> list[Array]:
        plain = functools.partial(reference, cell=cell, reverse=reverse, **settings)
        types = jax.eval_shape(plain, *operands)
        flat = [a.reshape(-1, *a.shape[-2:]) for a in operands]
        grouped = in_groups(operands[0], *(operands[i] for i in shared), core_ndim=2)
        for i, weight in zip(shared, grouped, strict=True):
            flat[i] = weight
        wide = [typed(result.shape) for result in types]
        results = native.call(cell + suffix, flat, wide, rounds=is_marked(), reverse=reverse)
        return [a.astype(like.dtype) for a, like in zip(results, types, strict=True)]

    return [native.implementation(in_cpp, _is_faster)]


def _is_faster(sequences: Any, *others: Any, **settings: Any) -> bool:
    """Packing the weights costs as much as a few steps."""
    return math.prod(sequences.shape[:-1]) >= 4


_op = functools.partial(Op, core_ndim=2)
_saving = functools.partial(_forward, saving=True)
FORWARD = _op("recur", _forward, _kernel(_forward, "", [2, 4]), broadcasts=[2, 4])
SAVING = _op("recur_saving", _saving, _kernel(_saving, "", [2, 4]), broadcasts=[2, 4])
TANGENT = _op("recur_tangent", _tangent, broadcasts=[3])
BACKWARD = _op("recur_backward", _backward, _kernel(_backward, "_backward", [2]), broadcasts=[2])


@FORWARD.define_jvp
def _jvp(tangents: Any, *operands: Array, **params: Any) -> Any:
    d_projected, d_carry, d_weight, _, d_bias = tangents
    outputs, carry, *saved = SAVING(*operands, **params)
    d_input_bias, d_hidden_bias = jnp.split(d_bias, [d_projected.shape[-1]], -1)
    d_projected = add_bias(widen(d_projected), d_input_bias)
    d_hidden = multiply(saved[1], d_weight)
    if rest := d_hidden_bias.shape[-1]:  # GRU's last sum holds the last block of the hidden product
        d_hidden = add_bias(
            d_hidden, jnp.concatenate([jnp.zeros_like(d_input_bias[..., rest:]), d_hidden_bias], -1)
        )
    tangents = TANGENT(d_projected, d_carry, d_hidden, *operands[2:4], *saved, **params)
    return (outputs, carry), tangents


@TANGENT.define_transpose
def _transpose(d_outputs: Array, d_carry: Array, *operands: Any, **params: Any) -> Any:
    d_projected, d_carry, *d_hidden = BACKWARD(d_outputs, d_carry, *operands[3:], **params)
    return d_projected, d_carry, *(d_hidden or [d_projected])
