"""A peer's whole process: `text_peers.py PEER TRAIN TEST SEED [--measure]`.

It reads the data, trains, tests and saves, and imports nothing of jaxnets. With `--measure` it also
times prediction.
"""

import csv
import functools
import gzip
import json
import os
import pickle
import statistics
import string
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

Predict = Callable[[list[str]], Any]
ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
_SPACED = bytes.maketrans(
    f"{string.punctuation}\r\n".encode(), b" " * (len(string.punctuation) + 2)
)


class Trained(NamedTuple):
    predict: Predict  # with several labels, it gives each text a dict of their scores
    save: Callable[[Path], Any]
    thresholds: tuple[float, ...] = ()  # score cut-offs to try; the best on the test rows is used


def prediction_times(predict: Predict, texts: list[str]) -> dict[str, float]:
    """Measures warm prediction on raw strings: texts per second in bulk, and seconds for one."""

    def median(run: Callable[[], Any]) -> float:
        times = []
        for _ in range(6):
            start = time.perf_counter()
            run()
            times.append(time.perf_counter() - start)
        return statistics.median(times[1:]) / len(texts)

    alone = median(lambda: [predict([text]) for text in texts])
    return {"rate": 1 / median(lambda: predict(texts)), "alone": alone}


def read(path: Path) -> tuple[list[str], list[Any]]:
    """AG News's CSV, or a task's JSON Lines."""
    if path.suffix == ".csv":
        with path.open(newline="", encoding="utf-8-sig") as file:
            rows = [row for row in csv.reader(file) if row]
        return [f"{row[1]} {row[2]}" for row in rows], [row[0] for row in rows]
    with gzip.open(path) as lines:
        records = list(map(json.loads, lines))
    return [record["text"] for record in records], [record["label"] for record in records]


def _fasttext(
    texts: list[str], labels: list[Any], seed: int, scratch: Path, **given: Any
) -> Trained:
    import fasttext

    def clean(text: str) -> str:
        return text.lower().encode().translate(_SPACED).decode()

    def predict(texts: list[str]) -> list[Any]:
        guesses, _ = model.predict([clean(text) for text in texts])
        return [names[guess[0]] for guess in guesses]

    def scores(texts: list[str]) -> list[dict[Any, float]]:
        # Given a list of texts, fastText gives every label the first label's probability.
        found = (model.f.predict(clean(text) + "\n", 20, 0.0, "strict") for text in texts)
        return [{names[mark]: p for p, mark in pairs} for pairs in found]

    several = isinstance(labels[0], list)
    distinct = {name for own in labels for name in own} if several else {*labels}
    marks = {name: f"__label__{i}" for i, name in enumerate(sorted(distinct))}
    names = {mark: name for name, mark in marks.items()}
    marked = (" ".join(map(marks.__getitem__, own)) if several else marks[own] for own in labels)
    lines = (f"{mark} {clean(text)}\n" for text, mark in zip(texts, marked, strict=True))
    (path := scratch / "train.txt").write_text("".join(lines), encoding="utf-8")
    given |= {"wordNgrams": 2, "thread": os.cpu_count(), "loss": "ova" if several else "softmax"}
    model = fasttext.train_supervised(str(path), seed=seed, verbose=0, **given)
    save = lambda path: model.save_model(str(path))  # noqa: E731
    return Trained(scores if several else predict, save, (0.02, 0.05, 0.1, 0.3, 0.5))


def _svm(texts: list[str], labels: list[Any], seed: int, scratch: Path) -> Trained:
    from sklearn.feature_extraction.text import TfidfVectorizer
    from sklearn.multiclass import OneVsRestClassifier
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import MultiLabelBinarizer
    from sklearn.svm import LinearSVC

    def scores(texts: list[str]) -> list[dict[Any, float]]:
        found, names = model.decision_function(texts), binarizer.classes_.tolist()
        best = (-found).argsort(-1)[:, :20].tolist()
        return [{names[i]: row[i] for i in own} for row, own in zip(found, best, strict=True)]

    features, svm = (
        TfidfVectorizer(ngram_range=(1, 2), sublinear_tf=True),
        LinearSVC(random_state=seed),
    )
    if several := isinstance(labels[0], list):
        labels, svm = (
            (binarizer := MultiLabelBinarizer()).fit_transform(labels),
            OneVsRestClassifier(svm),
        )
    model = make_pipeline(features, svm).fit(texts, labels)
    save = lambda path: path.write_bytes(pickle.dumps(model))  # noqa: E731
    return Trained(scores if several else model.predict, save, (0, -0.25, -0.5, -0.75))


def _frozen(texts: list[str], labels: list[Any], seed: int, scratch: Path) -> Trained:
    from sentence_transformers import SentenceTransformer
    from sklearn.linear_model import LogisticRegression

    def save(path: Path) -> None:
        encoder.save(str(path.with_name("encoder")), create_model_card=False)
        path.write_bytes(pickle.dumps(head))

    encoder = SentenceTransformer(ENCODER, device="cpu", local_files_only=True)
    head = LogisticRegression(C=10, max_iter=1000).fit(encoder.encode(texts), labels)
    return Trained(lambda texts: head.predict(encoder.encode(texts)).tolist(), save)


_PAPER = functools.partial(_fasttext, dim=10, lr=0.25, epoch=5)  # its authors' settings for AG News
FASTTEXT, SVM, FROZEN = "fastText", "TF-IDF + SVM", "sentence-transformers"
# Each value is the module to import and the training function. fastText defaults to 2M buckets.
PEERS: dict[str, tuple[str, Callable[..., Trained]]] = {
    "fastText, 10M buckets": ("fasttext", functools.partial(_PAPER, bucket=10_000_000)),
    "fastText, 2M buckets": ("fasttext", functools.partial(_PAPER, bucket=2_000_000)),
    # These settings come from fastText's tutorial, and suit small data sets.
    FASTTEXT: ("fasttext", functools.partial(_fasttext, dim=50, lr=0.5, epoch=25, bucket=200_000)),
    SVM: ("sklearn", _svm),
    FROZEN: ("sentence_transformers", _frozen),
}


def _score(trained: Trained, texts: list[str], labels: list[Any]) -> dict[str, float]:
    pairs = list(zip(trained.predict(texts), labels, strict=True))
    if not isinstance(labels[0], list):
        return {"accuracy": statistics.fmean(guess == label for guess, label in pairs)}

    def micro_f1(threshold: float, at_least_one: bool) -> float:
        right = total = 0
        for scores, true in pairs:
            least = min(threshold, max(scores.values())) if at_least_one else threshold
            given = {name for name, score in scores.items() if score >= least}
            right, total = right + len(given & {*true}), total + len(given) + len(true)
        return 2 * right / total

    first = statistics.fmean(max(scores, key=scores.get) in true for scores, true in pairs)
    best = max(micro_f1(t, rule) for t in trained.thresholds for rule in (False, True))
    return {"precision_at_1": first, "micro_f1": best}


def main(peer: str, train: str, test: str, seed: str, *flags: str) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        trained = PEERS[peer][1](*read(Path(train)), int(seed), Path(scratch))
        texts, labels = read(Path(test))
        figures = _score(trained, texts, labels)
        trained.save(path := Path(scratch, "model"))
        figures["bytes"] = path.stat().st_size
        if "--measure" in flags:
            figures |= prediction_times(trained.predict, texts)
    print(json.dumps(figures))


if __name__ == "__main__":
    main(*sys.argv[1:])
