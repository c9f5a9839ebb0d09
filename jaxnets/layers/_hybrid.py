"""The model of the `embed` text classifier."""

import dataclasses
from typing import Any

import jax.numpy as jnp
from jax import Array

from jaxnets.layers._base import Layer
from jaxnets.layers._checks import check_mask
from jaxnets.layers._composite import Composite
from jaxnets.layers._registry import register
from jaxnets.layers._run import Run


@register
@dataclasses.dataclass(frozen=True)
class EncoderWithBag(Composite):
    """Adds `head(encoder(subwords))` and `bag(n-grams)`: ids `(..., length) -> (..., classes)`.

    A row has a text's subword ids, at most `max_length` of them, and then its n-gram ids. An
    n-gram's id is its row in the bag plus `first_ngram`, which is greater than every subword id.
    """

    encoder: Layer
    head: Layer
    bag: Layer
    first_ngram: int
    max_length: int

    def forward(self, run: Run, x: Any, mask: Any) -> Array:
        mask = check_mask(self, mask, (ids := jnp.asarray(x)).shape)
        is_ngram, kept = ids >= self.first_ngram, True if mask is None else mask
        subwords = (a[..., : self.max_length] for a in (ids, kept & ~is_ngram))
        from_ngrams = run("bag", ids - self.first_ngram, kept & is_ngram)
        return run("head", run("encoder", *subwords)) + from_ngrams

    def output_mask(self, mask: Array | None) -> None:
        return None
