"""Batched inference: any number of rows, with few compilations. See docs/prediction.md."""

from jaxnets.predictor._batched import batched
from jaxnets.predictor._predictor import Predictor
from jaxnets_kernels import usable_cores

__all__ = ["Predictor", "batched", "usable_cores"]
