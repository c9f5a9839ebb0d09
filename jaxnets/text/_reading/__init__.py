"""Reads texts and labels from users' files. See docs/input.md.

`formats` recognises a file and opens it as a `table.Table`, with the help of `delimited`,
`quoting`, `jsons` and `nested`. `header` finds the row that names the columns, and `columns`
chooses those of the text and the label by their `profiles`. `doubts` asks the user where a guess
is not plausible. `examples` collects the rows for training, with their labels or `scores`, and
`feeding` hands them on for prediction.
"""

from jaxnets.text._reading.columns import Columns, Reading
from jaxnets.text._reading.examples import Examples, read, read_examples
from jaxnets.text._reading.feeding import Layout, TextBatch, feed_texts

__all__ = [
    "Columns",
    "Examples",
    "Layout",
    "Reading",
    "TextBatch",
    "feed_texts",
    "read",
    "read_examples",
]
