"""What a model's built-in layers say about its input, before there is one to trace it on."""

from typing import Any

import numpy as np

from jaxnets.layers._activation import Activation
from jaxnets.layers._attention import MultiHeadAttention
from jaxnets.layers._base import BUILT_IN, Layer
from jaxnets.layers._cells import GRUCell, LSTMCell, RNNCell
from jaxnets.layers._containers import Lambda, Parallel, Residual, Sequential
from jaxnets.layers._dense import MLP, Bias, Dense, GatedMLP
from jaxnets.layers._dropout import Dropout
from jaxnets.layers._embedding import Embedding, EmbeddingBag
from jaxnets.layers._int8 import Int8Dense, Int8Embedding, Int8EmbeddingBag
from jaxnets.layers._language import LanguageModel
from jaxnets.layers._lora import LoRA
from jaxnets.layers._normalization import BatchNorm, LayerNorm, RMSNorm, UnitNorm
from jaxnets.layers._paths import first_layer, has_users_code, layers_of
from jaxnets.layers._pooling import FirstStep, GlobalAvgPool1D, GlobalMaxPool1D, SentencePooling
from jaxnets.layers._positions import (
    LearnedPositions,
    RotaryPositions,
    SinusoidalPositions,
    TokenTypes,
)
from jaxnets.layers._recurrent import GRU, LSTM, RNN
from jaxnets.layers._relative import RelativePositionBias
from jaxnets.layers._scaling import LayerScale, Standardize
from jaxnets.layers._scan import block_of
from jaxnets.layers._transformer import TransformerBlock, TransformerEncoder

_ON_FEATURES = Activation, BatchNorm, Bias, Dense, Dropout, Int8Dense, LayerScale, Standardize
_CELLS = GRUCell, LSTMCell, RNNCell
# These give each child its mask.
_CONTAINERS = LanguageModel, Parallel, RelativePositionBias, Residual, Sequential
# A step's output depends on no other step.
_STEPWISE = {
    *(*_ON_FEATURES, *_CONTAINERS, Embedding, GatedMLP, Int8Embedding, LayerNorm, LoRA, MLP),
    *(LearnedPositions, RMSNorm, RotaryPositions, SinusoidalPositions, TokenTypes, UnitNorm),
}
# These read other steps, but none that the mask hides, and never their number.
_MASKED = {
    *(EmbeddingBag, FirstStep, GlobalAvgPool1D, GlobalMaxPool1D, Int8EmbeddingBag, SentencePooling),
    *(GRU, LSTM, RNN, MultiHeadAttention, TransformerBlock, TransformerEncoder),
}
_FOR_EACH_STEP = {"positions", "segments", "types"}  # the keywords that are `(rows, time)`


def is_built_in(model: Layer) -> bool:
    """Whether all the code that the model runs is ours, that of recurrent cells included."""
    cells = (layer.cell for layer in layers_of(model).values() if isinstance(layer, RNN))
    return not has_users_code(model) and all(type(cell) in _CELLS for cell in cells)


def takes_features(model: Layer) -> bool:
    """Whether the first thing that the model does is to convert its input to floating point."""
    return isinstance(first := first_layer(model), _ON_FEATURES) and first._is_built_in


def input_width(model: Layer) -> int | None:
    """Returns the size of the input's last axis, if the model begins with a layer that has one."""
    first = first_layer(model) if takes_features(model) else None
    return getattr(first, "inputs", getattr(first, "features", None))


def sequences_of_rows(model: Layer) -> tuple[type, ...]:
    """Returns the types, of list and tuple, that hold the rows of one array and are no pytree.

    A subclass that wraps `apply` may change the values of its input. It is taken to accept the
    same kind of input as its base, except that a single layer may unpack a tuple.
    """
    layer: Any = block_of(first_layer(model))
    if layer._is_composite and layer._children:
        is_wrapper = next(a for a in type(layer).__mro__ if "forward" in vars(a)) in BUILT_IN
        branches = isinstance(layer, Parallel) or getattr(layer, "shortcut", None) is not None
        first = next(iter(layer._children.values()))
        return sequences_of_rows(first) if is_wrapper and not branches else ()
    if isinstance(layer, Lambda) or BUILT_IN.isdisjoint(type(layer).__mro__):
        return ()
    return (list, tuple) if layer._is_built_in else () if layer._is_composite else (list,)


def encoder_of(model: Layer) -> Layer | None:
    return model.encoder if isinstance(model, LanguageModel) else None


def prompt_context_of(model: Layer) -> int | None:
    """Returns the context of the part of a model that reads a prompt."""
    encoder = encoder_of(model)
    return context_of(model if encoder is None else encoder)


def context_of(model: Layer) -> int | None:
    """Returns the model's context length in tokens, or None if no layer limits it.

    That of an encoder-decoder is its decoder's.
    """
    layers = layers_of(model._with(encoder=None) if encoder_of(model) else model).values()  # type: ignore[attr-defined]
    limits = (a.max_length for a in layers if isinstance(a, LanguageModel | LearnedPositions))
    return min(filter(None, limits), default=None)


def ignores_padding(layer: Any, has_mask: bool = True) -> bool:
    """Whether more masked steps at the end of a sequence are certain to change no output."""
    kind = type(layer := block_of(layer))
    if kind in _CELLS or not (kind in _STEPWISE or (has_mask and kind in _MASKED)):
        return kind in _CELLS
    if kind is RNN:
        return type(layer.cell) in _CELLS

    def gets_mask(place: int, name: str) -> bool:
        if kind is TransformerEncoder:
            return place < layer.layers
        return kind in _CONTAINERS or (kind is TransformerBlock and name == "1_attention")

    children = enumerate(layer._children.items() if layer._is_composite else ())
    return all(ignores_padding(child, has_mask and gets_mask(i, n)) for i, (n, child) in children)


class Lengths:
    """Chooses the lengths to which a model's sequences are padded, so that few are compiled.

    The first length that it sees is never padded, since it is often the only one.
    """

    def __init__(self, model: Layer) -> None:
        self._may_pad, self._context = ignores_padding(model), context_of(model)
        self._ndim = 2 if isinstance(first_layer(model), Embedding | EmbeddingBag) else 3
        self._first: int | None = None

    def padded(self, x: Any, mask: Any, keywords: dict[str, Any]) -> tuple[Any, int | None]:
        """Returns the arguments, and the length to pad their second axis to, or None to leave them.

        Sequences that are to be padded get a mask if they have none.
        """
        if length := self._length(x, mask, keywords):
            mask = np.ones(x.shape[:2], bool) if mask is None else mask
        return (x, mask, keywords), length

    def _length(self, x: Any, mask: Any, keywords: dict[str, Any]) -> int | None:
        shape: Any = getattr(x, "shape", ())
        if not (self._may_pad and len(shape) == self._ndim and keywords.keys() <= _FOR_EACH_STEP):
            return None
        others = (value for value in (mask, *keywords.values()) if value is not None)
        if not (shape[1] and all(getattr(a, "shape", None) == shape[:2] for a in others)):
            return None
        self._first = self._first or shape[1]
        # 16, 32, 64, and then two lengths for each doubling: 96, 128, 192 and so on.
        step = 16 if shape[1] <= 16 else max(32, 1 << (shape[1] - 1).bit_length() - 2)
        length = -(-shape[1] // step) * step
        length = min(length, self._context or length)
        return length if length > shape[1] != self._first else None
