"""Learned biases on attention's logits, by the distance from a query to a key."""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxnets.layers._base import ANY_KEYWORD, Layer, Params
from jaxnets.layers._checks import MOST_WINDOW, check_choice, check_limit, check_sizes, unpack
from jaxnets.layers._composite import Composite
from jaxnets.layers._registry import built_in
from jaxnets.layers._run import Run


@built_in
@dataclasses.dataclass(frozen=True)
class RelativePositionBias(Composite):
    """Runs `body` with a learned bias on the logits of its self attention, as T5 and MPNet do.

    The shapes are those of `body`, which is attention, a block or a stack of blocks. All the blocks
    in it share the one `"table"`, `(buckets, heads)`, which reaches them as `distance_bias=`.

    - `buckets` is the number of biases for each head. Half of them serve one distance each, and the
      others serve ranges that grow logarithmically.
    - `max_distance` is where those ranges end. All greater distances share the last bucket.
    - `causal` gives all the buckets to earlier keys. Otherwise later keys have half of them.

    >>> import jaxnets as jn
    >>> model = RelativePositionBias(jn.TransformerEncoder(jn.TransformerBlock(8, 2), 3), heads=2)
    >>> model.apply(model.init(jax.random.key(0)), jnp.ones((5, 8))).shape
    (5, 8)
    """

    body: Layer
    heads: int
    _: dataclasses.KW_ONLY
    buckets: int = 32
    max_distance: int = 128
    causal: bool = False

    def __post_init__(self) -> None:
        if not (
            isinstance(self.body, Layer) and self.body._keywords & {"distance_bias", ANY_KEYWORD}
        ):
            raise TypeError(
                "RelativePositionBias: expected a layer that takes distance_bias=, such as a "
                f"TransformerEncoder, got {self.body!r}"
            )
        check_sizes(self, "heads", "buckets", "max_distance")
        check_limit(self, "max_distance", self.max_distance, MOST_WINDOW)
        check_choice(self, "causal", (False, True))
        if not 0 < self._each_way // 2 < self.max_distance:
            raise ValueError(
                "RelativePositionBias: expected at least 4 buckets, and a max_distance beyond "
                f"those that serve one distance each, got {self.buckets} and {self.max_distance}"
            )

    @property
    def _each_way(self) -> int:
        return self.buckets if self.causal else self.buckets // 2

    def init(self, key: Array) -> Params:
        table = jax.random.normal(jax.random.fold_in(key, 1), (self.buckets, self.heads), "float32")
        return super().init(key) | {"table": 0.02 * table}

    def forward(self, run: Run, x: Any, mask: Array | None, **keywords: Any) -> Any:
        own = {name: array for name, array in run.params.items() if name != "body"}
        (table,) = unpack(self, own, table=(self.buckets, self.heads))
        return run("body", x, mask, distance_bias=jnp.asarray(table)[self._buckets()].T, **keywords)

    def _buckets(self) -> np.ndarray:
        """Returns the bucket of each distance, from `-max_distance` to `max_distance`."""
        after = np.arange(-self.max_distance, self.max_distance + 1)
        distance, exact = np.maximum(-after, 0) if self.causal else abs(after), self._each_way // 2
        # This rounds to float32 as `transformers` does, which decides a distance on a boundary.
        growth = np.log(np.float32(np.maximum(distance, exact) / exact), dtype=float)
        share = np.float32(growth) / np.float32(math.log(self.max_distance / exact))
        far = exact + (share * np.float32(self._each_way - exact)).astype(np.int32)
        buckets = np.where(distance < exact, distance, np.minimum(far, self._each_way - 1))
        return (buckets if self.causal else buckets + self._each_way * (after > 0)).astype(np.int32)

    @property
    def _keywords(self) -> frozenset[str]:
        return super()._keywords - {"distance_bias"}
