"""Checks and times jaxnets on a CUDA card, and writes one Markdown file. See docs/cuda.md."""
