"""Manners in a shell: a mistake is one line and exit status 2, and users' text stays text."""

import argparse
import atexit
import functools
import gc
import io
import os
import sys
from collections.abc import Callable
from typing import NoReturn, ParamSpec

from jaxnets._errors import InputError, notice

P = ParamSpec("P")


def printable(text: str) -> str:
    """One line without control characters, which a terminal would obey."""
    return "".join(
        " " if c < " " or "\x7f" <= c <= "\x9f" or c in "\u2028\u2029" else c for c in text
    )


def _fail(message: str, status: int = 2) -> NoReturn:
    notice(printable(message))
    sys.exit(status)


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        _fail(f"error: {message}; see {self.prog} --help")


def command(function: Callable[P, None]) -> Callable[P, None]:
    """Decorates a script's `main`: mistakes and Ctrl-C end it with one line, not a traceback."""

    @functools.wraps(function)
    def wrapper(*args: P.args, **kwargs: P.kwargs) -> None:
        if isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(errors="backslashreplace")
        atexit.register(gc.freeze)  # spares a last collection of all of JAX's objects
        try:
            function(*args, **kwargs)
            sys.stdout.flush()
        except BrokenPipeError:  # as under `| head`; Python would complain again on its way out
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            sys.exit(141)
        except (InputError, FloatingPointError) as error:
            _fail(f"error: {error}")
        except OSError as error:
            place = f"{error.filename}: " if error.filename else ""
            _fail(f"error: {place}{error.strerror or error}")
        except KeyboardInterrupt:
            _fail("Interrupted.", 130)

    return wrapper
