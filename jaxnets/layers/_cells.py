"""Recurrent cells: one step at a time."""

import abc
import dataclasses
import numbers
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jax import Array

from jaxnets.layers._activation import Activation
from jaxnets.layers._arrays import lecun_uniform, to_common_dtype
from jaxnets.layers._base import Layer, Params, State
from jaxnets.layers._checks import check_input, check_sizes, unpack
from jaxnets.layers._registry import built_in
from jaxnets_kernels import CELLS, add_bias, hidden_product, lstm, project, recur, widen

Shape = tuple[int, ...]


class Cell(Layer):
    """A cell is one step of a recurrent network, which `RNN` scans along time.

    To write your own, define `init`, `init_carry` and `step`. Used as a layer by itself, a cell
    takes one step from its initial carry: `(..., inputs) -> (..., features)`.
    """

    @abc.abstractmethod
    def init_carry(self, batch_shape: Shape = ()) -> Any:
        """Returns the carry before the first step, a pytree of arrays `(*batch_shape, ...)`."""

    @abc.abstractmethod
    def step(self, params: Params, carry: Any, x: Any) -> tuple[Any, Any]:
        """Returns the next carry and the output, `(..., features)`, for `x`, `(..., inputs)`."""

    def apply(
        self, params: Params, x: Any, *, mask: Array | None = None, state: State | None = None
    ) -> Any:
        x = check_input(self, x, mask)
        return self.step(params, self.init_carry(x.shape[:-1]), x)[1]


def check_carry(layer: Any, carry: Any, initial: Any) -> Any:
    """Checks that `carry` has the structure and shapes of `initial`, and returns it as arrays."""
    expected, actual = (jax.tree.map(jnp.shape, tree) for tree in (initial, carry))
    if actual != expected:
        raise ValueError(
            f"{layer!r}: expected a carry of shapes {expected}, got {actual}. "
            "Pass init_carry(batch_shape), or the carry that the last call returned."
        )
    return jax.tree.map(jnp.asarray, carry)


@dataclasses.dataclass(frozen=True)
class _ProjectingCell(Cell):
    """A cell that multiplies its input and its hidden state, each by `_GATES` blocks of weights.

    The input's product is in its own dtype, and with bfloat16 the hidden state's rounds too. The
    rest, and so the carry, is in float32 or better.
    """

    inputs: int
    features: int
    _GATES: ClassVar[int] = 1
    _BIASES: ClassVar[tuple[float, ...]] = (0,)  # the initial value of each block of the bias

    def __post_init__(self) -> None:
        check_sizes(self, "inputs", "features")

    @property
    def _shapes(self) -> dict[str, Any]:
        gated = self._GATES * self.features
        return {
            "input": (self.inputs, gated),
            "hidden": (self.features, gated),
            "bias": (len(self._BIASES) * self.features,),
        }

    def init(self, key: Array) -> Params:
        first, second = jax.random.split(key)
        return {
            "input": lecun_uniform(first, self._shapes["input"], self.inputs),
            "hidden": lecun_uniform(second, self._shapes["hidden"], self.features),
            "bias": jnp.repeat(jnp.array(self._BIASES, jnp.float32), self.features),
        }

    def init_carry(self, batch_shape: Shape = ()) -> Any:
        batch_shape = (batch_shape,) if isinstance(batch_shape, numbers.Integral) else batch_shape
        return jnp.zeros((*batch_shape, self.features), jnp.float32)

    def _project(self, params: Params, x: Array) -> tuple[Any, Array, Array, Array]:
        """Returns the output's dtype, the input's projection, the hidden weights and the bias.

        The arrays are in float32 or wider, except that the first two may be bfloat16.
        """
        first, weight, bias = unpack(self, params, "params", **self._shapes)
        x, first = to_common_dtype(x, first)
        wide = x.dtype if x.dtype.itemsize >= 4 else jnp.float32
        dtype = x.dtype if x.dtype == jnp.bfloat16 else wide
        projected = project(x, first).astype(dtype)
        return x.dtype, projected, jnp.asarray(weight, dtype), jnp.asarray(bias, wide)

    def step(self, params: Params, carry: Any, x: Any) -> tuple[Any, Array]:
        x = check_input(self, x, None, self.inputs)
        parts, tree = jax.tree.flatten(check_carry(self, carry, self.init_carry(x.shape[:-1])))
        dtype, projected, weight, bias = self._project(params, x)
        projected = widen(projected)
        zeros = jnp.zeros_like(projected[..., :1])  # to shard a fresh carry like the rows
        parts = [zeros + part.astype(zeros.dtype) for part in parts]
        parts = self._advance(projected, hidden_product(parts[0], weight), bias, parts)
        return jax.tree.unflatten(tree, parts), parts[0].astype(dtype)

    @abc.abstractmethod
    def _advance(self, projected: Array, hidden: Array, bias: Array, parts: Any) -> list[Array]:
        """Returns the leaves of the next carry. The first is also the output."""


@built_in
@dataclasses.dataclass(frozen=True)
class RNNCell(_ProjectingCell):
    """Takes one step of a plain recurrent network: `(..., inputs) -> (..., features)`.

    The carry and the output are both `h = activation(x @ input + h @ hidden + bias)`, where
    `input`, `hidden` and `bias` are the parameters. `activation` is a name that `Activation` takes.
    """

    activation: str = "tanh"

    def __post_init__(self) -> None:
        super().__post_init__()
        Activation(self.activation)

    def _advance(self, projected: Array, hidden: Array, bias: Array, parts: Any) -> list[Array]:
        return [Activation(self.activation).apply({}, add_bias(projected + hidden, bias))]


class GatedCell(_ProjectingCell):
    """A cell that also has a fused operator for whole sequences."""

    _NAME: ClassVar[str]

    def _advance(self, projected: Array, hidden: Array, bias: Array, parts: Any) -> list[Array]:
        merge, gates = CELLS[self._NAME]
        return gates(add_bias(merge(projected, hidden), bias), parts)

    def _run(
        self, params: Params, carry: Any, x: Array, mask: Array | None, reverse: bool
    ) -> tuple[Array, Any]:
        """Computes `RNN(self).run` with the fused op. The caller has checked the arguments."""
        parts, tree = jax.tree.flatten(carry)
        dtype, projected, weight, bias = self._project(params, x)
        carry = jnp.stack([part.astype(bias.dtype) for part in parts], -2)
        outputs, carry = recur(
            projected, carry, weight, mask, bias, cell=self._NAME, reverse=reverse
        )
        return outputs.astype(dtype), jax.tree.unflatten(tree, jnp.unstack(carry, axis=-2))


@built_in
class LSTMCell(GatedCell):
    """Takes one step of a long short-term memory: `(..., inputs) -> (..., features)`.

    The carry is `(h, c)`, each `(..., features)`, and the output is `h`. The weights' blocks of
    columns are the input gate, the forget gate, the candidate and the output gate, as in PyTorch.
    The forget gate's bias starts at 1.
    """

    _NAME, _GATES, _BIASES = "lstm", 4, (0, 1, 0, 0)

    def init_carry(self, batch_shape: Shape = ()) -> tuple[Array, Array]:
        return super().init_carry(batch_shape), super().init_carry(batch_shape)

    def _run(
        self, params: Params, carry: Any, x: Array, mask: Array | None, reverse: bool
    ) -> tuple[Array, Any]:
        weights = list(map(jnp.asarray, unpack(self, params, "params", **self._shapes)))
        if not lstm.is_wanted(x, *weights):
            return super()._run(params, carry, x, mask, reverse)
        stacked = jnp.stack([part.astype(x.dtype) for part in carry], -2)
        outputs, stacked = lstm.lstm(x, stacked, mask, *weights, reverse=reverse)
        return outputs, tuple(jnp.unstack(stacked, axis=-2))


@built_in
class GRUCell(GatedCell):
    """Takes one step of a gated recurrent unit: `(..., inputs) -> (..., features)`.

    The equations are those of PyTorch and Flax. The carry and the output are both the hidden state
    `h`. The weights' blocks of columns are the reset gate, the update gate and the candidate. The
    bias has a fourth block, which is added to the hidden state's term of the candidate before the
    reset gate multiplies it.
    """

    _NAME, _GATES, _BIASES = "gru", 3, (0, 0, 0, 0)
