"""The training loop, `fit`, and its step, `Trainer`."""

from jaxnets.training import distributed, schedules
from jaxnets.training._checkpointing import saved_settings
from jaxnets.training._data import Batch
from jaxnets.training._fit import fit
from jaxnets.training._state import TrainState
from jaxnets.training._step import Trainer

__all__ = ["Batch", "TrainState", "Trainer", "distributed", "fit", "saved_settings", "schedules"]
