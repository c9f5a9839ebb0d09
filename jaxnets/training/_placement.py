"""Where `fit` puts its arrays. Each device has a share of a batch's rows.

The step is written for the whole batch and XLA partitions it. So batch norm, dropout and the mean
loss are those of one device, and no filler is ever added.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax

from jaxnets._devices import Shardings, choose_devices, put
from jaxnets._errors import notice
from jaxnets._processes import Processes
from jaxnets._transforms.layout import Layout
from jaxnets._trees import to_host
from jaxnets.layers._embedding import PackedBags
from jaxnets.training._data import Batch, Shuffled, Stream
from jaxnets.training._sparse import Selection
from jaxnets.training._state import TrainState, specs_of


def _rows(batch: Batch) -> int:
    """How many rows the batch can be split into."""
    leaves = jax.tree.leaves(batch, is_leaf=lambda node: isinstance(node, PackedBags))
    counts = {(getattr(leaf, "shape", ()) or (1,))[0] for leaf in leaves}
    return counts.pop() if len(counts) == 1 else 1


class Placement:
    """The model's arrays are split as `layout` says. With none, every device has them all."""

    def __init__(
        self,
        devices: Any,
        data: Shuffled | Stream,
        batch_size: int,
        verbose: bool,
        layout: Layout | None = None,
    ) -> None:
        chosen = choose_devices(layout.mesh.devices.ravel() if layout else devices, local=False)
        self.processes, self._layout = Processes(chosen), layout
        offered = layout.size(layout.batch_axes) if layout else len(chosen)
        if offered > 1:
            rows = _rows(data.first())
            if not (self.processes.are_several or layout):  # use as many devices as divide the rows
                chosen = chosen[: max(n for n in range(1, offered + 1) if rows % n == 0)]
            is_usual = rows == batch_size or isinstance(data, Stream)
            if is_usual and rows % offered and verbose and self.processes.writes:
                notice(
                    f"Batches of {rows} do not divide among {offered} devices; "
                    f"a multiple of {offered} would be faster."
                )
        self._shardings = layout.of_rows if layout else Shardings.on(chosen)
        # None leaves the choice to JAX, which is the quickest to call.
        is_placed = len(chosen) > 1 or devices is not None or layout
        self._replicated = self._shardings.replicated if is_placed else None

    def jit(self, function: Callable[..., Any], results: Any = None, **options: Any) -> Any:
        """`jax.jit`, with these shardings of the results, or else with them on every device."""
        return jax.jit(function, out_shardings=results or self._replicated, **options)

    def shardings_of(self, train_state: TrainState) -> Any:
        """The sharding of each array. It is None where the devices all have all of them."""
        return self._layout and self._layout.shardings(specs_of(self._layout, train_state))

    def given(self, tree: Any) -> Any:
        """A user's arrays, which may be tied to other devices, as arguments for `jit`."""
        return tree if self._replicated is None else to_host(tree)

    def replicate(self, tree: Any) -> Any:
        """Puts a copy of each array on every device."""
        if self._replicated is None:
            return jax.device_put(tree)
        return self.jit(lambda same: same)(to_host(tree))

    def place(self, train_state: TrainState) -> TrainState:
        """Puts a state on the devices, where a step may overwrite it."""
        if shardings := self.shardings_of(train_state):
            return jax.tree.map(put, train_state, shardings)
        return self.replicate(train_state)

    def release(self, train_state: TrainState) -> TrainState:
        """Gives the arrays back on the user's mesh, or else on this process's default device."""
        if layout := self._layout:
            specs = specs_of(layout, train_state)
            return jax.tree.map(put, train_state, layout.shardings(specs, layout.mesh))
        return jax.device_put(self.given(train_state))

    def split(self, batch: Batch) -> Batch:
        """Every process has the whole batch, and hands its devices their rows."""
        return batch if self._replicated is None else _put_all(batch, self._sharding(batch))

    def split_selections(self, selections: list[Selection], batch: Batch) -> list[Selection]:
        if self._replicated is None:
            return selections
        return [
            dataclasses.replace(
                s, ids=put(s.ids, self._replicated), places=put(s.places, self._sharding(batch))
            )
            for s in selections
        ]

    def _sharding(self, batch: Batch) -> Any:
        return self._shardings.fitting(_rows(batch))


def _put_all(tree: Any, sharding: Any) -> Any:
    return jax.tree.map(lambda leaf: put(leaf, sharding), tree)
