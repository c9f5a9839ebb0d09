"""A classifier's record of its training texts, by which a test on those texts is recognised.

It holds 40 bits of a hash of each text, from which no text can be read. Where there are too many,
it holds the lowest hashes, which are a random sample that any other set of texts can be checked
against.
"""

import base64
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from jaxnets.text._copies import keys_of
from jaxnets.text._texts import Text

SHARE_OF_SIZE = 0.01  # of `max_size`, the most that the record may take
_BYTES, _MOST_HASHES = 5, 1 << 16
_DROPPED_BITS = 64 - 8 * _BYTES


def record(keys: np.ndarray, max_size: int | None) -> dict[str, Any]:
    """Returns the record of the texts that have these `Copies.keys`, as JSON."""
    most = _MOST_HASHES
    if max_size:
        most = min(most, int(max_size * SHARE_OF_SIZE) * 3 // 4 // _BYTES)  # base64 adds a third
    hashes = np.sort(keys >> _DROPPED_BITS)
    hashes = hashes[np.append(True, hashes[1:] != hashes[:-1])]
    share = float(hashes[most]) / 256**_BYTES if len(hashes) > most else 1.0
    data = hashes[:most].astype("<u8").view(np.uint8).reshape(-1, 8)[:, :_BYTES].tobytes()
    return {"share": share, "hashes": base64.b64encode(data).decode()}


def count_seen(saved: Mapping[str, Any], texts: Sequence[Text]) -> int:
    """Returns how many of `texts` are in a `record`; an estimate, if its `share` is below 1."""
    data = np.frombuffer(base64.b64decode(saved["hashes"]), np.uint8).reshape(-1, _BYTES)
    hashes = np.pad(data, [(0, 0), (0, 8 - _BYTES)]).view("<u8").ravel()
    keys = keys_of(texts) >> _DROPPED_BITS
    found = (hashes.searchsorted(keys) != hashes.searchsorted(keys, "right")).any(-1).sum()
    return min(round(int(found) / saved["share"]), len(texts))
