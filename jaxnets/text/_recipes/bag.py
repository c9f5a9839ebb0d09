"""The `bag` model: a linear classifier on TF-IDF of n-grams. See docs/text.md."""

import dataclasses
import json
import math
import time
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxnets._errors import InputError, notice
from jaxnets.checkpoint import Checkpoint
from jaxnets.layers._containers import Sequential
from jaxnets.layers._dense import Bias
from jaxnets.layers._embedding import EmbeddingBag
from jaxnets.layers._int8 import Int8EmbeddingBag
from jaxnets.text._batching.bags import LabelledCorpus
from jaxnets.text._examples import TrainingSet, rows_of
from jaxnets.text._logits import logits_of
from jaxnets.text._recipes.bag_step import ABOVE, BELOW, RowAdagrad, new_trainer
from jaxnets.text._recipes.options import Fitted, Options
from jaxnets.text._tasks import Calibration, SeveralLabels
from jaxnets.text._tokenizers.features import Vocabulary
from jaxnets.text._tokenizers.ngrams import Featurizer
from jaxnets.training._data import Shuffled, count_steps
from jaxnets.training._loop import Result, run_loop
from jaxnets.training._run import MAX_STEPS_PER_RECORD, RECORDS, FitConfig, Start
from jaxnets_kernels._int8 import quantize_rows

# The table usually has at most USUAL_NUMBERS entries. With many classes it may grow so as to keep
# ENOUGH_ROWS features, but never beyond MOST_NUMBERS entries.
USUAL_NUMBERS, ENOUGH_ROWS, MOST_NUMBERS = 7_000_000, 60_000, 24_000_000
STEPS_AN_EPOCH, BATCH_SIZES, FIRST_BATCH_SIZES = 64, (16, 512), (16, 256)
MOST_NUMBERS_A_BATCH = 1 << 23  # limits the table entries that one batch reads
# Training sees this many examples for each bit of a label, log2(classes), within these epochs.
EXAMPLES_A_BIT, EPOCHS = 60_000, (2, 10)
FEWEST_STEPS = 50
LEARNING_RATE, RATE_WITH_LETTERS = 3.2, 2.0
# With several labels to a text, most labels are absent, which is quickly learnt.
RATE_FOR_SEVERAL, EPOCHS_FOR_SEVERAL = 1.6, 6
ACCUMULATOR = 16.0
# Character n-grams triple the work. They are used if the mean text has at most SHORT_TEXT
# characters, as codes do, or if all the texts have at most LITTLE_TEXT. Beyond FEW_CLASSES classes,
# the second limit shrinks in proportion.
SHORT_TEXT, LITTLE_TEXT, FEW_CLASSES = 24, 4_000_000, 64  # characters; and for so many classes
# From this many rows up, there is no cross-validation: one row in 40 is held out for calibration,
# and the model that was trained on the rest is kept.
PLENTY_OF_ROWS, HOLD_OUT_ONE_IN = 40_000, 40
_NOTICEABLE_SECONDS = 2
# These estimate a saved run's size: the bytes of a history record and of the headers, and the share
# that is left for reports.
_RECORD_BYTES, _HEADER_BYTES, _SPARE = 100, 4096, 0.04


def most_rows(classes: int) -> int:
    return min(max(USUAL_NUMBERS // (classes + 2), ENOUGH_ROWS), MOST_NUMBERS // classes)


def find_vocabulary(data: TrainingSet, options: Options) -> Vocabulary:
    characters, classes = sum(map(len, data.texts)), len(data.classes)
    is_little = characters * max(classes, FEW_CLASSES) <= LITTLE_TEXT * FEW_CLASSES
    featurizer = Featurizer(letters=is_little or characters <= SHORT_TEXT * len(data))
    return Vocabulary.learn(
        Featurizer(2) if options.first_defaults else featurizer, data.texts, most_rows(classes)
    )


class Learner:
    """Fits the model to all the texts or to all but a fold, reusing one compiled step."""

    def __init__(self, data: TrainingSet, options: Options, vocabulary: Vocabulary) -> None:
        self.vocabulary, self._data, self._options = vocabulary, data, options
        self._corpus = corpus = vocabulary.features(data.texts)
        rows, classes = len(vocabulary), len(data.classes)
        self.model = Sequential(EmbeddingBag(rows, classes, "idf", init_scale=0.0), Bias(classes))

        affordable = MOST_NUMBERS_A_BATCH * len(data) // max(corpus.chunks.size * classes, 1)
        sizes = FIRST_BATCH_SIZES if options.first_defaults else BATCH_SIZES
        usual = int(np.clip(min(len(data) // STEPS_AN_EPOCH, affordable), *sizes))
        self._size = size = min(options.batch_size or usual, len(data))
        usual = int(np.clip(round(EXAMPLES_A_BIT * math.log2(classes) / len(data)), *EPOCHS))
        rate = RATE_WITH_LETTERS if vocabulary.features.featurizer.letters else LEARNING_RATE
        if isinstance(data.task, SeveralLabels):
            rate, usual = RATE_FOR_SEVERAL, min(usual, EPOCHS_FOR_SEVERAL)
        self._epochs = options.count_epochs(len(data), size, usual, FEWEST_STEPS)
        self.steps = count_steps(len(data), self._epochs, size, options.max_steps)
        # The loss is a mean, so the accumulator's start is scaled to count for each example.
        optimizer = RowAdagrad(options.learning_rate or rate, self.steps, ACCUMULATOR / size**2)
        self._trainer = new_trainer(self.model, data.task, optimizer)

    def fit(self, without: np.ndarray | None = None, settings: Any = None) -> Result:
        """Trains a model, giving the rows in `without` no weight.

        Only a fit that has `settings` shows progress and writes checkpoints.
        """
        data, options, weights = self._data, self._options, self._data.weights
        if without is not None:
            weights = np.ones(len(data), bool) if weights is None else weights.copy()
            weights[without] = 0
        idf = self.vocabulary.weights(() if without is None else data.texts_at(without))
        classes = len(data.classes)
        # The bias starts where the hinges balance.
        bias = np.full(classes, BELOW + (ABOVE - BELOW) / classes, np.float32)
        table = np.zeros((len(idf), classes), np.float32)
        config = FitConfig(
            trainer=self._trainer,
            data=Shuffled(LabelledCorpus(self._corpus, data.y, weights), self._size, options.key),
            key=options.key,
            epochs=self._epochs,
            batch_size=self._size,
            max_steps=options.max_steps,
            start=Start({"0": {"table": table}, "1": {"bias": bias}}, {"0": {"idf": idf}}),
            sparse=True,
            settings=settings or {},
        )
        shown = (options.folder, options.resume, options.progress) if settings else ()
        return run_loop(config, *shown)

    def logits(self, result: Result, rows: np.ndarray) -> np.ndarray:
        model, classes = Checkpoint(self.model, result.params, result.state), self._data.classes
        run = logits_of(model, self.vocabulary.features, len(classes), "float32")
        return run(self._data.texts_at(rows))

    def cross_validate(self, folds: Sequence[np.ndarray]) -> np.ndarray:
        """Returns the logits of each fold's rows, from a model that was not trained on them."""
        none = np.zeros((0, len(self._data.classes)), np.float32)
        return np.concatenate([none, *(self.logits(self.fit(rows), rows) for rows in folds)])

    def calibrated(self, result: Result, calibration: Calibration) -> Checkpoint:
        arrays = calibration.applied(result.params["0"] | result.params["1"])
        params = {"0": {"table": arrays["table"]}, "1": {"bias": arrays["bias"]}}
        return Checkpoint(self.model, params, result.state)


def train(data: TrainingSet, options: Options, settings: Any) -> Fitted:
    learner = Learner(data, options, find_vocabulary(data, options))
    if options.max_size:
        if options.progress:
            notice("Fitting once with all the features, to choose those to keep.")
        learner = Learner(data, options, _pruned(learner, options.max_size, settings))
    is_plenty = len(data) >= PLENTY_OF_ROWS and not options.first_defaults
    folds = data.folds(HOLD_OUT_ONE_IN if is_plenty else None)
    rows, held_out = rows_of(folds), 0
    if is_plenty and folds:
        result, held_out = learner.fit(rows, settings), len(rows)
        logits = learner.logits(result, rows)
    else:
        began, result = time.monotonic(), learner.fit(None, settings)
        if options.progress and folds and time.monotonic() - began > _NOTICEABLE_SECONDS:
            notice(f"Calibrating on held-out rows, which takes {len(folds)} more of those fits.")
        logits = learner.cross_validate(folds)
    calibration = data.task.calibrate(logits, *data.targets_at(rows))
    model = learner.calibrated(result, calibration)
    model = _in_int8(model) if options.max_size else model
    return Fitted(model, learner.vocabulary.features, calibration.task, result.history, held_out)


def _pruned(learner: Learner, size: int, settings: Any) -> Vocabulary:
    """Prunes the vocabulary so that the saved run fits in `size` bytes.

    The features that are kept are those that move the logits of the most texts the furthest.
    """
    classes, vocabulary = len(settings["classes"]), learner.vocabulary
    records = max(min(learner.steps, RECORDS), learner.steps // MAX_STEPS_PER_RECORD) + 1
    fixed = _HEADER_BYTES + 2 * len(json.dumps(settings)) + 4 * classes + _RECORD_BYTES * records
    a_row = classes + 8  # int8 entries, a 4-byte id, and 2 bytes each for scale and IDF
    if (room := (int(size * (1 - _SPARE)) - fixed) // a_row) < classes:
        least = math.ceil((fixed + classes * a_row + 1) / (1 - _SPARE))
        raise InputError(f"max_size: expected at least {least:,} bytes for this data, got {size:,}")
    if room >= len(vocabulary):
        return vocabulary
    table = np.asarray(learner.fit().params["0"]["table"])
    worth = vocabulary.counts * vocabulary.weights() ** 2 * np.einsum("rc,rc->r", table, table)
    return vocabulary.best(worth, room)


def _in_int8(bag: Checkpoint) -> Checkpoint:
    first, bias = bag.model.layers  # type: ignore[attr-defined]
    values, scale = quantize_rows(bag.params["0"]["table"])
    table = {"int8_table": values, "scale": scale.astype(jnp.bfloat16)}
    state = {"0": {"idf": np.asarray(bag.state["0"]["idf"], np.float16)}}
    model = Sequential(Int8EmbeddingBag(**dataclasses.asdict(first)), bias)
    return Checkpoint(model, bag.params | {"0": table}, state)
