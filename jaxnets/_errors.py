"""How the library speaks to its user."""

import re
import sys

# With the separators of lines, and the marks that reverse the direction of what follows.
_CONTROLS = re.compile("[\0-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069]")
# What walking JSON of the wrong shape can raise.
DAMAGE = AttributeError, LookupError, RecursionError, TypeError, ValueError


class InputError(ValueError):
    """A mistake in what the user gave us. The message names the cause and the remedy."""


class MissingExtra(ImportError, InputError):
    """An ImportError that the command line reports as it does a mistake."""


def printable(text: str) -> str:
    """One line without control characters, which a terminal would obey."""
    return _CONTROLS.sub(" ", text)


def notice(message: str) -> None:
    print(*map(printable, message.split("\n")), sep="\n", file=sys.stderr, flush=True)
