"""The errors and notices that users see."""

import collections
import importlib
import re
import sys
from typing import Any

# Control characters, Unicode's line separators, and the marks that reverse the direction of text.
_CONTROLS = re.compile("[\0-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069]")
# The exceptions that reading JSON of an unexpected structure can raise.
DAMAGE = AttributeError, LookupError, RecursionError, TypeError, ValueError


class InputError(ValueError):
    """A mistake in a file, an option or an argument. The message names the cause and the remedy.

    A script whose `main` is a `jaxnets.cli.command` prints it as one line, and exits with status 2.
    """


class MissingExtra(ImportError, InputError):
    """An ImportError that the command line reports as it does a mistake."""


def import_extra(module: str, extra: str, subject: str, package: str = "") -> Any:
    """Imports an optional dependency, or raises an error that names the extra that has it."""
    try:
        return importlib.import_module(module)
    except ImportError:
        package = package or module.partition(".")[0]
        raise MissingExtra(
            f"{subject} needs {package}, from the extra `{extra}`: pip install {package}"
        ) from None


def printable(text: str) -> str:
    """Returns `text` with a space for each line break or control character, safe for a terminal."""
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
