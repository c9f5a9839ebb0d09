"""The `bag` model: a linear classifier on TF-IDF of hashed n-grams. See docs/text.md."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from jaxnets import kernels
from jaxnets.layers.base import Layer
from jaxnets.layers.containers import Sequential
from jaxnets.layers.dense import Bias
from jaxnets.layers.embedding import EmbeddingBag
from jaxnets.text.ngrams import HashedNgrams
from jaxnets.text.options import Options
from jaxnets.text.packing import Corpus, LabelledCorpus
from jaxnets.training.data import count_steps
from jaxnets.training.loop import Result, fit

MOST_BUCKETS = 1 << 20
FEWEST_BUCKETS = 1 << 16
MOST_NUMBERS = 7_000_000  # in the table and the IDF weights together: 28 MB
BATCH_SIZE = 256
EPOCHS = 3
FEWEST_STEPS = 200  # a small file needs more passes
LEARNING_RATE = 0.5
ACCUMULATOR = 0.1
SMOOTHING = 0.2
# Smoothing regularises, but leaves the logits about half of what matches held-out accuracy.
SHARPENING = 2


def _idf(corpus: Corpus, buckets: int) -> np.ndarray:
    """Smoothed inverse document frequency; 0 for a feature never seen, so that it is ignored."""
    counts = np.zeros(buckets + 1, np.int64)  # padding lands in the last
    np.add.at(counts, corpus.chunks.ravel(), 1)
    weights = np.log((1 + len(corpus)) / (1 + counts[:-1])) + 1
    return np.where(counts[:-1] > 0, weights, 0).astype(np.float32)


def train(
    texts: Sequence[str], labels: np.ndarray, classes: int, options: Options, settings: Any
) -> tuple[Layer, HashedNgrams, Result, int]:
    """As `fitting.train`, but it holds out no rows."""
    import optax

    buckets = max(FEWEST_BUCKETS, min(MOST_BUCKETS, MOST_NUMBERS // (classes + 1)))
    tokenizer = HashedNgrams(buckets)
    corpus = tokenizer(texts)
    model = Sequential(EmbeddingBag(buckets, classes, "idf", init_scale=0.0), Bias(classes))

    batch_size = min(options.batch_size or BATCH_SIZE, len(texts))
    epochs = options.count_epochs(len(texts), batch_size, EPOCHS, FEWEST_STEPS)
    steps = count_steps(len(texts), epochs, batch_size, options.max_steps)
    # The loss is a mean, so the accumulator's start is scaled to count for each example.
    optimizer = optax.adagrad(
        optax.linear_schedule(options.learning_rate or LEARNING_RATE, 0, steps),
        ACCUMULATOR / batch_size**2,
        eps=1e-20,
    )
    result = fit(
        model,
        LabelledCorpus(corpus, labels),
        loss=functools.partial(kernels.cross_entropy, label_smoothing=SMOOTHING),
        optimizer=optimizer,
        key=jax.random.key(options.seed),
        epochs=epochs,
        batch_size=batch_size,
        state={"0": {"idf": _idf(corpus, buckets)}},
        metrics={},  # accuracy would add a twentieth to a run of seconds, in compiling
        settings=settings,
        **options.for_fit(),
    )
    sharpened = jax.tree.map(lambda a: jax.device_put(np.asarray(a) * SHARPENING), result.params)
    return model, tokenizer, dataclasses.replace(result, params=sharpened), 0
