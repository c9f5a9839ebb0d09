"""Manners in a shell: a mistake is one line and exit status 2, and users' text stays text."""

import argparse
import atexit
import contextlib
import functools
import gc
import io
import os
import shlex
import shutil
import sys
from collections.abc import Callable
from contextvars import ContextVar
from pathlib import Path
from typing import Any, NoReturn, ParamSpec

import numpy as np

from jaxnets import kernels
from jaxnets._errors import InputError, notice, printable
from jaxnets_kernels._attention import attend

P = ParamSpec("P")
_HELD: ContextVar[contextlib.ExitStack | None] = ContextVar("held", default=None)


def hold(resource: contextlib.AbstractContextManager[Any]) -> None:
    """Enters it until the running `command` ends. Outside any, it is left again at once."""
    with contextlib.ExitStack() as briefly:
        (_HELD.get() or briefly).enter_context(resource)


def program() -> str:
    """How to run this installation's `jaxnets`, whether or not its environment is active."""
    script = Path(sys.executable).with_name("jaxnets")
    if (found := shutil.which("jaxnets")) and (Path(found) == script or not script.exists()):
        return "jaxnets"
    if script.exists():
        here = script.parent.parent.parent == Path.cwd()
        return shlex.quote(str(script.relative_to(Path.cwd()) if here else script))
    return f"{shlex.quote(sys.executable)} -m jaxnets"


def _fail(message: str, status: int = 2) -> NoReturn:
    notice(printable(message))
    sys.exit(status)


def _backend_fault() -> str | None:
    """Why the back end that JAXNETS_BACKEND names cannot run, if that is so."""
    if name := os.environ.get("JAXNETS_BACKEND"):
        try:
            # Every back end has one of these two ops.
            probe = np.zeros((2, 8), np.float16)
            attend(probe, probe, probe, heads=1), kernels.softmax(probe)
        except ValueError as error:
            reason = str(error).partition(". Use ")[0]
            return f"JAXNETS_BACKEND={name} cannot be used ({reason}); unset it"
    return None


class Parser(argparse.ArgumentParser):
    def __init__(self, prog: str, **settings: Any) -> None:
        # An abbreviation that works today would stop working when an option is added.
        super().__init__(prog, allow_abbrev=False, **settings)

    def error(self, message: str) -> NoReturn:
        _fail(f"error: {message}; see {self.prog} --help")


def command(function: Callable[P, None]) -> Callable[P, None]:
    """Decorates a script's `main`: mistakes and Ctrl-C end it with one line, not a traceback.

    The function keeps its arguments. The exit status is 2 for a mistake, and 130 for Ctrl-C.
    """

    @functools.wraps(function)
    def wrapper(*args: P.args, **kwargs: P.kwargs) -> None:
        if isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(errors="backslashreplace")
        atexit.register(gc.freeze)  # spares a last collection of all of JAX's objects
        try:
            with contextlib.ExitStack() as held:
                held.callback(_HELD.reset, _HELD.set(held))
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
        except ValueError:
            if fault := _backend_fault():
                _fail(f"error: {fault}")
            raise
        except KeyboardInterrupt:
            _fail("Interrupted.", 130)

    return wrapper
