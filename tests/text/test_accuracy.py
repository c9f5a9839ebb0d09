"""With no options, `bag` keeps up with TF-IDF and a linear SVM on very different tasks."""

import os
from pathlib import Path

import pytest

from experiments.bench import tasks


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["500 rows", "five words", "unbalanced", "196 classes, few rows", "no spaces"]
)
def test_within_a_point_of_the_svm(name):
    root = Path(os.environ.get("JAXNETS_DATA", "absent"))
    if not ((root / "ag_news").is_dir() and (root / "dbpedia_14").is_dir()):
        pytest.skip("set JAXNETS_DATA to a folder that holds ag_news/ and dbpedia_14/")
    task = tasks.TASKS[name](tasks.Sources.load())
    assert tasks.ours(task)["accuracy"] > tasks.svm(task)["accuracy"] - 0.01
