"""Compares our models on pairs and scores with linear baselines from scikit-learn."""

import argparse
import os
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np

import jaxnets as jn
from experiments.bench import report
from experiments.bench.text import run_process, scores_of
from experiments.bench.text_peers import ENCODER

OURS = "bag", "embed", "bert"
# Each task's folder, its pair of columns if it has one, and the column to predict.
TASKS = {
    "sick, entailment": ("sick", ("first", "second"), "label"),
    "sick, relatedness": ("sick", ("first", "second"), "score"),
    "emobank, valence": ("emobank", None, "score"),
}


def _on_words(train: list[Any], test: list[Any]) -> list[Any]:
    """TF-IDF of words and bigrams; for a pair, of the words in one text, the other or both."""
    from sklearn.feature_extraction.text import TfidfVectorizer

    def sides(pair: tuple[str, str]) -> list[str]:
        first, second = ({*half.lower().split()} for half in pair)
        return [f"{word in first} {word in second} {word}" for word in first | second]

    options = {"ngram_range": (1, 2)} if isinstance(train[0], str) else {"analyzer": sides}
    vectorizer = TfidfVectorizer(sublinear_tf=True, **options)
    return [vectorizer.fit_transform(train), vectorizer.transform(test)]


def _frozen(*sets: list[Any]) -> list[Any]:
    """MiniLM's vectors; for a pair, `u`, `v`, `|u - v|`, `u * v` and their cosine."""
    embed = jn.text.Encoder.load(ENCODER).embed

    def features(texts: list[Any]) -> np.ndarray:
        if isinstance(texts[0], str):
            return embed(texts, progress=False)
        u, v = (embed(half, progress=False) for half in zip(*texts, strict=True))
        return np.hstack([u, v, abs(u - v), u * v, (u * v).sum(-1, keepdims=True)])

    return list(map(features, sets))


def _baselines(files: list[Path], pair: Any, column: str) -> list[float]:
    from sklearn.linear_model import LogisticRegression, Ridge
    from sklearn.svm import LinearSVC

    is_score = column == "score"
    (train, y), (test, true) = (
        jn.text.read(file, label=column, pair=pair, regression=is_score) for file in files
    )
    figures = []
    for features, head in (
        (_on_words, LinearSVC()),
        (_frozen, LogisticRegression(C=10, max_iter=999)),
    ):
        known, new = features(train, test)
        found = (Ridge() if is_score else head).fit(known, y).predict(new)
        figures.append(np.corrcoef(found, true)[0, 1] if is_score else np.mean(found == true))
    return figures


def main(options: argparse.Namespace) -> None:
    root = options.data or Path(os.environ.get("JAXNETS_DATA", "data"), "tasks")
    report.print_setting("jax", "scikit-learn")
    table = []
    for task, (name, pair, column) in TASKS.items():
        files = [root / name / f"{part}.jsonl.gz" for part in ("train", "test")]
        key, form = ("pearson", "{:.3f}") if column == "score" else ("accuracy", "{:.1%}")
        row = [task]
        for model in OURS if options.only in task else ():
            with tempfile.TemporaryDirectory() as out:
                flags = "--test", files[1], "--label", column, "--model", model, "--out", out
                seconds = run_process("-m", "jaxnets", "train", files[0], *flags)[1]["seconds"]
                row.append(f"{form.format(scores_of(Path(out))[key])} in {seconds:.1f} s")
            print(*row, sep="; ", file=sys.stderr)
        if row[1:]:
            table.append([*row, *map(form.format, _baselines(files, pair, column))])
    report.print_table(["Accuracy, or Pearson's r", *OURS, "TF-IDF", "Frozen"], table)
