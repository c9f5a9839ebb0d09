"""`TrainState`: what a step changes, how it is split among devices, and its form in a file."""

from collections.abc import Callable, Collection
from typing import Any, NamedTuple

import jax
from jax import Array

from jaxnets._errors import InputError
from jaxnets._transforms.layout import Layout
from jaxnets._trees import name_of
from jaxnets.layers._base import Layer, Params, State
from jaxnets.layers._registry import describe
from jaxnets.training._weighing import RunningWeight


class TrainState(NamedTuple):
    """Everything that a step changes.

    Attributes:
        params: The parameters, shaped like those of `model.init`.
        state: The running statistics, shaped like `model.init_state()`.
        opt_state: The optimiser's state, which has None in place of each frozen array.
        step: The number of steps taken.
        average: With `ema`, the moving average of each trained array and statistic, by its path.
        weighing: The mean weight of a batch or an example, by which a weighted loss is divided.
        divisor: Under `optax.MultiSteps`, what the gradients so far have been divided by.
    """

    params: Params
    state: State
    opt_state: Any
    step: Array
    average: dict[str, Array] | None = None
    weighing: Any = None
    divisor: Array | None = None


def specs_of(layout: Layout, train_state: TrainState) -> TrainState:
    """Returns a `jax.P` for each array. Only parameters, and what has their shapes, are split."""
    params, whole = train_state.params, jax.tree.map(lambda _: jax.P(), train_state)
    opt_state, average = layout.specs_like_params(
        params, (train_state.opt_state, train_state.average)
    )
    return whole._replace(params=layout.specs(params), opt_state=opt_state, average=average)


def describe_or_none(model: Layer) -> Any:
    """Returns the model as JSON, or None. Restoring is given the model, so it need not be saved."""
    try:
        return describe(model)
    except (InputError, TypeError):
        return None


def as_trees(train_state: TrainState) -> dict[str, Any]:
    """Returns the trees of a checkpoint, which docs/formats.md describes."""
    weighing, leaves = train_state.weighing, jax.tree.leaves_with_path(train_state.opt_state)
    return {
        "params": train_state.params,
        "state": train_state.state,
        "optimizer": {name_of(keys): leaf for keys, leaf in leaves},
        "count": train_state.step,
        "average": train_state.average,
        "running_weight": weighing._asdict() if isinstance(weighing, RunningWeight) else None,
        "divisor": train_state.divisor,
    }


def from_trees(
    tree: Callable[..., Any],
    saved: Collection[str],
    like: TrainState,
    shardings: TrainState | None,
    may_have_more: bool = False,
) -> TrainState:
    """Reads a state like `like`, into `shardings` if there are any.

    `tree` is the reader of a file with the trees `saved`. With `may_have_more`, its optimiser may
    have arrays that are no longer needed.
    """
    places = as_trees(shardings) if shardings else {}
    found = {name: tree(name, places.get(name)) for name in as_trees(like) if name in saved}
    wanted, arrays = as_trees(like)["optimizer"].keys(), found["optimizer"]
    if odd := wanted - arrays.keys() if may_have_more else wanted ^ arrays.keys():
        raise InputError(
            f"it is of another run (optimizer.{min(odd)} is in only one of them). Resume with the "
            "same optimiser, or train in another folder"
        )
    opt_state = jax.tree.unflatten(jax.tree.structure(like.opt_state), map(arrays.get, wanted))
    average, weight = found.get("average"), found.get("running_weight")
    average = average and like.average and {name: average.get(name) for name in like.average}
    others = average, weight and RunningWeight(**weight), found.get("divisor")
    return TrainState(found["params"], found["state"], opt_state, found["count"], *others)
