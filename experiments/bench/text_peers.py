"""A peer's whole process, for the text benchmark: `text_peers.py PEER FOLDER SEED [--measure]`.

It reads the data, trains and tests, and imports nothing of jaxnets. With `--measure` it also
times prediction and saves the model, which the timed runs are spared.
"""

import csv
import functools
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
from typing import Any

Predict = Callable[[list[str]], Any]
Trained = tuple[Predict, Callable[[Path], Any]]
_SPACED = bytes.maketrans(
    f"{string.punctuation}\r\n".encode(), b" " * (len(string.punctuation) + 2)
)


def prediction_rate(predict: Predict, texts: list[str]) -> float:
    """Texts a second, from raw strings to classes, once warm."""
    times = []
    for _ in range(6):
        start = time.perf_counter()
        predict(texts)
        times.append(time.perf_counter() - start)
    return len(texts) / statistics.median(times[1:])


def _read(path: Path) -> tuple[list[str], list[str]]:
    with path.open(newline="", encoding="utf-8-sig") as file:
        rows = [row for row in csv.reader(file) if row]
    return [f"{row[1]} {row[2]}" for row in rows], [row[0] for row in rows]


def _fasttext(
    buckets: int, texts: list[str], labels: list[str], seed: int, scratch: Path
) -> Trained:
    import fasttext

    def clean(text: str) -> str:
        return text.lower().encode().translate(_SPACED).decode()

    def predict(texts: list[str]) -> list[str]:
        guesses, _ = model.predict([clean(text) for text in texts])
        return [guess[0].removeprefix("__label__") for guess in guesses]

    lines = (f"__label__{label} {clean(text)}\n" for text, label in zip(texts, labels, strict=True))
    (path := scratch / "train.txt").write_text("".join(lines), encoding="utf-8")
    settings = {"dim": 10, "lr": 0.25, "wordNgrams": 2, "epoch": 5, "thread": os.cpu_count()}
    model = fasttext.train_supervised(str(path), bucket=buckets, seed=seed, verbose=0, **settings)
    return predict, lambda path: model.save_model(str(path))


def _scikit_learn(texts: list[str], labels: list[str], seed: int, scratch: Path) -> Trained:
    from sklearn.feature_extraction.text import TfidfVectorizer
    from sklearn.pipeline import make_pipeline
    from sklearn.svm import LinearSVC

    features = TfidfVectorizer(ngram_range=(1, 2), sublinear_tf=True)
    model = make_pipeline(features, LinearSVC(random_state=seed)).fit(texts, labels)
    return model.predict, lambda path: path.write_bytes(pickle.dumps(model))


# By name, the module that each needs and how to train it. 2 million buckets is fastText's default.
PEERS: dict[str, tuple[str, Callable[..., Trained]]] = {
    "fastText, 10M buckets": ("fasttext", functools.partial(_fasttext, 10_000_000)),
    "fastText, 2M buckets": ("fasttext", functools.partial(_fasttext, 2_000_000)),
    "scikit-learn": ("sklearn", _scikit_learn),
}


def main(peer: str, folder: str, seed: str, *flags: str) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        predict, save = PEERS[peer][1](*_read(Path(folder, "train.csv")), int(seed), Path(scratch))
        texts, labels = _read(Path(folder, "test.csv"))
        figures = {"accuracy": statistics.fmean(map(str.__eq__, predict(texts), labels))}
        if "--measure" in flags:
            save(path := Path(scratch, "model"))
            figures |= {"rate": prediction_rate(predict, texts), "bytes": path.stat().st_size}
    print(json.dumps(figures))


if __name__ == "__main__":
    main(*sys.argv[1:])
