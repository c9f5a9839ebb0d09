"""Lays out all that an exported `bag` reads as one string of bytes, in little-endian words.

| Section | Has |
|---|---|
| `RUNS` | For each run of code points that fold alike: its first, and where its `LETTERS` begin |
| `LETTERS` | What each run's first code point folds to. One marked `RISES` counts up with it |
| `INDEX` | For each value of an id's highest bits, the first row that has at least that |
| `IDS` | The features' ids, increasing. The last is the highest possible, and has an IDF of 0 |
| `ROWS` | For each of those: its IDF, a scale, and a weight for each class |
| `BIAS` | A number for each class |
"""

import functools
import sys
from typing import Any

import numpy as np

from jaxnets.text._tokenizers.ngrams import NO_ID
from jaxnets.text._tokenizers.normalize import TABLES

RISES = 1 << 31


@functools.cache
def folding(version: int) -> tuple[np.ndarray, np.ndarray]:
    """Returns `RUNS` and `LETTERS`, by folding every code point. A last run marks the end."""
    runs, letters, table = list[tuple[int, int]](), list[int](), TABLES[version]
    start, first, rising = 0, "", -1
    for code in range(sys.maxunicode + 1):
        folded = table.compute(code)
        if code == start + 1:  # a run's second code point shows which letter rises, if any does
            changes = (i for i, (a, b) in enumerate(zip(first, folded, strict=False)) if a != b)
            rising = next(changes, -1)
        expected = first
        if rising >= 0 and (risen := ord(first[rising]) + code - start) <= sys.maxunicode:
            expected = first[:rising] + chr(risen) + first[rising + 1 :]
        if not code or folded != expected:
            runs.append((code, len(letters)))
            letters += map(ord, folded)
            start, first, rising = code, folded, -1
        elif rising >= 0:
            letters[runs[-1][1] + rising] |= RISES
    runs.append((sys.maxunicode + 1, len(letters)))
    return np.array(runs, "<u4"), np.array(letters, "<u4")


def lay_out(
    version: int, ids: np.ndarray, idf: Any, table: Any, scales: Any, bias: Any
) -> tuple[bytes, dict[str, int]]:
    """Returns the bytes, and the sections' offsets and sizes by name. `table` may be int8."""
    is_int8, kept = table.dtype == np.int8, ids != NO_ID
    width = len(bias) + -len(bias) % 4 * is_int8
    ids, weights = np.append(ids[kept], NO_ID).astype("<u4"), "i1" if is_int8 else "<f4"
    rows = np.zeros(len(ids), [("idf", "<f4"), ("scale", "<f4"), ("weights", weights, (width,))])
    rows["idf"][:-1], rows["scale"][:-1] = idf[kept], scales[kept]
    rows["weights"][:-1, : len(bias)] = table[kept]
    shift = 32 - max(len(ids).bit_length() - 1, 1)
    index = ids.searchsorted(np.arange(1 << 32 - shift, dtype=np.uint32) << shift)

    runs, letters = folding(version)
    sections = {"RUNS": runs, "LETTERS": letters, "INDEX": index.astype("<u4"), "IDS": ids}
    sections |= {"ROWS": rows, "BIAS": np.asarray(bias, "<f4")}
    offsets = np.cumsum([0, *(section.nbytes for section in sections.values())]).tolist()
    numbers = {f"{name}_AT": offset for name, offset in zip(sections, offsets, strict=False)}
    numbers |= {"RUN_COUNT": len(runs) - 1, "INDEX_SHIFT": shift, "ROW_BYTES": rows.itemsize}
    numbers |= {"CLASSES": len(bias), "IS_INT8": int(is_int8), "RISES": RISES}
    return b"".join(section.tobytes() for section in sections.values()), numbers
