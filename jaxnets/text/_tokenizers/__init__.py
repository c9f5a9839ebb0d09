"""Turns texts into ids: subwords for the networks, and n-grams for `bag`."""
