"""The `bag` model: a linear classifier on TF-IDF of n-grams. See docs/text.md."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxnets import kernels
from jaxnets.layers._base import Layer
from jaxnets.layers._containers import Sequential
from jaxnets.layers._dense import Bias
from jaxnets.layers._embedding import EmbeddingBag
from jaxnets.text._batching.bags import Corpus, LabelledCorpus
from jaxnets.text._recipes.options import Options
from jaxnets.text._tokenizers.features import Features
from jaxnets.training._data import count_steps
from jaxnets.training._loop import Result, fit

# The table may have 7 million numbers. Many classes get more, for these rows, up to a limit.
USUAL_NUMBERS, ENOUGH_ROWS, MOST_NUMBERS = 7_000_000, 60_000, 24_000_000
STEPS_AN_EPOCH, BATCH_SIZES = 64, (16, 256)
MOST_NUMBERS_A_BATCH = 1 << 23  # in the rows that it reads
EXAMPLES_A_BIT, EPOCHS = 60_000, (2, 10)  # to see in all, for each bit that a label has
FEWEST_STEPS = 50
LEARNING_RATE = 3.2
ACCUMULATOR = 16.0
ABOVE, BELOW, MARGINS_WEIGHT = 4.0, -2.4, 0.25


def _loss(logits: jax.Array, labels: jax.Array) -> jax.Array:
    """Cross-entropy, and an SVM's squared hinge, with which rare classes are learnt as quickly."""
    right = labels[:, None] == jnp.arange(logits.shape[-1])[None]
    short = jnp.maximum(jnp.where(right, ABOVE - logits, logits - BELOW), 0)
    return kernels.cross_entropy(logits, labels) + MARGINS_WEIGHT * jnp.sum(short**2, -1)


def _row_adagrad(rate: Any, start: float) -> Any:
    """Adagrad with one accumulator a row. One a class would magnify a feature's chance classes."""
    import optax

    def init(params: Any) -> Any:
        return jax.tree.map(lambda a: jnp.full((*a.shape[:-1], 1), start, a.dtype), params)

    def update(gradients: Any, sums: Any, params: Any = None) -> Any:
        sums = jax.tree.map(lambda s, g: s + jnp.sum(g * g, -1, keepdims=True), sums, gradients)
        return jax.tree.map(lambda g, s: g * jax.lax.rsqrt(s), gradients, sums), sums

    scale = optax.GradientTransformation(init, update)
    return optax.chain(scale, optax.scale_by_learning_rate(rate))


def most_rows(classes: int) -> int:
    return min(max(USUAL_NUMBERS // (classes + 2), ENOUGH_ROWS), MOST_NUMBERS // classes)


def _batch_size(corpus: Corpus, classes: int) -> int:
    affordable = MOST_NUMBERS_A_BATCH * len(corpus) // max(corpus.chunks.size * classes, 1)
    return int(np.clip(min(len(corpus) // STEPS_AN_EPOCH, affordable), *BATCH_SIZES))


def train(
    texts: Sequence[str], labels: np.ndarray, classes: int, options: Options, settings: Any
) -> tuple[Layer, Features, Result, int]:
    """As `networks.train`, but it holds out no rows."""
    import optax

    tokenizer, idf = Features.learn(texts, most_rows(classes))
    corpus, rows = tokenizer(texts), tokenizer.vocabulary
    model = Sequential(EmbeddingBag(rows, classes, "idf", init_scale=0.0), Bias(classes))
    # The bias starts where the hinges balance.
    bias = np.full(classes, BELOW + (ABOVE - BELOW) / classes, np.float32)

    batch_size = min(options.batch_size or _batch_size(corpus, classes), len(texts))
    usual = int(np.clip(round(EXAMPLES_A_BIT * math.log2(classes) / len(texts)), *EPOCHS))
    epochs = options.count_epochs(len(texts), batch_size, usual, FEWEST_STEPS)
    steps = count_steps(len(texts), epochs, batch_size, options.max_steps)
    rate = optax.linear_schedule(options.learning_rate or LEARNING_RATE, 0, steps)
    result = fit(
        model,
        LabelledCorpus(corpus, labels),
        loss=_loss,
        # The loss is a mean, so the accumulator's start is scaled to count for each example.
        optimizer=_row_adagrad(rate, ACCUMULATOR / batch_size**2),
        key=jax.random.key(options.seed),
        epochs=epochs,
        batch_size=batch_size,
        params={"0": {"table": np.zeros((rows, classes), np.float32)}, "1": {"bias": bias}},
        state={"0": {"idf": idf}},
        metrics={},  # accuracy would add a twentieth to a run of seconds, in compiling
        settings=settings,
        **options.for_fit(),
    )
    # The hinges leave the logits too far apart among few classes, and too close among many.
    factor = 0.3 + 0.27 * math.log(classes)
    sharpened = jax.tree.map(lambda a: jax.device_put(np.asarray(a) * factor), result.params)
    return model, tokenizer, dataclasses.replace(result, params=sharpened), 0
