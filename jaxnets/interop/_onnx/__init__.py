"""Export to ONNX: a model's jaxpr is translated, so any layer written in JAX can be exported."""

from jaxnets.interop._onnx.export import export_onnx

__all__ = ["export_onnx"]
