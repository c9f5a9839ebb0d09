"""Classification tasks of many shapes, made from AG News and DBpedia-14, and two ways to do one."""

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
    """Any number of new rows: the first half of a text, and the second of another of its class."""
    groups, draw = _by_class(rows), random.Random(0)
    for text, label in draw.choices(rows, k=count):
        first, second = text.split(), draw.choice(groups[label]).split()
        yield " ".join(first[: len(first) // 2] + second[len(second) // 2 :]), label


def _five_words(rows: Rows) -> Rows:
    return [(" ".join(text.split()[:5]), label) for text, label in rows]


def _two_classes(rows: Rows) -> Rows:
    return [row for row in rows if row[1] in ("Business", "Sci/Tech")]


def _unbalanced(rows: Rows) -> Rows:
    """100 : 25 : 10 : 3."""
    shares, draw = {"World": 1, "Business": 0.25, "Sports": 0.1, "Sci/Tech": 0.03}, random.Random(0)
    return [row for row in rows if draw.random() < shares[row[1]]]


def _documents(rows: Rows) -> Rows:
    """Of 25 texts, or 1,000 words. Three texts in ten are sure to be of the document's class."""
    groups, draw = _by_class(rows), random.Random(0)

    def part(label: str) -> str:
        return draw.choice(groups[label]) if draw.random() < 0.3 else draw.choice(rows)[0]

    return [(" ".join(part(label) for _ in range(25)), label) for _, label in rows[:3000]]


def _pairs(rows: Rows) -> Rows:
    """Two texts as one, with a class for each ordered pair of classes."""
    pairs = zip(rows, rows[1:] + rows[:1], strict=True)
    return [(f"{a[0]} {b[0]}", f"{a[1]} {b[1]}") for a, b in pairs]


def _unspaced(rows: Rows) -> Rows:
    """With a Thai letter for each Latin one, and nothing else."""
    return [
        ("".join(chr(0x0E01 + ord(c) - ord("a")) for c in text.lower() if "a" <= c <= "z"), label)
        for text, label in rows
    ]


def _task(
    parts: tuple[Rows, Rows], change: Callable[[Rows], Rows] = list, count: int | None = None
) -> Task:
    return Task(change(parts[0])[:count], change(parts[1]), change is not _unspaced)


TASKS: dict[str, Callable[[Sources], Task]] = {
    "500 rows": lambda s: _task(s.news, count=500),
    "500 rows, 14 classes": lambda s: _task(s.pedia, count=500),
    "two classes": lambda s: _task(s.news, _two_classes, 5000),
    "five words": lambda s: _task(s.news, _five_words, 20_000),
    "long documents": lambda s: _task(s.news, _documents),
    "unbalanced": lambda s: _task(s.news, _unbalanced, 5000),
    "sorted by label": lambda s: Task(sorted(s.pedia[0], key=lambda row: row[1]), s.pedia[1]),
    "196 classes, few rows": lambda s: _task(s.pedia, _pairs, 1000),
    "196 classes": lambda s: _task(s.pedia, _pairs),
    "no spaces": lambda s: _task(s.news, _unspaced, 3000),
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
    """On words and pairs of them, or without spaces on runs of up to four characters."""
    from sklearn.feature_extraction.text import TfidfVectorizer
    from sklearn.pipeline import make_pipeline
    from sklearn.svm import LinearSVC

    kind, sizes = ("word", (1, 2)) if task.spaced else ("char", (1, 4))
    features = TfidfVectorizer(analyzer=kind, ngram_range=sizes, sublinear_tf=True)
    model = make_pipeline(features, LinearSVC(random_state=0)).fit(*zip(*task.train, strict=True))
    return {"accuracy": _accuracy(model, task), "bytes": model[-1].coef_.nbytes}
