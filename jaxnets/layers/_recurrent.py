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
from jaxnets.layers._registry import register
from jaxnets.layers._run import Run


@register
@dataclasses.dataclass(frozen=True)
class RNN(Layer):
    """Scans a cell along time: `(..., time, features) -> (..., time, the cell's output)`.

    The parameters are the cell's. A masked step keeps the carry, and its output is zeros.

    Args:
        cell: Anything with `init`, `init_carry` and `step`; see `Cell`.
        reverse: Begin at the last step. The outputs stay in the order of the inputs.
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
        """The cell's: a pytree of arrays that begin with `batch_shape`."""
        return self.cell.init_carry(batch_shape)

    def apply(
        self, params: Params, x: Any, *, mask: Array | None = None, state: State | None = None
    ) -> Any:
        return self.run(params, x, mask=mask)[0]

    def run(
        self, params: Params, x: Any, *, mask: Array | None = None, carry: Any = None
    ) -> tuple[Any, Any]:
        """The outputs, `(..., time, the cell's output)`, and the last carry.

        `x` is `(..., time, features)` and `mask` is `(..., time)`. `carry`, where to start, is
        shaped like `init_carry(x.shape[:-2])`.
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
        """`run`, with the same shapes. A cell draws no random numbers, so `key` is unused."""
        return self.run(params, x, mask=mask, carry=carry)


def _typed_like(like: Array, value: Any) -> Array:
    return value if is_key(like) else jnp.zeros_like(like) + jnp.asarray(value, like.dtype)


@dataclasses.dataclass(frozen=True)
class _Fused(Composite):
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
        return {name + way: cell for name, cell in cells.items() for way in self._directions}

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
        """A cell's carry for each layer and direction, of zeros `(*batch_shape, features)`."""
        return tuple(cell.init_carry(batch_shape) for cell in self._cells.values())

    def run(  # type: ignore[override]
        self, params: Params, x: Any, *, mask: Array | None = None, carry: Any = None
    ) -> tuple[Array, tuple[Any, ...]]:
        """The outputs, and the last carry of each layer and direction, in the parameters' order.

        `x`, `(..., time, inputs)`, `mask`, `(..., time)`, and the outputs are as in `apply`. The
        carry is shaped like `init_carry(x.shape[:-2])`; pass it back to go on with a stream.
        """
        return self._run(self._begin(params, None, None), x, mask, carry)

    def run_train(
        self, params: Params, x: Any, *, key: Array, mask: Array | None = None, carry: Any = None
    ) -> tuple[Array, tuple[Any, ...]]:
        """`run`, with the same shapes, and dropout between the layers."""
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
            for way in self._directions:
                name = layer + way
                half, carries[name] = cells[name]._run(
                    run.params[name], carries[name], x, mask, reverse=bool(way)
                )
                run.offer(name, half.copy)
                halves.append(half)
            x = jnp.concatenate(halves, -1)
        return x, tuple(carries.values())


@register
class LSTM(_Fused):
    """Fused LSTM layers: `(..., time, inputs) -> (..., time, features)`.

    It equals `RNN(LSTMCell(...))` for each layer, whose parameters are under `"0"`, `"1"` and so
    on, and under `"0_reverse"` for the backward direction. A masked step keeps the carry, and its
    output is zeros.

    Args:
        inputs: The input's width.
        features: The hidden state's.
        layers: How many are stacked.
        bidirectional: Also read backwards, and join both outputs into `2 * features`.
        dropout: The rate between layers.

    >>> lstm = LSTM(3, 5, layers=2, bidirectional=True)
    >>> lstm.apply(lstm.init(jax.random.key(0)), jnp.ones((8, 20, 3))).shape
    (8, 20, 10)
    """

    _CELL = LSTMCell


@register
class GRU(_Fused):
    """Fused GRU layers: `(..., time, inputs) -> (..., time, features)`. Otherwise like `LSTM`."""

    _CELL = GRUCell
