"""The training loop, `fit`, and its step, `Trainer`."""

from jaxnets.training import distributed, schedules
from jaxnets.training._checkpointing import saved_settings
from jaxnets.training._data import Batch
from jaxnets.training._loop import fit
from jaxnets.training._step import Trainer, TrainState

__all__ = ["Batch", "TrainState", "Trainer", "distributed", "fit", "saved_settings", "schedules"]
