"""Fused softmax, losses, reductions, norms and attention. See docs/kernels.md."""

from jaxnets_kernels import *  # noqa: F403
from jaxnets_kernels import __all__ as __all__
