"""Pure-function neural network layers on JAX, with fused kernels and text classification."""

from typing import TYPE_CHECKING

from jaxnets import _lazy

with _lazy.without_collecting():
    _lazy.let_ctrl_c_end_the_command()
    from jaxnets import kernels

from jaxnets._errors import InputError
from jaxnets._transforms.accelerate import accelerate
from jaxnets._transforms.lora import lora, merge_lora, save_lora
from jaxnets._transforms.quantize import quantize
from jaxnets._transforms.remat import remat
from jaxnets._transforms.replace import replace
from jaxnets._trees import astype
from jaxnets.checkpoint import Checkpoint, load, save
from jaxnets.layers._activation import Activation
from jaxnets.layers._attention import MultiHeadAttention
from jaxnets.layers._base import Layer
from jaxnets.layers._capture import capture
from jaxnets.layers._cells import Cell, GRUCell, LSTMCell, RNNCell
from jaxnets.layers._composite import Composite
from jaxnets.layers._containers import Lambda, Parallel, Residual, Sequential
from jaxnets.layers._convolution import Conv1D, Conv2D, ConvTranspose1D, ConvTranspose2D
from jaxnets.layers._dense import MLP, Bias, Dense, GatedMLP
from jaxnets.layers._dropout import Dropout
from jaxnets.layers._embedding import Embedding, EmbeddingBag
from jaxnets.layers._language import LanguageModel
from jaxnets.layers._normalization import BatchNorm, GroupNorm, LayerNorm, RMSNorm
from jaxnets.layers._pass import collect_losses
from jaxnets.layers._patches import ClassToken, Patches
from jaxnets.layers._pooling import (
    AvgPool1D,
    AvgPool2D,
    FirstStep,
    GlobalAvgPool1D,
    GlobalAvgPool2D,
    GlobalMaxPool1D,
    GlobalMaxPool2D,
    MaxPool1D,
    MaxPool2D,
)
from jaxnets.layers._positions import (
    LearnedPositions,
    RotaryPositions,
    SinusoidalPositions,
    TokenTypes,
)
from jaxnets.layers._recurrent import GRU, LSTM, RNN
from jaxnets.layers._registry import register
from jaxnets.layers._relative import RelativePositionBias
from jaxnets.layers._scaling import LayerScale, Standardize
from jaxnets.layers._scan import Scan
from jaxnets.layers._shapes import Flatten, Reshape, Upsample1D, Upsample2D
from jaxnets.layers._summary import summary
from jaxnets.layers._transformer import TransformerBlock, TransformerEncoder
from jaxnets.predictor import Predictor, batched
from jaxnets.predictor._generation import generate
from jaxnets.text import _hybrid  # noqa: F401 - registers layers that model files may name

if TYPE_CHECKING:
    from jaxnets import datasets, interop, text, training
    from jaxnets._pretrained.peft import load_lora
    from jaxnets.training import Batch, Trainer, fit
else:
    # Every layer that a model file can name is imported above, so `load` needs none of these.
    __getattr__, __dir__ = _lazy.on_first_use(
        __name__,
        Batch="training",
        Trainer="training",
        datasets="datasets",
        fit="training",
        interop="interop",
        load_lora="_pretrained.peft",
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
    "Batch",
    "BatchNorm",
    "Bias",
    "Cell",
    "Checkpoint",
    "ClassToken",
    "Composite",
    "Conv1D",
    "Conv2D",
    "ConvTranspose1D",
    "ConvTranspose2D",
    "Dense",
    "Dropout",
    "Embedding",
    "EmbeddingBag",
    "FirstStep",
    "Flatten",
    "GRUCell",
    "GatedMLP",
    "GlobalAvgPool1D",
    "GlobalAvgPool2D",
    "GlobalMaxPool1D",
    "GlobalMaxPool2D",
    "GroupNorm",
    "InputError",
    "LSTMCell",
    "Lambda",
    "LanguageModel",
    "Layer",
    "LayerNorm",
    "LayerScale",
    "LearnedPositions",
    "MaxPool1D",
    "MaxPool2D",
    "MultiHeadAttention",
    "Parallel",
    "Patches",
    "Predictor",
    "RMSNorm",
    "RNNCell",
    "RelativePositionBias",
    "Reshape",
    "Residual",
    "RotaryPositions",
    "Scan",
    "Sequential",
    "SinusoidalPositions",
    "Standardize",
    "TokenTypes",
    "Trainer",
    "TransformerBlock",
    "TransformerEncoder",
    "Upsample1D",
    "Upsample2D",
    "accelerate",
    "astype",
    "batched",
    "capture",
    "collect_losses",
    "datasets",
    "fit",
    "generate",
    "interop",
    "kernels",
    "load",
    "load_lora",
    "lora",
    "merge_lora",
    "quantize",
    "register",
    "remat",
    "replace",
    "save",
    "save_lora",
    "summary",
    "text",
    "training",
]
