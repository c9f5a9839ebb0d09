"""Writes a `bag` model as one C99 file, or one JavaScript module, that reads raw strings.

`tables` lays the weights and Unicode's folding out as bytes. `bag.c` and `bag.mjs` are templates
that follow `_tokenizers/ngrams.py` and `pairs.py`, and take their constants from them.
"""

from jaxnets.text._standalone.source import export_c, export_js

__all__ = ["export_c", "export_js"]
