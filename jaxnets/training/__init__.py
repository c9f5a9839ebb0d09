"""The one training loop, and its step. See docs/training.md."""

from jaxnets.training import distributed, schedules
from jaxnets.training._data import Batch
from jaxnets.training._loop import fit
from jaxnets.training._step import Trainer, TrainState

__all__ = ["Batch", "TrainState", "Trainer", "distributed", "fit", "schedules"]
