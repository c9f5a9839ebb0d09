"""With no options, `bag` keeps up with TF-IDF and a linear SVM on very different tasks."""

import pytest

from experiments.bench import tasks
from tests.support import real_data


@pytest.mark.once
@pytest.mark.parametrize(
    "name", ["500 rows", "five words", "unbalanced", "196 classes, few rows", "no spaces"]
)
def test_within_a_point_of_the_svm(name):
    real_data("ag_news"), real_data("dbpedia_14")
    task = tasks.TASKS[name](tasks.Sources.load())
    assert tasks.ours(task)["accuracy"] > tasks.svm(task)["accuracy"] - 0.01
