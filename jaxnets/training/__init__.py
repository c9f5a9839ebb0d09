"""The one training loop. See docs/training.md."""

from jaxnets.training import distributed, schedules
from jaxnets.training.folder import FILES
from jaxnets.training.loop import fit

__all__ = ["FILES", "distributed", "fit", "schedules"]
