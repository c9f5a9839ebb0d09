"""The `bag` model: a linear classifier on TF-IDF of n-grams.

See docs/text-reference.md.
"""

import dataclasses
import json
import math
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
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
from jaxnets.text._cautious_bag import CautiousBag
from jaxnets.text._examples import TrainingSet, rows_of
from jaxnets.text._logits import logits_of
from jaxnets.text._recipes.bag_step import ABOVE, BELOW, RowAdagrad, new_trainer
from jaxnets.text._recipes.options import Fitted, Options
from jaxnets.text._seen import SHARE_OF_SIZE
from jaxnets.text._tasks import Calibration, OneLabel, Score, SeveralLabels
from jaxnets.text._tokenizers.cuts import Cuts
from jaxnets.text._tokenizers.features import Vocabulary
from jaxnets.text._tokenizers.ngrams import Featurizer, find_cuts
from jaxnets.text._tokenizers.pairs import PairFeaturizer
from jaxnets.training._data import Shuffled, count_steps
from jaxnets.training._loop import Result, run_loop
from jaxnets.training._run import MAX_STEPS_PER_RECORD, RECORDS, FitConfig, Start
from jaxnets_kernels import quantize_rows

# The table usually has at most USUAL_NUMBERS entries. With many classes it may grow so as to keep
# ENOUGH_ROWS features, but never beyond MOST_NUMBERS entries.
USUAL_NUMBERS, ENOUGH_ROWS, MOST_NUMBERS = 7_000_000, 60_000, 24_000_000
STEPS_AN_EPOCH, SMALLEST_BATCH = 64, 16
MOST_NUMBERS_A_BATCH = 1 << 23  # limits the table entries that one batch reads
# Training sees this many examples for each bit of a label, log2(classes), within these epochs.
EXAMPLES_A_BIT, EPOCHS = 60_000, (2, 10)
FEWEST_STEPS = 50
LEARNING_RATE, RATE_WITH_LETTERS = 3.2, 2.0
# With several labels to a text, most labels are absent, which is quickly learnt.
RATE_FOR_SEVERAL, EPOCHS_FOR_SEVERAL = 1.6, 6
ACCUMULATOR = 16.0
RATE_FOR_SCORES, EPOCHS_FOR_SCORES, ACCUMULATOR_FOR_SCORES = 0.4, 6, 1.0
# Character n-grams triple the work. They are used if the mean text has at most SHORT_TEXT
# characters, as codes do, or if all the texts have at most LITTLE_TEXT. Beyond FEW_CLASSES classes,
# the second limit shrinks in proportion.
SHORT_TEXT, LITTLE_TEXT, FEW_CLASSES = 24, 4_000_000, 64  # characters; and for so many classes
HOLD_OUT_ONE_IN = 40  # for calibration, where there are plenty of rows
_NOTICEABLE_SECONDS = 2
# These estimate a saved run's size: the bytes of a history record and of the headers, and the share
# that is left for reports.
_RECORD_BYTES, _HEADER_BYTES, _SPARE = 100, 4096, 0.04


def most_rows(classes: int) -> int:
    return min(max(USUAL_NUMBERS // (classes + 2), ENOUGH_ROWS), MOST_NUMBERS // classes)


def new_model(rows: int, classes: int) -> Sequential:
    return Sequential(EmbeddingBag(rows, classes, "idf", init_scale=0.0), Bias(classes))


def find_vocabulary(data: TrainingSet, options: Options) -> Vocabulary:
    characters, classes = data.characters, len(data.classes)
    is_little = characters * max(classes, FEW_CLASSES) <= LITTLE_TEXT * FEW_CLASSES
    version, is_short = options.defaults.featurizer, characters <= SHORT_TEXT * len(data)
    kind = PairFeaturizer if data.pairs else Featurizer
    featurizer = kind(version, letters=version > 2 and (is_little or is_short))
    return Vocabulary.learn(featurizer, data.texts, most_rows(classes))


class Learner:
    """Fits the model to all the texts or to all but a fold, reusing one compiled step."""

    def __init__(
        self, data: TrainingSet, options: Options, vocabulary: Vocabulary, alone: bool = True
    ) -> None:
        """`alone` is False if the logits are to be added to another model's."""
        self.vocabulary, self._data, self._options = vocabulary, data, options
        # Where a text has several labels, small logits do not mean doubt.
        self._is_cautious = alone and isinstance(data.task, OneLabel)
        features = vocabulary.features
        self.tokenizer = features.with_unknown() if self._is_cautious else features
        self._corpus = corpus = vocabulary.features(data.texts)
        rows, classes = len(vocabulary), len(data.classes)

        affordable = MOST_NUMBERS_A_BATCH * len(data) // max(corpus.chunks.size * classes, 1)
        sizes = SMALLEST_BATCH, options.defaults.largest_bag_batch
        usual = int(np.clip(min(len(data) // STEPS_AN_EPOCH, affordable), *sizes))
        self._size = size = min(options.batch_size or usual, len(data))
        usual = int(np.clip(round(EXAMPLES_A_BIT * math.log2(classes) / len(data)), *EPOCHS))
        rate = RATE_WITH_LETTERS if vocabulary.features.featurizer.letters else LEARNING_RATE
        accumulator = ACCUMULATOR
        if isinstance(data.task, SeveralLabels):
            rate, usual = RATE_FOR_SEVERAL, min(usual, EPOCHS_FOR_SEVERAL)
        elif isinstance(data.task, Score):
            rate, usual, accumulator = RATE_FOR_SCORES, EPOCHS_FOR_SCORES, ACCUMULATOR_FOR_SCORES
        self._epochs = options.count_epochs(len(data), size, usual, FEWEST_STEPS)
        self.steps = count_steps(len(data), self._epochs, size, options.max_steps)
        rate = float(options.learning_rate or rate)
        self.resolved = {
            "epochs": int(self._epochs),
            "batch_size": int(size),
            "learning_rate": rate,
        }
        # The loss is a mean, so the accumulator's start is scaled to count for each example.
        optimizer = RowAdagrad(rate, self.steps, accumulator / size**2)
        self._trainer = new_trainer(new_model(rows, classes), data.task, optimizer)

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
        # The bias starts where the hinges balance, or at the mean score.
        start = 0 if isinstance(data.task, Score) else BELOW + (ABOVE - BELOW) / classes
        bias = np.full(classes, start, np.float32)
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
        model, classes = self.finished(result), len(self._data.classes)
        run = logits_of(model, self.tokenizer, classes, "float32")
        return run(self._data.texts_at(rows))

    def cross_validate(self, folds: Sequence[np.ndarray]) -> np.ndarray:
        """Returns the logits of each fold's rows, from a model that was not trained on them."""
        none = np.zeros((0, len(self._data.classes)), np.float32)
        return np.concatenate([none, *(self.logits(self.fit(rows), rows) for rows in folds)])

    def finished(self, result: Result, calibration: Calibration | None = None) -> Checkpoint:
        """Returns the model that reads the ids of `tokenizer`."""
        rows, classes = self.tokenizer.vocabulary, len(self._data.classes)
        arrays = result.params["0"] | result.params["1"]
        arrays = calibration.applied(arrays) if calibration else arrays
        model, more = new_model(rows, classes), (0, rows - len(self.vocabulary))
        if self._is_cautious:
            rarest = math.log((1 + len(self._data)) / 2) + 1  # the weight of a word in one text
            model = CautiousBag(model[0], model[1], round(rarest, 2))
        params = {
            "0": {"table": np.pad(arrays["table"], [more, (0, 0)])},
            "1": {"bias": arrays["bias"]},
        }
        return Checkpoint(model, params, {"0": {"idf": np.pad(result.state["0"]["idf"], more)}})


def train(data: TrainingSet, options: Options, settings: Any) -> Fitted:
    with Cuts() as cuts:
        find_cuts(data.texts, cuts)
        cuts.count(data.texts)
    with ThreadPoolExecutor(1) as pool:  # the vocabulary and JAX's start leave a core idle
        pool.submit(lambda: data.copies)
        learner = Learner(data, options, find_vocabulary(data, options))
    if options.max_size:
        if options.progress:
            notice("Fitting once with all the features, to choose those to keep.")
        learner = Learner(data, options, _pruned(learner, options.max_size, settings))
    is_plenty = len(data) >= (options.defaults.plenty_of_rows or math.inf)
    is_plenty &= data.given_groups is None  # a whole group may be too much to go untrained on
    folds = data.folds(HOLD_OUT_ONE_IN, options.defaults.copies) if is_plenty else data.folds()
    rows, held_out = rows_of(folds), 0
    if is_plenty and folds:
        result, held_out = learner.fit(rows, settings), len(rows)
        logits = learner.logits(result, rows := data.unseen(rows))
    else:
        began, result = time.monotonic(), learner.fit(None, settings)
        if options.progress and folds and time.monotonic() - began > _NOTICEABLE_SECONDS:
            notice(f"Calibrating on held-out rows, which takes {len(folds)} more of those fits.")
        logits = learner.cross_validate(folds)
    calibration = data.task.calibrate(logits, *data.targets_at(rows))
    model = learner.finished(result, calibration)
    model = in_int8(model) if options.max_size else model
    return Fitted(
        model, learner.tokenizer, calibration.task, result.history, learner.resolved, held_out
    )


def _pruned(learner: Learner, size: int, settings: Any) -> Vocabulary:
    """Prunes the vocabulary so that the saved run fits in `size` bytes.

    The features that are kept are those that move the logits of the most texts the furthest.
    """
    classes, vocabulary = len(settings["classes"]), learner.vocabulary
    records = max(min(learner.steps, RECORDS), learner.steps // MAX_STEPS_PER_RECORD) + 1
    fixed = _HEADER_BYTES + 2 * len(json.dumps(settings)) + 4 * classes + _RECORD_BYTES * records
    a_row = classes + 8  # int8 entries, a 4-byte id, and 2 bytes each for scale and IDF
    share = 1 - _SPARE - SHARE_OF_SIZE
    fixed += a_row  # that of unknown features
    if (room := (int(size * share) - fixed) // a_row) < classes:
        least = math.ceil((fixed + classes * a_row + 1) / share)
        raise InputError(f"max_size: expected at least {least:,} bytes for this data, got {size:,}")
    if room >= len(vocabulary):
        return vocabulary
    table = np.asarray(learner.fit().params["0"]["table"])
    worth = vocabulary.counts * vocabulary.weights() ** 2 * np.einsum("rc,rc->r", table, table)
    return vocabulary.best(worth, room)


def in_int8(bag: Checkpoint) -> Checkpoint:
    whole: Any = bag.model
    values, scale = quantize_rows(bag.params["0"]["table"])
    table = {"int8_table": values, "scale": scale.astype(jnp.bfloat16)}
    state = {"0": {"idf": np.asarray(bag.state["0"]["idf"], np.float16)}}
    model = whole._with_child("0", Int8EmbeddingBag(**dataclasses.asdict(whole[0])))
    return Checkpoint(model, bag.params | {"0": table}, state)
