"""A stack of equal blocks that is traced and compiled once, whatever its depth."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxnets._trees import by_path
from jaxnets.layers._base import Layer, Params, State
from jaxnets.layers._checks import check_sizes
from jaxnets.layers._composite import Composite, numbered
from jaxnets.layers._pass import add_losses, collect_losses, current_pass
from jaxnets.layers._registry import built_in
from jaxnets.layers._run import Run, settings_of

BLOCK = "block"  # the name under which a step calls the block, and `jn.remat` marks it
# A loop stacks a copy of each value that its gradient needs. These cost less to compute again.
_CHEAP = {
    *("broadcast_in_dim", "convert_element_type", "reshape", "squeeze", "transpose"),
    *("jaxnets_gelu", "jaxnets_layer_norm", "logistic", "max", "mul", "select_n", "sub"),
}
_REMAT_ALL = functools.partial(jax.checkpoint, prevent_cse=False)
_REMAT_CHEAP = functools.partial(
    _REMAT_ALL, policy=lambda primitive, *types, **params: primitive.name not in _CHEAP
)


@built_in
@dataclasses.dataclass(frozen=True)
class Scan(Composite):
    """Applies `block` `layers` times, each with arrays of its own: `(...) -> (...)`.

    It computes what `Sequential(*[block] * layers)` does, in a `lax.scan`, so the time to compile
    does not grow with `layers`. Its parameters and state are those of one block, under the same
    paths, with a leading axis of size `layers`. The block must keep the shape of its input and its
    mask, and gets the keywords of `apply`.

    >>> import jaxnets as jn
    >>> model = Scan(jn.Residual(jn.Dense(4, 4)), layers=3)
    >>> model.init(jax.random.key(0))["0"]["weight"].shape
    (3, 4, 4)
    """

    block: Layer
    layers: int

    def __post_init__(self) -> None:
        if not isinstance(self.block, Layer):
            raise TypeError(f"Scan: expected a layer as its block, got {self.block!r}")
        check_sizes(self, "layers")

    def children(self) -> dict[str, Layer]:
        return self.block._children if isinstance(self.block, Composite) else {}

    def init(self, key: Array) -> Params:
        numbers = jnp.arange(self.layers)
        return jax.vmap(lambda number: self.block.init(jax.random.fold_in(key, number)))(numbers)

    def init_state(self) -> State:
        return stacked([self.block.init_state()] * self.layers)

    def init_carry(self, batch_shape: tuple[int, ...], length: int, dtype: Any = "float32") -> Any:
        """Returns the carry of the equivalent `Sequential`, which has an entry for each layer."""
        return self._unrolled.init_carry(batch_shape, length, dtype)

    def forward(self, run: Run, x: Any, mask: Any, **keywords: Any) -> Any:
        arrays = run.params, run.state
        for path, array in by_path({"params": run.params, "state": run.state}).items():
            if jnp.shape(array)[:1] != (self.layers,):
                raise ValueError(
                    f"{self!r}: expected arrays with a leading axis of {self.layers}, got {path} "
                    f"of shape {jnp.shape(array)}"
                )

        def step(x: Any, number: Any, arrays: Any) -> tuple[Any, State]:
            own = _Step(self, run, number, *arrays)
            y = own(BLOCK, x, mask, **keywords)
            if (got := jax.tree.map(jnp.shape, y)) != (wanted := jax.tree.map(jnp.shape, x)):
                raise ValueError(f"{self!r}: expected a block that keeps {wanted}, got {got}")
            own.return_carry()
            return y, own.state.get(BLOCK, {}) if run.training else {}

        # A loop would copy each layer's cache at every step, and hide the values to capture.
        context = current_pass()
        if not run.training and (context.unrolls or context.is_stepwise or run._watch):
            for number in range(self.layers):
                x, _ = step(x, number, layer_of(arrays, number))
            return x
        y, state = _scan(collect_losses(step), x, self.layers, arrays)
        run.state.update(state)
        return y

    def output_mask(self, mask: Array | None) -> Array | None:
        return mask

    @functools.cached_property
    def _unrolled(self) -> Composite:
        return _Unrolled(self.block, self.layers)

    def _with_child(self, name: str, layer: Layer) -> Self:
        assert isinstance(self.block, Composite)
        return self._with(block=self.block._with_child(name, layer))

    @property
    def _keywords(self) -> frozenset[str]:
        return self.block._keywords

    @property
    def _has_training_mode(self) -> bool:
        return self.block._has_training_mode

    @property
    def _is_all_built_in(self) -> bool:
        return self._is_built_in and self.block._is_all_built_in

    @property
    def _shares_input_type(self) -> bool:
        return False


@dataclasses.dataclass(frozen=True)
class _Unrolled(Composite):
    block: Layer
    layers: int

    def children(self) -> dict[str, Layer]:
        return numbered([self.block] * self.layers)


class _Step(Run):
    """Calls a `Scan`'s block as the layer `number` of the pass `outer`."""

    def __init__(self, scan: Scan, outer: Run, number: Any, params: Params, state: State) -> None:
        super().__init__(scan, {BLOCK: params}, {BLOCK: state} if state else {}, outer._key)
        self.children, self._repeated = {BLOCK: scan.block}, {BLOCK: settings_of(scan.block)}
        self._key_counts[BLOCK] = number  # which gives the key that a `Sequential` would
        self._forwarded_keywords, self._outer = outer._forwarded_keywords, outer
        self._watch = outer._watch and self._report
        if outer.carry is not None:
            self._name = list(scan._unrolled._children)[number]
            self.carry = {BLOCK: outer.carry[self._name]} if self._name in outer.carry else {}

    def return_carry(self) -> None:
        if self.carry and self._outer.carry:
            self._outer.carry[self._name] = self.carry[BLOCK]

    def _checkpoint(self, name: str) -> Any:
        return _REMAT_ALL if name in self._layer._recomputed else _REMAT_CHEAP

    def _report(self, path: str, value: Any, inputs: Any) -> None:
        if self._outer._watch and path != BLOCK:
            self._outer._watch(self._outer._prefix + path.removeprefix(f"{BLOCK}/"), value, inputs)


class _OtherDtypes(Exception):
    """A step's output has these dtypes, which its input did not have."""


def _scan(step: Any, x: Any, layers: int, arrays: Any) -> tuple[Any, State]:
    """Scans a step that also returns losses. If it widens `x`, it is given `x` in that dtype."""

    def body(x: Any, own: Any) -> Any:
        (y, state), losses = step(x, *own)
        if (dtypes := _dtypes(y)) != _dtypes(x):
            raise _OtherDtypes(dtypes)
        return y, (state, losses)

    x, each = jax.tree.map(jnp.asarray, x), (jnp.arange(layers), arrays)
    try:
        y, (state, losses) = lax.scan(body, x, each)
    except _OtherDtypes as wider:
        y, (state, losses) = lax.scan(body, jax.tree.map(jnp.astype, x, wider.args[0]), each)
    add_losses([own.sum() for own in losses])
    return y, state


def _dtypes(tree: Any) -> Any:
    return jax.tree.map(jnp.result_type, tree)


def block_of(layer: Layer) -> Layer:
    """Returns the layer, or if it is a `Scan`, the layer that it repeats."""
    return block_of(layer.block) if isinstance(layer, Scan) and layer._is_built_in else layer


def layer_of(tree: Any, number: int) -> Any:
    """Returns one layer's part of a `Scan`'s arrays."""
    return jax.tree.map(lambda array: array[number], tree)


def stacked(trees: Sequence[Any]) -> Any:
    """Returns a `Scan`'s arrays, given those of each layer."""
    return jax.tree.map(lambda *arrays: jnp.stack(arrays), *trees)
