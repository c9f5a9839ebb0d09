"""The one training loop."""

from jaxnets.training.loop import fit

__all__ = ["fit"]
