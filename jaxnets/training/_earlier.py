"""Resuming a run that an earlier release began: its settings, and what has been corrected since."""

import dataclasses
from typing import Any

import jax
import numpy as np

from jaxnets._errors import notice
from jaxnets._trees import by_path, name_of
from jaxnets.training import _optimizers
from jaxnets.training._data import Batch, Stream
from jaxnets.training._fingerprint import REVISION, probe_optimizer
from jaxnets.training._run import FitConfig
from jaxnets.training._state import TrainState

# What a run had, where its checkpoint does not say.
_UNSTATED = {"revision": 1, "sparse": False, "full_batches": False, "float64": False, "frozen": []}


def with_earlier_defaults(saved: dict[str, Any]) -> dict[str, Any]:
    """A checkpoint's settings, with `_UNSTATED` for those that its release did not write."""
    return saved | {name: value for name, value in _UNSTATED.items() if saved.get(name) is None}


@dataclasses.dataclass
class Corrections:
    """How a resumed run goes on differently than it began."""

    changes: list[str] = dataclasses.field(default_factory=list)
    newly_frozen: bool = False
    masks_loss: bool = False

    def announce(self) -> None:
        if self.changes:
            notice(
                "An earlier release began this run, and it goes on with a correction: "
                f"{'; '.join(self.changes)}."
            )


def compare_with_earlier(
    began: dict[str, Any], now: dict[str, Any], config: FitConfig
) -> tuple[dict[str, Any], Corrections]:
    """Returns the fingerprint `now`, less the differences that corrections explain, and those."""
    if began["revision"] == REVISION:
        return now, Corrections()
    trainer, (params, state, opt_state, *_) = config.trainer, config.shapes
    now, (is_weighted, is_masked) = now | {"revision": 1}, _what_weighs(config)
    if is_masked:
        now["loss"] = began["loss"]
    if is_weighted and config.is_recipe:  # a recipe's limit on gradients grows with the weights
        now["optimizer"] = began["optimizer"]

    before, added = set(began["frozen"]), set(now["frozen"]) - set(began["frozen"])
    is_explained = added <= trainer._freezer.frozen_by_default(by_path(params))
    if newly_frozen := bool(added) and is_explained and before <= set(now["frozen"]):
        trained = jax.tree.map_with_path(
            lambda path, leaf: None if name_of(path, "/") in before else leaf, params
        )
        now["frozen"] = began["frozen"]
        now["optimizer"] = {"probe": probe_optimizer(trainer._optimizer, trained)}

    applies = {
        "the loss is the weighted mean over all the data, not over each batch": is_weighted,
        "masked positions are left out of the loss": is_masked,
        f"{min(added, default='')} and the like are frozen, since adapters train alone and int8 "
        "scales stay, unless trainable names others": newly_frozen,
        "frozen layers keep the statistics that they have reached (save them with the model)": (
            trainer._freezer.frozen_statistics(params, state)
        ),
        "a stream's short last batch is filled up, for batch norm": (
            config.full_batches and isinstance(config.data, Stream)
        ),
        "MultiSteps gives the step of one batch of all its batches, a last few included": (
            _optimizers.multi_steps(trainer._optimizer)
        ),
        "it takes all of max_steps, not one epoch": config.epochs is None,
        "the optimiser's evaluation parameters are validated and returned": (
            _optimizers.has_evaluation_params(opt_state)
        ),
    }
    return now, Corrections(
        [text for text, is_so in applies.items() if is_so], newly_frozen, is_masked
    )


def _what_weighs(config: FitConfig) -> tuple[bool, bool]:
    """Whether the loss has weights, and whether the outputs have a mask."""
    trainer, batch = config.trainer, config.first_batch
    if config.is_recipe:  # where weights of 0 and 1 only mark the padding
        return batch.weights is not None and not np.isin(batch.weights, (0, 1)).all(), False

    def mask_of(training: TrainState, batch: Batch) -> Any:
        return trainer._passes.train(*training[:2], training.step, batch, config.key)[0].positions

    is_masked = batch.mask is not None and jax.eval_shape(mask_of, config.shapes, batch) is not None
    return batch.weights is not None or trainer._scorer.weigh is not None, is_masked
