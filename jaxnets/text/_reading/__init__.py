"""Reads texts and labels from users' files. See docs/input.md.

A `source` of bytes is `decoding`'s text, which one of the `formats` makes a `table`, with a
`header` or none. `columns` says which cells are the text and the label. `examples` collects them
for training, and `streaming` hands them on for prediction.
"""

from jaxnets.text._reading.columns import Columns
from jaxnets.text._reading.examples import Examples, read, read_examples
from jaxnets.text._reading.options import Reading
from jaxnets.text._reading.streaming import feed_texts

__all__ = ["Columns", "Examples", "Reading", "feed_texts", "read", "read_examples"]
