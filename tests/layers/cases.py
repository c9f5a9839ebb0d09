"""The layers that `test_contract.py` checks. Every registered layer needs a line in `CASES`."""

import dataclasses

import jax
import numpy as np

import jaxnets as jn
from jaxnets.layers._int8 import Int8Dense, Int8Embedding, Int8EmbeddingBag
from jaxnets.layers._lora import LoRA
from jaxnets.layers._normalization import UnitNorm
from jaxnets.layers._pooling import SentencePooling
from jaxnets.text._cautious_bag import CautiousBag
from jaxnets.text._hybrid import EncoderWithBag

_random = np.random.default_rng(0)
VECTORS = _random.standard_normal((2, 3, 4), np.float32)
SEQUENCES = _random.standard_normal((2, 3, 6, 4), np.float32)  # time is 6
IMAGES = _random.standard_normal((2, 3, 6, 5, 4), np.float32)
IDS = _random.integers(0, 7, (2, 3, 6), np.int32)


@dataclasses.dataclass(frozen=True)
class Case:
    """A layer, and an input whose first two axes are batch axes.

    A mask has a boolean for each vector or id. Where it has a third axis, that is time: a sequence
    padded at its end must give what the short one gives, unless `any_length` is False.
    """

    layer: jn.Layer
    x: np.ndarray
    any_length: bool = True


CASES = [
    Case(jn.Bias(4), VECTORS),
    Case(jn.Dense(4, 2), VECTORS),
    Case(jn.MLP([4, 5, 2], dropout=0.5), VECTORS),
    Case(jn.Activation("gelu"), VECTORS),
    Case(jn.Dropout(0.5), VECTORS),
    Case(jn.Residual(jn.Dense(4, 4)), VECTORS),
    Case(jn.Residual(jn.Dense(4, 2), shortcut=jn.Dense(4, 2, bias=False)), VECTORS),
    Case(jn.Parallel(jn.Dense(4, 2), wide=jn.Dense(4, 3, initializer="he_normal")), VECTORS),
    Case(jn.Lambda(jax.nn.softplus), VECTORS),
    Case(jn.RNNCell(4, 3), VECTORS),
    Case(jn.LSTMCell(4, 3), VECTORS),
    Case(jn.GRUCell(4, 3), VECTORS),
    Case(jn.RNN(jn.GRUCell(4, 3), reverse=True), SEQUENCES),
    Case(jn.LSTM(4, 3, bidirectional=True), SEQUENCES),
    Case(jn.GRU(4, 3, layers=2, dropout=0.5), SEQUENCES),
    Case(jn.EmbeddingBag(7, 4), IDS),
    Case(
        jn.Sequential(jn.EmbeddingBag(7, 4, "idf"), jn.Sequential(jn.Bias(4), jn.Dense(4, 2))), IDS
    ),
    Case(jn.Embedding(7, 4), IDS),
    Case(jn.LayerNorm(4), VECTORS),
    Case(jn.RMSNorm(4), VECTORS),
    Case(jn.BatchNorm(4), VECTORS),
    Case(jn.GroupNorm(4, 2, axes=2), SEQUENCES),
    Case(jn.Standardize(4), VECTORS),
    Case(jn.Conv1D(4, 2, 3, stride=2), SEQUENCES),
    Case(jn.Conv2D(4, 2, (3, 2), padding=((1, 0), 1), groups=2), IMAGES),
    Case(jn.Conv1D(4, 2, 3, padding="reflect"), SEQUENCES),
    Case(jn.Conv2D(4, 2, 3, padding=1, padding_mode="circular"), IMAGES),
    Case(jn.Upsample1D(3, "linear"), SEQUENCES),
    Case(jn.Upsample2D((2, 1)), IMAGES),
    Case(jn.ConvTranspose1D(4, 2, 3, stride=2, padding="valid"), SEQUENCES),
    Case(jn.ConvTranspose2D(4, 2, 2, stride=2, bias=False), IMAGES),
    Case(jn.MaxPool1D(3, stride=2, padding="same"), SEQUENCES),
    Case(jn.MaxPool2D(2), IMAGES),
    Case(jn.AvgPool1D(2), SEQUENCES),
    Case(jn.AvgPool2D(2, padding="same"), IMAGES),
    Case(jn.GlobalMaxPool1D(), SEQUENCES),
    Case(jn.GlobalMaxPool2D(), IMAGES),
    Case(jn.GlobalAvgPool1D(), SEQUENCES),
    Case(jn.GlobalAvgPool2D(), IMAGES),
    Case(jn.FirstStep(), SEQUENCES),
    Case(jn.Flatten(2), SEQUENCES, any_length=False),
    Case(jn.Reshape((2, -1), axes=2), SEQUENCES, any_length=False),
    Case(jn.MultiHeadAttention(4, 2, causal=True, quiet=True, dropout=0.5), SEQUENCES),
    Case(jn.LearnedPositions(8, 4), SEQUENCES),
    Case(jn.LearnedPositions(8, 4, count_kept=True), SEQUENCES),
    Case(jn.TokenTypes(2, 4), SEQUENCES),
    Case(SentencePooling(("lasttoken", "max")), SEQUENCES),
    Case(UnitNorm(), VECTORS),
    Case(Int8Dense(4, 2), VECTORS),
    Case(Int8Embedding(7, 4), IDS),
    Case(Int8EmbeddingBag(7, 4), IDS),
    Case(CautiousBag(jn.EmbeddingBag(7, 4, "idf"), jn.Bias(4), 2.0), IDS),
    Case(EncoderWithBag(jn.EmbeddingBag(4, 3), jn.Dense(3, 2), jn.EmbeddingBag(3, 2), 4, 5), IDS),
    Case(jn.SinusoidalPositions(4), SEQUENCES),
    Case(jn.TransformerBlock(4, 2, 5, norm="post", dropout=0.5), SEQUENCES),
    Case(jn.TransformerEncoder(jn.TransformerBlock(4, 2, 5), 1), SEQUENCES),
    Case(jn.RotaryPositions(4, interleaved=True, rotated=2, scales=(0.5,)), SEQUENCES),
    Case(jn.MultiHeadAttention(4, 2, kv_heads=1, rotary=True, window=2, qk_norm=True), SEQUENCES),
    Case(jn.Scan(jn.Residual(jn.Dense(4, 4), jn.BatchNorm(4), jn.Dropout(0.5)), 2), VECTORS),
    Case(jn.Scan(jn.TransformerBlock(4, 2, 5, dropout=0.5), 2), SEQUENCES),
    Case(jn.GatedMLP(4, 5, dropout=0.5), VECTORS),
    Case(jn.LanguageModel(jn.Embedding(7, 4), jn.LayerNorm(4, bias=False)), IDS),
    Case(Int8Embedding(7, 4, standardized=True), IDS),
    Case(jn.Patches(4, 3, 2, grid=2), IMAGES, any_length=False),
    Case(jn.ClassToken(4, position=True), SEQUENCES),
    Case(jn.LayerScale(4, 0.5), VECTORS),
    Case(jn.GlobalAvgPool1D(skip=1), SEQUENCES),
    Case(
        jn.RelativePositionBias(jn.MultiHeadAttention(4, 2), 2, buckets=4, max_distance=3),
        SEQUENCES,
    ),
    Case(LoRA(jn.Dense(4, 3), 2, 4.0, dropout=0.5), VECTORS),
]
