"""Describes what a column holds: to the code that guesses its role, and to the user."""

import functools
import re
import statistics
from collections.abc import Callable, Sequence

from jaxnets.text._reading.nested import EACH
from jaxnets.text._reading.table import ListCell, Row, Table

_TRUTHS = {"": 0, "false": 0, "true": 1}
_PROFILED_VALUES = 500
_LONGEST_LABEL = 80  # characters, on average over a column
# Matches two words with a space between, or two characters of a script that has no spaces.
_WORDS = re.compile(r"[^\W\d_]\S*\s+\S*[^\W\d_]|[\u0e00-\u109f\u1780-\u17ff\u3040-\u9fff]{2}")
_PROSE = re.compile(r"\S\s+\S+\s+\S|[\u0e00-\u109f\u1780-\u17ff\u3040-\u9fff]{5}")
_MOST_DESCRIBED = 30
_NUMBER = re.compile(r"[-+.,\d]+([eE][-+]?\d+)?")
_DATE = re.compile(r"\d{1,4}([-/.])\d\d?\1\d\d|\d\d?:\d\d")


@functools.lru_cache(64)
def as_flag(cell: str) -> bool | None:
    """Parses 0 or 1, in any spelling such as `1.0` or `TRUE`. Empty is 0; anything else is None."""
    try:
        value = float(_TRUTHS.get(cell.strip().lower(), cell.replace(",", ".")))
    except ValueError:
        return None
    return bool(value) if value in (0, 1) else None


class Profile:
    """Statistics of a column's non-empty cells, from which its role is guessed."""

    def __init__(self, rows: Sequence[Row], column: int) -> None:
        values = [cell for _, cells in rows if (cell := cells[column].strip())]
        some = values[:: len(values) // _PROFILED_VALUES + 1] or [""]
        lists = [cell for _, cells in rows if type(cell := cells[column]) is ListCell and cell]

        def share(test: Callable[[str], object]) -> float:
            return statistics.fmean(bool(test(value[:200])) for value in some)

        self.length = statistics.fmean(map(len, some))
        self.filled, self.distinct = len(values) / max(len(rows), 1), len({*values})
        self.constant = self.distinct == 1 and 2 < len(values) == sum(any(c) for _, c in rows)
        self.repeats = 4 * self.distinct <= 3 * len(values)  # labels repeat, and texts seldom do
        words = share(lambda v: _WORDS.search(v) and 3 * sum(map(str.isdigit, v)) < len(v))
        self.wordy, self.numeric = words > 0.5, share(_NUMBER.fullmatch) > 0.5
        self.prose = self.wordy and share(_PROSE.search) > 0.5  # and not just names or states
        self.listed = bool(lists)
        # The column may have some other values, which are reported as errors later.
        self.flags = share(lambda v: as_flag(v) is not None) > 0.8
        items = [item for cell in lists for item in cell.items]
        repeats = self.repeats or 0 < 4 * len({*items}) <= 3 * len(items)
        is_short = self.length <= _LONGEST_LABEL
        self.label_like = repeats and is_short and self.distinct > 1 and share(_DATE.match) <= 0.5


def profile(table: Table, column: int) -> Profile:
    """Returns a column's profile over the table's sample."""
    if column not in table.profiles:
        table.profiles[column] = Profile(table.sample, column)
    found: Profile = table.profiles[column]
    return found


def is_in_a_list(table: Table, column: int) -> bool:
    """Whether the column gathers a key from a list of objects. Such a one is never guessed."""
    return EACH in table.heading(column)


def describe_columns(table: Table) -> str:
    """Describes the table's columns, each with an example value, for an error message."""

    def describe(column: int) -> str:
        example = next((cell for _, cells in table.sample if (cell := cells[column].strip())), "")
        return f"{table.key(column)!r:.62} ({example[:20] + '...' * (len(example) > 20)!r})"

    columns = list(range(min(table.width, 200)))
    if table.width > 8:  # most of a tool's export is the same in every row
        columns = [i for i in columns if profile(table, i).distinct > 1] or columns
    shown = ", ".join(map(describe, columns := columns[:_MOST_DESCRIBED]))
    return f"its columns are {shown}{', ...' * (len(columns) < table.width)}"
