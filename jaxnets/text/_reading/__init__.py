"""Reads texts and labels from users' files. See docs/input.md.

A `source` of bytes is `decoding`'s text, which one of the `formats` makes a `table`, with a
`header` or none. `columns` says which cells are the text and the label. `examples` collects them
for training, and `streaming` hands them on for prediction.
"""
