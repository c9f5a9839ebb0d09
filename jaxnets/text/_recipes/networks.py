"""The models that read a text as a sequence of subwords, and their training. See docs/text.md."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxnets import kernels
from jaxnets._devices import choose_devices
from jaxnets.layers._base import Layer, Params
from jaxnets.layers._containers import Sequential
from jaxnets.layers._dense import Dense
from jaxnets.layers._dropout import Dropout
from jaxnets.layers._embedding import Embedding
from jaxnets.layers._pooling import FirstStep, GlobalAvgPool1D, GlobalMaxPool1D
from jaxnets.layers._positions import LearnedPositions
from jaxnets.layers._recurrent import LSTM
from jaxnets.layers._transformer import TransformerBlock, TransformerEncoder
from jaxnets.text._batching import unpadded
from jaxnets.text._batching.buckets import MOST_SHAPES, LabelledSequences, choose_lengths
from jaxnets.text._labels import stratified
from jaxnets.text._recipes.options import Options
from jaxnets.text._tokenizers.subwords import Subwords
from jaxnets.training import schedules
from jaxnets.training._data import Examples, count_steps
from jaxnets.training._loop import Result, fit

PRETRAINED = "sentence-transformers/all-MiniLM-L6-v2"
BURN_TOKENS = "google-bert/bert-base-cased"
VOCABULARY = 20_000
HELD_OUT, MOST_HELD_OUT = 0.05, 5000
FEWEST_HELD_OUT = 100  # fewer would pick the best epoch by chance, so all the rows then train
PATIENCE = 2
CLIP = 1.0
STEPS_A_SHAPE = 150  # about what compiling a shape costs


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


def hold_out(labels: np.ndarray) -> np.ndarray:
    """True for the validation rows: a like share of each class, whatever the seed and the order."""
    count = min(int(HELD_OUT * len(labels)), MOST_HELD_OUT)
    return stratified(labels, count if count >= FEWEST_HELD_OUT else 0)


def optimizer(recipe: Recipe, schedule: Any) -> Any:
    """AdamW on clipped gradients. Biases and norms' scales do not decay."""
    import optax

    def matrices(params: Params) -> Any:
        return jax.tree.map(lambda array: array.ndim > 1, params)

    adamw = optax.adamw(schedule, weight_decay=recipe.weight_decay, mask=matrices)
    return optax.chain(optax.clip_by_global_norm(CLIP), adamw)


def loss(smoothing: float) -> Any:
    def each(logits: jax.Array, labels: jax.Array) -> jax.Array:
        return kernels.cross_entropy(logits.astype(jnp.float32), labels, label_smoothing=smoothing)

    return each


def _first_params(recipe: Recipe, key: jax.Array) -> Params | None:
    if not recipe.first_params:
        return None
    children = list(recipe.model._children.items())
    rest = enumerate(children[len(recipe.first_params) :])
    fresh = [layer.init(jax.random.fold_in(key, i)) for i, (_, layer) in rest]
    return dict(zip(dict(children), [*recipe.first_params, *fresh], strict=True))


def train(
    texts: Sequence[str], labels: np.ndarray, classes: int, options: Options, settings: Any
) -> tuple[Layer, Subwords, Result, int]:
    """The model, its tokenizer, what training gave, and how many rows were held out."""
    held = hold_out(labels)
    rows = np.flatnonzero(~held)
    recipe = RECIPES[options.preset or options.model](
        [texts[i] for i in rows.tolist()], classes, options
    )
    sequences, key = recipe.tokenizer(texts), jax.random.key(options.seed)

    size = min(options.batch_size or recipe.batch_size, len(rows))
    epochs = options.count_epochs(len(rows), size, recipe.epochs, recipe.fewest_steps)
    steps = count_steps(len(rows), epochs, size, options.max_steps)
    schedule = recipe.schedule(options.learning_rate or recipe.learning_rate, steps)

    devices = choose_devices(None, local=False)

    def examples(rows: np.ndarray, shapes: int) -> Examples:
        if len(devices) == 1 and unpadded.suits(recipe.model, devices):
            return unpadded.LabelledRows(sequences, labels, rows, size)
        lengths = choose_lengths(sequences.lengths[rows], size, shapes)
        return LabelledSequences(sequences, labels, rows, lengths)

    shapes = min(MOST_SHAPES, 1 + steps // STEPS_A_SHAPE)
    result = fit(
        recipe.model,
        examples(rows, shapes),
        loss=loss(recipe.smoothing),
        optimizer=optimizer(recipe, schedule),
        learning_rate=schedule,
        key=key,
        epochs=epochs,
        batch_size=size,
        params=_first_params(recipe, key),
        validation=examples(np.flatnonzero(held), min(shapes, 3)) if held.any() else None,
        patience=PATIENCE if held.any() else None,
        settings=settings,
        **options.for_fit(),
    )
    return recipe.model, recipe.tokenizer, result, int(held.sum())
