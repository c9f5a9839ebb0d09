"""The `embed` model: a linear head on a frozen encoder, and on n-grams too.

See docs/text-reference.md.
"""

import dataclasses
from typing import Any

import numpy as np

from jaxnets import _runs
from jaxnets._errors import InputError
from jaxnets._pretrained.sentences import load_sentence_model
from jaxnets._pretrained.weights import in_jax
from jaxnets.checkpoint import Checkpoint
from jaxnets.layers._containers import Sequential
from jaxnets.layers._dense import Dense
from jaxnets.layers._normalization import UnitNorm
from jaxnets.text._examples import TrainingSet, rows_of
from jaxnets.text._hybrid import EncoderWithBag, familiarity, pair_features
from jaxnets.text._logits import vectors_of
from jaxnets.text._recipes import bag
from jaxnets.text._recipes.linear_head import encode, fit_head
from jaxnets.text._recipes.options import PRETRAINED, Fitted, Options
from jaxnets.text._tasks import Calibration, OneLabel
from jaxnets.text._texts import each_half
from jaxnets.text._tokenizers.cuts import Cuts
from jaxnets.text._tokenizers.features import Features, Vocabulary
from jaxnets.text._tokenizers.joined import Joined
from jaxnets.text._tokenizers.ngrams import Featurizer
from jaxnets.text._tokenizers.pairs import PairFeaturizer
from jaxnets.text._tokenizers.subwords import Subwords
from jaxnets.training.distributed import is_writer

LEAST_GAIN = 1.0  # the n-grams are kept only if held-out log-likelihood gains this much
UNFAMILIAR = 0.25  # the share of held-out rows, furthest from every class, whose logits shrink


def _load(name: str, options: Options) -> tuple[Checkpoint, Subwords, int]:
    """Returns a sentence encoder with outputs of length 1, its tokenizer and its width."""
    found = load_sentence_model(name, None)
    layers, params = [*found.checkpoint.model.layers], [*found.checkpoint.params.values()]  # type: ignore[attr-defined]
    if layers[-1] != UnitNorm():
        layers, params = [*layers, UnitNorm()], [*params, {}]
    model = Sequential(*layers)
    encoder = in_jax(Checkpoint(model, dict(zip(model._children, params, strict=True))))
    subwords = Subwords(found.tokenizer, options.defaults.most_windows)
    if limit := options.max_length:
        if limit <= (special := found.tokenizer.num_special_tokens_to_add(False)):
            raise InputError(f"max_length: expected at least {special + 1} tokens, got {limit}")
        subwords = dataclasses.replace(subwords, windows=-(-int(limit) // subwords.max_length))
        shorter = {"max_length": int(limit) // subwords.windows}
        found.tokenizer.enable_truncation(**found.tokenizer.truncation | shorter)
    return encoder, subwords, found.whole_width


def _no_ngrams(data: TrainingSet) -> tuple[Checkpoint, Features]:
    """Returns a bag model whose logits are always 0, for when the n-grams do not help."""
    featurizer, classes = PairFeaturizer() if data.pairs else Featurizer(), len(data.classes)
    nothing = Vocabulary.learn(featurizer, [], 1)
    table, bias = np.zeros((1, classes), np.float32), np.zeros(classes, np.float32)
    params, state = {"0": {"table": table}, "1": {"bias": bias}}, {"0": {"idf": nothing.weights()}}
    return Checkpoint(bag.new_model(1, classes), params, state), nothing.features


def _centroids(vectors: np.ndarray, data: TrainingSet, without: Any = slice(0)) -> np.ndarray:
    """Returns the direction of each class's mean vector, `(width, classes)`."""
    y, weights = data.targets_at(np.arange(len(data)))
    weights = weights.copy()
    weights[without] = 0
    sums = np.stack([weights[y == c] @ vectors[y == c] for c in range(len(data.classes))], -1)
    return sums / np.linalg.norm(sums, axis=0).clip(1e-30)


def _fit_centroids(
    vectors: np.ndarray, data: TrainingSet, folds: list[np.ndarray]
) -> tuple[dict[str, np.ndarray], np.ndarray]:
    """Returns the arrays of `EncoderWithBag.centroids`, and its outputs for the rows of `folds`."""
    cosines = np.concatenate([vectors[rows] @ _centroids(vectors, data, rows) for rows in folds])
    usual = max(float(np.quantile(cosines.max(-1), UNFAMILIAR)), 1e-3)
    bias = np.zeros(len(data.classes), np.float32)
    return {"weight": _centroids(vectors, data) / usual, "bias": bias}, cosines / usual


def train(data: TrainingSet, options: Options, settings: Any) -> Fitted:
    resolved: dict[str, Any] = {"pretrained": options.pretrained or PRETRAINED}
    encoder, subwords, width = _load(resolved["pretrained"], options)

    def tokenizer(distinct: list[str], _: Any) -> Any:
        with Cuts() as cuts:  # so that the notice comes before the encoder's long work
            ids = subwords(distinct, cuts)
            cuts.count(data.texts)
        return ids

    vectors = encode(vectors_of, encoder, tokenizer, width, each_half(data.texts), options)
    vectors = pair_features(np, vectors[::2], vectors[1::2]) if data.pairs else vectors
    task, classes, folds = data.task, len(data.classes), data.folds()
    head, losses, logits = fit_head(vectors, data, folds)
    targets, own, other = data.targets_at(rows_of(folds)), 1.0, 0.0
    if folds:
        learner = bag.Learner(data, options, bag.find_vocabulary(data, options), alone=False)
        more = learner.cross_validate(folds)
        scales, loss = task.blend([logits, more], *targets)
        if loss < task.blend([logits], *targets)[1] - LEAST_GAIN:
            own, other = scales[:2].tolist()
            logits = own * logits + other * more

    params, centroids = {"encoder": encoder.params}, None
    # For several labels, small logits are not doubt. The classes of pairs have no typical vector.
    if folds and isinstance(task, OneLabel) and not data.pairs:
        params["centroids"], similarities = _fit_centroids(vectors, data, folds)
        logits, centroids = logits * familiarity(similarities), Dense(width, classes)

    calibration, (ngrams, features) = task.calibrate(logits, *targets), _no_ngrams(data)
    head = calibration._replace(scale=own * calibration.scale).applied(head)
    if other:
        scaled = Calibration(task, other * calibration.scale)
        ngrams, features = learner.finished(learner.fit(), scaled), learner.tokenizer
        resolved |= learner.resolved
    joined, dense = Joined(subwords, features), Dense(vectors.shape[-1], classes)
    limits = joined.first_ngram, subwords.max_length
    model = EncoderWithBag(
        encoder.model, dense, ngrams.model, *limits, centroids, subwords.windows, data.pairs
    )
    params |= {"head": head, "bag": ngrams.params}
    history = [{"step": i, "epoch": i, "loss": loss} for i, loss in enumerate(losses, 1)]
    if options.folder and is_writer():
        _runs.write_log(options.folder, history)
    return Fitted(
        Checkpoint(model, params, {"bag": ngrams.state}),
        joined,
        calibration.task,
        history,
        resolved,
    )
