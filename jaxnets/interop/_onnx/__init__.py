"""Exports to ONNX by translating a model's jaxpr, so any layer written in JAX can be exported."""

from jaxnets.interop._onnx.export import export_onnx

__all__ = ["export_onnx"]
