"""Pure-function neural network layers on JAX, with fused kernels and text classification."""

from jaxnets import datasets, kernels, text
from jaxnets.checkpoint import Checkpoint, load, save
from jaxnets.layers.activation import Activation
from jaxnets.layers.base import Layer
from jaxnets.layers.containers import Residual, Sequential
from jaxnets.layers.dense import MLP, Dense
from jaxnets.layers.dropout import Dropout
from jaxnets.layers.embedding import EmbeddingBag
from jaxnets.layers.normalization import LayerNorm
from jaxnets.layers.registry import register
from jaxnets.training import fit

__version__ = "0.1.0"

__all__ = [
    "MLP",
    "Activation",
    "Checkpoint",
    "Dense",
    "Dropout",
    "EmbeddingBag",
    "Layer",
    "LayerNorm",
    "Residual",
    "Sequential",
    "datasets",
    "fit",
    "kernels",
    "load",
    "register",
    "save",
    "text",
]
