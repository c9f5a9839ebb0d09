"""Loads Hugging Face checkpoints as jaxnets layers. See docs/pretrained.md."""
