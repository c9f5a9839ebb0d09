"""A rule for each JAX primitive, in ONNX's operator set 17. Importing this registers them."""

from jaxnets.interop._onnx.rules import (
    control,
    elementwise,
    fused,
    indexing,
    recurrence,
    reductions,
    shapes,
    windows,
)

__all__ = [
    "control",
    "elementwise",
    "fused",
    "indexing",
    "recurrence",
    "reductions",
    "shapes",
    "windows",
]
