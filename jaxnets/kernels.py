"""Fused softmax, losses, reductions and layer norm. See docs/kernels.md."""

from jaxnets_kernels import *  # noqa: F403
from jaxnets_kernels import __all__ as __all__
