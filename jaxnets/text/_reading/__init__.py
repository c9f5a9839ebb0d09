"""Reads texts and labels from users' files. See docs/input.md.

One of the `formats` makes a file a `table`, with a `header` or none. `columns` says which cells are
the text and the label, and `examples` collects them for training or hands them on for prediction.
"""

from jaxnets.text._reading.columns import Columns, Reading
from jaxnets.text._reading.examples import Examples, feed_texts, read, read_examples

__all__ = ["Columns", "Examples", "Reading", "feed_texts", "read", "read_examples"]
