"""Text classification."""

from jaxnets.text.classifier import Classifier
from jaxnets.text.reading.examples import read

__all__ = ["Classifier", "read"]
