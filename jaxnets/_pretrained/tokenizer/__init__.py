"""Builds a pretrained model's tokenizer from its files."""
