"""Loads Hugging Face checkpoints as jaxnets layers. See docs/pretrained.md."""

from jaxnets.interop._pretrained.load import load_pretrained, load_tokenizer

__all__ = ["load_pretrained", "load_tokenizer"]
