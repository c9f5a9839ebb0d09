"""Calls the C++ code for texts: n-grams, a bag model's logits, and the search for near copies.

It trusts the arrays' shapes and dtypes, and runs without the GIL. Texts come as their bytes end to
end, with the int64 offsets at which each starts and the last ends.
"""

import array
import ctypes
import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from jaxnets_kernels.native import library

_POINTER, _SIZE = ctypes.c_void_p, ctypes.c_int64


def _bound(name: str, result: Any, *arguments: Any) -> Callable[[], Any]:
    """Returns a call of a C function, which keeps its arrays alive. Integers are int64."""

    def in_c(value: Any) -> Any:
        if isinstance(value, np.ndarray):
            return value.ctypes
        return _SIZE(value) if isinstance(value, int) else value

    function = library.required()[f"jaxnets_{name}"]
    function.restype = result
    return functools.partial(function, *map(in_c, arguments))


class Featurizer(ctypes.Structure):
    """A featuriser's settings. Its index by high bits finds a known id in two reads."""

    _fields_ = (
        *((name, _POINTER) for name in ("known", "index")),
        *((name, _SIZE) for name in ("shift", "version", "letters", "unknown")),
    )

    def __init__(self, version: int, letters: bool, known: np.ndarray | None, unknown: int) -> None:
        super().__init__(None, None, 0, version, letters, unknown)
        if known is not None:
            self.shift = 32 - len(known).bit_length()
            counts = np.bincount(known >> self.shift, minlength=1 << 32 - self.shift)
            index = (counts.cumsum() - counts).astype(np.int32)
            self._kept_alive = np.append(known, np.uint32(2**32 - 1)), index
            self.known, self.index = (a.ctypes.data for a in self._kept_alive)


def ngrams_job(
    featurizer: Featurizer, data: bytes, offsets: np.ndarray, chunk: int, *arrays: np.ndarray
) -> Callable[[], None]:
    """Returns a call that fills `arrays`: scratch, the features' ids, and each text's count."""
    texts = data, offsets, len(offsets) - 1
    return _bound("ngrams", None, ctypes.byref(featurizer), *texts, chunk, *arrays)


def words_job(data: bytes, offsets: np.ndarray, *arrays: np.ndarray) -> Callable[[], None]:
    """Returns a call that fills `arrays`: scratch, the words' ids, each text's count and keys."""
    return _bound("words", None, data, offsets, len(offsets) - 1, *arrays)


def tally(entries: np.ndarray, table: np.ndarray) -> int:
    """Adds entries, `id << 32 | count`, to a hash table of them, and returns how many are new."""
    return _bound("tally", _SIZE, entries, len(entries), table, len(table))()


def merge_alike(ids: np.ndarray, starts: np.ndarray, places: int, groups: np.ndarray) -> None:
    """Merges, in place, the groups of texts whose words are alike."""
    if not _bound("merge_alike", ctypes.c_bool, ids, starts, len(groups), places, groups)():
        raise MemoryError("no memory to search for near copies")


class Bag(ctypes.Structure):
    """A bag model, from its float32 table, the weights of its rows, and its bias."""

    _fields_ = (
        *((name, _POINTER) for name in ("table", "weights", "bias")),
        ("classes", _SIZE),
        *((name, ctypes.c_double) for name in ("unknown_weight", "least_familiarity")),
    )

    def __init__(self, featurizer: Featurizer, arrays: list[np.ndarray], *doubt: float) -> None:
        super().__init__(*(a.ctypes.data for a in arrays), arrays[0].shape[1], *doubt)
        self._kept_alive = featurizer, arrays
        self._handles = ctypes.addressof(featurizer), ctypes.addressof(self)
        prototype = ctypes.CFUNCTYPE(ctypes.c_bool, *[_POINTER] * 4, _SIZE, _POINTER)
        self._run = prototype(("jaxnets_bag_logits", library.required()))

    def fill(self, data: bytes, offsets: "array.array[int]", logits: Any, first: int) -> None:
        """Writes the texts' logits into `logits`, from the row `first` on."""
        address, count = offsets.buffer_info()
        into = ctypes.addressof(ctypes.c_char.from_buffer(logits, 4 * first * self.classes))
        if not self._run(*self._handles, data, address, count - 1, into):
            raise MemoryError("no memory for a text's n-grams")
