"""Recurrent layers over whole sequences."""

import dataclasses
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxnets._trees import is_key
from jaxnets.layers._base import Layer, Params, State
from jaxnets.layers._cells import Cell, GatedCell, GRUCell, LSTMCell, Shape, check_carry
from jaxnets.layers._checks import check_input, check_key, check_number, check_sizes
from jaxnets.layers._composite import Composite, numbered
from jaxnets.layers._dropout import drop
from jaxnets.layers._registry import built_in
from jaxnets.layers._run import Run


@built_in
@dataclasses.dataclass(frozen=True)
class RNN(Layer):
    """Scans a cell along time: `(..., time, features) -> (..., time, the cell's output)`.

    `cell` is a `Cell`, or anything with `init`, `init_carry` and `step`, and the parameters are the
    cell's. With `reverse` the scan begins at the last step, and the outputs stay in the order of
    the inputs. A masked step keeps the carry, and its output is zeros.
    """

    cell: Cell
    reverse: bool = dataclasses.field(default=False, kw_only=True)

    def __post_init__(self) -> None:
        methods = "init", "init_carry", "step"
        if isinstance(self.cell, type) or not all(hasattr(self.cell, name) for name in methods):
            raise TypeError(f"RNN: expected a cell, with methods {methods}, got {self.cell!r}")

    @property
    def _mixes_steps(self) -> bool:
        return self.reverse

    def init(self, key: Array) -> Params:
        return self.cell.init(key)

    def init_carry(self, batch_shape: Shape = ()) -> Any:
        """Returns the cell's initial carry, a pytree of arrays `(*batch_shape, ...)`."""
        return self.cell.init_carry(batch_shape)

    def apply(
        self, params: Params, x: Any, *, mask: Array | None = None, state: State | None = None
    ) -> Any:
        return self.run(params, x, mask=mask)[0]

    def run(
        self, params: Params, x: Any, *, mask: Array | None = None, carry: Any = None
    ) -> tuple[Any, Any]:
        """Returns the outputs, `(..., time, the cell's output)`, and the last carry.

        `x` is `(..., time, features)` and `mask` is `(..., time)`. `carry` is the carry to start
        from, shaped like `init_carry(x.shape[:-2])`, which is the default.
        """
        x = check_input(self, x, mask, axes=("time",))
        time, initial = x.ndim - 2, self.init_carry(x.shape[:-2])
        carry = initial if carry is None else check_carry(self, carry, initial)
        mask = None if mask is None else jnp.asarray(mask)

        def choose(live: Array, new: Array, old: Any) -> Array:
            if new.shape[:time] != live.shape:
                raise ValueError(
                    f"{self!r}: with a mask, expected the cell's carry and output to begin with "
                    f"the batch shape {live.shape}, got {new.shape}"
                )
            return jnp.where(jnp.expand_dims(live, range(time, new.ndim)), new, old)

        def step(old: Any, slices: Any) -> Any:
            x, live = slices
            new, y = self.cell.step(params, old, x)
            if live is None:
                return new, y
            new = jax.tree.map(lambda new, old: choose(live, new, old), new, old)
            return new, jax.tree.map(lambda y: choose(live, y, jnp.zeros_like(y)), y)

        # A scan's carry must start with the dtype and the sharding that a step gives it.
        stepped = self.cell.step(params, carry, x.sum(time))[0]
        carry = jax.tree.map(_typed_like, check_carry(self, stepped, carry), carry)
        by_time = jax.tree.map(lambda a: jnp.moveaxis(a, time, 0), (x, mask))
        carry, outputs = lax.scan(step, carry, by_time, reverse=self.reverse)
        return jax.tree.map(lambda y: jnp.moveaxis(y, 0, time), outputs), carry

    def run_train(
        self, params: Params, x: Any, *, key: Array, mask: Array | None = None, carry: Any = None
    ) -> tuple[Any, Any]:
        """Returns the same as `run`. A cell draws no random numbers, so `key` is unused."""
        return self.run(params, x, mask=mask, carry=carry)


def _typed_like(like: Array, value: Any) -> Array:
    """Returns `value` with the dtype and the sharding of `like`. A PRNG key is left as it is."""
    return value if is_key(like) else jnp.zeros_like(like) + jnp.asarray(value, like.dtype)


@dataclasses.dataclass(frozen=True)
class _StackedRNN(Composite):
    """The base of `LSTM` and `GRU`: a stack of gated cells, each run by its fused op."""

    inputs: int
    features: int
    _: dataclasses.KW_ONLY
    layers: int = 1
    bidirectional: bool = False
    dropout: float = 0.0
    _CELL: ClassVar[type[GatedCell]]

    def __post_init__(self) -> None:
        check_sizes(self, "inputs", "features", "layers")
        check_number(self, "dropout", 0, 1)

    @property
    def _directions(self) -> tuple[str, ...]:
        return ("", "_reverse") if self.bidirectional else ("",)

    def children(self) -> dict[str, Any]:
        widths = [self.inputs] + [self.features * len(self._directions)] * (self.layers - 1)
        cells = numbered([self._CELL(width, self.features) for width in widths])
        return {name + suffix: cell for name, cell in cells.items() for suffix in self._directions}

    @property
    def _cells(self) -> dict[str, GatedCell]:
        cells: dict[str, Any] = self._children
        if other := [cell for cell in cells.values() if not isinstance(cell, GatedCell)]:
            raise TypeError(f"{self!r}: expected LSTM or GRU cells in it, got {other[0]!r}")
        return cells

    @property
    def _has_training_mode(self) -> bool:
        return self.dropout > 0 and self.layers > 1

    def init_carry(self, batch_shape: Shape = ()) -> tuple[Any, ...]:  # type: ignore[override]
        """Returns a tuple with a cell's initial carry for each layer and direction.

        Each array in it is zeros of shape `(*batch_shape, features)`.
        """
        return tuple(cell.init_carry(batch_shape) for cell in self._cells.values())

    def run(  # type: ignore[override]
        self, params: Params, x: Any, *, mask: Array | None = None, carry: Any = None
    ) -> tuple[Array, tuple[Any, ...]]:
        """Returns the outputs, and a tuple with the last carry of each layer and direction.

        `x`, `(..., time, inputs)`, `mask`, `(..., time)`, and the outputs are as in `apply`. The
        carries are in the parameters' order, shaped like `init_carry(x.shape[:-2])`. Pass them back
        as `carry` to continue a stream, which a bidirectional layer cannot do.
        """
        return self._run(self._begin(params, None, None), x, mask, carry)

    def run_train(
        self, params: Params, x: Any, *, key: Array, mask: Array | None = None, carry: Any = None
    ) -> tuple[Array, tuple[Any, ...]]:
        """Returns the same shapes as `run`, with dropout between the layers, drawn from `key`."""
        return self._run(self._begin(params, None, check_key(self, key)), x, mask, carry)

    def forward(self, run: Run, x: Any, mask: Array | None) -> Array:
        return self._run(run, x, mask, None)[0]

    def _run(self, run: Run, x: Any, mask: Any, carry: Any) -> tuple[Array, tuple[Any, ...]]:
        if carry is not None and self.bidirectional:
            raise ValueError(
                f"{self!r}: a bidirectional layer takes no carry, since its backward half needs "
                "the end of the sequence. Pass the whole sequence, or use bidirectional=False."
            )
        x = check_input(self, x, mask, self.inputs, ("time",))
        initial, cells = self.init_carry(x.shape[:-2]), self._cells
        given = initial if carry is None else check_carry(self, carry, initial)
        carries = dict(zip(cells, given, strict=True))
        mask = None if mask is None else jnp.asarray(mask)
        for depth, layer in enumerate(list(cells)[:: len(self._directions)]):
            if depth and run.training:
                x = drop(x, float(self.dropout), run.key(list(cells)[depth]))
            halves = []
            for suffix in self._directions:
                name = layer + suffix
                half, carries[name] = cells[name]._run(
                    run.params[name], carries[name], x, mask, reverse=bool(suffix)
                )
                run.offer(name, half.copy)
                halves.append(half)
            x = jnp.concatenate(halves, -1)
        return x, tuple(carries.values())


@built_in
class LSTM(_StackedRNN):
    """Applies a stack of fused LSTM layers: `(..., time, inputs) -> (..., time, features)`.

    - `inputs` is the width of the input, and `features` that of the hidden state.
    - `layers` is how many are stacked.
    - `bidirectional` also reads the sequence backwards, and joins both outputs into `2 * features`.
    - `dropout` is the dropout rate between layers.

    Each layer equals `RNN(LSTMCell(...))`. The parameters are under `"0"`, `"1"` and so on, and
    under `"0_reverse"` and so on for the backward direction. A masked step keeps the carry, and its
    output is zeros.

    >>> lstm = LSTM(3, 5, layers=2, bidirectional=True)
    >>> lstm.apply(lstm.init(jax.random.key(0)), jnp.ones((8, 20, 3))).shape
    (8, 20, 10)
    """

    _CELL = LSTMCell


@built_in
class GRU(_StackedRNN):
    """Applies a stack of fused GRU layers: `(..., time, inputs) -> (..., time, features)`.

    The settings and the parameters' names are those of `LSTM`, and each layer equals
    `RNN(GRUCell(...))`.
    """

    _CELL = GRUCell
