"""The one training loop. See docs/training.md."""

from jaxnets.training import distributed, schedules
from jaxnets.training._loop import fit

__all__ = ["distributed", "fit", "schedules"]
