"""The models that read a text as a sequence of subwords, and their training.

See docs/text-reference.md.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from jaxnets._devices import choose_devices
from jaxnets._errors import InputError
from jaxnets.checkpoint import Checkpoint
from jaxnets.layers._base import Layer, Params
from jaxnets.layers._containers import Sequential
from jaxnets.layers._dense import Dense
from jaxnets.layers._dropout import Dropout
from jaxnets.layers._embedding import Embedding
from jaxnets.layers._pooling import FirstStep, GlobalAvgPool1D, GlobalMaxPool1D
from jaxnets.layers._positions import LearnedPositions, TokenTypes
from jaxnets.layers._recurrent import LSTM
from jaxnets.layers._transformer import TransformerBlock, TransformerEncoder
from jaxnets.text._batching import unpadded
from jaxnets.text._batching.buckets import (
    MOST_SHAPES,
    LabelledSequences,
    choose_lengths,
    takes_types,
    with_mean_one,
)
from jaxnets.text._examples import TrainingSet, rows_of
from jaxnets.text._logits import outputs_of
from jaxnets.text._recipes.linear_head import encode, fit_head
from jaxnets.text._recipes.options import MOST_TOKENS, PRETRAINED, Fitted, Options
from jaxnets.text._tasks import Task
from jaxnets.text._texts import Text, are_pairs
from jaxnets.text._tokenizers.cuts import Cuts
from jaxnets.text._tokenizers.subwords import Subwords
from jaxnets.training import schedules
from jaxnets.training._data import Examples, count_steps
from jaxnets.training._fit import fit
from jaxnets.training._run import Start

BURN_TOKENS = "google-bert/bert-base-cased"
VOCABULARY = 20_000
# One row in `Defaults.validate_one_in` is held out, up to ENOUGH_HELD_OUT; or one in 20 if that is
# more, up to MOST_HELD_OUT.
ENOUGH_HELD_OUT, MOST_HELD_OUT = 500, 5000
FEWEST_HELD_OUT = 100  # fewer would pick the best epoch by chance, so all the rows then train
ROWS_TO_SEE = 10_000  # fine-tuning repeats a small set until it has seen so many
PATIENCE = 2
CLIP = 1.0
# The initial head is fitted to the greater of these numbers of rows.
FROZEN_ROWS, FROZEN_ROWS_A_CLASS = 500, 50
# A run that sees this many rows for each class learns its head as it goes.
ENOUGH_FOR_A_HEAD = 1000
STEPS_A_SHAPE = 150  # compiling one more batch shape costs about this many steps


def _warmup_cosine(peak: float, steps: int) -> Any:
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
    schedule: Callable[[float, int], Any] = _warmup_cosine
    first_params: Sequence[Params] = ()  # of the first layers, where they are pretrained


def _embedding(
    texts: Sequence[Text], tokenizer: Subwords, width: int, options: Options
) -> list[Layer]:
    # Small rows let the few updates that a rare word gets outweigh where it started.
    dtype = None if options.dtype == "float32" else options.dtype
    words = Embedding(tokenizer.vocabulary, width, init_scale=0.02, dtype=dtype)
    return [words, TokenTypes(2, width)] if are_pairs(texts) else [words]


def transformer(texts: Sequence[Text], classes: int, options: Options) -> Recipe:
    tokenizer, width = Subwords.learn(texts, VOCABULARY, options.max_length or 128), 64
    model = Sequential(
        *_embedding(texts, tokenizer, width, options),
        LearnedPositions(tokenizer.max_length, width, init_scale=0.02),
        Dropout(0.3),
        TransformerEncoder(TransformerBlock(width, 2, 2 * width, dropout=0.1), 2),
        GlobalAvgPool1D(),
        Dense(width, classes),
    )
    return Recipe(tokenizer, model, learning_rate=1e-3, epochs=3, smoothing=0.1)


def burn(texts: Sequence[Text], classes: int, options: Options) -> Recipe:
    """Returns the configuration of the text classification example of the Burn framework."""
    tokenizer = Subwords.pretrained(BURN_TOKENS, options.max_length or 256, are_pairs(texts))
    width, warmup = 256, 1000
    model = Sequential(
        *_embedding(texts, tokenizer, width, options),
        LearnedPositions(tokenizer.max_length, width, init_scale=0.02),
        TransformerEncoder(TransformerBlock(width, 8, 1024, dropout=0.1, quiet=True), 4),
        FirstStep(),
        Dense(width, classes),
    )

    def noam(peak: float, steps: int) -> Any:
        return schedules.noam(width, warmup, peak * (width * warmup) ** 0.5)

    return Recipe(tokenizer, model, 3e-4, epochs=3, weight_decay=5e-5, schedule=noam)


def lstm(texts: Sequence[Text], classes: int, options: Options) -> Recipe:
    tokenizer, width = Subwords.learn(texts, VOCABULARY, options.max_length or 256), 96
    model = Sequential(
        *_embedding(texts, tokenizer, width, options),
        Dropout(0.3),
        LSTM(width, width, bidirectional=True),
        GlobalMaxPool1D(),
        Dropout(0.3),
        Dense(2 * width, classes),
    )
    return Recipe(tokenizer, model, learning_rate=2e-3, epochs=3, smoothing=0.1)


def bert(texts: Sequence[Text], classes: int, options: Options) -> Recipe:
    from jaxnets._pretrained.load import load_encoder, text_config_of
    from jaxnets._pretrained.weights import in_jax

    name, dtype = options.pretrained or PRETRAINED, options.dtype
    config = text_config_of(name, "model bert")
    pairs, most = are_pairs(texts), config.body.max_length or MOST_TOKENS
    if (length := options.max_length or min(256, most)) > most:
        raise InputError(f"max_length: {name} reads at most {most:,} tokens, got {length:,}")
    loaded = in_jax(load_encoder(name, config, None if dtype == "float32" else dtype, pairs))
    assert isinstance(loaded.model, Sequential)
    width = loaded.metadata["features"]
    epochs = min(options.defaults.most_bert_epochs, -(-ROWS_TO_SEE // len(texts)))
    rate = 1e-4 if epochs == 1 else 5e-5  # repeated rows are soon memorised
    return Recipe(
        Subwords.pretrained(name, length, pairs),
        Sequential(*loaded.model.layers, GlobalAvgPool1D(), Dropout(0.1), Dense(width, classes)),
        learning_rate=rate * min(1, 384 / width) ** 1.5,  # wider encoders need smaller steps
        epochs=epochs,
        fewest_steps=options.defaults.fewest_bert_steps,
        first_params=[loaded.params[key] for key in sorted(loaded.params)],
    )


RECIPES = {"transformer": transformer, "burn": burn, "lstm": lstm, "bert": bert}


def hold_out(data: TrainingSet, options: Options) -> np.ndarray:
    """Returns a mask of the validation rows: an equal share of each class, whatever the seed."""
    rows, defaults = len(data), options.defaults
    of_small_set = min(rows // defaults.validate_one_in, ENOUGH_HELD_OUT)
    count = min(max(rows // 20, of_small_set), MOST_HELD_OUT)
    held = data.hold_out(count if count >= FEWEST_HELD_OUT else 0, defaults.copies)
    return held if data.weights is None else held & (data.weights > 0)


def optimizer(recipe: Recipe, schedule: Any, weights: np.ndarray | None = None) -> Any:
    """Returns AdamW on clipped gradients. Biases and the scales of norms do not decay.

    The limit grows with the heaviest of the rows' `weights`, which clipping would otherwise undo.
    """
    import optax

    def matrices(params: Params) -> Any:
        return jax.tree.map(lambda array: array.ndim > 1, params)

    adamw = optax.adamw(schedule, weight_decay=recipe.weight_decay, mask=matrices)
    heaviest = 1.0 if weights is None else float(with_mean_one(weights).max())
    return optax.chain(optax.clip_by_global_norm(CLIP * heaviest), adamw)


def _first_params(recipe: Recipe, key: jax.Array) -> Params | None:
    """Returns the pretrained parameters followed by fresh ones, or None if none are pretrained."""
    if not recipe.first_params:
        return None
    children = list(recipe.model._children.items())
    rest = enumerate(children[len(recipe.first_params) :])
    fresh = [layer.init(jax.random.fold_in(key, i)) for i, (_, layer) in rest]
    return dict(zip(dict(children), [*recipe.first_params, *fresh], strict=True))


def _with_frozen_head(
    recipe: Recipe, params: Any, data: TrainingSet, options: Options
) -> tuple[Params, Task]:
    """Fits the head to the frozen encoder. Returns the parameters and the calibrated task.

    With a random head, a short run would spend its steps on the head and harm the encoder
    meanwhile.
    """
    count = max(FROZEN_ROWS, FROZEN_ROWS_A_CLASS * len(data.classes))
    order = np.random.default_rng(0).permutation(data.counted())
    some = data.part(order[:count])
    *body, (last, head) = recipe.model._children.items()
    encoder = Sequential(*(layer for _, layer in body))
    arrays = dict(zip(encoder._children, (params[name] for name, _ in body), strict=True))
    assert isinstance(head, Dense)
    frozen = Checkpoint(encoder, arrays)
    vectors = encode(outputs_of, frozen, recipe.tokenizer, head.inputs, some.texts, options)
    folds = some.folds()
    fitted, _, logits = fit_head(vectors, some, folds)
    # A plain task keeps a score in the units of training.
    calibration = type(data.task)().calibrate(logits, *some.targets_at(rows_of(folds)))
    return params | {last: calibration.applied(fitted)}, calibration.task


def train(data: TrainingSet, options: Options, settings: Any) -> Fitted:
    held = hold_out(data, options)
    rows, held_rows, classes = np.flatnonzero(~held), np.flatnonzero(held), len(data.classes)
    recipe = RECIPES[options.preset or options.model](data.texts_at(rows), classes, options)
    with Cuts() as cuts:
        sequences, key = recipe.tokenizer(data.texts, cuts), jax.random.key(options.seed)
        cuts.count(data.texts)
    sequences = sequences if takes_types(recipe.model) else sequences.without_types()

    size = min(options.batch_size or recipe.batch_size, len(rows))
    epochs = options.count_epochs(len(rows), size, recipe.epochs, recipe.fewest_steps)
    steps = count_steps(len(rows), epochs, size, options.max_steps)
    rate = float(options.learning_rate or recipe.learning_rate)
    schedule = recipe.schedule(rate, steps)

    devices, shapes = choose_devices(None, local=False), 1 + steps // STEPS_A_SHAPE

    def examples(rows: np.ndarray, most_shapes: int) -> Examples:
        if len(devices) == 1 and unpadded.supports_sequence_packing(recipe.model, devices):
            return unpadded.LabelledRows(sequences, data.y, rows, size, weights=data.weights)
        lengths = choose_lengths(sequences.lengths[rows], size, min(shapes, most_shapes))
        return LabelledSequences(sequences, data.y, rows, lengths, weights=data.weights)

    start, task = Start(_first_params(recipe, key)), type(data.task)()
    is_short = steps * size < ENOUGH_FOR_A_HEAD * classes or not held.any()
    if start.params and is_short and options.defaults.fits_bert_head:
        params, task = _with_frozen_head(recipe, start.params, data.part(rows), options)
        start = Start(params, known_as=start.params)
    result = fit(
        recipe.model,
        examples(rows, MOST_SHAPES),
        loss=functools.partial(data.task.loss, smoothing=recipe.smoothing),
        optimizer=optimizer(recipe, schedule, data.targets_at(rows)[1]),
        learning_rate=schedule,
        key=key,
        epochs=epochs,
        batch_size=size,
        max_steps=options.max_steps,
        start=start,  # type: ignore[arg-type]
        sparse=True,
        precision=options.precision,
        validation=examples(held_rows, 3) if held.any() else None,
        patience=PATIENCE if held.any() else None,
        settings=settings,
        folder=options.folder,
        resume=options.resume,
        progress=options.progress,
    )

    model = Checkpoint(recipe.model, result.params, result.state)
    calibration = data.task.calibrate(np.zeros((0, classes)), *data.targets_at(rows[:0]))
    calibration = calibration._replace(task=task)
    if len(unseen := data.unseen(held_rows)):
        if result._best_outputs and len(unseen) == len(held_rows):
            logits, y, weights = map(np.concatenate, zip(*result._best_outputs, strict=True))
        else:  # the run was resumed after its best epoch, or on an earlier release's split
            run = outputs_of(model, recipe.tokenizer, classes, options.precision or "float32")
            logits, (y, weights) = run(data.texts_at(unseen)), data.targets_at(unseen)
        logits, weights, real = logits.astype(np.float32), weights.astype(np.float32), weights > 0
        calibration = data.task.calibrate(logits[real], y[real], weights[real])
    *_, last = recipe.model._children
    head = {last: calibration.applied(model.params[last])}
    model = dataclasses.replace(model, params=model.params | head)
    resolved: dict[str, Any] = {
        "epochs": int(epochs),
        "batch_size": int(size),
        "learning_rate": rate,
    }
    if options.model == "bert":
        resolved["pretrained"] = options.pretrained or PRETRAINED
    return Fitted(
        model, recipe.tokenizer, calibration.task, result.history, resolved, len(held_rows)
    )
