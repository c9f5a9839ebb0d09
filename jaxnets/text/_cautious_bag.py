"""The model of the `bag` text classifier."""

import dataclasses
import math
from typing import Any

import jax.numpy as jnp
from jax import Array

from jaxnets.layers._base import Layer
from jaxnets.layers._checks import check_number
from jaxnets.layers._containers import Sequential
from jaxnets.layers._embedding import PackedBags, _pool, check_ids, look_up
from jaxnets.layers._registry import built_in
from jaxnets.layers._run import Run

LEAST_FAMILIARITY = 0.05  # of the factor on a text's logits; at 0 they would lose their order


@built_in
@dataclasses.dataclass(frozen=True, init=False, repr=False)
class CautiousBag(Sequential):
    """`Sequential(bag, bias)`, scaled by how much of a text it knows: `(..., length) -> (..., n)`.

    `bag` is an `EmbeddingBag` with the pooling `"idf"`. An id whose weight there is 0 stands for an
    unknown feature. The factor is the length of a text's weights, over the length that they would
    have if each such id weighed `unknown_weight`.
    """

    unknown_weight: float = 1.0

    def __init__(self, bag: Layer, bias: Layer, unknown_weight: float = 1.0) -> None:
        super().__init__(bag, bias)
        vars(self)["unknown_weight"] = unknown_weight
        check_number(self, "unknown_weight", 0, math.inf)

    def __repr__(self) -> str:
        return f"CautiousBag({self[0]!r}, {self[1]!r}, {self.unknown_weight!r})"

    def forward(self, run: Run, x: Any, mask: Any) -> Array:
        logits, idf = run.chain(self._listed, x, mask), run.state["0"]["idf"]
        ids, mask = check_ids(self, x.ids if isinstance(x, PackedBags) else x, mask, len(idf))
        weights = look_up(idf, ids, mask).astype(jnp.float32)
        is_unknown = (weights == 0) & (True if mask is None else mask)
        known = _pool(weights[..., None] ** 2, x)
        whole = _pool(jnp.where(is_unknown, self.unknown_weight, weights)[..., None] ** 2, x)
        share = jnp.where(whole > 0, known / jnp.where(whole > 0, whole, 1), 1)
        return logits * jnp.sqrt(share.clip(LEAST_FAMILIARITY**2)).astype(logits.dtype)
