"""With no options, `bag` keeps up with TF-IDF and a linear SVM on very different tasks."""

import numpy as np
import pytest

from experiments.bench import tasks, text_peers
from jaxnets.text import Classifier
from tests.support import real_data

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
