"""The models that read a text as a sequence of subwords, and their defaults. See docs/text.md."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

from jaxnets.layers._base import Layer, Params
from jaxnets.layers._containers import Sequential
from jaxnets.layers._dense import Dense
from jaxnets.layers._dropout import Dropout
from jaxnets.layers._embedding import Embedding
from jaxnets.layers._pooling import FirstStep, GlobalAvgPool1D, GlobalMaxPool1D
from jaxnets.layers._positions import LearnedPositions
from jaxnets.layers._recurrent import LSTM
from jaxnets.layers._transformer import TransformerBlock, TransformerEncoder
from jaxnets.text._options import Options
from jaxnets.text._subwords import Subwords
from jaxnets.training import schedules

PRETRAINED = "sentence-transformers/all-MiniLM-L6-v2"
BURN_TOKENS = "google-bert/bert-base-cased"
VOCABULARY = 20_000


def _warm_then_cool(peak: float, steps: int) -> Any:
    return schedules.warmup_cosine(peak, steps, steps // 20)


@dataclasses.dataclass(frozen=True)
class Recipe:
    """A model and how to train it. `learning_rate` is the peak of `schedule(peak, steps)`."""

    tokenizer: Subwords
    model: Sequential
    learning_rate: float
    epochs: int
    fewest_steps: int = 600
    batch_size: int = 32
    weight_decay: float = 0.01
    smoothing: float = 0.0
    schedule: Callable[[float, int], Any] = _warm_then_cool
    first_params: Sequence[Params] = ()  # of the first layers, where they are pretrained


def _embedding(tokenizer: Subwords, width: int, options: Options) -> Layer:
    # Small rows let the few updates that a rare word gets outweigh where it started.
    dtype = None if options.dtype == "float32" else options.dtype
    return Embedding(tokenizer.vocabulary, width, init_scale=0.02, dtype=dtype)


def transformer(texts: Sequence[str], classes: int, options: Options) -> Recipe:
    tokenizer, width = Subwords.learn(texts, VOCABULARY, 128), 64
    model = Sequential(
        _embedding(tokenizer, width, options),
        LearnedPositions(128, width, init_scale=0.02),
        Dropout(0.3),
        TransformerEncoder(TransformerBlock(width, 2, 2 * width, dropout=0.1), 2),
        GlobalAvgPool1D(),
        Dense(width, classes),
    )
    return Recipe(tokenizer, model, learning_rate=1e-3, epochs=3, smoothing=0.1)


def burn(texts: Sequence[str], classes: int, options: Options) -> Recipe:
    """The configuration of the text example of the Burn framework."""
    tokenizer, width, warmup = Subwords.pretrained(BURN_TOKENS, 256), 256, 1000
    model = Sequential(
        _embedding(tokenizer, width, options),
        LearnedPositions(256, width, init_scale=0.02),
        TransformerEncoder(TransformerBlock(width, 8, 1024, dropout=0.1, quiet=True), 4),
        FirstStep(),
        Dense(width, classes),
    )

    def noam(peak: float, steps: int) -> Any:
        return schedules.noam(width, warmup, peak * (width * warmup) ** 0.5)

    return Recipe(tokenizer, model, 3e-4, epochs=3, weight_decay=5e-5, schedule=noam)


def lstm(texts: Sequence[str], classes: int, options: Options) -> Recipe:
    tokenizer, width = Subwords.learn(texts, VOCABULARY, 256), 96
    model = Sequential(
        _embedding(tokenizer, width, options),
        Dropout(0.3),
        LSTM(width, width, bidirectional=True),
        GlobalMaxPool1D(),
        Dropout(0.3),
        Dense(2 * width, classes),
    )
    return Recipe(tokenizer, model, learning_rate=2e-3, epochs=3, smoothing=0.1)


def bert(texts: Sequence[str], classes: int, options: Options) -> Recipe:
    from jaxnets.interop._pretrained.load import config_of, load_encoder

    name, dtype = options.pretrained or PRETRAINED, options.dtype
    loaded = load_encoder(
        name, config_of(name, "model bert"), None if dtype == "float32" else dtype
    )
    assert isinstance(loaded.model, Sequential)
    width = loaded.metadata["features"]
    return Recipe(
        Subwords.pretrained(name, min(256, loaded.metadata["max_length"])),
        Sequential(*loaded.model.layers, GlobalAvgPool1D(), Dropout(0.1), Dense(width, classes)),
        learning_rate=1e-4 * min(1, 384 / width) ** 1.5,  # wider encoders need smaller steps
        epochs=1,
        fewest_steps=100,
        first_params=[loaded.params[key] for key in sorted(loaded.params)],
    )


RECIPES = {"transformer": transformer, "burn": burn, "lstm": lstm, "bert": bert}
