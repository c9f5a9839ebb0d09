"""Synthetic tasks for cases that the real ones lack, and two classifiers to run on them."""

import collections
import dataclasses
import random
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np

import jaxnets as jn

Rows = list[tuple[str, str]]


@dataclasses.dataclass(frozen=True)
class Sources:
    """Each set's training rows and its test rows, shuffled."""

    news: tuple[Rows, Rows]
    pedia: tuple[Rows, Rows]

    @classmethod
    def load(cls, news_folder: Any = None) -> "Sources":
        def shuffled(split: Any) -> Rows:
            return random.Random(0).sample(list(zip(*split, strict=True)), len(split.texts))

        sets = jn.datasets.ag_news(news_folder), jn.datasets.db_pedia()
        return cls(*((shuffled(data.train), shuffled(data.test)) for data in sets))


class Task(NamedTuple):
    train: Rows
    test: Rows
    spaced: bool = True


def _by_class(rows: Rows) -> dict[str, list[str]]:
    groups = collections.defaultdict(list)
    for text, label in rows:
        groups[label].append(text)
    return groups


def spliced(rows: Rows, count: int) -> Iterator[tuple[str, str]]:
    """Yields `count` new rows, each joining halves of two texts of the same class."""
    groups, draw = _by_class(rows), random.Random(0)
    for text, label in draw.choices(rows, k=count):
        first, second = text.split(), draw.choice(groups[label]).split()
        yield " ".join(first[: len(first) // 2] + second[len(second) // 2 :]), label


def _made_up(count: int, classes: int, seed: int) -> Rows:
    """Texts of 30 words from a long-tailed vocabulary, of which 3 are typical of the class."""
    draw = np.random.default_rng(seed)
    labels, words = draw.integers(0, classes, count), draw.zipf(1.2, (count, 30)) % 50_000
    words[:, :3] = 100 + 20 * labels[:, None] + draw.integers(0, 40, (count, 3))
    rows = zip(draw.permuted(words, axis=1).tolist(), labels.tolist(), strict=True)
    return [(" ".join(f"w{word}" for word in row), str(label)) for row, label in rows]


def _unspaced(rows: Rows) -> Rows:
    """Replaces each Latin letter with a Thai one and drops everything else, spaces included."""
    return [
        ("".join(chr(0x0E01 + ord(c) - ord("a")) for c in text.lower() if "a" <= c <= "z"), label)
        for text, label in rows
    ]


TASKS: dict[str, Callable[[Sources], Task]] = {
    "sorted by label": lambda s: Task(sorted(s.pedia[0], key=lambda row: row[1]), s.pedia[1]),
    "no spaces": lambda s: Task(_unspaced(s.news[0][:3000]), _unspaced(s.news[1]), spaced=False),
    "500 classes": lambda s: Task(_made_up(20_000, 500, 0), _made_up(5000, 500, 1)),
    "600,000 rows": lambda s: Task(list(spliced(s.news[0], 600_000)), s.news[1]),
}


def _accuracy(model: Any, task: Task) -> float:
    texts, labels = zip(*task.test, strict=True)
    return np.equal(model.predict(texts), labels).mean()


def ours(task: Task) -> dict[str, float]:
    texts, labels = zip(*task.train, strict=True)
    model = jn.text.Classifier.fit(texts, labels, progress=False)
    size = sum(array.nbytes for array in jax.tree.leaves((model.params, model.state)))
    return {"accuracy": _accuracy(model, task), "bytes": size}


def svm(task: Task) -> dict[str, float]:
    """Trains an SVM on word 1- and 2-grams, or on character 1- to 4-grams for unspaced text."""
    from sklearn.feature_extraction.text import TfidfVectorizer
    from sklearn.pipeline import make_pipeline
    from sklearn.svm import LinearSVC

    kind, sizes = ("word", (1, 2)) if task.spaced else ("char", (1, 4))
    features = TfidfVectorizer(analyzer=kind, ngram_range=sizes, sublinear_tf=True)
    model = make_pipeline(features, LinearSVC(random_state=0)).fit(*zip(*task.train, strict=True))
    return {"accuracy": _accuracy(model, task), "bytes": model[-1].coef_.nbytes}
