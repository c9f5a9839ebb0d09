"""The layers that `test_contract.py` checks. Every registered layer needs a line in `CASES`."""

import dataclasses

import numpy as np

import jaxnets as jn
from jaxnets.layers.dense import Bias

_random = np.random.default_rng(0)
VECTORS = _random.standard_normal((2, 3, 4), np.float32)
SEQUENCES = _random.standard_normal((2, 3, 6, 4), np.float32)  # time is 6
IMAGES = _random.standard_normal((2, 3, 6, 5, 4), np.float32)
IDS = _random.integers(0, 7, (2, 3, 6), np.int32)


@dataclasses.dataclass(frozen=True)
class Case:
    """A layer, and an input whose first two axes are batch axes.

    A mask has a boolean for each vector or id. Where it has a third axis, that is time: a sequence
    padded at its end must give what the short one gives, unless `any_length` is False.
    """

    layer: jn.Layer
    x: np.ndarray
    any_length: bool = True


CASES = [
    Case(Bias(4), VECTORS),
    Case(jn.Dense(4, 2), VECTORS),
    Case(jn.MLP([4, 5, 2], dropout=0.5), VECTORS),
    Case(jn.Activation("gelu"), VECTORS),
    Case(jn.Dropout(0.5), VECTORS),
    Case(jn.Residual(jn.Dense(4, 4)), VECTORS),
    Case(jn.EmbeddingBag(7, 4), IDS),
    Case(jn.Sequential(jn.EmbeddingBag(7, 4, "idf"), jn.Sequential(Bias(4), jn.Dense(4, 2))), IDS),
    Case(jn.LayerNorm(4), VECTORS),
]
