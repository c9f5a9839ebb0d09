"""Reads texts and labels from users' files. See docs/input.md.

A `source` of bytes is `decoding`'s text, which one of the `formats` makes a `table`. `columns` says
which cells are the text and the label, and `examples` collects them.
"""
