"""Text classification and embeddings."""

from jaxnets.text._classifier import Classifier
from jaxnets.text._encoder import Encoder
from jaxnets.text._read import read

__all__ = ["Classifier", "Encoder", "read"]
