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


@built_in
@dataclasses.dataclass(frozen=True)
class EncoderWithBag(Composite):
    """Adds `head(encoder(subwords))` and `bag(n-grams)`: ids `(..., length) -> (..., classes)`.

    A row has a text's subword ids, at most `max_length` of them, and then its n-gram ids. An
    n-gram's id is its row in the bag plus `first_ngram`, which is greater than every subword id. A
    text with no known n-gram has the id after the bag's last row, which adds nothing. An ONNX file
    can then tell it from a row that was tokenised without n-grams, and refuse that.

    `centroids` gives the similarity of the encoder's vector to each class. If none reaches 1, the
    logits are scaled by the highest, so that a text unlike every class gets little confidence.
    """

    encoder: Layer
    head: Layer
    bag: Layer
    first_ngram: int
    max_length: int
    centroids: Layer | None = dataclasses.field(default=None, metadata=OPTIONAL)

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
        return message if self.reads_ngrams else None

    def _obeys_input_rule(self, x: Any, mask: Any) -> Array:
        is_padding = False if mask is None else ~mask.any(-1)
        return self.is_ngram(x, mask).any(-1) | is_padding

    def forward(self, run: Run, x: Any, mask: Any) -> Array:
        mask = check_mask(self, mask, (ids := jnp.asarray(x)).shape)
        is_subword = (ids < self.first_ngram) & (True if mask is None else mask)
        subwords = (a[..., : self.max_length] for a in (ids, is_subword))
        rows = ids - self.first_ngram
        from_ngrams = run("bag", rows, self.is_ngram(ids, mask) & (rows != self._bag_rows))
        vectors = run("encoder", *subwords)
        logits = run("head", vectors) + from_ngrams
        return logits if self.centroids is None else logits * familiarity(run("centroids", vectors))

    def output_mask(self, mask: Array | None) -> None:
        return None
