"""Accuracy and confidence on real tasks, with no options."""

import jax
import numpy as np
import pytest

from experiments.bench import tasks, text_peers
from jaxnets.text import Classifier
from tests.interop.pretrained import MINILM
from tests.support import cached, real_data

pytestmark = pytest.mark.once


def real_task(name):
    return [text_peers.read(real_data("tasks") / name / f"{n}.jsonl.gz") for n in ("train", "test")]


@pytest.mark.parametrize("name", ["gnad", "nusax", "trec50", "no spaces"])
def test_within_a_point_of_the_svm(name):
    if name in tasks.TASKS:
        real_data("ag_news"), real_data("dbpedia_14")
        task = tasks.TASKS[name](tasks.Sources.load())
    else:
        task = tasks.Task(*(list(zip(t, map(str, c), strict=True)) for t, c in real_task(name)))
    assert tasks.ours(task)["accuracy"] > tasks.svm(task)["accuracy"] - 0.01


@pytest.mark.parametrize("name", ["cola", "sst2"])
def test_confidence_is_near_accuracy(name):
    train, (texts, labels) = real_task(name)
    fitted = Classifier.fit(*train)
    accuracy = np.mean(np.equal(fitted.predict(texts), list(map(str, labels))))
    assert abs(fitted.probabilities(texts).max(-1).mean() - accuracy) < 0.04


@pytest.mark.parametrize(
    ("model", "count", "seed"), [("bag", 8, 0), ("bag", 8, 1), ("embed", 8, 2), ("embed", 3, 3)]
)
def test_texts_of_other_intents_get_little_confidence(model, count, seed):
    if model == "embed":
        cached(MINILM, "model.safetensors")
    (texts, labels), (tests, truths) = (map(np.array, part) for part in real_task("clinc150"))
    intents = np.random.default_rng(seed).choice(np.unique(labels), count, replace=False)
    rows = np.concatenate([np.flatnonzero(labels == intent)[:60] for intent in intents])
    is_known = np.isin(truths, intents)
    with jax.default_device(jax.devices()[0]):
        fitted = Classifier.fit(texts[rows], labels[rows], model, progress=False)
        own, others = (fitted.probabilities(t) for t in (tests[is_known], tests[~is_known][::5]))
    accuracy = np.mean(np.take(fitted.classes, own.argmax(-1)) == truths[is_known])
    assert np.mean(others.max(-1) >= 0.9) <= 0.1
    assert abs(own.max(-1).mean() - accuracy) < 0.04
