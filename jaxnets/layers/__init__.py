"""The layers, one file to a family."""

from jaxnets.layers.base import Layer
from jaxnets.layers.containers import Sequential
from jaxnets.layers.dense import Bias
from jaxnets.layers.embedding import EmbeddingBag
from jaxnets.layers.registry import register

__all__ = ["Bias", "EmbeddingBag", "Layer", "Sequential", "register"]
