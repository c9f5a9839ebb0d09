"""Turns conversations into token ids, with a model's own template."""
