"""BERT and DistilBERT checkpoints, as our own layers. See docs/interop.md."""

from jaxnets.interop._bert.load import load_bert

__all__ = ["load_bert"]
