"""How the library speaks to its user."""

import sys


class InputError(ValueError):
    """A mistake in what the user gave us. The message names the cause and the remedy."""


def notice(message: str) -> None:
    print(message, file=sys.stderr, flush=True)
