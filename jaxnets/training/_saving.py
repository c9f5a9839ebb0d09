"""`Trainer.save` and `Trainer.restore`. The file is a checkpoint without a run's progress."""

import contextlib
from collections.abc import Callable
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

from jaxnets._devices import put, without_mesh
from jaxnets._errors import InputError
from jaxnets._io.writing import remove_drafts
from jaxnets._model_file import reading, write_together
from jaxnets._processes import Processes
from jaxnets._runs import CHECKPOINT, Holder, locked
from jaxnets._transforms.layout import Layout
from jaxnets._trees import by_path
from jaxnets.layers._base import Layer
from jaxnets.training._state import TrainState, as_trees, describe_or_none, from_trees, specs_of
from jaxnets.training._weighing import RunningWeight


def save(folder: Path, model: Layer, train_state: TrainState) -> None:
    if not isinstance(train_state, TrainState):
        raise TypeError(f"train_state: expected a TrainState, got {type(train_state).__name__}")
    arrays = (leaf for leaf in jax.tree.leaves(train_state) if isinstance(leaf, jax.Array))
    devices = {device for array in arrays for device in array.sharding.device_set}
    path = folder / CHECKPOINT
    with without_mesh(), contextlib.ExitStack() as stack:
        processes = Processes(sorted(devices or jax.local_devices()[:1], key=lambda a: a.id))
        with processes.together():
            if processes.writes:
                stack.enter_context(locked(folder, Holder.LOOP))
                _check_replaceable(path)
                remove_drafts(path)
        metadata = {"step": np.asarray(train_state.step).tolist()}
        write_together(
            processes, path, describe_or_none(model), as_trees(train_state), metadata=metadata
        )


def _check_replaceable(path: Path) -> None:
    if path.exists():
        with reading(path) as (header, _):
            is_ours = "optimizer" in header and "training" not in header
        if not is_ours:
            raise InputError(f"{path} was not written by Trainer.save; choose another folder")


def restore(
    folder: Path, model: Layer, layout: Layout | None, make: Callable[..., TrainState]
) -> TrainState:
    """`make(key, params, state, opt_state)` gives a state like the one to read."""

    def first() -> TrainState:
        key = jax.random.key(0)
        return make(key, model.init(key), None, None)

    with without_mesh(), reading(folder / CHECKPOINT) as (header, tree):
        if "optimizer" not in header:
            raise InputError("it is a model file, not a state of training; open it with jn.load")
        like = jax.eval_shape(first)
        ensemble = [None] * np.ndim(tree("count"))  # the axes that `vmap` put before all others
        specs = layout and jax.tree.map(lambda a: jax.P(*ensemble, *a), specs_of(layout, like))
        found = from_trees(tree, header, like, layout.shardings(specs) if layout else None)
        found = found._replace(weighing=found.weighing or RunningWeight.new())
        if like.divisor is not None and found.divisor is None:
            found = found._replace(divisor=jnp.zeros((), like.divisor.dtype))
        _check_shapes(found, like)
        if layout:
            return jax.tree.map(put, found, layout.shardings(specs, layout.mesh))
        return jax.tree.map(jnp.asarray, found)


def _check_shapes(found: TrainState, like: TrainState) -> None:
    """The first axes of an ensemble's arrays, from `vmap`, are those of its count of steps."""
    extra = np.ndim(found.step)
    saved = {path: np.shape(array)[extra:] for path, array in by_path(found).items()}
    wanted = {path: array.shape for path, array in by_path(like).items()}
    for path in wanted | saved:
        if saved.get(path) != wanted.get(path):
            raise InputError(
                f"its {path} is {saved.get(path, 'absent')}, and this trainer's is "
                f"{wanted.get(path, 'absent')}; use the model and settings that saved it"
            )
