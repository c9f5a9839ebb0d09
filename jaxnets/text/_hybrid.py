"""The model of the `embed` text classifier."""

import dataclasses
from typing import Any

import jax.numpy as jnp
from jax import Array

from jaxnets.layers._base import OPTIONAL, Layer
from jaxnets.layers._checks import check_mask
from jaxnets.layers._composite import Composite
from jaxnets.layers._paths import first_layer
from jaxnets.layers._registry import built_in
from jaxnets.layers._run import Run
from jaxnets.text._cautious_bag import LEAST_FAMILIARITY


def familiarity(similarities: Any) -> Any:
    """Returns the factor of a text's logits, `(..., 1)`, from its similarity to each class."""
    return similarities.max(-1, keepdims=True).clip(LEAST_FAMILIARITY, 1)


def pair_features(xp: Any, first: Any, second: Any) -> Any:
    """Returns what a head reads of a pair's two vectors, which have length 1.

    `xp` is NumPy, or JAX's. The factors give each part about the spread that suits a penalty.
    """
    product, width = first * second, first.shape[-1]
    parts = first / 2, second / 2, abs(first - second), product * (width**0.5 / 2)
    return xp.concatenate([*parts, 4 * product.sum(-1, keepdims=True)], -1)


def l2_normalize(xp: Any, vectors: Any) -> Any:
    return vectors / xp.sqrt(xp.maximum((vectors * vectors).sum(-1, keepdims=True), 1e-24))


@built_in
@dataclasses.dataclass(frozen=True)
class EncoderWithBag(Composite):
    """Adds `head(encoder(subwords))` and `bag(n-grams)`: ids `(..., length) -> (..., classes)`.

    A row has a text's subword ids, and then its n-gram ids. An n-gram's id is its row in the bag
    plus `first_ngram`, which is greater than every subword id. A text with no known n-gram has the
    id after the bag's last row, which adds nothing. An ONNX file can then tell it from a row that
    was tokenised without n-grams, and refuse that.

    The subwords fill up to `windows` sequences of `max_length`. A text's vector is the mean of
    theirs, weighted by their lengths. With `pairs`, the second text's subwords follow the first's,
    with half of `first_ngram` added to their ids, and the head reads their `pair_features`.

    `centroids` gives the similarity of the encoder's vector to each class. If none reaches 1, the
    logits are scaled by the highest, so that a text unlike every class gets little confidence.
    """

    encoder: Layer
    head: Layer
    bag: Layer
    first_ngram: int
    max_length: int
    centroids: Layer | None = dataclasses.field(default=None, metadata=OPTIONAL)
    windows: int = dataclasses.field(default=1, metadata=OPTIONAL)
    pairs: bool = dataclasses.field(default=False, metadata=OPTIONAL)

    @property
    def _bag_rows(self) -> int:
        return getattr(first_layer(self.bag), "vocabulary", 0)

    @property
    def reads_ngrams(self) -> bool:
        """False if training found them of no help, and left the bag with one row of zeros."""
        return self._bag_rows > 1

    def is_ngram(self, ids: Array, mask: Array | None) -> Array:
        return (ids >= self.first_ngram) & (True if mask is None else mask)

    @property
    def _input_rule(self) -> str | None:
        message = "this model needs the ids of n-grams after the subwords; use Classifier.encode"
        return message if self.reads_ngrams or self.windows > 1 or self.pairs else None

    def _obeys_input_rule(self, x: Any, mask: Any) -> Array:
        """Subwords alone serve only a model that reads nothing else, and only if none were cut."""
        most = 0 if self.reads_ngrams or self.pairs else self.max_length - 1
        counted = jnp.ones(x.shape, bool) if mask is None else mask
        return self.is_ngram(x, mask).any(-1) | (counted.sum(-1, jnp.int32) <= most)

    def forward(self, run: Run, x: Any, mask: Any) -> Array:
        mask = check_mask(self, mask, (ids := jnp.asarray(x)).shape)
        is_subword = (ids < self.first_ngram) & (True if mask is None else mask)
        if self.pairs:
            vocabulary, steps = self.first_ngram // 2, ids.shape[-1]
            is_first = is_subword & (ids < vocabulary)
            after = is_first.sum(-1, jnp.int32, keepdims=True)
            after += jnp.expand_dims(jnp.arange(steps, dtype=jnp.int32), range(ids.ndim - 1))
            second = jnp.take_along_axis(jnp.where(is_subword, ids, 0), after, -1, mode="clip")
            is_second = (second >= vocabulary) & (after < steps)
            both = (ids, is_first), (second - vocabulary, is_second)
            vectors = pair_features(jnp, *(self._embed(run, *half) for half in both))
        else:
            vectors = self._embed(run, ids, is_subword)
        rows = ids - self.first_ngram
        from_ngrams = run("bag", rows, self.is_ngram(ids, mask) & (rows != self._bag_rows))
        logits = run("head", vectors) + from_ngrams
        return logits if self.centroids is None else logits * familiarity(run("centroids", vectors))

    def _embed(self, run: Run, ids: Array, mask: Array) -> Array:
        ids, mask = (a[..., : self.max_length * self.windows] for a in (ids, mask))
        if self.windows == 1:
            return run("encoder", ids, mask)
        count, batch = (ids.shape[-1] + self.max_length - 1) // self.max_length, ids.shape[:-1]
        padding = [*[(0, 0)] * len(batch), (0, count * self.max_length - ids.shape[-1])]
        ids, mask = (
            jnp.pad(a, padding).reshape(*batch, count, self.max_length) for a in (ids, mask)
        )
        vectors = run("encoder", ids, mask)
        return l2_normalize(jnp, (vectors * mask.sum(-1, vectors.dtype, keepdims=True)).sum(-2))

    def output_mask(self, mask: Array | None) -> None:
        return None
