"""Text classification."""

from jaxnets.text._classifier import Classifier
from jaxnets.text._read import read

__all__ = ["Classifier", "read"]
