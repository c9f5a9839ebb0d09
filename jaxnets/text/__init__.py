"""Text classification."""

from jaxnets.text.classifier import Classifier

__all__ = ["Classifier"]
