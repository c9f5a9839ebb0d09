"""Finds the mark that separates a file's columns, if it has any."""

import collections
import csv
import dataclasses
import io
import itertools
import re
from collections.abc import Collection

from jaxnets.text._reading import names
from jaxnets.text._reading.header import LIKELY, SURE, Column, find_header

ONE_COLUMN = "\ufffe"  # a delimiter that no text has
_DELIMITERS = "\t", ";", ",", "|"
_SNIFFED_ROWS = 200
_AMOUNT = re.compile(r"\s\d+\0\d")


@dataclasses.dataclass(frozen=True)
class Split:
    """How well a delimiter divides the first rows."""

    delimiter: str
    rows: list[list[str]]  # that are not blank
    evidence: float  # of a header
    evenness: float  # the share of the rows that have one width; less if they look like prose
    coded: bool  # whether a column has numbers, ids or labels

    @classmethod
    def of(cls, start: str, delimiter: str, wanted: Collection[str]) -> "Split":
        def parse(**options: bool) -> list[list[str]]:
            reader = csv.reader(io.StringIO(start), delimiter=delimiter, **options)  # type: ignore[arg-type]
            return list(itertools.islice((r for r in reader if "".join(r).strip()), _SNIFFED_ROWS))

        rows = parse(skipinitialspace=True)
        # Only to rank the delimiters. `take_header` decides, once quoting and gaps are known.
        header, evidence = find_header(rows, wanted)
        if delimiter == ONE_COLUMN:
            return cls(delimiter, rows, evidence, 0.5, False)
        table = rows[header or 0 :]
        widths = collections.Counter(len(row) for row in table if len(row) > 1)
        width = max(widths, key=widths.__getitem__, default=0)
        evenness = widths[width] / max(len(table), 1)
        columns = (Column.of(table, i) for i in range(min(width, 100)))
        coded = any(column.is_coded or column.repeats for column in columns)
        if delimiter != "\t" and evidence < SURE:
            # In prose a space follows the mark, or it stands in an amount.
            pairs = [pair for row in parse() for pair in itertools.pairwise(row) if pair[1]]
            if 2 * sum(bool(_AMOUNT.search(f"{a[-9:]}\0{b[0]}")) for a, b in pairs) > len(pairs):
                evenness *= 0.45
            elif 2 * sum(after[0] == " " for _, after in pairs) > len(pairs):
                evenness *= 0.6 if coded else 0.45
        divides = header is not None and len(table[0]) > 1 and 2 * widths.total() > len(table)
        return cls(delimiter, rows, evidence * divides, evenness, coded)

    def is_table(self, wanted: Collection[str]) -> bool:
        """Rather than plain lines, which have commas too."""
        if self.delimiter == ONE_COLUMN:
            own = {names.squash(name) for name in (names.TEXT, *wanted)}
            first, *rest = (row[0].strip() for row in self.rows or [[""]])
            sentences = len(rest) > 1 and all(" " in line for line in rest)
            return names.squash(first) in own or (self.evidence >= LIKELY and sentences)
        regular = len(self.rows) > 2 and self.evenness > 0.9 and self.coded
        return self.evidence >= SURE or regular


def best_split(start: str, wanted: Collection[str], several: bool) -> Split:
    """With `several`, one column is the last resort."""
    present = [delimiter for delimiter in _DELIMITERS if delimiter in start]
    splits = [Split.of(start, delimiter, wanted) for delimiter in (*present, ONE_COLUMN)]
    if several and any(split.evenness for split in splits[:-1]):
        splits.pop()
    return max(splits, key=lambda split: (split.evidence >= SURE, split.evenness))
