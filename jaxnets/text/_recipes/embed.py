"""The `embed` model: a linear head on a frozen encoder, and on n-grams too. See docs/text.md."""

from typing import Any

import numpy as np

from jaxnets import _runs
from jaxnets.checkpoint import Checkpoint
from jaxnets.interop._pretrained.sentences import load_sentence_model
from jaxnets.layers._containers import Sequential
from jaxnets.layers._dense import Bias, Dense
from jaxnets.layers._embedding import EmbeddingBag
from jaxnets.layers._hybrid import EncoderWithBag
from jaxnets.layers._normalization import UnitNorm
from jaxnets.text._examples import TrainingSet, rows_of
from jaxnets.text._recipes import bag
from jaxnets.text._recipes.options import PRETRAINED, Fitted, Options
from jaxnets.text._recipes.regression import Regression, encode
from jaxnets.text._tasks import Calibration
from jaxnets.text._tokenizers.features import Vocabulary
from jaxnets.text._tokenizers.joined import Joined
from jaxnets.text._tokenizers.ngrams import Featurizer
from jaxnets.text._tokenizers.subwords import Subwords
from jaxnets.training.distributed import is_writer

LEAST_GAIN = 1.0  # the n-grams are kept only if held-out log-likelihood gains this much


def _load(name: str) -> tuple[Checkpoint, Subwords, int]:
    """Returns a sentence encoder with outputs of length 1, its tokenizer and its width."""
    found = load_sentence_model(name, None)
    layers, params = [*found.checkpoint.model.layers], [*found.checkpoint.params.values()]  # type: ignore[attr-defined]
    if layers[-1] != UnitNorm():
        layers, params = [*layers, UnitNorm()], [*params, {}]
    model = Sequential(*layers)
    encoder = Checkpoint(model, dict(zip(model._children, params, strict=True)))
    return encoder, Subwords(found.tokenizer), found.whole_width


def _no_ngrams(classes: int) -> tuple[Checkpoint, Vocabulary]:
    """Returns a bag model whose logits are always 0, for when the n-grams do not help."""
    nothing = Vocabulary.learn(Featurizer(), [], 1)
    model = Sequential(EmbeddingBag(1, classes, "idf", init_scale=0.0), Bias(classes))
    table, bias = np.zeros((1, classes), np.float32), np.zeros(classes, np.float32)
    params = {"0": {"table": table}, "1": {"bias": bias}}
    return Checkpoint(model, params, {"0": {"idf": nothing.weights()}}), nothing


def train(data: TrainingSet, options: Options, settings: Any) -> Fitted:
    encoder, subwords, width = _load(options.pretrained or PRETRAINED)
    regression = Regression(encode(encoder, subwords, width, data.texts, options.progress), data)
    task, classes, folds = data.task, len(data.classes), data.folds()
    (head, losses), logits = regression.fit(), regression.cross_validate(folds)
    targets, own, other = data.targets_at(rows_of(folds)), 1.0, 0.0
    if folds:
        learner = bag.Learner(data, options, bag.find_vocabulary(data, options))
        more = learner.cross_validate(folds)
        scales, loss = task.blend([logits, more], *targets)
        if loss < task.blend([logits], *targets)[1] - LEAST_GAIN:
            own, other = scales[:2].tolist()
            logits = own * logits + other * more

    calibration, (ngrams, vocabulary) = task.calibrate(logits, *targets), _no_ngrams(classes)
    head = calibration._replace(scale=own * calibration.scale).applied(head)
    if other:
        scaled = Calibration(task, other * calibration.scale)
        ngrams, vocabulary = learner.calibrated(learner.fit(), scaled), learner.vocabulary
    limits = subwords.vocabulary, subwords.max_length
    model = EncoderWithBag(encoder.model, Dense(width, classes), ngrams.model, *limits)
    params = {"encoder": encoder.params, "head": head, "bag": ngrams.params}
    history = [{"step": i, "epoch": i, "loss": loss} for i, loss in enumerate(losses, 1)]
    if options.folder and is_writer():
        _runs.write_log(options.folder, history)
    return Fitted(
        Checkpoint(model, params, {"bag": ngrams.state}),
        Joined(subwords, vocabulary.features),
        calibration.task,
        history,
    )
