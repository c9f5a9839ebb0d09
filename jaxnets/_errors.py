"""How the library speaks to its user."""

import collections
import importlib
import re
import sys
from typing import Any

# With the separators of lines, and the marks that reverse the direction of what follows.
_CONTROLS = re.compile("[\0-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069]")
# What walking JSON of the wrong shape can raise.
DAMAGE = AttributeError, LookupError, RecursionError, TypeError, ValueError


class InputError(ValueError):
    """A mistake in what the user gave us. The message names the cause and the remedy."""


class MissingExtra(ImportError, InputError):
    """An ImportError that the command line reports as it does a mistake."""


def import_extra(module: str, extra: str, subject: str) -> Any:
    """The module; or an error that says which extra has it."""
    try:
        return importlib.import_module(module)
    except ImportError:
        package = module.partition(".")[0]
        raise MissingExtra(
            f"{subject} needs {package}, from the extra `{extra}`: pip install {package}"
        ) from None


def printable(text: str) -> str:
    """One line without control characters, which a terminal would obey."""
    return _CONTROLS.sub(" ", text)


def notice(message: str) -> None:
    print(*map(printable, message.split("\n")), sep="\n", file=sys.stderr, flush=True)


class RowCounts:
    """Counts a file's rows of some kinds, and remembers where the first five of each are."""

    def __init__(self, name: str, unit: str) -> None:
        self._name, self._unit, self._counts = name, unit, collections.Counter[str]()
        self._places = collections.defaultdict[str, list[str]](list)

    def add(self, kind: str, place: object) -> None:
        self._counts[kind] += 1
        if (count := self._counts[kind]) <= 6:
            self._places[kind].append(str(place) if count < 6 else "...")

    def report(self, fate: str) -> None:
        for kind, count in self._counts.items():
            s, places = "s" * (count > 1), ", ".join(self._places[kind])
            notice(f"{self._name}: {fate} {count:,} row{s} {kind} ({self._unit}{s} {places}).")
