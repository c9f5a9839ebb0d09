"""Pure-function neural network layers on JAX, with fused kernels and text classification."""

from typing import TYPE_CHECKING

from jaxnets import _lazy, kernels
from jaxnets.checkpoint import Checkpoint, load, save
from jaxnets.layers._activation import Activation
from jaxnets.layers._attention import MultiHeadAttention
from jaxnets.layers._base import Layer
from jaxnets.layers._cells import Cell, GRUCell, LSTMCell, RNNCell
from jaxnets.layers._containers import Residual, Sequential
from jaxnets.layers._convolution import Conv1D, Conv2D, ConvTranspose1D, ConvTranspose2D
from jaxnets.layers._dense import MLP, Dense
from jaxnets.layers._dropout import Dropout
from jaxnets.layers._embedding import Embedding, EmbeddingBag
from jaxnets.layers._normalization import BatchNorm, LayerNorm, RMSNorm
from jaxnets.layers._pooling import (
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
from jaxnets.layers._positions import LearnedPositions, SinusoidalPositions
from jaxnets.layers._recurrent import GRU, LSTM, RNN
from jaxnets.layers._registry import register
from jaxnets.layers._scaling import Standardize
from jaxnets.layers._summary import summary
from jaxnets.layers._transformer import TransformerBlock, TransformerEncoder
from jaxnets.predictor import Predictor, batched

if TYPE_CHECKING:
    from jaxnets import datasets, interop, text, training
    from jaxnets.training import fit
else:
    # Every layer that a file can name is imported above, so `load` needs none of these.
    __getattr__, __dir__ = _lazy.on_first_use(
        __name__,
        datasets="datasets",
        fit="training",
        interop="interop",
        text="text",
        training="training",
    )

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
    "training",
]
