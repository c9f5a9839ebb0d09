"""Pure-function neural network layers on JAX, with fused kernels and text classification."""

from jaxnets import datasets, kernels, text
from jaxnets.checkpoint import Checkpoint, load, save
from jaxnets.layers import EmbeddingBag, Layer, Sequential, register
from jaxnets.training import fit

__version__ = "0.1.0"

__all__ = [
    "Checkpoint",
    "EmbeddingBag",
    "Layer",
    "Sequential",
    "datasets",
    "fit",
    "kernels",
    "load",
    "register",
    "save",
    "text",
]
