"""Pure-function neural network layers on JAX, with fused kernels and text classification."""

from jaxnets import datasets, interop, kernels, text
from jaxnets.checkpoint import Checkpoint, load, save
from jaxnets.layers.activation import Activation
from jaxnets.layers.attention import MultiHeadAttention
from jaxnets.layers.base import Layer
from jaxnets.layers.cells import Cell, GRUCell, LSTMCell, RNNCell
from jaxnets.layers.containers import Residual, Sequential
from jaxnets.layers.convolution import Conv1D, Conv2D, ConvTranspose1D, ConvTranspose2D
from jaxnets.layers.dense import MLP, Dense
from jaxnets.layers.dropout import Dropout
from jaxnets.layers.embedding import Embedding, EmbeddingBag
from jaxnets.layers.normalization import BatchNorm, LayerNorm, RMSNorm
from jaxnets.layers.pooling import (
    AvgPool1D,
    AvgPool2D,
    Flatten,
    GlobalAvgPool1D,
    GlobalAvgPool2D,
    GlobalMaxPool1D,
    GlobalMaxPool2D,
    MaxPool1D,
    MaxPool2D,
)
from jaxnets.layers.positions import LearnedPositions, SinusoidalPositions
from jaxnets.layers.recurrent import GRU, LSTM, RNN
from jaxnets.layers.registry import register
from jaxnets.layers.scaling import Standardize
from jaxnets.layers.summary import summary
from jaxnets.layers.transformer import TransformerBlock, TransformerEncoder
from jaxnets.predictor import Predictor, batched
from jaxnets.training import fit

__version__ = "0.1.0"

__all__ = [
    "GRU",
    "LSTM",
    "MLP",
    "RNN",
    "Activation",
    "AvgPool1D",
    "AvgPool2D",
    "BatchNorm",
    "Cell",
    "Checkpoint",
    "Conv1D",
    "Conv2D",
    "ConvTranspose1D",
    "ConvTranspose2D",
    "Dense",
    "Dropout",
    "Embedding",
    "EmbeddingBag",
    "Flatten",
    "GRUCell",
    "GlobalAvgPool1D",
    "GlobalAvgPool2D",
    "GlobalMaxPool1D",
    "GlobalMaxPool2D",
    "LSTMCell",
    "Layer",
    "LayerNorm",
    "LearnedPositions",
    "MaxPool1D",
    "MaxPool2D",
    "MultiHeadAttention",
    "Predictor",
    "RMSNorm",
    "RNNCell",
    "Residual",
    "Sequential",
    "SinusoidalPositions",
    "Standardize",
    "TransformerBlock",
    "TransformerEncoder",
    "batched",
    "datasets",
    "fit",
    "interop",
    "kernels",
    "load",
    "register",
    "save",
    "summary",
    "text",
]
